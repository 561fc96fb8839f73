"""Races rankone against its peers, and gathers the plain data that `--json` prints."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, Sequence

import torch

import rankone
from rankone._tools.output import Record, progress

from .contenders import FOREACH_ADAMW, FUSED_ADAMW, OURS, PORTABLE, Contender
from .machine import Machine, measure_machine
from .options import Options
from .race import Race
from .report import spread
from .trial import Arena, Trial
from .workloads import STEPS

# These are judged against Muon, so they all take turns in one race.
_LIKE_MUON = ("muon", "snsu", "normuon")


def run(options: Options) -> Record:
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    progress("measuring this machine's limits")
    machine = measure_machine(options.device)
    paired = [step for step in options.steps if step in _LIKE_MUON]
    races = [paired] * bool(paired) + [[step] for step in options.steps if step not in paired]
    found: list[Record] = []
    with contextlib.redirect_stdout(sys.stderr):  # What peers print must not spoil the JSON.
        for name, model in options.models.items():
            arena = Arena(model, options.device, options.denormal, getattr(torch, options.dtype))
            for steps in races:
                found += ({"model": name, **r} for r in _race(arena, steps, options, machine))
    chosen = _chosen(options.steps, options)
    peers = {c.package for c in chosen if c.package and not _why_absent(c, options)}
    return {
        "device": str(options.device),
        "machine": dataclasses.asdict(machine),
        "build": dict(rankone.build_info()),
        "peer_versions": {peer: importlib.metadata.version(peer) for peer in sorted(peers)},
        "ns_dtype": options.ns_dtype,
        "denormal": options.denormal,
        "races": found,
        "dtype": options.dtype,
    }


def _chosen(steps: Sequence[str], options: Options) -> list[Contender]:
    candidates = [c for step in steps for c in options.candidates(step)]
    if not options.contenders:
        return [c for c in candidates if not c.is_option]
    names = {OURS, *options.contenders}
    return [c for c in candidates if c.name in names or "all" in names]


def _why_absent(contender: Contender, options: Options) -> str | None:
    if contender.package and not importlib.util.find_spec(contender.package):
        return f"not installed: pip install {contender.package.replace('_', '-')}"
    if contender.compiles and options.device.type != "cpu" and not options.contenders:
        return "not run, as it compiles for minutes; add it with --contenders all"
    return None


def _race(
    arena: Arena, steps: Sequence[str], options: Options, machine: Machine
) -> Iterator[Record]:
    """The steps take turns with their yardsticks, and each gets a record."""
    chosen = [c for c in _chosen(steps, options) if c.suits(arena.model)]
    absent = {c: reason for c in chosen if (reason := _why_absent(c, options))}
    entrants = {(c.step, c.name): c for c in chosen if c not in absent}
    yardsticks = {("adamw", FUSED_ADAMW): "fused AdamW"}
    if steps[0] in _LIKE_MUON:
        yardsticks["muon", OURS] = "rankone's Muon"
    # The portable path is made of list operations, and so has a yardstick that is too.
    has_portable = any(c.name == PORTABLE for c in chosen)
    foreach = {("adamw", FOREACH_ADAMW): "foreach AdamW"} if has_portable else {}
    for step, name in yardsticks | foreach:
        yardstick = next(c for c in options.candidates(step) if c.name == name)
        entrants.setdefault((step, name), yardstick)
    race = Race(arena, options.budget, options.repeats)
    race.run(list(entrants.values()))
    absent |= race.failures
    seconds = {(c.step, c.name): trial.model_seconds for c, trial in race.trials.items()}

    def time_over(own: tuple[str, str], others: dict[tuple[str, str], str]) -> dict[str, float]:
        return {others[k]: seconds[own] / seconds[k] for k in others if k in seconds and k != own}

    for step in steps:
        least, limit = machine.least_seconds(STEPS[step], arena.shapes, arena.dtype.itemsize)
        ran = [c for c in chosen if c.step == step and c not in absent]
        rivals = [c.name for c in ran if not c.name.startswith(OURS)]
        fastest = min(rivals, key=lambda name: seconds[step, name], default=None)
        yield {
            "step": step,
            "matrices": len(arena.shapes),
            "limit": limit,
            "least_seconds": least,
            "rows": [_row(race.trials[c], least) for c in ran],  # rankone's comes first.
            "absent": {c.name: reason for c, reason in absent.items() if c.step == step},
            "fastest_other": fastest,
            "speedup": seconds[step, fastest] / seconds[step, OURS] if fastest else None,
            "relative_time": time_over((step, OURS), yardsticks),
            "portable_relative_time": time_over((step, PORTABLE), foreach),
        }


def _row(trial: Trial, least_seconds: float) -> Record:
    return {
        "contender": trial.contender.name,
        "median_seconds": trial.model_seconds,
        "samples_seconds": trial.samples,  # As measured, on `timed_matrices`.
        "spread": spread(trial.samples),
        "timed_matrices": len(trial.positions),
        "state_bytes": trial.state_bytes,
        "peak_extra_bytes": trial.extra_bytes,
        "share_of_limit": least_seconds / trial.model_seconds,
        "error": trial.error,
        "agrees": trial.error <= trial.tolerance,
        "note": trial.contender.note,
    }
