"""Who takes each step. Every peer is set to the same update, as far as its arguments allow."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rankone._tools.devices import why_no_kernels
from rankone.check import reference

from . import plain
from .plain import LION_BETAS, LR, MOMENTUM, NORMUON_BETA, WEIGHT_DECAY, Plain
from .workloads import STEPS, Model, attention_parts

Factory = Callable[[list[Tensor]], Optimizer]
Groups = Callable[[list[Tensor]], list[dict[str, Any]]]

OURS = "rankone"
PORTABLE = "rankone-portable"
RATIONAL = "rankone-rational"
CONTIGUOUS = "rankone-contiguous"  # On contiguous copies of channels_last weights.
PLAIN = "plain-fp32"
FUSED_ADAMW = "torch-fused"
FOREACH_ADAMW = "torch-foreach"

_SHARED: dict[str, Any] = {"lr": LR, "weight_decay": WEIGHT_DECAY}
_NESTEROV: dict[str, Any] = {"momentum": MOMENTUM, "nesterov": True}
_LION: dict[str, Any] = {"betas": LION_BETAS}
_HEAVYBALL_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


@dataclass(frozen=True)
class Contender:
    step: str
    name: str
    make: Factory
    reference: Factory  # What its result must agree with.
    package: str | None = None  # A peer's; None for rankone and the plain equations.
    compiles: bool = False  # Its first step on new shapes goes through torch.compile.
    note: str = ""
    suits: Callable[[Model], bool] = lambda model: True
    is_option: bool = False  # One of rankone's options, which is timed only when asked for.


def _one_group(**keys: Any) -> Groups:
    return lambda weights: [{"params": weights, **keys}]


def _factory(path: str, groups: Groups | None = None, **settings: Any) -> Factory:
    def make(weights: list[Tensor]) -> Optimizer:
        module, _, name = path.rpartition(".")
        constructor: Callable[..., Optimizer] = getattr(importlib.import_module(module), name)
        return constructor((groups or _one_group())(weights), **_SHARED, **settings)

    return make


def _plain(direction: Callable[[Tensor], Tensor], **settings: Any) -> Callable[..., Optimizer]:
    return partial(Plain, direction=direction, **settings)


_EQUATIONS: dict[str, Callable[..., Optimizer]] = {
    "muon": _plain(plain.newton_schulz, shaped=True),
    "snsu": _plain(plain.split_newton_schulz, shaped=True),
    "normuon": plain.PlainNorMuon,
    "robn": _plain(plain.hadamard_basis_step),
    "robn-gaussian": _plain(plain.gaussian_basis_step),
    "lion": _plain(Tensor.sign_, **_LION),
    "normalizedsgd": _plain(plain.normalize),
    "adamw": _factory("torch.optim.AdamW", foreach=False),
}
_OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "muon": ("Muon", _NESTEROV),
    "snsu": ("SNSU", _NESTEROV),
    "normuon": ("NorMuon", {**_NESTEROV, "beta2": NORMUON_BETA}),
    "robn": ("ROBN", {**_NESTEROV, "basis": "hadamard"}),
    "robn-gaussian": ("ROBN", {**_NESTEROV, "basis": "gaussian"}),
    "lion": ("Lion", _LION),
    "normalizedsgd": ("NormalizedSGD", _NESTEROV),
    "adamw": ("Muon", {"groups": _one_group(rule="adamw", **_SHARED)}),
}


def ours(step: str, ns_dtype: str | None = None, **options: Any) -> Factory:
    optimizer, settings = _OURS[step]
    if ns_dtype and STEPS[step].half_precision:
        options["ns_dtype"] = getattr(torch, ns_dtype)
    return _factory(f"rankone.{optimizer}", **settings, **options)


def _split_muon(split: str, ns_dtype: str | None, fused: bool | None) -> Contender:
    """The groups that `split_attention` makes of a model's fused projections."""

    def group_of(weight: Tensor) -> dict[str, Any]:
        parts = attention_parts(weight.shape, split)
        whole = [weight.shape[1]] * len(parts)
        return {"params": [weight], **({"split": parts, "split_of": whole} if parts else {})}

    muon = ours("muon", ns_dtype, fused=fused, groups=lambda weights: list(map(group_of, weights)))
    return Contender(
        "muon",
        f"{OURS}-{split}",
        muon,
        _plain(partial(plain.attention_newton_schulz, split=split)),
        suits=lambda model: any(attention_parts(shape, split) for shape in model.layer),
        is_option=True,
    )


