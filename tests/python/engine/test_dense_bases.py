"""The Haar and Gaussian bases have the distributions that their names promise."""

import math

import pytest
import torch

from rankone import _C
from rankone.check.reference import newton_schulz
from spectra import gaussian, relative_error


def draw(basis, size, device, seed=0, step=1, index=0, block=0, dtype=torch.float64):
    return _C.draw_basis(basis, size, seed, step, index, block, dtype, device).cpu()


def assert_mean(samples, expected):
    """Along the first dimension, to five standard errors."""
    standard_error = samples.std(dim=0) / math.sqrt(len(samples))
    assert ((samples.mean(dim=0) - expected).abs() <= 5 * standard_error).all()


@pytest.mark.parametrize("size", [1, 2, 7, 64, 131])
def test_haar_is_orthogonal(size, device):
    basis = draw("haar", size, device)
    assert (basis.T @ basis - torch.eye(size)).abs().max() <= 1e-13


def test_haar_is_uniform_over_the_orthogonal_group(device):
    size = 5
    draws = torch.stack([draw("haar", size, device, step=step) for step in range(1, 1501)])
    assert_mean(draws, 0)  # QR without the sign fix has a biased diagonal.
    assert_mean(draws**2, 1 / size)
    assert_mean(draws**4, 3 / (size * (size + 2)))
    assert_mean(draws.diagonal(dim1=1, dim2=2).sum(dim=1) ** 2, 1)
    assert_mean(torch.linalg.det(draws), 0)


def test_gaussian_is_five_newton_schulz_steps_on_a_gaussian_matrix(device):
    size, count = 24, 200
    ours = torch.stack([draw("gaussian", size, device, step=t + 1) for t in range(count)])
    theirs = torch.stack([newton_schulz(gaussian((size, size), seed)) for seed in range(count)])
    assert_mean(ours, 0)
    assert_mean(torch.linalg.svdvals(ours) - torch.linalg.svdvals(theirs), 0)
    assert_mean((ours**4 - theirs**4).mean(dim=(1, 2)), 0)


@pytest.mark.parametrize("basis", ["hadamard", "gaussian", "haar"])
@pytest.mark.parametrize("key", ["seed", "step", "index", "block"])
def test_each_key_draws_an_unrelated_basis(basis, key, device):
    first, again, other = (draw(basis, 128, device, **{key: value}) for value in (1, 1, 2))
    assert torch.equal(first, again)
    assert torch.cosine_similarity(first.flatten(), other.flatten(), dim=0).abs() < 0.4


@pytest.mark.parametrize("basis", ["hadamard", "gaussian", "haar"])
def test_precision_does_not_change_the_draw(basis, device):
    narrow = draw(basis, 50, device, dtype=torch.float32)
    assert relative_error(narrow, draw(basis, 50, device)) <= 1e-3
