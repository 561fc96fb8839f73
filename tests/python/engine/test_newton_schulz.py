"""`orthogonalize`, its half-precision forms, and Muon beside `torch.optim.Muon`."""

import functools

import pytest
import torch

import rankone
from rankone.check import reference
from spectra import SINGULAR_VALUES, relative_error, sample
from trajectory import (
    TOLERANCE,
    first_directions,
    follow,
    follow_preset,
    make_weights,
    matrices,
    torch_muon_direction,
)

both_coefficient_sets = pytest.mark.parametrize("coefficients", ["jordan", "polar_express"])


@functools.lru_cache(maxsize=64)
def problem(kind, shape, coefficients):
    matrix = sample(kind, shape).float()
    return matrix, reference.newton_schulz(matrix, ns_coefficients=coefficients)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=["fp32", "fp64"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ns_coefficients": "polar_express", "ns_steps": 7},
        {"ns_coefficients": [(3.4445, -4.775, 2.0315), (1.5, -0.5, 0.0)], "ns_steps": 4},
        {"eps": 100.0},
    ],
    ids=str,
)
def test_orthogonalize_follows_the_equations(options, dtype, device, fused):
    for shape in [(1, 1), (1, 9), (9, 1), (23, 23), (13, 101), (101, 13), (2, 3, 17, 40)]:
        batch = sample("gaussian", shape).to(device, dtype)
        original = batch.clone()
        result = rankone.orthogonalize(batch, ns_dtype=dtype, fused=fused, **options)
        assert (result.shape, result.dtype, result.device) == (batch.shape, dtype, batch.device)
        assert torch.equal(batch, original)
        pairs = (matrices(x, "stack") for x in (batch, result))
        for matrix, actual in zip(*pairs, strict=True):
            expected = reference.newton_schulz(matrix, **options)
            assert relative_error(actual, expected) <= TOLERANCE[dtype]


def test_orthogonalize_converges_to_the_polar_factor(device, fused):
    matrix = sample("slow-decay", (24, 60))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    options = {"ns_coefficients": "polar_express", "ns_steps": 10, "fused": fused}
    assert relative_error(rankone.orthogonalize(matrix.to(device), **options), left @ right) <= 1e-9


@pytest.mark.parametrize("ns_dtype", [None, torch.float32, torch.float16], ids=str)
def test_float64_is_never_narrowed(ns_dtype, device, fused):
    matrix = sample("gaussian", (20, 70))
    result = rankone.orthogonalize(matrix.to(device), ns_dtype=ns_dtype, fused=fused)
    assert relative_error(result, reference.newton_schulz(matrix)) <= 1e-9


def test_each_matrix_of_a_batch_has_its_own_norm(device, fused):
    matrix, expected = problem("gaussian", (20, 70), "jordan")
    batch = torch.stack([scale * matrix for scale in (0, 1e-12, 1, 1e37)]).to(device)
    zero, *results = rankone.orthogonalize(batch, ns_dtype=torch.float32, fused=fused)
    assert torch.equal(zero, torch.zeros_like(zero))
    for result in results:
        assert relative_error(result, expected) <= 1e-3


@both_coefficient_sets
def test_a_full_size_layer_with_a_fast_decaying_spectrum(coefficients, device, fused, quick):
    gradient, expected = problem("fast-decay", (96, 384) if quick else (768, 3072), coefficients)
    (direction,) = first_directions(
        "muon", [gradient.to(device)], momentum=0.0, ns_coefficients=coefficients, fused=fused
    )
    assert relative_error(direction, expected) <= 1e-3


@functools.cache
def half_precision_bound(kind, shape, device):
    gradient, expected = problem(kind, shape, "jordan")
    torch_error = relative_error(torch_muon_direction(gradient.to(device)), expected)
    assert torch_error < float("inf")
    return max(0.15, 1.5 * torch_error)


@both_coefficient_sets
@pytest.mark.parametrize("ns_dtype", [torch.float16, torch.bfloat16, None], ids=str)
@pytest.mark.parametrize("kind", ["gaussian", *SINGULAR_VALUES])
def test_half_precision_is_stable(kind, ns_dtype, coefficients, device, fused, quick):
    shapes = [(48, 192), (150, 37), (64, 64)]
    if ns_dtype is None:  # From this size on, a CPU's own choice may be bfloat16.
        shapes += [(260, 257), (256, 770)]
    # Many CPUs emulate half-precision products, very slowly.
    if device.type != "cpu" and not quick:
        shapes += [(768, 3072), (768, 768)]
    options = {"ns_dtype": ns_dtype, "ns_coefficients": coefficients, "fused": fused}
    for shape in shapes:
        gradient, expected = problem(kind, shape, coefficients)
        gradient = gradient.to(device)
        (stepped,) = first_directions(
            "muon", [gradient], momentum=0.0, adjust_lr_fn="none", **options
        )
        for result in (stepped, rankone.orthogonalize(gradient, **options)):
            assert relative_error(result, expected) <= half_precision_bound(kind, shape, device)
            assert spectral_norm(result) <= 1.25


@both_coefficient_sets
@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (65, 33), (33, 200), (600, 130), (290, 300)])
def test_bfloat16_keeps_two_digits_of_a_flat_spectrum(shape, coefficients, device, fused):
    matrix, expected = problem("gaussian", shape, coefficients)
    batch = torch.stack([matrix, torch.full_like(matrix, torch.nan), 0 * matrix]).to(device)
    result, spoiled, zero = rankone.orthogonalize(
        batch, ns_coefficients=coefficients, ns_dtype=torch.bfloat16, fused=fused
    )
    # A lone singular value of 1 lies where the polynomials are steepest.
    assert relative_error(result, expected) <= (0.05 if min(shape) > 1 else 0.15)
    assert spoiled.isnan().all()
    assert (zero == 0).all()


def spectral_norm(matrix):
    wide = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T).double()
    return torch.linalg.eigvalsh(wide @ wide.T)[-1].sqrt().item()


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("adjust_lr_fn", [None, "match_rms_adamw"])
def test_muon_matches_torch_up_to_its_bf16_error(nesterov, adjust_lr_fn, device, fused):
    shapes = [(48, 16), (16, 48), (13, 101), (64, 40)]
    options = {"lr": 0.02, "nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
    weights = make_weights(shapes, device)
    peer = torch.optim.Muon(weights, **options)
    theirs = follow(peer, weights, lambda index, block: reference.Muon(**options))
    ours = follow_preset("muon", make_weights(shapes, device), fused=fused, **options)
    for mine, other in zip(ours, theirs, strict=True):
        assert other.error() <= 0.1, "the transcription is not torch's Muon"
        difference = (mine.after - mine.before) - (other.after - other.before)
        assert difference.norm() / (other.expected - other.before).norm() <= other.error() + 1e-3
