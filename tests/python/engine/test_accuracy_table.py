"""Every rule, on both paths, against the float64 transcription of the papers."""

import math

import pytest
import torch

import rankone
from optim_cases import routing_optimizers
from rankone.check import reference
from trajectory import (
    DENSE_BASIS_PRESETS,
    NEWTON_SCHULZ_PRESETS,
    PRESETS,
    TOLERANCE,
    assert_within,
    follow,
    follow_preset,
    make_weights,
)

# The repeated shape and its transpose can share a batch.
SHAPES = [(48, 16), (48, 16), (16, 48), (32, 32), (33, 15), (4, 37), (13, 101), (97, 89), (6, 2)]
THIN_SHAPES = [(1, 1), (1, 19), (19, 1), (2, 2)]
PAST_TILE_EDGES = [(131, 517), (400, 401), (1031, 70)]

every_preset = pytest.mark.parametrize("preset", PRESETS)
both_precisions = pytest.mark.parametrize("dtype", TOLERANCE, ids=["fp32", "fp64"])


@every_preset
@both_precisions
@pytest.mark.parametrize("kind", ["gaussian", "low-rank", "fast-decay"])
def test_follows_the_equations(preset, dtype, kind, device, fused):
    weights = make_weights(SHAPES + THIN_SHAPES, device, dtype)
    assert_within(follow_preset(preset, weights, steps=4, kind=kind, fused=fused), TOLERANCE[dtype])


@every_preset
@both_precisions
def test_shapes_past_the_tile_edges(preset, dtype, device, fused):
    # A dense basis costs the cube of the longer side.
    shapes = [(131, 263), (259, 70)] if preset in DENSE_BASIS_PRESETS else PAST_TILE_EDGES
    weights = make_weights(shapes, device, dtype)
    assert_within(follow_preset(preset, weights, steps=2, fused=fused), TOLERANCE[dtype])


@pytest.mark.parametrize("kind", ["low-rank", "fast-decay"])
@pytest.mark.parametrize("coefficients", ["jordan", "polar_express"])
def test_hard_spectra_past_the_tile_edges(kind, coefficients, device, fused):
    weights = make_weights(PAST_TILE_EDGES, device)
    updates = follow_preset(
        "muon", weights, steps=1, kind=kind, ns_coefficients=coefficients, fused=fused
    )
    assert_within(updates, 1e-3)


@pytest.mark.parametrize("preset", [name for name in PRESETS if not name.startswith("robn")])
@both_precisions
@pytest.mark.parametrize("kind", ["constant", "identical-rows"])
def test_degenerate_gradients(preset, dtype, kind, device, fused):
    # Every entry rounds the same way, and Newton-Schulz amplifies what rounding leaves.
    ill_conditioned = preset in NEWTON_SCHULZ_PRESETS and dtype == torch.float32
    weights = make_weights([*SHAPES, (131, 263)], device, dtype)
    updates = follow_preset(preset, weights, kind=kind, fused=fused)
    assert_within(updates, 5e-3 if ill_conditioned else TOLERANCE[dtype])


@pytest.mark.parametrize("basis", ["hadamard", "gaussian", "haar"])
@both_precisions
@pytest.mark.parametrize("kind", ["constant", "identical-rows"])
def test_robn_is_bounded_on_degenerate_gradients(basis, dtype, kind, device, fused):
    # A rotated row may cancel to rounding noise, so only its length, at most 1, is defined.
    stretch = 1.25 if basis == "gaussian" else 1 + 1e-3
    options = {"lr": 1.0, "weight_decay": 0.0, "fused": fused}
    for shape in SHAPES:
        weights = make_weights([shape], device, dtype)
        for update in follow_preset(f"robn-{basis}", weights, kind=kind, **options):
            assert 0 < (update.after - update.before).norm() <= stretch * math.sqrt(max(shape))


