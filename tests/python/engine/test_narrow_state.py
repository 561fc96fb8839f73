"""Momentum in bfloat16 and int8: each step is exact, and only what it keeps is rounded."""

import copy

import pytest
import torch
from torch import nn

import rankone
from optim_cases import every_optimizer, kept, takes
from spectra import gaussian, relative_error
from trajectory import (
    PRESETS,
    assert_within,
    compare_step,
    make_optimizer,
    make_rule,
    make_weights,
    matrices,
    set_gradients,
)

narrow_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=["bf16", "int8"])
CASES = {
    "plain": ([(24, 128), (128, 24), (37, 11), (5, 4099), (1, 1)], {}),
    "transposed-split": ([(12, 200)], {"split": (120, 80), "transposed": True}),
    "split-stack": ([(3, 14, 9)], {"layout": "stack", "split": (10, 4)}),
}


def momentum_name(state):
    return "momentum_buffer" if "momentum_buffer" in state else "exp_avg"


def momentum_and_spacing(state):
    """In float64: the values, and how far apart their neighbours are."""
    name = momentum_name(state)
    stored = state[name].to("cpu", torch.float64)
    if state[name].dtype == torch.bfloat16:
        return stored, stored.abs() * 2**-7
    scales = state[f"{name}_scale"].to("cpu", torch.float64).flatten()
    scales = scales.repeat_interleave(stored.numel() // len(scales)).view_as(stored)
    if "exp_avg_sq" in state:
        scales = scales * state["exp_avg_sq"].to(stored).sqrt()
    return stored * scales, scales


@narrow_dtypes
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "preset", [name for name in PRESETS if name[5:] not in ("gaussian", "haar")]
)
def test_follows_the_equations_from_its_rounded_momentum(preset, case, dtype, device, fused):
    shapes, layout = CASES[case]
    if preset == "robn-hadamard":  # The transcription stores its basis.
        shapes = shapes[:3]
    options = {"attention_momentum": 0.9} if preset == "oam-attention" else {}
    weights = make_weights(shapes, device)
    optimizer = make_optimizer(preset, weights, state_dtype=dtype, fused=fused, **layout, **options)
    summed = 1 / (1 - 0.95) if preset == "robn-hadamard" else 1  # The paper keeps a sum.

    def read(tensor):
        return matrices(tensor.detach().to("cpu", torch.float64, copy=True), **layout)

    rules, updates = {}, []
    for step in (1, 2, 3):
        set_gradients(weights, step)
        before = [(read(weight), read(weight.grad)) for weight in weights]
        optimizer.step()
        for index, weight in enumerate(weights):
            state = optimizer.state[weight]
            assert state[momentum_name(state)].dtype == dtype
            kept = map(read, momentum_and_spacing(state))
            for block, each in enumerate(zip(*before[index], read(weight), *kept, strict=True)):
                *values, momentum, spacing = each
                rule = rules.setdefault(
                    (index, block), make_rule(preset, weight, index, block, **options)
                )
                updates.append(compare_step(rule, step, *values, torch.float32, f"{index} {block}"))
                slack = 1e-5 * momentum.abs().max()
                assert ((momentum - rule.m / summed).abs() <= spacing + slack).all()
                rule.m = momentum * summed
    assert_within(updates, 1e-3)


@narrow_dtypes
def test_a_gradient_too_small_to_move_the_momentum_still_moves_its_mean(
    dtype, device, fused, quick
):
    weight = nn.Parameter(torch.zeros(32, 128, device=device))
    optimizer = rankone.Lion([weight], betas=(0.0, 0.0), state_dtype=dtype, fused=fused)
    # The first of every 64 entries stays at 1, and so fixes int8's scale.
    start = torch.full_like(weight, 0.25)
    start[:, ::64] = 1
    weight.grad = start
    optimizer.step()
    # A step moves the rest by 5e-5, which is 1/40 of bfloat16's spacing and 1/160 of int8's.
    beta, steps = 1 - 1e-4, 500 if quick else 10_000
    optimizer.param_groups[0]["betas"] = (0.0, beta)
    weight.grad = start.clamp(min=0.75)
    for _ in range(steps):
        optimizer.step()
    momentum, _ = momentum_and_spacing(optimizer.state[weight])
    # The mean of 4,032 random walks has a standard deviation under 1e-3.
    expected = 0.75 - 0.5 * beta**steps
    assert momentum[start.cpu() < 1].mean().item() == pytest.approx(expected, abs=4e-3)


@pytest.mark.parametrize(
    "shape",
    [(768, 768), (4096, 16), (16, 4096), (97, 89), (64, 3, 7, 7), (50257, 3), (1000,)],
    ids=str,
)
@every_optimizer
@pytest.mark.filterwarnings("ignore:.*found no")
def test_int8_takes_at_most_a_tenth_more_than_a_byte(name, shape):
    weight = nn.Parameter(torch.zeros(shape))
    weight.grad = torch.ones(shape)
    steps = {"ns_steps": 0} if takes(name, "ns_steps") else {}
    optimizer = getattr(rankone, name)([weight], state_dtype=torch.int8, **steps)
    optimizer.step()
    state, wide = kept(optimizer.state[weight]), {"step", "exp_avg_sq", "row_mean_square"}
    size = sum(state[key].untyped_storage().nbytes() for key in state.keys() - wide)
    assert weight.numel() <= size <= 1.1 * weight.numel()


@narrow_dtypes
@pytest.mark.parametrize("preset", ["lion", "normuon", "adamw"])
def test_an_overflow_leaves_no_trace_and_a_nan_stays(preset, dtype, device, fused):
    weights = make_weights([(24, 128)], device)
    optimizer = make_optimizer(preset, weights, state_dtype=dtype, fused=fused)
    set_gradients(weights, 0)
    optimizer.step()
    before = copy.deepcopy((weights[0].detach(), optimizer.state[weights[0]]))
    weights[0].grad[3, 5] = torch.nan
    optimizer.found_inf = torch.ones((), device=device)
    optimizer.step()
    state = optimizer.state[weights[0]]
    torch.testing.assert_close((weights[0].detach(), state), before, rtol=0, atol=0)
    optimizer.found_inf.zero_()
    optimizer.step()
    assert momentum_and_spacing(state)[0][3, 5].isnan()


@narrow_dtypes
def test_adam_is_steady_beside_far_larger_gradients(dtype, device, fused):
    scales = torch.tensor([1.0, 1e-4, 1e-25, 0.0]).repeat(16)

    def moved(**options):
        weight = nn.Parameter(torch.zeros(32, 64, device=device))
        optimizer = make_optimizer("adamw", [weight], fused=fused, **options)
        for step in range(50):
            weight.grad = (gaussian(weight.shape, step) * scales).to(weight)
            optimizer.step()
            if step == 25:  # Into float32 and back.
                plain = make_optimizer("adamw", [weight], fused=fused)
                plain.load_state_dict(optimizer.state_dict())
                optimizer.load_state_dict(plain.state_dict())
        return weight

    assert relative_error(moved(state_dtype=dtype), moved()) <= 0.03


@narrow_dtypes
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_gradients_scale_does_not_matter(dtype, scale, device, fused):
    weight = nn.Parameter(torch.zeros(8, 128, device=device))
    weight.grad = (scale * gaussian(weight.shape, seed=0)).to(weight)
    optimizer = rankone.Lion([weight], betas=(0.5, 0.5), state_dtype=dtype, fused=fused)
    optimizer.step()
    assert relative_error(momentum_and_spacing(optimizer.state[weight])[0], weight.grad / 2) <= 0.02
