"""Seeded float64 test matrices of a chosen character, the same on every device."""

import functools
import math

import torch

SINGULAR_VALUES = {
    "rank-one": lambda i: (i <= 1).double(),
    "low-rank": lambda i: (i <= 3).double(),
    "slow-decay": lambda i: i**-1,
    "square-decay": lambda i: i**-2,
    "fast-decay": lambda i: i**-4,
    "exponential-decay": lambda i: 0.7**i,
}


def gaussian(shape, seed):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@functools.lru_cache(maxsize=32)
def _singular_vectors(rows, columns):
    rank = min(rows, columns)
    left, right = gaussian((rows, rank), seed=rows), gaussian((columns, rank), seed=columns + 1)
    return torch.linalg.qr(left).Q, torch.linalg.qr(right).Q


def sample(kind, shape, seed=0):
    """Samples of one kind and shape share their singular vectors, so a momentum keeps the kind."""
    if kind == "gaussian":
        return gaussian(shape, seed)
    if kind == "constant":
        return gaussian((), seed).exp().expand(shape).clone()
    if kind == "identical-rows":
        return gaussian(shape[-1:], seed).expand(shape).clone()
    left, right = _singular_vectors(*shape)
    rank = min(shape)
    values = SINGULAR_VALUES[kind](torch.arange(1, rank + 1, dtype=torch.float64))
    values = values * (0.2 * gaussian((rank,), seed)).exp()
    return math.sqrt(math.prod(shape)) * (left * values) @ right.T


def relative_error(actual, expected):
    """NaN if either holds one, so that `relative_error(...) <= bound` fails."""
    assert actual.shape == expected.shape
    actual, expected = (x.detach().to("cpu", torch.float64) for x in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()