SHARED_OPTIONS = [{"nesterov": False}, {"momentum": 0.0}, {"momentum": 0.6}, {"weight_decay": 0.0}]
NEWTON_SCHULZ_OPTIONS = [
    {"ns_coefficients": "polar_express"},
    {"ns_coefficients": "polar_express", "ns_steps": 3},
    {"ns_coefficients": "polar_express", "ns_steps": 9},
    {"ns_coefficients": (1.875, -1.25, 0.375)},
    {"ns_coefficients": [(4.0848, -6.8946, 2.927), (1.5, -0.5, 0.0)]},
    *({"ns_steps": steps} for steps in (1, 2, 4, 6, 7)),
]
SHAPE_FACTORS = [
    {"adjust_lr_fn": name} for name in ("original", "match_rms_adamw", "spectral_unclamped", "none")
]
OAM_OPTIONS = [
    {"warmup_steps": 0},
    {"warmup_steps": 10},
    {"max_grad_norm": None},
    {"max_grad_norm": 22.0},  # Between the gradients' norms, so that only some are clipped.
]
# The large values of eps are near the norms that they guard, so that their place matters.
OPTIONS = {
    "normalizedsgd": [*SHARED_OPTIONS, {"eps": 3.0}],
    "lion": [{"betas": (0.5, 0.7)}, {"betas": (0.95, 0.0)}, {"weight_decay": 0.0}],
    "muon": [*SHARED_OPTIONS, *NEWTON_SCHULZ_OPTIONS, *SHAPE_FACTORS, {"eps": 3.0}],
    "muon-rational": [*SHARED_OPTIONS[:1], *SHAPE_FACTORS[:2]],
    "normuon": [*SHARED_OPTIONS[:1], *SHAPE_FACTORS[:2], {"beta2": 0.0}, {"beta2": 0.6}],
    "snsu": [
        *SHARED_OPTIONS[:1],
        *NEWTON_SCHULZ_OPTIONS[:1],
        *SHAPE_FACTORS,
        *({"blocks": blocks} for blocks in (1, 3, 4, 16)),
        {"eps": 3.0},
    ],
    "robn-hadamard": [*SHARED_OPTIONS, {"seed": 7}, {"eps": 3.0}, {"eps": 3.0, "nesterov": False}],
    "robn-gaussian": [{"seed": 7, "nesterov": False, "eps": 3.0}],
    "robn-haar": [{"seed": 7, "nesterov": False, "eps": 3.0}],
    "oam-attention": [
        *({"attention_momentum": 0.9, **options} for options in OAM_OPTIONS),
        *NEWTON_SCHULZ_OPTIONS[:1],
        {"ns_steps": 5},
    ],
    "oam-adam": [*OAM_OPTIONS, {"bias_correction": True}, {"betas": (0.5, 0.8), "eps": 0.01}],
    "adamw": [{"betas": (0.5, 0.8), "eps": 0.5}, {"weight_decay": 0.0}],
}


@both_precisions
@pytest.mark.parametrize(
    ("preset", "options"),
    [
        pytest.param(preset, options, id=f"{preset}-{options}")
        for preset in PRESETS
        for options in [*OPTIONS[preset], {"maximize": True}, {"cautious_decay": True}]
    ],
)
def test_options(preset, options, dtype, device, fused):
    weights = make_weights([(48, 16), (12, 61), (21, 21)], device, dtype)
    assert_within(follow_preset(preset, weights, fused=fused, **options), TOLERANCE[dtype])


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "oam-attention"])
def test_cautious_decay_that_outweighs_the_step(preset, device, fused):
    weights = make_weights([(48, 16), (12, 61), (70, 131)], device, torch.float64)
    options = {"cautious_decay": True, "weight_decay": 20.0, "fused": fused}
    assert_within(follow_preset(preset, weights, **options), TOLERANCE[torch.float64])


@pytest.mark.parametrize("preset", ["lion", "normalizedsgd", "robn-hadamard", "oam-adam"])
def test_matrices_that_get_launches_of_their_own(preset, device):
    threads = torch.get_num_threads()
    torch.set_num_threads(4)  # With fewer, a CPU cuts them smaller.
    try:
        weights = make_weights([(8, 2**15)] if preset != "robn-hadamard" else [(512, 512)], device)
        assert_within(follow_preset(preset, weights, steps=2, fused=False), 1e-3)
    finally:
        torch.set_num_threads(threads)


@routing_optimizers
@both_precisions
def test_the_adamw_fallback_beside_a_matrix_rule(name, dtype, device, fused):
    matrix, *others = make_weights([(24, 8), (37,), (), (50, 8), (1, 5, 8)], device, dtype)
    matrix.grad = torch.ones_like(matrix)
    adamw = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.3}
    groups = [{"params": [matrix]}, {"params": others, "rule": "adamw"}]
    optimizer = getattr(rankone, name)(groups, lr=0.05, adamw=adamw, fused=fused)
    updates = follow(optimizer, others, lambda index, block: reference.AdamW(**adamw))
    assert_within(updates, TOLERANCE[dtype])
