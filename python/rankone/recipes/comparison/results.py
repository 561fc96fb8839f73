"""Gathers a comparison's runs into the plain data of `results.json`."""

import math
import statistics
from pathlib import Path

from rankone.recipes.common.settings import OPTIMIZER_PREFIX, flatten
from rankone.recipes.comparison.plan import Plan, Summaries, Trial, label_of
from rankone.recipes.comparison.runner import folder_of
from rankone.recipes.training.run_folder import Record

_OWN_SETTINGS = ("optimizer", "lr")
_TIMES = ("optimizer_ms_per_step", "train_seconds")


def gather(plan: Plan, summaries: Summaries, out: Path, jobs: int) -> Record:
    """Optimizers keep the plan's order. `jobs` is the most runs that ever shared the machine."""
    any_run = next(iter(summaries.values()))
    machines = [summary["machine"] for summary in summaries.values()]
    return {
        "task": plan.shared.task_name,
        "preset": plan.preset,
        "data": any_run["data"],
        "parameters": any_run["parameters"],
        "metrics": list(dict.fromkeys(name for run in summaries.values() for name in _scores(run))),
        "rates": plan.rates,
        "rate_factor": plan.rate_factor,
        "seeds": plan.seeds,
        "jobs": jobs,
        "machines": list({str(machine): machine for machine in machines}.values()),
        "settings": {
            key: value
            for key, value in flatten(plan.shared).items()
            if key not in _OWN_SETTINGS and not key.startswith(OPTIMIZER_PREFIX)
        },
        "optimizers": [_entry(plan, name, summaries, out) for name in plan.optimizers],
    }


def ranked(results: Record) -> list[Record]:
    """Best mean validation loss first, after all that never diverged at their chosen rate."""

    def key(entry: Record) -> tuple[int, float]:
        loss = entry["val_loss"]["mean"] if "val_loss" in entry else math.inf
        return (entry["diverged_seeds"] if entry["runs"] else results["seeds"], loss)

    return sorted(results["optimizers"], key=key)


def _entry(plan: Plan, optimizer: str, summaries: Summaries, out: Path) -> Record:
    search, repeats = plan.search(optimizer), plan.repeats(optimizer, summaries)
    finished = [summaries[trial] for trial in repeats if summaries[trial]["status"] == "finished"]
    edge = None
    if repeats and len(search) > 1:
        edge = {search[0]: "lowest", search[-1]: "highest"}.get(repeats[0])
    return {
        "optimizer": optimizer,
        "label": label_of(optimizer),
        "options": plan.centres[optimizer].optimizer_options,
        "lr": repeats[0].lr if repeats else None,
        "edge": edge,
        "diverged_seeds": len(repeats) - len(finished),
        **{
            name: _spread([summary[name] for summary in finished])
            for name in (*_scores(finished[0] if finished else {}), *_TIMES)
            if finished and all(_is_finite(summary.get(name)) for summary in finished)
        },
        "optimizer_state_bytes": summaries[search[0]]["optimizer_state_bytes"],
        "search": [
            {"lr": trial.lr, **_pick(summaries[trial], "status", "val_loss")} for trial in search
        ],
        "runs": [_run(trial, summaries[trial], out) for trial in repeats],
    }


def _run(trial: Trial, summary: Record, out: Path) -> Record:
    records = folder_of(trial, out).metrics(through=summary["steps"])
    evaluated = [record for record in records if _is_finite(record.get("val_loss"))]
    kept = ("status", "steps", *_TIMES, "train_loss", "train_accuracy", "basis_variation")
    return {
        "seed": trial.seed,
        **_pick(summary, *_scores(summary), *kept),
        "curve": {
            name: [record[name] for record in evaluated] for name in ("step", "seconds", "val_loss")
        },
    }


def _scores(summary: Record) -> list[str]:
    return [name for name in summary if name.startswith("val_")]


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _pick(record: Record, *names: str) -> Record:
    return {name: record[name] for name in names if name in record}


def _spread(values: list[float]) -> Record:
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation}
