"""The baseline: each step's equations in fp32 torch operations, a matrix at a time.

This is timed, so unlike the float64 reference it works in place and on the weights' device.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rankone.check.reference import JORDAN, shape_factor

from .workloads import attention_parts

Coefficients = Sequence[tuple[float, float, float]]

LR = 1e-3
WEIGHT_DECAY = 0.1
MOMENTUM = 0.95
NORMUON_BETA = 0.95
LION_BETAS = (0.9, 0.99)


class Plain(torch.optim.Optimizer):
    """`direction` may overwrite its argument. `shaped` applies Muon's shape factor."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        direction: Callable[[Tensor], Tensor],
        betas: tuple[float, float] = (MOMENTUM**2, MOMENTUM),
        shaped: bool = False,
        cautious: bool = False,
    ) -> None:
        super().__init__(weights, {})
        self.direction, self.betas, self.shaped = direction, betas, shaped
        self.cautious = cautious

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight, dtype=torch.float32)
            gradient = weight.grad.float()
            look_ahead = state["momentum"].lerp(gradient, 1 - self.betas[0]).flatten(1)
            state["momentum"].lerp_(gradient, 1 - self.betas[1])
            factor = shape_factor("original", *look_ahead.shape) if self.shaped else 1
            direction = self._direction(look_ahead, state).reshape_as(weight)
            decays = direction * weight >= 0 if self.cautious else 1
            weight.mul_(1 - LR * WEIGHT_DECAY * decays).add_(direction, alpha=-LR * factor)

    def _direction(self, n: Tensor, state: dict[str, Any]) -> Tensor:
        return self.direction(n)


def normalize(n: Tensor) -> Tensor:
    return n.mul_(math.sqrt(min(n.shape)) / n.norm().clamp_(min=1e-15))


def newton_schulz(n: Tensor, coefficients: Coefficients = JORDAN * 5) -> Tensor:
    """One `mm` and two `addmm` a step, on the shorter side, with no transposed copies."""
    x = n.div_(n.norm().clamp_(min=1e-15))
    wide = x.shape[0] <= x.shape[1]
    for a, b, c in coefficients:
        gram = x @ x.T if wide else x.T @ x
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a) if wide else torch.addmm(x, x, polynomial, beta=a)
    return x


def split_newton_schulz(n: Tensor) -> Tensor:
    return torch.cat([newton_schulz(half) for half in n.chunk(2)])


def attention_newton_schulz(n: Tensor, split: str) -> Tensor:
    """With the shape factor, which is 1 for every part of a square projection."""
    if parts := attention_parts(n.shape, split):
        return torch.cat([newton_schulz(part) for part in n.split(parts)])
    return newton_schulz(n).mul_(shape_factor("original", *n.shape))


class PlainNorMuon(Plain):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__(weights, newton_schulz, shaped=True)

    def _direction(self, n: Tensor, state: dict[str, Any]) -> Tensor:
        o = self.direction(n)
        squares = o.square().mean(dim=int(len(o) >= o.shape[1]), keepdim=True)
        state["rows"] = NORMUON_BETA * state.get("rows", 0) + (1 - NORMUON_BETA) * squares
        evened: Tensor = o / state["rows"].clamp(min=1e-10).sqrt()
        return evened.mul_(o.norm() / evened.norm().clamp_(min=1e-30))


def _normalize_vectors(rotated: Tensor, dim: int) -> Tensor:
    return rotated.div_(rotated.norm(dim=dim, keepdim=True).add_(1e-8 * (1 - MOMENTUM)))


def gaussian_basis_step(n: Tensor) -> Tensor:
    side = max(n.shape)
    basis = newton_schulz(torch.randn(side, side, device=n.device))
    if n.shape[0] >= n.shape[1]:
        return basis @ _normalize_vectors(basis.T @ n, dim=1)
    return _normalize_vectors(n @ basis.T, dim=0) @ basis


@functools.cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    if size == 1:
        return torch.ones(1, 1, device=device)
    half = _hadamard_matrix(size // 2, device) / math.sqrt(2)
    return torch.cat([torch.cat([half, half], dim=1), torch.cat([half, -half], dim=1)])


def _walsh_hadamard_(rows: Tensor) -> None:
    """As a Kronecker product of two small matrices, far quicker in torch than butterflies."""
    inner = 1 << (len(rows).bit_length() // 2)
    outer = len(rows) // inner
    mixed = _hadamard_matrix(inner, rows.device) @ rows.view(outer, inner, -1)
    torch.mm(_hadamard_matrix(outer, rows.device), mixed.view(outer, -1), out=rows.view(outer, -1))


def hadamard_basis_step(n: Tensor) -> Tensor:
    if n.shape[0] < n.shape[1]:
        return hadamard_basis_step(n.T.contiguous()).T
    # A side that is no power of two takes two transforms, over its first and its last rows.
    size = 1 << (len(n).bit_length() - 1)
    windows = [n] if size == len(n) else [n[:size], n[-size:]]
    signs = [torch.randn(size, 1, device=n.device).sign_() for _ in windows]
    for window, sign in zip(windows, signs, strict=True):
        _walsh_hadamard_(window.mul_(sign))
    _normalize_vectors(n, dim=1)
    for window, sign in zip(reversed(windows), reversed(signs), strict=True):
        _walsh_hadamard_(window)
        window.mul_(sign)
    return n
