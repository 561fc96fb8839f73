"""Runs every probe and the timing, and gathers the plain data that `--json` prints."""

import gc
import platform
import statistics
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch

import rankone
from rankone._tools.devices import choose_device, hardware_name, why_no_kernels
from rankone._tools.errors import with_type
from rankone._tools.output import Record, progress, to_json
from rankone.check.cases import Case, cases_for
from rankone.check.probes import Probe, Subject, probes_for
from rankone.check.table import as_table
from rankone.check.timing import PEERS, Factory, Stopwatch

_FORMAT_VERSION = 1
# The other path must be this many times as fast as the default to be worth an argument.
_WORTH_CHANGING = 1.1


def run_check(device_name: str, as_json: bool) -> int:
    device = choose_device(device_name)
    select = getattr(torch.get_device_module(device), "device", nullcontext)
    with select(device):
        report = _check(device)
    print(to_json(report, indent=1) if as_json else as_table(report))
    return 0 if report["passed"] else 1


def _check(device: torch.device) -> Record:
    # Before any step, since a faulty kernel can leave a GPU unable to say its name.
    hardware = hardware_name(device)
    cases = cases_for(device)
    subjects = [Subject(case, device) for case in cases]
    # The portable path goes first, since a faulty kernel can leave a GPU unusable.
    checks = list(_check_path("portable", subjects, device))
    paths = ["portable"]
    if not (missing := why_no_kernels(device)):
        checks += _check_path("fused", subjects, device)
        paths.append("fused")
    sound = [path for path in paths if all(c["passed"] for c in checks if c["path"] == path)]
    stopwatch = Stopwatch(device)
    timings = list(_time(stopwatch, cases, sound))
    sound = [path for path in sound if not any(t["problem"] for t in timings if t["path"] == path)]
    path, advice = _advise("fused" if device.type == "cpu" else "portable", sound, timings)
    return {
        "format_version": _FORMAT_VERSION,
        "passed": sound == paths,
        "machine": _describe(device, hardware),
        "no_fused_path": missing,
        "checks": checks,
        "workload": stopwatch.workload,
        "timings": timings,
        "recommended_path": path,
        "advice": advice,
    }


def _describe(device: torch.device, hardware: str) -> Record:
    build = rankone.build_info()
    return {
        "rankone": build["version"],
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": str(device),
        "hardware": hardware,
        "threads": torch.get_num_threads(),
        "cpu_kernels": build["isa"],
        "cuda_kernels": build["cuda"],
    }


def _check_path(path: str, subjects: list[Subject], device: torch.device) -> Iterator[Record]:
    progress(f"Checking the {path} path on {device}")
    for name, probe in probes_for(device).items():
        # Each of the hundreds of optimizers looks for its model among all that is not frozen.
        gc.collect()
        gc.freeze()
        for subject in subjects:
            if outcome := _ask(probe, subject, path):
                yield {"case": subject.case.label, "path": path, "check": name, **outcome}
    gc.unfreeze()  # or what was frozen is never freed, and some libraries report that at exit


def _ask(probe: Probe, subject: Subject, path: str) -> Record | None:
    try:
        finding = probe(subject, path == "fused")
    except Exception as error:  # Whatever goes wrong is a finding, and the other probes still run.
        return {"passed": False, "error": None, "limit": None, "problem": with_type(error)}
    if finding is None:
        return None
    passed = finding.error <= finding.limit  # False for NaN.
    problem = f"off by {finding.error:.2g} in {finding.where}; the limit is {finding.limit:g}"
    return {
        "passed": passed,
        "error": finding.error,
        "limit": finding.limit,
        "problem": None if passed else problem,
    }


def _time(stopwatch: Stopwatch, cases: list[Case], paths: list[str]) -> Iterator[Record]:
    def timed(name: str, path: str | None, factory: Factory, **settings: Any) -> Record:
        try:
            milliseconds, problem = stopwatch.milliseconds(factory, **settings), None
        except Exception as error:
            milliseconds, problem = None, with_type(error)
        return {"case": name, "path": path, "milliseconds": milliseconds, "problem": problem}

    for name, peer in PEERS.items() if paths else ():
        yield timed(name, None, peer)
    for case in cases:
        # Each optimizer once, at its defaults. LionK has no default potential.
        if case.label == case.optimizer and "potential" not in case.settings:
            for path in paths:
                yield timed(case.label, path, getattr(rankone, case.label), fused=path == "fused")


def _advise(default: str, sound: list[str], timings: list[Record]) -> tuple[str | None, str]:
    if not sound:
        return None, "Use no path on this device: none passed."
    other = "portable" if default == "fused" else "fused"
    # MuonAdamW's own `fused=True` is only AdamW's hint, but a group's key counts in every class.
    change = 'Put "fused": True in your groups' if other == "fused" else "Pass fused=False"
    if default not in sound:
        return other, f"{change}: the default path, {default}, failed."
    keep = f"Keep the default path, {default}"
    if other not in sound:
        return default, f"{keep}."
    times = {path: [t["milliseconds"] for t in timings if t["path"] == path] for path in sound}
    gain = statistics.geometric_mean(times[default]) / statistics.geometric_mean(times[other])
    if gain > _WORTH_CHANGING:
        return other, f"{change}: the {other} path is {gain:.1f} times as fast as the default."
    return default, f"{keep}: it is {1 / gain:.1f} times as fast as the {other} one."
