"""Builds a run's optimizer and its learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

import rankone
from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import Settings
from rankone.recipes.tasks import Task
from rankone.recipes.training.parallel import ALONE, Team

CLASS_NAMES = {
    "adamw": "AdamW",
    "normalizedsgd": "NormalizedSGD",
    "lion": "Lion",
    "muon": "Muon",
    "snsu": "SNSU",
    "robn": "ROBN",
    "oam": "OAM",
}
_BASELINE_WEIGHT_DECAY = 0.1
_BASELINE_FLAGS = ("amsgrad", "capturable", "differentiable", "foreach", "fused", "maximize")


def build_optimizer(
    settings: Settings, task: Task, model: nn.Module, total_steps: int, team: Team = ALONE
) -> torch.optim.Optimizer:
    name = settings.optimizer
    options = _keyword_arguments(settings.optimizer_options)
    if name == "robn":
        options.setdefault("seed", settings.seed)
    if name == "oam":
        options.setdefault("warmup_steps", _warmup_steps(settings, total_steps))
    try:
        if name == "adamw":
            return _adamw(model, lr=settings.lr, **options)
        optimizer: torch.optim.Optimizer = getattr(rankone, CLASS_NAMES[name])(
            task.routed(model), lr=settings.lr, **team.optimizer_options, **options
        )
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(
            f"{name} refuses {settings.optimizer_options}: {first_line(error)}"
        ) from error
    return optimizer


def lr_factor(settings: Settings, step: int, total_steps: int) -> float:
    """What multiplies every learning rate at `step`, counted from 1."""
    warmup = _warmup_steps(settings, total_steps)
    if step <= warmup:
        # OAM warms up by itself.
        return 1.0 if settings.optimizer == "oam" else step / warmup
    done = (step - warmup - 1) / (total_steps - warmup)
    factors = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return factors[settings.schedule]


def _warmup_steps(settings: Settings, total_steps: int) -> int:
    return round(settings.warmup * total_steps)


def _adamw(model: nn.Module, **options: Any) -> torch.optim.AdamW:
    """The baseline: torch's fastest AdamW, which like ours decays no norms or biases."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in model.parameters() if weight.ndim >= 2]},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0},
    ]
    defaults: dict[str, Any] = {"weight_decay": _BASELINE_WEIGHT_DECAY, "fused": True}
    for name, value in options.items():
        if name in _BASELINE_FLAGS and not isinstance(value, bool | None):
            raise TypeError(f"{name} must be true or false")
    # torch reads most options only in a step.
    trial = nn.Parameter(torch.zeros(1, device=next(model.parameters()).device))
    trial.grad = torch.zeros_like(trial)
    torch.optim.AdamW([trial], **defaults | options).step()
    return torch.optim.AdamW([group for group in groups if group["params"]], **defaults | options)


def _keyword_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Turns plain data into arguments: `adamw.lr` nests, and a dtype's name becomes the dtype."""
    arguments: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, list):
            value = tuple(value)
        if key == "ns_dtype" and isinstance(value, str):
            short = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
            value = getattr(torch, short.get(value, value), value)
        if key == "adamw":
            raise RecipeError(f"adamw={value} names no setting; write adamw.lr=1e-3, for example")
        if key.startswith("adamw."):
            arguments.setdefault("adamw", {})[key.removeprefix("adamw.")] = value
        else:
            arguments[key] = value
    return arguments
