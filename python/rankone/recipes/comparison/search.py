"""Looks for an optimizer's best settings, one at a time, within a budget of runs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rankone.recipes.common.settings import Settings

# How many of its own steps each axis is from the preset.
Point = tuple[float, ...]
Loss = Callable[[Point], float]
RATES = ("lr", "adamw.lr", "attention_lr")

# The constructors' defaults, where a search starts if the preset has nothing else.
_ATTENTION_LR = 0.015
_BETAS = {"adamw": (0.9, 0.999), "lion": (0.9, 0.99)}
_DECAY, _DECAY_FACTOR = 0.1, 4.0
# One step divides 1 − β by this.
_BETA_FACTORS = {"adamw": (2.0, 5.0), "lion": (2.0, 3.0)}
# Above the highest, runs differ only by noise, which a search would spend its budget following.
_LOWEST_BETA, _HIGHEST_BETA = 0.4, 0.999
_FINEST_STEP = 2**-12


@dataclass(frozen=True)
class Axis:
    """A setting that is searched. `value_at` is None outside its range."""

    name: str
    value_at: Callable[[float], float | None]


def _geometric(name: str, centre: float, factor: float) -> Axis:
    def value_at(position: float) -> float | None:
        if abs(position * math.log10(factor)) > 100:
            return None
        return float(f"{centre * factor**position:.6g}")

    return Axis(name, value_at)


def _beta(name: str, centre: float, factor: float) -> Axis:
    def value_at(position: float) -> float | None:
        beta = round(1 - (1 - centre) / factor**position, 6)
        return beta if _LOWEST_BETA <= beta <= _HIGHEST_BETA or not position else None

    return Axis(name, value_at)


def _decay(centre: float) -> Axis:
    if centre:
        return _geometric("weight_decay", centre, _DECAY_FACTOR)
    above = _geometric("weight_decay", _DECAY / _DECAY_FACTOR, _DECAY_FACTOR).value_at
    return Axis("weight_decay", lambda at: above(at) if at > 0 else None if at else 0.0)


def axes_of(centre: Settings, fixed: Sequence[str], factor: float) -> list[Axis]:
    """The most important first. An option that the user gave stays `fixed`."""
    name, options = centre.optimizer, centre.optimizer_options
    axes = []
    if name in _BETAS and "betas" not in fixed:
        betas = options.get("betas", _BETAS[name])
        first, second = map(_beta, ("beta1", "beta2"), betas, _BETA_FACTORS[name])
        axes += [second, first]
    if name in _BETAS and "weight_decay" not in fixed:
        axes.insert(1, _decay(options.get("weight_decay", _DECAY if name == "adamw" else 0)))
    if name == "oam" and "attention_lr" not in fixed:
        axes.append(_geometric("attention_lr", options.get("attention_lr", _ATTENTION_LR), factor))
    if "adamw.lr" in options and "adamw.lr" not in fixed:
        axes.append(_geometric("adamw.lr", options["adamw.lr"], factor))
    if name not in _BETAS and "weight_decay" in options and "weight_decay" not in fixed:
        axes.append(_decay(options["weight_decay"]))
    return [_geometric("lr", centre.lr, factor), *axes]


def values_at(axes: Sequence[Axis], point: Point) -> dict[str, Any]:
    return {axis.name: axis.value_at(position) for axis, position in zip(axes, point, strict=True)}


def options_at(axes: Sequence[Axis], point: Point) -> dict[str, Any]:
    """The optimizer's arguments that differ from the preset, but for `lr`."""
    values = values_at(axes, point)
    moved = {axis.name for axis, position in zip(axes, point, strict=True) if position}
    options = {name: values[name] for name in values if name in moved - {"lr", "beta1", "beta2"}}
    if moved & {"beta1", "beta2"}:
        options["betas"] = (values["beta1"], values["beta2"])
    return options


def grid(axes: Sequence[Axis], rates: int) -> list[Point]:
    """Rising rates around the preset's."""
    rest = (0,) * (len(axes) - 1)
    return [(power, *rest) for power in range(-((rates - 1) // 2), rates // 2 + 1)]


def further(axes: Sequence[Axis], tried: Sequence[Point], loss_at: Loss) -> Iterator[Point]:
    """The points to try next. Each must have its loss, infinite for a failure, before the next.

    It moves along one axis until the best point has a worse one on each side, then along the next.
    Once a whole round finds nothing new to try, it halves its step.
    """
    known, step = list(tried), 1.0
    while step >= _FINEST_STEP:
        count = len(known)
        for index in range(len(axes)):
            while point := _next_on_axis(axes[index], index, known, loss_at, step):
                known.append(point)
                yield point
        step /= 2 if len(known) == count else 1


def _next_on_axis(
    axis: Axis, index: int, known: list[Point], loss_at: Loss, step: float
) -> Point | None:
    best = min(known, key=loss_at)

    def moved(position: float) -> Point:
        return (*best[:index], position, *best[index + 1 :])

    line = sorted(point[index] for point in known if point == moved(point[index]))
    here = best[index]
    if math.isinf(loss_at(best)):  # Nothing has trained yet, so the rates are far too high.
        wanted = [line[0] - 3 * step]
    else:
        # At an edge for the second time, the best is probably far: take a longer stride.
        stride = step * (2 if len(line) > 3 else 1)
        outward = [here + stride] * (here == line[-1]) + [here - stride] * (here == line[0])
        wanted = [*outward, here + step, here - step]
    tried = {axis.value_at(position) for position in line} | {None}
    return next((moved(at) for at in wanted if axis.value_at(at) not in tried), None)
