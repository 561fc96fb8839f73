"""The random streams are part of the checkpoint format: every release must draw these values.

A failure here means that resumed runs would change course. Mend the code, not the fixture.
"""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from rankone import _C
from spectra import relative_error
from trajectory import make_optimizer

PINNED = json.loads(Path(__file__).with_name("random_streams_v1.json").read_text())


def basis_fingerprint(basis, size, seed, step, index, block, device):
    """Four sums, each of which depends on the whole basis."""
    keys = (seed, step, index, block)
    probes = torch.arange(4 * size, dtype=torch.float64).reshape(size, 4).square().sin().to(device)
    if basis == "hadamard":
        rotated = _C.hadamard(probes, *keys, False)
    else:
        rotated = _C.draw_basis(basis, size, *keys, torch.float64, device).T @ probes
    return (rotated * probes.flip(0, 1)).sum(dim=0)


def rounding_digest(dtype, seed, layout, device, fused):
    """Lion from weights of one, in steps that float32 holds exactly, so only rounding is left."""
    dtype = getattr(torch, dtype)
    shapes = [(3, 19, 37), (2, 19, 4099)]
    weights = [torch.ones(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    lr = torch.finfo(dtype).eps * 11 / 32
    optimizer = make_optimizer(
        "lion", weights, lr=lr, weight_decay=0.0, seed=seed, fused=fused, **layout
    )
    for _ in range(4):
        optimizer.step()
    bits = torch.cat([weight.detach().flatten() for weight in weights]).view(torch.int16)
    return hashlib.sha256(str(bits.tolist()).encode()).hexdigest()[:16]


@pytest.mark.parametrize("pin", PINNED["bases"], ids=lambda pin: str(pin["draw"]))
def test_bases(pin, device):
    expected = torch.tensor(pin["fingerprint"], dtype=torch.float64)
    # Gaussian values pass through the platform's logarithm and cosine.
    tolerance = 1e-10 if pin["draw"]["basis"] == "hadamard" else 1e-4
    assert relative_error(basis_fingerprint(**pin["draw"], device=device), expected) <= tolerance


@pytest.mark.parametrize("pin", PINNED["rounding"], ids=lambda pin: str(pin["run"]))
def test_stochastic_rounding_in_the_kernels(pin, device):
    assert rounding_digest(**pin["run"], device=device, fused=True) == pin["digest"]
