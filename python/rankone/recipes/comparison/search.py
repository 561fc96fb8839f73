"""Looks for an optimizer's best settings, one at a time, within a budget of runs."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rankone.recipes.common.settings import ONE_WORD, Settings
from rankone.recipes.training.optimizers import default_matrix_lr, value_of

# How many of its own steps each axis is from the preset.
Point = tuple[float, ...]
Loss = Callable[[Point], float]
RATES = ("lr", "matrix_lr", "adamw.lr", "attention_lr")

_FIRST_DECAY, _DECAY_FACTOR = 0.1, 4.0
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
    unit: Callable[[float], float] | None = None  # Gives, for an `lr`, what its values multiply.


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
    above = _geometric("weight_decay", _FIRST_DECAY / _DECAY_FACTOR, _DECAY_FACTOR).value_at
    return Axis("weight_decay", lambda at: above(at) if at > 0 else None if at else 0.0)


def axes_of(centre: Settings, fixed: Sequence[str], factor: float) -> list[Axis]:
    """The most important first. An option that the user gave stays `fixed`."""
    name, options = centre.optimizer, centre.optimizer_options
    axes = [_geometric("lr", centre.lr, factor)]
    if name in ONE_WORD.values():
        if "matrix_lr" not in fixed:
            multiple = _geometric("matrix_lr", 1, factor)
            axes.append(replace(multiple, unit=functools.partial(default_matrix_lr, name)))
        name = "adamw"
    free = {"betas", "weight_decay", "attention_lr", "adamw.lr"} - {*fixed}
    if name == "oam" and "attention_lr" in free:
        axes.append(_geometric("attention_lr", value_of(centre, "attention_lr"), factor))
    if "adamw.lr" in free & options.keys():
        axes.append(_geometric("adamw.lr", options["adamw.lr"], factor))
    betas: list[Axis] = []
    if name in _BETA_FACTORS and "betas" in free:
        betas += map(_beta, ("beta1", "beta2"), value_of(centre, "betas"), _BETA_FACTORS[name])
    # Over many passes through little data, every optimizer depends on its decay.
    decays = "weight_decay" in free and (name in _BETA_FACTORS or centre.preset == "long")
    decay = [_decay(value_of(centre, "weight_decay"))] if decays else []
    return [*axes, *betas[1:], *decay, *betas[:1]]


def values_at(axes: Sequence[Axis], point: Point) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for axis, position in zip(axes, point, strict=True):
        value: Any = axis.value_at(position)
        values[axis.name] = float(f"{value * axis.unit(values['lr']):.6g}") if axis.unit else value
    return values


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
