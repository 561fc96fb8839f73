"""`rankone compare`."""

import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

import rankone
from rankone.recipes.common import storage
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.presets import starts_of
from rankone.recipes.common.settings import MAX_WORKERS, differences
from rankone.recipes.comparison import plots
from rankone.recipes.comparison.decision import in_words
from rankone.recipes.comparison.plan import Plan, new_choices
from rankone.recipes.comparison.report import render_report
from rankone.recipes.comparison.results import gather
from rankone.recipes.comparison.runner import Runner, ended_runs
from rankone.recipes.comparison.table import caveats, decision_table, result_table
from rankone.recipes.tasks import Task, load_task
from rankone.recipes.tasks.own import OwnTask
from rankone.recipes.training import terminal
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.optimizers import build_optimizer
from rankone.recipes.training.run_folder import Record
from rankone.recipes.training.trainer import Trainer, total_steps, validation_size

_PLAN, _RESULTS, _REPORT, _PLOT = "comparison.json", "results.json", "report.html", "loss.png"
_PLAN_FIELDS = {
    **dict.fromkeys(("task", "preset"), str),
    **dict.fromkeys(("rates", "seeds", "jobs"), int),
    "budget?": int,
    "starts?": dict,
    "overrides": dict,
    "optimizers": list,
    "rate_factor": int | float,
}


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
        if not is_new:
            plan, most_jobs = _resumed_plan(out, task_name, overrides, choices)
        else:
            plan, most_jobs = _new_plan(out, task_name, overrides, choices), 1
            if resume:
                console.print(f"Nothing to resume in {out}; starting a new comparison.")
        with console.status("Reading the data"):
            task = load_task(plan.shared, cache, given)
            if is_new and "optimizers" not in choices and isinstance(task, OwnTask):
                plan = _without_idle_oam(plan, task)
            if is_new and plan.budget and validation_size(plan.shared, task) > 1:
                plan = dataclasses.replace(plan, overrides={"score_apart": "true"} | plan.overrides)
            parameters = _check_optimizers(plan, task)
        summaries = ended_runs(plan, task, out)
        if others := {summary["parameters"] for summary in summaries.values()} - {parameters}:
            raise RecipeError(
                f"{out}: holds runs of a model with {others.pop():,} parameters, but this one has "
                f"{parameters:,}; choose another --out"
            )
        if plan.pending(summaries):
            most_jobs = max(most_jobs, jobs)
        storage.write_json(out / _PLAN, {**dataclasses.asdict(plan), "jobs": most_jobs})

        terminal.announce_data(console, task.data)
        steps = total_steps(plan.shared, task)
        console.print(f"{plan.run_count} runs of {steps:,} steps, in {out}")
        with (
            terminal.ProgressBar(console, plan.run_count) as bar,
            terminal.deferred_interrupts() as stop,
        ):
            runner = Runner(plan, task, out, summaries, bar, stop)
            if jobs == 1:
                runner.run_here()
            else:
                # A module cannot be pickled, so each process runs its file.
                runner.run_in_processes(jobs, cache, None if inspect.ismodule(given) else given)
        results = gather(plan, task, summaries, out, most_jobs)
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
) -> tuple[Plan, int]:
    """The saved plan with any wider search, and the most runs that it had going at once."""
    saved = storage.read_json(out / _PLAN)
    try:
        storage.check_fields(saved, _PLAN_FIELDS, "the file")
        jobs = saved.pop("jobs")
        saved.setdefault("starts", starts_of(saved["task"], saved["preset"], tuned=False))
        before = Plan(**saved)
        before.pending({})  # Uses every field.
    except (LookupError, TypeError, AttributeError, RecipeError) as error:
        raise RecipeError(f"{out / _PLAN}: is not a comparison's plan: {error}") from error
    if task != before.task:
        raise RecipeError(f"{out}: holds a comparison on {before.task}, not {task}")
    for name in ("rates", "rate_factor") if before.budget > before.rates else ():
        if choices.get(name, saved[name]) != saved[name]:
            raise RecipeError(
                f"{out}: another --{name.replace('_', '-')} would start its search again and leave "
                "out runs that it has made; widen it with --budget"
            )
    plan = _plan(**{**saved, **choices, "overrides": before.overrides | overrides})
    same_optimizers = dataclasses.replace(plan, optimizers=before.optimizers)
    if changed := differences(before.shared, same_optimizers.shared):
        raise RecipeError(f"{out}: holds another comparison: {'; '.join(changed[:4])}")
    return plan, jobs


def _plan(**fields: Any) -> Plan:
    plan = Plan(**fields)
    if 0 < plan.budget < plan.rates:
        raise RecipeError(f"--budget ({plan.budget}) must cover the first --rates ({plan.rates})")
    if not (data := getattr(plan.shared, "data", None)):
        return plan
    # Stored whole, so that the comparison can resume from another directory.
    return dataclasses.replace(plan, overrides=plan.overrides | {"data": data})


def _without_idle_oam(plan: Plan, task: Task) -> Plan:
    """With no attention weights, OAM is Adam."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        routes = rankone.OAM(task.build_model()).routing()
    if any("attention" in route.rule for route in routes):
        return plan
    return dataclasses.replace(plan, optimizers=[name for name in plan.optimizers if name != "oam"])


def _check_optimizers(plan: Plan, task: Task) -> int:
    """A mistake in the last optimizer's options must not wait for the others to finish.

    Returns the model's number of parameters.
    """
    machine = Machine(plan.shared)
    if isinstance(task, OwnTask):
        # Nor must a mistake in the task leave a folder that looks like a comparison.
        with machine.configured():
            trainer = Trainer(task, plan.shared, machine)
            trainer.step(trainer.objective.batches(range(1, 2)))
            trainer.evaluate()
    model = task.build_model()
    for settings in plan.centres.values():
        build_optimizer(settings, task, model, total_steps(settings, task))
    return sum(weight.numel() for weight in model.parameters())


def _write_results(results: Record, out: Path) -> None:
    storage.write_json(out / _RESULTS, results)
    with storage.replacing(out / _REPORT) as file:
        file.write(render_report(results).encode(errors="replace"))
    with storage.replacing(out / _PLOT) as file:
        file.write(plots.render(results, [plots.loss_by_step, plots.loss_by_time], "png"))


def _print_results(results: Record, console: Console) -> None:
    for headings, rows in filter(None, (result_table(results), decision_table(results))):
        _print_table(headings, rows, console)
    for caveat in caveats(results):
        console.print(caveat)


def _print_table(headings: list[str], rows: list[list[str]], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(
            heading.replace(", ", "\n"),
            justify="left" if heading in ("Optimizer", "Settings") else "right",
            no_wrap=heading not in ("Optimizer", "Settings"),
            overflow="fold",
            min_width=len("NormalizedSGD") if heading == "Optimizer" else None,
        )
    for row in rows:
        table.add_row(*row)
    console.print(table, soft_wrap=False)
