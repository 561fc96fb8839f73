"""`rankone bench`: times whole optimizer steps against their peers, on real weight shapes."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from rankone._tools.output import Record, to_json

from .workloads import MODELS, STEPS

__all__ = ["add_arguments", "run"]

_FORMAT_VERSION = 1


def _positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _positive_number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["vit-b"], help="default: vit-b")
    add("--steps", nargs="+", choices=STEPS, default=list(STEPS), help="default: all")
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help="names from the table's rows, or 'all'; rankone always runs (default: all but our "
        "options, such as rankone-rational, and on an accelerator, a peer that compiles for "
        "minutes)",
    )
    add("--device", default="cpu", help="a torch device (default: cpu)")
    add("--threads", type=_positive_integer, help="CPU threads (default: torch's)")
    add("--layers", type=_positive_integer, help="layers, in place of the model's own number")
    add(
        "--repeats",
        type=_positive_integer,
        help="timed steps for each contender (default: what fits in half the budget, 2 to 15)",
    )
    add(
        "--budget",
        type=_positive_number,
        metavar="SECONDS",
        help="a contender whose step would take longer is timed on one layer or less, and marked "
        "(default: 20 on a CPU, 2 elsewhere)",
    )
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of the weights and gradients (default: float32)",
    )
    add(
        "--ns-dtype",
        choices=["float32", "float16", "bfloat16", "int16"],
        help="the precision of rankone's Newton-Schulz products (default: its own choice)",
    )
    add(
        "--denormal",
        nargs="?",
        const=1e-39,
        type=_positive_number,
        metavar="VALUE",
        help="time steps with zero gradients and a momentum that has decayed to VALUE (1e-39)",
    )
    add(
        "--ranks",
        type=_positive_integer,
        metavar="N",
        help="instead of racing peers, time rankone's step on N single-threaded ranks against one",
    )
    add(
        "--predict",
        action="store_true",
        help="time nothing: count each step's launches, bytes and operations, and model its time "
        "on an H100, beside torch's Muon and fused AdamW",
    )
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--chart", type=Path, metavar="FILE.png", help="also draw a chart")


def run(args: argparse.Namespace) -> int:
    """Returns 0, or 1 if a contender's result is off. Bad arguments raise UserError at once."""
    from . import chart, prediction, ranks, report, suite
    from .options import options_from

    def show(found: Record, as_table: Callable[[Record], str]) -> None:
        record = {**found, "format_version": _FORMAT_VERSION}
        print(to_json(record, indent=2) if args.json else as_table(record))

    options = options_from(args)
    if args.predict:
        show(prediction.run(options), prediction.as_table)
        return 0
    if args.ranks:
        show(scaling := ranks.run(options, args.ranks), ranks.as_table)
        return 0 if all(row["agrees"] for row in scaling["rows"]) else 1
    if args.chart:
        chart.check_destination(args.chart)
    show(results := suite.run(options), report.as_table)
    if args.chart:
        chart.draw(results, args.chart)
    return 0 if all(row["agrees"] for race in results["races"] for row in race["rows"]) else 1
