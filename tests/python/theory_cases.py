"""What the tests of the theory share. The norms here are computed without rankone's."""

import math

import pytest
import torch

import rankone
from rankone import potentials
from spectra import gaussian

STATIC = [potentials.Frobenius(), potentials.L1(), potentials.Nuclear(), potentials.SplitNuclear()]
REDRAWN = [
    kind(basis, seed=3)
    for kind in (potentials.RowNorm, potentials.RotatedL1)
    for basis in ("hadamard", "haar")
]
EXACT = [*STATIC, potentials.SplitNuclear(3), *REDRAWN]
DRAW = {"step": 7, "index": 2, "block": 1}


def assert_close(actual, expected, tolerance=1e-11):
    actual, expected = (torch.as_tensor(x, dtype=torch.float64).cpu() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_orthonormal(columns, tolerance=1e-11):
    assert_close(columns.T @ columns, torch.eye(columns.shape[1]), tolerance)


def for_each(cases):
    return pytest.mark.parametrize("potential", cases, ids=lambda potential: potential.name)


def coefficients(potential, m, **draw):
    """The magnitudes of m's coefficients: their sum is K(m), and the largest is the dual norm."""
    if isinstance(potential, potentials.Frobenius):
        return (m.norm() / math.sqrt(min(m.shape))).repeat(min(m.shape))
    if isinstance(potential, potentials.L1):
        return m.abs().flatten()
    if isinstance(potential, potentials.Nuclear):
        return torch.linalg.svdvals(m)
    if isinstance(potential, potentials.SplitNuclear):
        blocks = m.chunk(1 if len(m) % potential.blocks else potential.blocks)
        return torch.cat([torch.linalg.svdvals(block) for block in blocks])
    if isinstance(potential, potentials.RowNorm):
        tall = m if m.shape[0] >= m.shape[1] else m.T
        return (potential.draw_basis(m, **draw).T @ tall).norm(dim=1)
    u, v = potential.draw_basis(m, **draw)
    return (u.T @ m @ v).abs().flatten()


def norm(potential, m, **draw):
    return coefficients(potential, m, **draw).sum().item()


def inner(a, b):
    return (a * b).sum().item()


class Exact(potentials.Potential):
    """Steps along another potential's exact subgradient, as the theory does."""

    def __init__(self, potential):
        self.subgradient, self.dual_norm = potential.subgradient, potential.dual_norm


class Quadratic:
    """F(X) = ½ Σ hᵢⱼ (X − target)ᵢⱼ², whose minimum is 0 and whose smoothness is the largest h."""

    def __init__(self, target, spread=3.0):
        self.target = target
        self.curvature = 1 + spread * gaussian(target.shape, 99).sigmoid()
        self.smoothness = self.curvature.max().item()

    def loss(self, x):
        return (self.curvature * (x.detach() - self.target) ** 2).sum().item() / 2

    def gradient(self, x):
        return self.curvature * (x.detach() - self.target)


def lion_k(start, potential, **settings):
    """A copy of `start` as a parameter, and its optimizer."""
    x = torch.nn.Parameter(start.clone())
    return x, rankone.LionK([x], potential, **settings)


def take_step(optimizer, x, gradient, lr):
    optimizer.param_groups[0]["lr"] = lr
    x.grad = gradient
    optimizer.step()
