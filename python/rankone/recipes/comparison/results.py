"""Gathers a comparison's runs into the plain data of `results.json`."""

import math
import statistics
from pathlib import Path

from rankone.recipes.common.settings import OPTIMIZER_PREFIX, flatten
from rankone.recipes.comparison.decision import decide
from rankone.recipes.comparison.plan import Plan, Summaries, Trial, label_of, search_loss
from rankone.recipes.comparison.runner import folder_of
from rankone.recipes.comparison.search import RATES, values_at
from rankone.recipes.tasks.base import DataInfo
from rankone.recipes.training.optimizers import as_python
from rankone.recipes.training.run_folder import Record
from rankone.recipes.training.trainer import total_steps

_OWN_SETTINGS = ("optimizer", "lr")
_TIMES = ("optimizer_ms_per_step", "train_seconds")


def gather(plan: Plan, data: DataInfo, summaries: Summaries, out: Path) -> Record:
    """Optimizers keep the plan's order."""
    any_run = next(iter(summaries.values()))
    machines = [summary["machine"] for summary in summaries.values()]
    results = {
        "task": plan.shared.task_name,
        "preset": plan.preset,
        "data": any_run["data"],
        "parameters": any_run["parameters"],
        "metrics": list(dict.fromkeys(name for run in summaries.values() for name in _scores(run))),
        "rates": plan.rates,
        "search_runs": plan.search_runs,
        "rate_factor": plan.rate_factor,
        "seeds": plan.seeds,
        "jobs": plan.jobs,
        "machines": list({str(machine): machine for machine in machines}.values()),
        "settings": {
            key: value
            for key, value in flatten(plan.shared).items()
            if key not in _OWN_SETTINGS and not key.startswith(OPTIMIZER_PREFIX)
        },
        "optimizers": [_entry(plan, data, name, summaries, out) for name in plan.optimizers],
    }
    return results | {"decision": decide(results)}


def _entry(plan: Plan, data: DataInfo, optimizer: str, summaries: Summaries, out: Path) -> Record:
    trials, repeats = plan.search(optimizer, summaries), plan.repeats(optimizer, summaries)
    finished = [summaries[trial] for trial in repeats if summaries[trial]["status"] == "finished"]
    point = trials[repeats[0]] if repeats else ()
    best = values_at(plan.axes[optimizer], point) if repeats else {}
    tuned, edges = {}, {}
    for name, position, tried in zip(best, point, zip(*trials.values(), strict=True), strict=False):
        if min(tried) < max(tried):
            tuned[name] = best[name]
            if name in RATES and position in (min(tried), max(tried)):
                edges[name] = "lowest" if position == min(tried) else "highest"
    settings = plan.settings_of(repeats[0]) if repeats else plan.centres[optimizer]
    return {
        "optimizer": optimizer,
        "label": label_of(optimizer),
        "options": settings.optimizer_options,
        "lr": best.get("lr"),
        "tuned": tuned,
        "untuned": [name for name in best if name not in tuned] if plan.budget else [],
        "edge": edges.get("lr"),
        "edges": edges,
        "python": as_python(settings, total_steps(settings, data)) if repeats else None,
        "diverged_seeds": len(repeats) - len(finished),
        **{
            name: _spread([summary[name] for summary in finished])
            for name in (*_scores(finished[0] if finished else {}), *_TIMES)
            if finished and all(_is_finite(summary.get(name)) for summary in finished)
        },
        "optimizer_state_bytes": summaries[next(iter(trials))]["optimizer_state_bytes"],
        "search": [
            {
                "lr": trial.lr,
                "changes": trial.changes,
                "status": summaries[trial]["status"],
                "val_loss": loss if math.isfinite(loss := search_loss(summaries[trial])) else None,
                "is_best": trial in repeats,
            }
            for trial in trials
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
