"""Builds a run's optimizer and its learning-rate schedule."""

import functools
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import nn

import rankone
from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import CLASS_NAMES, ONE_WORD, Settings
from rankone.recipes.training.parallel import ALONE, Team

_SHORT_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_BASELINE: dict[str, Any] = {"weight_decay": 0.1, "fused": True}
_BASELINE_FLAGS = ("amsgrad", "capturable", "differentiable", "foreach", "fused", "maximize")


@contextmanager
def refusals(opening: str) -> Iterator[None]:
    """torch's optimizers and ours refuse an option or a weight with errors of many kinds."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(f"{opening}: {first_line(error)}") from error


def build_optimizer(
    settings: Settings, model: nn.Module, total_steps: int, team: Team = ALONE
) -> torch.optim.Optimizer:
    name, options = settings.optimizer, _arguments(settings, total_steps)
    if name.startswith("robn"):
        options.setdefault("seed", settings.seed)
    with refusals(f"{name} refuses this model with {settings.optimizer_options}"):
        if name == "adamw":
            return _adamw(model, **options)
        routed = [{"params": model, "rule": name}] if _names_its_rule(settings) else model
        optimizer: torch.optim.Optimizer = attrgetter(_constructor(settings))(rankone)(
            routed, **team.optimizer_options, **options
        )
    return optimizer


def as_python(settings: Settings, total_steps: int) -> str:
    """A line that builds the same optimizer for `model`."""
    options = _arguments(settings, total_steps)
    if settings.optimizer == "adamw":
        options = options | _BASELINE | options
        start = (
            "torch.optim.AdamW([{'params': [p for p in model.parameters() if p.ndim >= 2]}, "
            "{'params': [p for p in model.parameters() if p.ndim < 2], 'weight_decay': 0}]"
        )
    else:
        routed = "model.parameters()" if _starts_from_adamw(settings) else "model"
        if _names_its_rule(settings):
            routed = f"[{{'params': model, 'rule': {settings.optimizer!r}}}]"
        start = f"rankone.{_constructor(settings)}({routed}"
    return f"optimizer = {start}{''.join(f', {key}={value!r}' for key, value in options.items())})"


def value_of(settings: Settings, argument: str) -> Any:
    """What the optimizer takes for an argument, even if the settings leave it out."""
    name = CLASS_NAMES[settings.optimizer]
    kind = torch.optim.AdamW if name == "AdamW" else getattr(rankone, name)
    baseline = _BASELINE if name.endswith("AdamW") else {}
    default = baseline.get(argument, inspect.signature(kind).parameters[argument].default)
    return settings.optimizer_options.get(argument, default)


@functools.cache
def default_matrix_lr(name: str, lr: float) -> float:
    weight = nn.Parameter(torch.empty(2, 2))
    rule = name.removesuffix("adamw")
    optimizer = getattr(rankone, CLASS_NAMES[name])([{"params": [weight], "rule": rule}], lr=lr)
    return float(optimizer.rates()[rule])


def _names_its_rule(settings: Settings) -> bool:
    """A class in AdamW's place stands for a user's one changed word, which names no rule."""
    optimizer = getattr(rankone, CLASS_NAMES[settings.optimizer])
    return (
        settings.has_no_adamw_part
        and hasattr(optimizer, "from_adamw")
        and not _starts_from_adamw(settings)
    )


def _constructor(settings: Settings) -> str:
    name = settings.optimizer
    if _starts_from_adamw(settings):
        name = CLASS_NAMES[ONE_WORD.get(name, name)]
        return name if name.endswith("AdamW") else f"{name}.from_adamw"
    return CLASS_NAMES[name]


def _starts_from_adamw(settings: Settings) -> bool:
    wanted = settings.optimizer_options.get("from_adamw", False)
    if not isinstance(wanted, bool):
        raise RecipeError(f"from_adamw must be true or false, got {wanted!r}")
    optimizer = getattr(rankone, CLASS_NAMES[settings.optimizer], None)
    if wanted and not hasattr(optimizer, "from_adamw"):
        raise RecipeError(f"{settings.optimizer} has no from_adamw")
    return wanted or settings.optimizer in ONE_WORD.values()


def _arguments(settings: Settings, total_steps: int) -> dict[str, Any]:
    arguments = {"lr": settings.lr, **_keyword_arguments(settings.optimizer_options)}
    arguments.pop("from_adamw", None)
    if _starts_from_adamw(settings):
        arguments.setdefault("weight_decay", _BASELINE["weight_decay"])
    if settings.optimizer == "oam":
        arguments.setdefault("warmup_steps", _warmup_steps(settings, total_steps))
    return arguments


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
    for name, value in options.items():
        if name in _BASELINE_FLAGS and not isinstance(value, bool | None):
            raise TypeError(f"{name} must be true or false")
    # torch reads most options only in a step.
    trial = nn.Parameter(torch.zeros(1, device=next(model.parameters()).device))
    trial.grad = torch.zeros_like(trial)
    torch.optim.AdamW([trial], **_BASELINE | options).step()
    return torch.optim.AdamW([group for group in groups if group["params"]], **_BASELINE | options)


def _keyword_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Turns plain data into arguments: `adamw.lr` nests, and a dtype's name becomes the dtype."""
    arguments: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, list):
            value = tuple(value)
        if key.endswith("_dtype") and isinstance(value, str):
            value = getattr(torch, _SHORT_DTYPES.get(value, value), value)
        if key == "adamw" or any(other.startswith(f"{key}.") for other in options):
            raise RecipeError(f"{key}={value} names no setting; write {key}.lr=1e-3, for example")
        *outer, name = key.split(".")
        place = arguments
        for part in outer:
            place = place.setdefault(part, {})
        place[name] = value
    return arguments
