"""A monitor's records as a figure, JSON Lines or TensorBoard scalars."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.utils.tensorboard import SummaryWriter

Record = dict[str, Any]

_QUANTITIES = ("potential", "constraint", "fenchel_gap", "gamma", "delta", "basis_variation")
_MOST_CURVES = 10  # matplotlib's colours then repeat


def largest(values: Iterable[float]) -> float:
    """NaN if any is, which `max` would return or not depending on the order."""
    return max(values, key=lambda value: (math.isnan(value), value))


def write_jsonl(records: Sequence[Record], path: str | PathLike[str]) -> None:
    with Path(path).open("w", encoding="utf-8") as file:
        for record in records:
            nulls = {key: None for key in _QUANTITIES if not math.isfinite(record[key])}
            print(json.dumps(record | nulls), file=file)


def write_tensorboard(
    records: Sequence[Record], writer: SummaryWriter | str | PathLike[str]
) -> None:
    if isinstance(writer, str | PathLike):
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(fspath(writer)) as own_writer:
            write_tensorboard(records, own_writer)
        return
    for record in records:
        for quantity in _QUANTITIES:
            writer.add_scalar(f"{quantity}/{record['name']}", record[quantity], record["step"])


def plot(records: Sequence[Record]) -> Figure:
    """A curve for each matrix, or one for all of them where there are too many to tell apart."""
    from matplotlib.figure import Figure

    if not records:
        raise ValueError("the monitor has no records to plot: it has observed no step of a matrix")
    curves = _grouped(records, "name")
    if len(curves) > _MOST_CURVES:
        totals = [_total(members) for members in _grouped(records, "step").values()]
        curves = {f"{len(curves)} matrices: the largest constraint, and the others' sums": totals}

    figure = Figure(figsize=(11, 6), layout="constrained")
    for quantity, axes in zip(_QUANTITIES, figure.subplots(2, 3, sharex=True).flat, strict=True):
        lines = [
            axes.plot(
                [record["step"] for record in members],
                [record[quantity] for record in members],
                linewidth=1,
                marker="." if len(members) < 30 else None,
            )[0]
            for members in curves.values()
        ]
        if quantity == "constraint":
            axes.axhline(1, color="black", linestyle=":", linewidth=1)
        axes.set_title(quantity)
        if axes.get_subplotspec().is_last_row():
            axes.set_xlabel("step")
    legend = figure.legend(lines, list(curves), loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _grouped(records: Sequence[Record], key: str) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for record in records:
        groups.setdefault(record[key], []).append(record)
    return groups


def _total(records: Sequence[Record]) -> Record:
    sums = {quantity: sum(record[quantity] for record in records) for quantity in _QUANTITIES}
    constraint = largest(record["constraint"] for record in records)
    return sums | {"step": records[0]["step"], "constraint": constraint}
