"""However a weight is stored, each of its matrices follows the transcription."""

import pytest
import torch

from trajectory import (
    PRESETS,
    TOLERANCE,
    assert_within,
    follow_preset,
    make_optimizer,
    make_weights,
)

LAYOUTS = {
    "convolution": ((10, 3, 3, 2), {}),
    "flatten": ((10, 3, 7), {"layout": "flatten"}),
    "stack": ((3, 10, 21), {"layout": "stack"}),
    "nested-stack": ((2, 2, 18, 5), {"layout": "stack"}),
    "transposed": ((10, 34), {"transposed": True}),
    "transposed-square": ((18, 18), {"transposed": True}),
    "split": ((38, 12), {"split": (20, 12, 6)}),
    "transposed-split": ((12, 38), {"split": (20, 12, 6), "transposed": True}),
    "transposed-heads": ((12, 30), {"split": (6, 6, 6, 4, 4, 4), "transposed": True}),
    "split-stack": ((3, 14, 9), {"layout": "stack", "split": (10, 4)}),
    "everything": ((3, 9, 20), {"layout": "stack", "split": (10, 10), "transposed": True}),
}

every_preset = pytest.mark.parametrize("preset", PRESETS)


@every_preset
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(preset, layout, device, fused):
    shape, keys = LAYOUTS[layout]
    for dtype, tolerance in TOLERANCE.items():
        weights = make_weights([shape, shape], device, dtype)
        assert_within(follow_preset(preset, weights, steps=2, fused=fused, **keys), tolerance)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_rule_for_each_part(transposed, device, fused):
    weights = make_weights([(12, 38) if transposed else (38, 12)], device)
    keys = {"split": (20, 12, 6), "rule": ("attention", "attention", "adam")}
    updates = follow_preset("oam-attention", weights, transposed=transposed, fused=fused, **keys)
    assert_within(updates, 1e-3)


def unaligned(tensor, offset):
    storage = tensor.new_full((tensor.numel() + 16,), 7.0)
    return storage, storage[offset : offset + tensor.numel()].view_as(tensor).copy_(tensor)


def strided(tensor, offset):
    storage = tensor.new_full((tensor.shape[1], 2 * tensor.shape[0] + offset), 7.0)
    return storage, storage[:, offset::2].T.copy_(tensor)


def assert_rounded(updates, dtype, ulps):
    """Each entry is within `ulps` spacings of the exact result, beside the fp32 tolerance."""
    info = torch.finfo(dtype)
    for update in updates:
        spacing = info.eps * update.expected.abs().clamp(min=info.tiny).log2().floor().exp2()
        excess = ((update.after - update.expected).abs() - ulps * spacing).clamp(min=0)
        assert excess.norm() <= 1e-3 * (update.expected - update.before).norm(), update.label


@every_preset
@pytest.mark.parametrize("view", [unaligned, strided])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_views_into_larger_buffers(preset, view, dtype, device, fused):
    storages, weights = [], []
    originals = make_weights([(32, 64), (37, 11), (64, 32)], device, dtype)
    for original, offsets in zip(originals, [(1, 1), (3, 2), (0, 5)], strict=True):
        storage, values = view(original.detach(), offsets[0])
        weight = torch.nn.Parameter(values)
        weight.grad = view(torch.zeros_like(original), offsets[1])[1]
        storages.append(storage)
        weights.append(weight)
    assert_rounded(follow_preset(preset, weights, steps=2, fused=fused), dtype, ulps=1)
    for storage, weight in zip(storages, weights, strict=True):
        assert (storage == 7).sum() == storage.numel() - weight.numel()


half_dtypes = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"]
)


@every_preset
@half_dtypes
@pytest.mark.parametrize("stochastic", [False, True], ids=["nearest", "stochastic"])
def test_half_weights_are_rounded_once(preset, dtype, stochastic, device, fused):
    weights = make_weights([(48, 16), (13, 101), (33, 33), (1, 19)], device, dtype)
    updates = follow_preset(preset, weights, stochastic_rounding=stochastic, fused=fused)
    assert_rounded(updates, dtype, ulps=1 if stochastic else 0.5)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1, 0x7FC00000, 0x7F800000], ids=hex)
@half_dtypes
def test_rounding_keeps_every_kind_of_nan_and_infinity(bits, dtype, device, fused):
    weight = torch.nn.Parameter(torch.ones(16, 64, device=device, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    optimizer = make_optimizer("lion", [weight], weight_decay=0.0, fused=fused)
    optimizer.step()
    odd = torch.tensor(bits, dtype=torch.int32).view(torch.float32)
    (optimizer.state[weight]["exp_avg"] if odd.isnan() else weight.data).copy_(odd)
    optimizer.step()
    assert not weight.isfinite().any()


@pytest.mark.parametrize("preset", ["normalizedsgd", "lion", "muon", "robn-hadamard", "adamw"])
@half_dtypes
def test_steps_below_the_spacing_survive_on_average(preset, dtype, device, fused):
    weight = torch.nn.Parameter(torch.full((128, 256), 1.5, device=device, dtype=dtype))
    typical_entry = 1 if preset in ("lion", "adamw") else 1 / 16
    lr = 0.1 * torch.finfo(dtype).eps / typical_entry
    for update in follow_preset(preset, [weight], lr=lr, weight_decay=0.0, fused=fused):
        taken, exact = update.after - update.before, update.expected - update.before
        # The rounding noise in this ratio has a standard deviation near 0.02.
        assert (taken @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.1)
