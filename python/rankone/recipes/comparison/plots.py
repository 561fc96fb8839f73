"""Charts of a comparison's results."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from rankone.recipes.comparison.decision import ranked
from rankone.recipes.training.run_folder import Record

Panel = Callable[[Axes, Record], None]

# Okabe and Ito's palette for colour-blind readers, less its yellow, then two more.
_COLOURS = (
    *("#000000", "#E69F00", "#CC79A7", "#0072B2", "#56B4E9", "#009E73", "#D55E00"),
    *("#7B5EA7", "#8C8C8C"),
)
_MARKERS = "osD^v<>PXh"
_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "lines.markersize": 4,
    "svg.hashsalt": "rankone",
    "text.parse_math": False,
}


def render(results: Record, panels: Sequence[Panel], image_format: str) -> bytes:
    """The panels side by side, over one legend."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(5 * len(panels), 10), 4.4), layout="constrained")
        for panel, axes in zip(
            panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True
        ):
            panel(axes, results)
        handles = [
            Line2D([], [], label=entry["label"], **_style(results, entry))
            for entry in ranked(results)
        ]
        columns = len(handles) if len(handles) <= 7 else 5
        figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format=image_format, dpi=120, metadata={"Date": None})
    return image.getvalue()


def loss_by_step(axes: Axes, results: Record) -> None:
    _loss_curves(axes, results, "step")
    axes.set(title="Loss against steps", xlabel="step")


def loss_by_time(axes: Axes, results: Record) -> None:
    _loss_curves(axes, results, "seconds")
    axes.set(title="Loss against time", xlabel="seconds of training")


def sensitivity(axes: Axes, results: Record) -> None:
    """Each search's final losses. A ring marks the best, and a cross at the top a failure."""
    best_losses = []
    for entry in results["optimizers"]:
        style = _style(results, entry)
        trials = sorted(entry["search"], key=lambda trial: trial["lr"])
        rates = np.array([trial["lr"] for trial in trials])
        losses = np.array([trial["val_loss"] for trial in trials], dtype=float)
        changed = np.array([bool(trial["changes"]) for trial in trials])
        axes.plot(rates[~changed], losses[~changed], **style)
        axes.plot(rates[changed], losses[changed], linestyle="none", alpha=0.5, **style)
        diverged = rates[np.isnan(losses)]
        top_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(diverged, np.ones_like(diverged), "x", color=style["color"], ms=9, **top_edge)
        if entry["lr"] is not None:
            best_losses.append(np.nanmin(losses))
            axes.plot(entry["lr"], best_losses[-1], "o", color=style["color"], ms=11, mfc="none")
    axes.set(title="Sensitivity to the learning rate", xscale="log")
    axes.set(xlabel="peak learning rate", ylabel="final validation loss")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    if best_losses:
        # One wild rate must not flatten the differences between the good ones.
        ceiling = 2 * max(best_losses)
        if axes.get_ylim()[1] > ceiling > min(best_losses):
            axes.set_ylim(min(best_losses) - 0.05 * (ceiling - min(best_losses)), ceiling)


def _loss_curves(axes: Axes, results: Record, against: str) -> None:
    """The mean over seeds, in a band from the lowest to the highest."""
    for entry in results["optimizers"]:
        curves = [run["curve"] for run in entry["runs"] if run["status"] == "finished"]
        if not curves:
            continue
        # The untrained model's loss would squeeze everything else into a corner.
        first = int(len(curves[0]["step"]) > 2)
        x = np.mean([curve[against][first:] for curve in curves], axis=0)
        losses = np.array([curve["val_loss"][first:] for curve in curves])
        style = _style(results, entry)
        axes.plot(x, losses.mean(axis=0), **style)
        axes.fill_between(x, losses.min(0), losses.max(0), color=style["color"], alpha=0.15, lw=0)
    axes.set_xlim(left=0)
    axes.set_ylabel("validation loss")


def _style(results: Record, entry: Record) -> dict[str, Any]:
    position = results["optimizers"].index(entry)
    return {
        "color": _COLOURS[position % len(_COLOURS)],
        "marker": _MARKERS[position % len(_MARKERS)],
    }
