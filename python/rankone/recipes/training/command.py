"""`rankone train`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from rankone.recipes.common import storage
from rankone.recipes.common.presets import resolve
from rankone.recipes.common.settings import Settings, override, parse_optimizer
from rankone.recipes.tasks import load_task
from rankone.recipes.training import terminal
from rankone.recipes.training.loop import train
from rankone.recipes.training.parallel import ALONE, Team
from rankone.recipes.training.run_folder import Record, RunFolder
from rankone.recipes.training.trainer import total_steps


def run_training(
    task_name: str,
    preset: str | None,
    optimizer: str,
    overrides: Mapping[str, str],
    out: Path | None,
    resume: bool,
    team: Team = ALONE,
) -> int:
    name, own_overrides = parse_optimizer(optimizer)
    settings = resolve(task_name, preset or "small", optimizer, overrides)
    default = Path("runs", f"{settings.task_name}-{name}")
    folder = RunFolder(
        out or team.from_leader(lambda: storage.numbered_folder(default, latest=resume))
    )
    console = terminal.new_console()
    console.quiet = not team.leads
    with ExitStack() as claimed:
        cache = team.from_leader(lambda: claimed.enter_context(storage.claim(folder.path)))
        saved = team.from_leader(folder.saved_settings) if resume else None
        if saved is not None and saved.task == task_name:
            # What the command leaves out is as it was; what it gives must agree.
            named = saved.model_dump() | {"optimizer": name, "preset": preset or saved.preset}
            settings = override(named, {**overrides, **own_overrides})
        team.from_leader(lambda: folder.check_usable(settings, resume=resume))
        if resume and saved is None:
            console.print(f"Nothing to resume in {folder.path}; starting a new run.")
        summary = team.from_leader(folder.summary)
        if summary is None:
            summary = _train_with_progress(settings, folder, cache, console, team)
        else:
            console.print("This run has already ended.")
    console.print(_outcome(summary))
    console.print(f"Results are in {folder.path}")
    return int(summary["status"] == "diverged")


def _train_with_progress(
    settings: Settings, folder: RunFolder, cache: Path, console: Console, team: Team
) -> Record:
    with console.status("Reading the data"):
        task = team.leader_first(lambda: load_task(settings, cache))
    terminal.announce_data(console, task.data)
    total = total_steps(settings, task.data)
    with terminal.ProgressBar(console, total) as bar, terminal.deferred_interrupts() as stop:

        def show(record: Record) -> None:
            step = f"step {record['step']:>{len(str(total))}}/{total}"
            bar.update(record["step"], f"{step}  {_measures(record, 'train')}")
            if "val_loss" in record:
                bar.print(f"{step}  {_measures(record, 'val')}")

        return train(task, settings, folder, show, stop, team)


def _measures(record: Record, split: str) -> str:
    if (loss := record.get(f"{split}_loss")) is None:
        return ""
    parts = [f"{split} loss {loss:.4f}"]
    for key, value in record.items():
        name = key.removeprefix(f"{split}_")
        if name not in (key, "loss") and value is not None:
            parts.append(f"{name} {value:{'.2%' if name == 'accuracy' and value <= 1 else '.4g'}}")
    return ", ".join(parts)


def _outcome(summary: Record) -> str:
    if summary["status"] == "dropped":
        return f"A search dropped this run at step {summary['steps']}."
    if summary["status"] == "diverged":
        return f"Diverged by step {summary['steps']}. Try a lower --lr."
    outcome = (
        f"Finished {summary['steps']:,} steps with {summary['parameters']:,} parameters: "
        f"{_measures(summary, 'val')}; optimizer {summary['optimizer_ms_per_step']:.2f} ms a step; "
        f"peak memory {summary['peak_memory_bytes'] / 2**20:,.0f} MiB"
    )
    if variation := summary.get("basis_variation"):
        outcome += f"\nMean basis variation {variation['mean']:.2g}"
        if variation["standard_error"] is not None:
            outcome += f", standard error {variation['standard_error']:.2g}"
    return outcome