def _options(step: str, ns_dtype: str | None, fused: bool | None) -> list[Contender]:
    def option(name: str, equations: Factory, note: str = "", **options: Any) -> Contender:
        make = ours(step, **{"ns_dtype": ns_dtype, "fused": fused, **options})
        return Contender(step, f"{OURS}-{name}", make, equations, note=note, is_option=True)

    if step not in ("muon", "lion"):
        return []
    equations = _EQUATIONS[step]
    found = [
        option("cautious", partial(equations, cautious=True), cautious_decay=True),
        option("bfloat16-state", equations, state_dtype=torch.bfloat16),
        option("int8-state", equations, state_dtype=torch.int8),
    ]
    if step == "muon":
        found += [_split_muon(split, ns_dtype, fused) for split in ("qkv", "heads")]
        rational = partial(
            option,
            equations=_plain(lambda n: reference.rational(n).to(n), shaped=True),
            note="another approximation of Muon's direction, checked against its own equations; "
            "the limit is Newton-Schulz's",
            polar="rational",
            ns_dtype=None if ns_dtype in ("float16", "bfloat16") else ns_dtype,  # It has neither.
        )
        found += [rational("rational"), rational("rational-portable", fused=False)]
    return found


def _peer(step: str, name: str, path: str, /, **settings: Any) -> Contender:
    package = path.partition(".")[0]
    return Contender(step, name, _factory(path, **settings), _EQUATIONS[step], package)


def _muon_peers() -> list[Contender]:
    muon = partial(_peer, "muon", **_NESTEROV)
    groups = _one_group(use_muon=True)
    heavyball = Contender(
        "muon",
        "heavyball",
        _factory("heavyball.Muon", betas=(MOMENTUM, 0.99), nesterov=True, heavyball_momentum=True),
        _plain(partial(plain.newton_schulz, coefficients=_HEAVYBALL_COEFFICIENTS), shaped=True),
        package="heavyball",
        compiles=True,
        note="its five steps have their own fixed coefficients, and it is checked against those",
    )
    return [
        muon("torch", "torch.optim.Muon"),
        muon("timm", "timm.optim.Muon", ns_coefficients="original", adjust_lr_fn="original"),
        muon("pytorch-optimizer", "pytorch_optimizer.Muon", groups=groups),
        muon(
            "pytorch-optimizer-gram",
            "pytorch_optimizer.Muon",
            groups=groups,
            ns_method="gram_newton_schulz",
        ),
        heavyball,
    ]


def _lion_peers(device: torch.device) -> list[Contender]:
    lion = partial(_peer, "lion", **_LION)
    peers = [
        lion("lion-pytorch", "lion_pytorch.Lion"),
        lion("lion-pytorch-foreach", "lion_pytorch.foreach.Lion"),
        lion("timm", "timm.optim.Lion"),
        lion("pytorch-optimizer", "pytorch_optimizer.Lion"),
    ]
    if device.type == "cuda":
        peers.append(lion("lion-pytorch-triton", "lion_pytorch.Lion", use_triton=True))
    return peers


def contenders(step: str, device: torch.device, ns_dtype: str | None) -> list[Contender]:
    """Ours first."""
    equations = _EQUATIONS[step]
    # On CUDA our kernels must be asked for.
    fused = True if device.type == "cuda" and not why_no_kernels(device) else None
    default = Contender(step, OURS, ours(step, ns_dtype, fused=fused), equations)
    found = [default, Contender(step, PORTABLE, ours(step, ns_dtype, fused=False), equations)]
    if step == "adamw":
        found.append(_peer(step, FUSED_ADAMW, "torch.optim.AdamW", fused=True))
        found.append(_peer(step, FOREACH_ADAMW, "torch.optim.AdamW", foreach=True))
    else:
        found.append(Contender(step, PLAIN, equations, equations))
    if step == "muon":
        found += _muon_peers()
    if step == "lion":
        found += _lion_peers(device)
    contiguous = replace(default, name=CONTIGUOUS, suits=lambda model: model.channels_last)
    return [*found, contiguous, *_options(step, ns_dtype, fused)]
