"""`rankone compare`."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

import rankone
from rankone._tools.output import table
from rankone.recipes.common import storage
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.presets import starts_of
from rankone.recipes.common.settings import MAX_WORKERS, OWN_TASK, differences
from rankone.recipes.common.validation import explaining
from rankone.recipes.comparison import plots
from rankone.recipes.comparison.decision import in_words
from rankone.recipes.comparison.plan import Plan, new_choices
from rankone.recipes.comparison.processes import Launcher
from rankone.recipes.comparison.report import render_report
from rankone.recipes.comparison.results import gather
from rankone.recipes.comparison.runner import Runner
from rankone.recipes.comparison.table import caveats, decision_table, result_table
from rankone.recipes.tasks import Task, load_task
from rankone.recipes.tasks.base import DataInfo
from rankone.recipes.training import terminal
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.optimizers import build_optimizer, refusals
from rankone.recipes.training.run_folder import Record
from rankone.recipes.training.trainer import Trainer, total_steps, validation_size

_PLAN, _RESULTS, _REPORT, _PLOT = "comparison.json", "results.json", "report.html", "loss.png"
_PLAN_VERSION = 2


def run_comparison(
    task_name: str,
    overrides: dict[str, str],
    choices: Mapping[str, Any],
    out: Path | None,
    resume: bool,
    jobs: int,
    given: object | None = None,
) -> Record:
    """`choices` holds those of the plan's fields that the command line gave.

    `given` is a task of the user's own that is already a Python object.
    """
    if not 1 <= jobs <= MAX_WORKERS:
        raise RecipeError(f"--jobs must be from 1 to {MAX_WORKERS:,}, got {jobs}")
    name = Path(overrides.get("task_file", task_name)).stem
    out = out or storage.numbered_folder(Path("runs", f"compare-{name}"), latest=resume)
    console = terminal.new_console()
    with storage.claim(out) as cache:
        is_new = not (resume and (out / _PLAN).exists())
        plan = (_new_plan if is_new else _resumed_plan)(out, task_name, overrides, choices)
        if resume and is_new:
            console.print(f"Nothing to resume in {out}; starting a new comparison.")
        console.print("Reading the data")
        inspection = functools.partial(_inspect, plan, is_new and "optimizers" not in choices)
        launcher = task = None
        if jobs > 1 or plan.task == OWN_TASK:
            launcher = Launcher(plan.shared, cache, given)
            data, parameters, optimizers = launcher.start(inspection).finish()
        else:
            data, parameters, optimizers = inspection(task := load_task(plan.shared, cache))
        plan = dataclasses.replace(plan, optimizers=optimizers)
        if is_new and plan.budget and validation_size(plan.shared, data) > 1:
            plan = dataclasses.replace(plan, overrides={"score_apart": "true"} | plan.overrides)
        runner = Runner(plan, data, out)
        runner.find_ended()
        if others := {run["parameters"] for run in runner.summaries.values()} - {parameters}:
            raise RecipeError(
                f"{out}: holds runs of a model with {others.pop():,} parameters, but this one has "
                f"{parameters:,}; choose another --out"
            )
        if plan.pending(runner.summaries):
            plan = dataclasses.replace(plan, jobs=max(plan.jobs, jobs))
        storage.write_json(out / _PLAN, dataclasses.asdict(plan), _PLAN_VERSION)

        terminal.announce_data(console, data)
        console.print(
            f"{plan.run_count} runs of {total_steps(plan.shared, data):,} steps, in {out}"
        )
        with (
            terminal.ProgressBar(console, plan.run_count) as bar,
            terminal.deferred_interrupts() as stop,
        ):
            if launcher:
                runner.run_apart(launcher, jobs, bar, stop)
            elif task:
                runner.run_here(task, bar, stop)
        results = gather(plan, data, runner.summaries, out)
        _write_results(results, out)
    _print_results(results, console)
    console.print(f"Report: {out / _REPORT}\nPlot:   {out / _PLOT}\n")
    console.print(*in_words(results), sep="\n")
    if results["decision"]:
        console.print(f"\n{results['decision']['python']}")
    return results


def _new_plan(out: Path, task: str, overrides: dict[str, str], choices: Mapping[str, Any]) -> Plan:
    if (out / _PLAN).exists():
        raise RecipeError(f"{out}: holds a comparison; add --resume, or choose another --out")
    for name in (_RESULTS, _REPORT, _PLOT):
        if (out / name).exists():
            raise RecipeError(f"{out / name}: would be overwritten; choose another --out")
    plan = _plan(task=task, overrides=overrides, **new_choices(task, overrides, choices))
    return dataclasses.replace(plan, starts=starts_of(task, plan.preset))


def _resumed_plan(
    out: Path, task: str, overrides: dict[str, str], choices: Mapping[str, Any]
) -> Plan:
    """The saved plan, with any wider search."""
    saved, version = storage.read_json(out / _PLAN, _PLAN_VERSION)
    saved.setdefault("first_version", version)
    with explaining(f"{out / _PLAN}: is not a comparison's plan: "):
        before = Plan(**saved)
        saved.setdefault("starts", starts_of(before.task, before.preset, tuned=False))
        before = Plan(**saved)
        before.pending({})  # Uses every field.
    if task != before.task:
        raise RecipeError(f"{out}: holds a comparison on {before.task}, not {task}")
    for name in ("rates", "rate_factor") if before.budget > before.rates else ():
        if name in choices and choices[name] != getattr(before, name):
            raise RecipeError(
                f"{out}: another --{name.replace('_', '-')} would start its search again and leave "
                "out runs that it has made; widen it with --budget"
            )
    plan = _plan(**{**saved, **choices, "overrides": before.overrides | overrides})
    same_optimizers = dataclasses.replace(plan, optimizers=before.optimizers)
    if changed := differences(before.shared, same_optimizers.shared):
        raise RecipeError(f"{out}: holds another comparison: {'; '.join(changed[:4])}")
    return plan


def _plan(**fields: Any) -> Plan:
    with explaining():
        plan = Plan(**fields)
    if 0 < plan.budget < plan.rates:
        raise RecipeError(f"--budget ({plan.budget}) must cover the first --rates ({plan.rates})")
    if not (data := getattr(plan.shared, "data", None)):
        return plan
    # Stored whole, so that the comparison can resume from another directory.
    return dataclasses.replace(plan, overrides=plan.overrides | {"data": data})


def _inspect(
    plan: Plan, may_drop_oam: bool, task: Task, *_: object
) -> tuple[DataInfo, int, list[str]]:
    """The task's data, its number of parameters, and the optimizers to run.

    A mistake in the task, or in the last optimizer's options, must not wait for the others' runs.
    """
    machine, optimizers = Machine(plan.shared), list(plan.optimizers)
    if plan.task == OWN_TASK:
        if may_drop_oam and not _has_attention(task):
            optimizers.remove("oam")  # It would be Adam.
        for name in optimizers:
            with machine.configured():
                trainer = Trainer(task, plan.centres[name], machine)
                trainer.step(trainer.objective.batches(range(1, 2)))
                if name == optimizers[0]:
                    trainer.evaluate()
            parameters = sum(weight.numel() for weight in trainer.model.parameters())
            del trainer  # Two models may not fit.
        return task.data, parameters, optimizers
    model = task.build_model()
    for settings in plan.centres.values():
        build_optimizer(settings, model, total_steps(settings, task.data))
    return task.data, sum(weight.numel() for weight in model.parameters()), optimizers


def _has_attention(task: Task) -> bool:
    model = task.build_model()
    with warnings.catch_warnings(), refusals("oam refuses this model"):
        warnings.simplefilter("ignore")
        return any("attention" in route.rule for route in rankone.OAM(model).routing())


def _write_results(results: Record, out: Path) -> None:
    storage.write_json(out / _RESULTS, results)
    with storage.replacing(out / _REPORT) as file:
        file.write(render_report(results).encode(errors="replace"))
    with storage.replacing(out / _PLOT) as file:
        file.write(plots.render(results, [plots.loss_by_step, plots.loss_by_time], "png"))


def _print_results(results: Record, console: Console) -> None:
    for headings, rows in filter(None, (result_table(results), decision_table(results))):
        console.print(f"\n{table(headings, rows, 2 if 'Settings' in headings else 1)}\n")
    for caveat in caveats(results):
        console.print(caveat)
