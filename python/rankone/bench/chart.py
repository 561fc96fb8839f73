"""Results as a bar chart, one panel for each model and step."""

import importlib.util
from pathlib import Path

from rankone._tools.errors import UserError
from rankone._tools.output import Record

from .contenders import OURS
from .report import duration, is_estimate

# A bar this many times as long as the fastest contenders' would flatten all the others.
_LONGEST_BAR = 4


def check_destination(path: Path) -> None:
    """Raises UserError now for what would fail only after minutes of timing."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("--chart needs matplotlib: pip install matplotlib")
    if path.suffix.lower() != ".png" or path.is_dir():
        raise UserError(f"--chart must name a .png file, got {path}")
    if not path.parent.is_dir():
        raise UserError(f"--chart {path}: the folder {path.parent} does not exist")


def _colour(contender: str) -> str:
    if contender == OURS:
        return "#1f6fb2"
    return "#8fbbdd" if contender.startswith(OURS) else "#b0b0b0"


def draw(results: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    races = results["races"]
    heights = [len(race["rows"]) + 1.5 for race in races]
    figure = Figure(figsize=(8, 0.9 + 0.26 * sum(heights)), layout="constrained")
    figure.suptitle(f"Time for one step on {results['machine']['name']} (shorter is better)")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, race in zip(panels, races, strict=True):
        cut = _LONGEST_BAR * race["rows"][0]["median_seconds"] * max(1, race["speedup"] or 1)
        for row in sorted(race["rows"], key=lambda row: -row["median_seconds"]):
            name, seconds = row["contender"], row["median_seconds"]
            label = (
                "~" * is_estimate(race, row) + duration(seconds) + " (bar cut)" * (seconds > cut)
            )
            bar = panel.barh(name, min(seconds, cut), color=_colour(name))
            panel.bar_label(bar, [label], padding=3, fontsize=9)
        title = "{step} on {model}, {matrices} matrices".format(**race)
        panel.set_title(title, loc="left", fontweight="bold", fontsize=10)
        panel.margins(x=0.3)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    if any(is_estimate(race, row) for race in races for row in race["rows"]):
        figure.supxlabel("~ timed on one layer or less, and scaled up", fontsize=9)
    figure.savefig(path, dpi=130)
