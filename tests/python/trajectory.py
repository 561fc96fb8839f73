"""Steps a rankone optimizer beside its float64 transcription."""

import functools
from dataclasses import dataclass

import torch

import rankone
from optim_cases import takes
from rankone import _C
from rankone.check import reference
from spectra import gaussian, relative_error, sample

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-9}
LAYOUT_KEYS = ("layout", "transposed", "split")

_OAM = {"attention_lr": 0.05, "warmup_steps": 2}
# name: (optimizer, rule, settings)
PRESETS = {
    "normalizedsgd": ("NormalizedSGD", "normalizedsgd", {"weight_decay": 0.1}),
    "lion": ("Lion", "lion", {"weight_decay": 0.5}),
    "muon": ("Muon", "muon", {}),
    "muon-rational": ("Muon", "muon", {"polar": "rational"}),
    "normuon": ("NorMuon", "normuon", {}),
    "snsu": ("SNSU", "snsu", {}),
    "robn-hadamard": ("ROBN", "robn", {}),
    "robn-gaussian": ("ROBN", "robn", {"basis": "gaussian"}),
    "robn-haar": ("ROBN", "robn", {"basis": "haar"}),
    "oam-attention": ("OAM", "attention", _OAM),
    "oam-adam": ("OAM", "adam", _OAM),
    "adamw": ("Muon", "adamw", {"weight_decay": 0.5}),
}
NEWTON_SCHULZ_PRESETS = ["muon", "normuon", "snsu", "oam-attention"]
DENSE_BASIS_PRESETS = ["robn-gaussian", "robn-haar"]


def matrices(tensor, layout=None, transposed=False, split=None):
    """The (out, in) matrices that a weight stands for: each expert's parts, expert by expert."""
    if layout == "stack":
        stack = tensor.reshape(-1, *tensor.shape[-2:])
    else:
        stack = tensor.reshape(1, len(tensor) if tensor.ndim else 1, -1)
    if transposed:
        stack = stack.mT
    return [part for matrix in stack for part in matrix.split(split or len(matrix))]


def state_dtype(weight):
    return torch.promote_types(weight.dtype, torch.float32)


def make_weights(shapes, device, dtype=torch.float32):
    """Weights of norm 1: decay shows in an update, and hides no error in its direction."""
    values = [gaussian(shape, seed=-1 - index) for index, shape in enumerate(shapes)]
    return [torch.nn.Parameter((x / x.norm()).to(device, dtype)) for x in values]


def set_gradients(weights, step, kind="gaussian", scale=1.0):
    for index, weight in enumerate(weights):
        values = scale * sample(kind, tuple(weight.shape), seed=1000 * step + index)
        if weight.grad is None:
            weight.grad = torch.empty_like(weight)
        weight.grad.copy_(values)


def _settings(preset, options):
    return {"lr": 0.02, "rule": PRESETS[preset][1], **PRESETS[preset][2], **options}


def make_optimizer(preset, weights, **options):
    """One group under the preset's rule, with Newton-Schulz pinned to the state's precision."""
    optimizer = PRESETS[preset][0]
    settings = _settings(preset, options)
    in_group = ("rule", *LAYOUT_KEYS)
    if preset == "adamw":
        in_group += ("lr", "betas", "eps", "weight_decay")
    group = {key: settings.pop(key) for key in in_group if key in settings}
    if takes(optimizer, "ns_dtype"):
        settings.setdefault("ns_dtype", state_dtype(weights[0]))
    return getattr(rankone, optimizer)([{"params": weights, **group}], **settings)


def _drawn_basis(basis, seed, index, block, weight, size, step):
    drawn = _C.draw_basis(basis, size, seed, step, index, block, state_dtype(weight), weight.device)
    return drawn.to("cpu", torch.float64)


def make_rule(preset, weight, index, block, **options):
    """The transcription for one matrix of the weight at `index`."""
    settings = _settings(preset, options)
    rule, seed = settings.pop("rule"), settings.pop("seed", 0)
    for key in (*LAYOUT_KEYS, "fused", "stochastic_rounding", "state_dtype"):
        settings.pop(key, None)
    if not isinstance(rule, str):
        rule = rule[block % len(rule)]
    if rule == "adamw":
        return reference.AdamW(**settings)
    if rule in ("attention", "adam"):
        settings["attention"] = rule == "attention"
    if rule == "robn":
        basis = settings.pop("basis", "hadamard")
        settings["draw"] = functools.partial(_drawn_basis, basis, seed, index, block, weight)
    return getattr(reference, PRESETS[preset][0])(**settings)


@dataclass
class Update:
    """One step of one matrix, in float64."""

    label: str
    before: torch.Tensor
    after: torch.Tensor
    expected: torch.Tensor

    def error(self):
        return relative_error(self.after - self.before, self.expected - self.before)


def compare_step(rule, step, before, gradient, after, dtype, label=""):
    expected = rule.step(before, gradient, step)
    kept = torch.ones_like(before, dtype=torch.bool)
    if isinstance(rule, reference.Lion):  # Rounding decides the sign of an entry this near zero.
        kept = rule.look_ahead.abs() > 4 * torch.finfo(dtype).eps * rule.look_ahead.abs().max()
        assert kept.double().mean() > 0.99
    label = f"{label} {tuple(before.shape)}, step {step}"
    return Update(label, before[kept], after[kept], expected[kept])


def follow(optimizer, weights, rule_for, steps=3, kind="gaussian", scale=1.0, **layout):
    """Yields an Update for each step of each matrix. `rule_for(index, block)` makes its rule.

    A transcription keeps its own state, but starts each step from the optimizer's weight.
    """

    def read(tensor):
        return matrices(tensor.detach().to("cpu", torch.float64, copy=True), **layout)

    rule_for = functools.cache(rule_for)
    for step in range(1, steps + 1):
        set_gradients(weights, step, kind, scale)
        inputs = [(read(weight), read(weight.grad)) for weight in weights]
        optimizer.step()
        for index, weight in enumerate(weights):
            for block, each in enumerate(zip(*inputs[index], read(weight), strict=True)):
                rule, label = rule_for(index, block), f"weight {index}, block {block}"
                yield compare_step(rule, step, *each, state_dtype(weight), label)


def follow_preset(preset, weights, steps=3, kind="gaussian", scale=1.0, **options):
    def rule_for(index, block):
        return make_rule(preset, weights[index], index, block, **options)

    layout = {key: options[key] for key in LAYOUT_KEYS if key in options}
    optimizer = make_optimizer(preset, weights, **options)
    return follow(optimizer, weights, rule_for, steps, kind, scale, **layout)


def assert_within(updates, tolerance):
    errors = {update.label: update.error() for update in updates}
    assert errors
    failures = {label: error for label, error in errors.items() if not error <= tolerance}
    assert not failures, f"relative errors above {tolerance}: {failures}"


def first_directions(preset, gradients, **options):
    """The direction of a first step on each gradient, shape factor included."""
    weights = [torch.nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    make_optimizer(preset, weights, lr=1.0, **options).step()
    return [-weight.detach() for weight in weights]


def torch_muon_direction(gradient):
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient.clone()
    torch.optim.Muon([weight], lr=1.0, momentum=0.0).step()
    return -weight.detach() / reference.shape_factor(None, *gradient.shape)
