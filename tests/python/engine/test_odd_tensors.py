"""Tensors with odd strides, shared or missing memory, and calls that are being traced."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile

import rankone
from optim_cases import kept
from spectra import gaussian, relative_error
from trajectory import assert_within, follow_preset, make_optimizer, make_weights, set_gradients

PRESETS = ["lion", "normalizedsgd", "muon", "normuon", "snsu", "robn-hadamard", "oam-adam"]
some_presets = pytest.mark.parametrize("preset", PRESETS)


def random_view(draw, pool, shape):
    """Anywhere in the pool: dense in any order, with gaps, or with any strides at all."""
    strides, stride = [0] * len(shape), draw.choice([1, 1, 1, 2])
    for dim in draw.sample(range(len(shape)), len(shape)):
        strides[dim] = stride
        stride *= shape[dim] + draw.choice([0, 0, 0, 1])
    if draw.random() < 0.05:
        strides = [draw.randrange(12) for _ in shape]
    return pool.as_strided(shape, strides, draw.randrange(pool.numel() // 2))


def step_in_one_pool(preset, seed, device, fused):
    """The pool, in which weights, gradients and state may all overlap, before and after a step."""
    draw = random.Random(seed)
    pool = gaussian((draw.choice([2_000, 20_000]),), seed).abs().to(device)
    shapes = [draw.choice([(4, 6), (6, 4), (1, 7), (4, 2, 2, 3)]) for _ in range(3)]
    weights = [nn.Parameter(torch.zeros(shape).to(pool)) for shape in shapes]
    optimizer = make_optimizer(preset, weights, fused=fused)
    set_gradients(weights, 0)
    optimizer.step()
    for weight in weights:
        weight.data = random_view(draw, pool, weight.shape)
        weight.grad = random_view(draw, pool, weight.shape)
        state = optimizer.state[weight]
        for name in sorted(kept(state).keys() - {"step"}):
            if draw.random() < 0.5:
                state[name] = random_view(draw, pool, state[name].shape)
    before = pool.clone()
    try:
        optimizer.step()
    except ValueError as error:
        assert pool.equal(before)
        return str(error)
    return pool - before


@pytest.mark.large
@some_presets
def test_a_step_equals_the_portable_one_or_refuses(preset, device):
    refusals = 0
    for seed in range(60):
        expected, actual = (
            step_in_one_pool(preset, seed, device, fused) for fused in (False, True)
        )
        if isinstance(expected, str):
            assert actual == expected
            assert "shares its memory" in actual or "must own its elements" in actual
            refusals += 1
        else:
            assert relative_error(actual, expected) <= 1e-9, seed
    assert 0 < refusals < 30


@some_presets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_both_updates_land_on_weights_that_share_memory(preset, dtype, device, fused):
    def train(at_once):
        (first,) = make_weights([(16, 24)], device, dtype)
        weights = [first, nn.Parameter(first.data)]
        optimizer = make_optimizer(preset, weights, fused=fused)
        set_gradients(weights, 0)
        gradients = [weight.grad for weight in weights]
        for stepped in [(0, 1)] if at_once else [(0,), (1,)]:
            for index, weight in enumerate(weights):
                weight.grad = gradients[index] if index in stepped else None
            optimizer.step()
        return first

    assert train(at_once=True).equal(train(at_once=False))


@some_presets
@pytest.mark.parametrize("stands_for", ["itself", "zeros"])
def test_a_gradient_without_memory_of_its_own(preset, stands_for, device, fused):
    (odd,), (plain,) = (make_weights([(6, 4)], device) for _ in range(2))
    if stands_for == "itself":
        odd.grad, plain.grad = odd.data, plain.detach().clone()
    else:
        odd.grad = torch._efficientzerotensor(odd.shape, device=device)
        plain.grad = torch.zeros_like(plain)
    for weight in (odd, plain):
        make_optimizer(preset, [weight], fused=fused).step()
    assert odd.equal(plain)


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize(
    "which", ["", "the gradient of ", "the momentum of ", "the step count of "]
)
def test_freed_or_shrunk_storage_is_named(which, size, device, fused):
    weight = nn.Parameter(torch.ones(6, 4, device=device))
    optimizer = rankone.Muon([("w", weight)], fused=fused)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    state = optimizer.state[weight]
    tensors = {"": weight, "gradient": weight.grad, "momentum": state["momentum_buffer"]}
    tensor = (tensors | {"step": state["step"]})[which and which.split()[1]]
    tensor.untyped_storage().resize_(min(size, tensor.nbytes // 2))
    try:
        with pytest.raises(ValueError, match=f"^{which}w needs .* freed or shrunk"):
            optimizer.step()
    finally:  # Printing it would crash.
        tensor.untyped_storage().resize_(tensor.nbytes)


def test_split_sizes_whose_sum_wraps_around_are_refused():
    group = {"params": [nn.Parameter(torch.ones(6, 4))], "split": (2**62,) * 4 + (6,)}
    with pytest.raises(ValueError, match="split"):
        rankone.Muon([group])


def traced_by_jit(function, example):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, example)


TRACERS = {
    "jit.trace": traced_by_jit,
    "make_fx": lambda function, example: make_fx(function)(example),
    "make_fx, fake": lambda function, example: make_fx(function, tracing_mode="fake")(example),
    "functionalize": lambda function, example: torch.func.functionalize(function),
}
TRACED = {
    "orthogonalize": lambda m: rankone.orthogonalize(m, ns_dtype=torch.float32),
    "RowNorm": lambda m: rankone.potentials.RowNorm().direction(m),
}


@pytest.mark.parametrize("shape", [(64, 64), (70, 200)], ids=str)
@pytest.mark.parametrize("function", TRACED)
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_computes_the_same_on_other_input(tracer, function, shape, device):
    example, other = (gaussian(shape, seed).to(device, torch.float32) for seed in range(2))
    traced = TRACERS[tracer](TRACED[function], example)
    assert relative_error(traced(other), TRACED[function](other)) <= 1e-4


def test_fake_tensors_give_the_shape():
    with FakeTensorMode():
        result = rankone.orthogonalize(torch.empty(2, 70, 200, dtype=torch.bfloat16))
    assert (result.shape, result.dtype) == ((2, 70, 200), torch.bfloat16)


def operators_of(function):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        function()
    return {event.name for event in trace.events()}


def test_fused_false_keeps_a_potential_off_the_kernels():
    weights = make_weights([(64, 64)], "cpu")
    set_gradients(weights, 0)
    optimizer = rankone.LionK(weights, rankone.potentials.Nuclear(), fused=False)
    assert "aten::baddbmm" in operators_of(optimizer.step)


def channels_last(device):
    (weight,) = make_weights([(12, 5, 3, 2)], device)
    return nn.Parameter(weight.detach().contiguous(memory_format=torch.channels_last))


@some_presets
def test_channels_last_weights_follow_the_equations(preset, device, fused):
    assert_within(follow_preset(preset, [channels_last(device)], fused=fused), 1e-3)


@pytest.mark.parametrize("preset", ["lion", "normalizedsgd", "adamw"])
def test_channels_last_weights_are_not_copied(preset):
    weights = [channels_last("cpu")]
    optimizer = make_optimizer(preset, weights)
    set_gradients(weights, 0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert "aten::copy_" not in operators_of(optimizer.step)
