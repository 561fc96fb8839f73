"""A race's results as text, and the cells that the benchmark's other tables share."""

import math
import statistics
from collections.abc import Iterator, Sequence

from rankone._tools.output import Record, table

from .contenders import OURS, PORTABLE, RATIONAL
from .workloads import STEPS

_LEGEND = """\
spread: (slowest - fastest) / median. extra memory: the peak beyond weights, gradients and state.
of limit: the step's least traffic or products at the rates above, over its time. Data that fits
in cache, or a kernel faster than torch's, can pass 100%.
error: the worst matrix's update against the plain equations, relative."""


def three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms")
    return f"{three_digits(value)} {unit}"


def spread(samples: Sequence[float]) -> float | None:
    return (max(samples) - min(samples)) / statistics.median(samples) if samples[1:] else None


def time_cells(row: Record, mark: str = "") -> dict[str, str]:
    share = spread(row["samples_seconds"])
    return {
        "median": mark + duration(row["median_seconds"]),
        "spread": "-" if share is None else f"{share:.0%}",
    }


def error_cell(row: Record) -> str:
    error = f"{row['error']:.0e}" if math.isfinite(row["error"]) else "not finite"
    return error if row["agrees"] else f"{error} DISAGREES"


def grid(rows: Sequence[dict[str, str]]) -> str:
    """A table of rows that each have their cells by heading."""
    return table(list(rows[0]), (list(row.values()) for row in rows))


def is_estimate(race: Record, row: Record) -> bool:
    return bool(row["timed_matrices"] < race["matrices"])


def as_table(results: Record) -> str:
    return "\n\n".join(["\n".join(_header(results)), *map(_section, results["races"]), _LEGEND])


def _header(results: Record) -> Iterator[str]:
    machine, build, device = results["machine"], results["build"], results["device"]
    cpu = f", {build['threads']} threads, {build['isa']}" if device == "cpu" else ""
    yield f"{machine['name']} ({device}{cpu}), {results['dtype']} weights"
    rates = [f"{r / 1e9:,.0f} GFLOP/s in {key}" for key, r in machine["flops_per_second"].items()]
    yield f"Measured limits: {machine['bytes_per_second'] / 1e9:,.1f} GB/s; {', '.join(rates)}"
    versions = {"rankone": build["version"], "torch": build["torch"], **results["peer_versions"]}
    yield ", ".join(f"{package} {version}" for package, version in versions.items())
    if results["ns_dtype"]:
        yield f"rankone's Newton-Schulz runs in {results['ns_dtype']}"
    if results["denormal"]:
        yield f"Each timed step has zero gradients and a momentum of {results['denormal']:g}"


def _section(race: Record) -> str:
    title = "{step} on {model}: {matrices} matrices, {limit} limit ".format(**race)
    rows = grid([_cells(race, row) for row in race["rows"]])
    lines = [title + duration(race["least_seconds"]), "", rows, "", *_claims(race), *_notes(race)]
    return "\n".join(lines).rstrip()


def _cells(race: Record, row: Record) -> dict[str, str]:
    mark, extra = "~" * is_estimate(race, row), row["peak_extra_bytes"]
    ratio = row["median_seconds"] / race["rows"][0]["median_seconds"]
    return {
        "contender": row["contender"],
        **time_cells(row, mark),
        "runs": str(len(row["samples_seconds"])),
        "/ rankone": f"{mark}{three_digits(ratio)}x",
        "of limit": f"{row['share_of_limit']:.0%}",
        "extra memory": "-" if extra is None else f"{extra / 2**20:,.0f} MiB",
        "error": error_cell(row),
    }


def _claims(race: Record) -> Iterator[str]:
    rows, rival = {row["contender"]: row for row in race["rows"]}, race["fastest_other"]

    def end(*names: str) -> str:
        is_scaled = any(is_estimate(race, rows[name]) for name in names)
        return " (from scaled-up times)." if is_scaled else "."

    for name in rows:
        if rival and (name == OURS or name.startswith(RATIONAL)):
            speed = three_digits(rows[rival]["median_seconds"] / rows[name]["median_seconds"])
            yield f"{name} is {speed}x as fast as {rival}, the fastest rival{end(name, rival)}"
    for name, key in ((OURS, "relative_time"), (PORTABLE, "portable_relative_time")):
        for yardstick, ratio in race[key].items():
            yield f"{name} takes {three_digits(ratio)}x the time of {yardstick}{end(name)}"


def _notes(race: Record) -> Iterator[str]:
    for row in race["rows"]:
        if is_estimate(race, row):
            yield (
                f"~ {row['contender']}: timed on {row['timed_matrices']} of {race['matrices']} "
                "matrices and scaled by their share of the work; its memory is for those alone"
            )
        if row["note"]:
            yield f"{row['contender']}: {row['note']}"
    yield from (f"{name}: {reason}" for name, reason in race["absent"].items())
    if STEPS[race["step"]].random:
        yield "The bases are random, so the error compares each update's length and slope"
