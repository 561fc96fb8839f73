"""What is checked: each optimizer, with settings under which every term of its equations shows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import rankone

Shape = tuple[int, int]

# Past the kernels' tiles, and past the side from which some CPUs narrow their products.
_LARGE = ((264, 410), (264, 410))
# A language model's size, for which an accelerator's library picks other kernels.
_HUGE = ((2048, 2100),)
_ADAMW = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}
_ROLES = {
    "embedding": {"lr": 0.3, "betas": (0.5, 0.7)},
    "head": {"weight_decay": 0.0},
    "vector": {"lr": 0.02},
}
_SHARED = {"lr": 0.25, "weight_decay": 0.3}
_NESTEROV = {**_SHARED, "momentum": 0.8, "adamw": _ADAMW}
_MUON = {**_NESTEROV, "ns_steps": 5}
_ROBN = {**_NESTEROV, "eps": 1e-2, "basis": "hadamard", "seed": 3}
# Rounder betas cancel some bfloat16 gradients exactly, which leaves the sign to rounding.
_LION = {**_SHARED, "betas": (0.713, 0.907)}
_OAM = {**_SHARED, **_ADAMW, "attention_lr": 0.25, "ns_steps": 3}
ATTENTION_HEADS = 4


class RowNorms(rankone.potentials.Potential):
    """A potential in Python, as a user would write it."""

    def subgradient(self, m: Tensor, **_: Any) -> Tensor:
        return nn.functional.normalize(m, dim=-1)

    def directions(self, batch: Tensor, **_: Any) -> Tensor:
        return self.subgradient(batch)


@dataclass(frozen=True)
class Case:
    label: str
    optimizer: str
    settings: Mapping[str, Any]
    large: tuple[Shape, ...] = _LARGE

    @property
    def iterates(self) -> bool:
        """Whether it runs Newton–Schulz, whose default precision depends on the device."""
        return "ns_steps" in self.settings

    def build(self, model: nn.Module, **settings: Any) -> torch.optim.Optimizer:
        constructor: Callable[..., torch.optim.Optimizer] = getattr(rankone, self.optimizer)
        return constructor(model, **{**self.settings, **settings})

    def with_settings(self, label: str, **settings: Any) -> "Case":
        label = f"{self.optimizer}, {label}"
        return replace(self, label=label, settings={**self.settings, **settings}, large=())


def cases_for(device: torch.device) -> list[Case]:
    def case(optimizer: str, settings: Mapping[str, Any]) -> Case:
        return Case(optimizer, optimizer, settings)

    muon, robn = case("Muon", _MUON), case("ROBN", _ROBN)
    sgd = case("NormalizedSGD", _NESTEROV)
    lion = case("Lion", _LION)
    normuon = case("NorMuon", {**_MUON, "beta2": 0.7})
    cases = [
        sgd,
        sgd.with_settings("bfloat16 state", state_dtype=torch.bfloat16),
        sgd.with_settings("int8 state", state_dtype=torch.int8),
        sgd.with_settings("rates by role", adamw=_ADAMW | _ROLES),
        lion,
        lion.with_settings("cautious decay", cautious_decay=True),
        muon,
        replace(muon.with_settings("rational", polar="rational"), large=_LARGE),
        muon.with_settings("cautious decay", cautious_decay=True),
        muon.with_settings("split qkv", split_attention="qkv"),
        normuon,
        normuon.with_settings("split heads", split_attention="heads"),
        case("SNSU", {**_MUON, "blocks": 2}),
        robn,
        robn.with_settings("gaussian basis", basis="gaussian"),
        robn.with_settings("haar basis", basis="haar"),
        case("OAM", {**_OAM, "warmup_steps": 2, "max_grad_norm": 2.0}),
        case("LionK", {**_LION, "potential": RowNorms(), "adamw": _ADAMW}),
    ]
    if device.type != "cpu":
        cases.append(replace(muon, label="Muon, side 2048", large=_HUGE))
    return cases


class Model(nn.Module):
    """One weight of each kind, with odd sides among them. It is never called."""

    def __init__(self, large: tuple[Shape, ...]) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(257, 64)
        self.attention = nn.MultiheadAttention(64, num_heads=ATTENTION_HEADS)
        shapes = [(176, 96), (96, 176), (37, 11), *large]
        # In blocks, since a lone layer whose outputs fit no other is routed as a head.
        self.layers = nn.ModuleList(
            nn.ModuleDict({"mlp": nn.Linear(columns, rows, False)}) for rows, columns in shapes
        )
        self.convolution = nn.Conv2d(5, 14, 3)
        self.norm = nn.LayerNorm(67)
        self.lm_head = nn.Linear(67, 257, bias=False)


def role_of(name: str, weight: Tensor) -> str | None:
    """Why one of the model's weights gets AdamW, or None for a hidden matrix."""
    named = {"embed_tokens.weight": "embedding", "lm_head.weight": "head"}
    return "vector" if weight.ndim < 2 else named.get(name)
