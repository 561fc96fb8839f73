"""Carries out a plan's runs."""

import dataclasses
import functools
from collections.abc import Callable, Container
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from rankone.recipes.common.settings import Settings
from rankone.recipes.comparison.plan import Plan, Trial, label_of
from rankone.recipes.comparison.processes import Job, Launcher, Process
from rankone.recipes.tasks.base import DataInfo, Task
from rankone.recipes.training.cutoff import Cutoff
from rankone.recipes.training.loop import check_same_data, train
from rankone.recipes.training.run_folder import Record, RunFolder
from rankone.recipes.training.terminal import ProgressBar
from rankone.recipes.training.trainer import total_steps


def folder_of(trial: Trial, out: Path) -> RunFolder:
    return RunFolder(out / trial.folder, keep_weights=False)


@dataclasses.dataclass
class Runner:
    plan: Plan
    data: DataInfo
    out: Path
    summaries: dict[Trial, Record] = dataclasses.field(default_factory=dict)

    def find_ended(self, running: Container[Trial] = ()) -> None:
        """Adds the summaries in `out`, each checked to belong to this plan and this data."""
        count = None
        while count != len(self.summaries):
            count = len(self.summaries)
            for trial in self._waiting(running):
                folder = folder_of(trial, self.out)
                folder.check_usable(self.plan.settings_of(trial), resume=True)
                if summary := folder.summary():
                    check_same_data(summary, self.data.fingerprint, folder)
                    self.summaries[trial] = summary

    def run_here(self, task: Task, bar: ProgressBar, should_stop: Callable[[], bool]) -> None:
        while pending := self._waiting():
            show = functools.partial(self._show, bar, _name(pending[0]))
            self._record(pending[0], self._job(pending[0], jobs=1)(task, show, should_stop), bar)

    def run_apart(
        self, launcher: Launcher, jobs: int, bar: ProgressBar, should_stop: Callable[[], bool]
    ) -> None:
        running: dict[Trial, Process] = {}
        try:
            while self._waiting() and not should_stop():
                for trial in self._waiting(running)[: jobs - len(running)]:
                    running[trial] = launcher.start(self._job(trial, jobs))
                title = _name(*running) if len(running) == 1 else f"{len(running)} runs at once"
                while not (should_stop() or any(each.done for each in running.values())):
                    ready = wait([each.connection for each in running.values()], timeout=0.25)
                    for process in running.values():
                        if process.connection in ready:
                            process.receive()
                    self._show(bar, title, sum(each.progress or 0 for each in running.values()))
                for trial in [trial for trial, process in running.items() if process.done]:
                    self._record(trial, running.pop(trial).result, bar, running)
        except Exception:
            if not should_stop():  # The signal to stop may have ended a process as it started.
                raise
        finally:
            for process in running.values():
                process.ask_to_stop()
            for process in running.values():
                with suppress(Exception, KeyboardInterrupt):
                    process.finish()
        if self._waiting():
            raise KeyboardInterrupt

    def _waiting(self, running: Container[Trial] = ()) -> list[Trial]:
        return [trial for trial in self.plan.pending(self.summaries) if trial not in running]

    def _job(self, trial: Trial, jobs: int) -> Job:
        settings, cutoff = self.plan.settings_of(trial), None
        if jobs > 1:
            settings = settings.model_copy(update={"threads": settings.threads or 1})
        if rival := self.plan.rival_of(trial, self.summaries):
            steps = self.summaries[rival]["steps"]
            cutoff = Cutoff.behind(folder_of(rival, self.out).metrics(steps))
        return functools.partial(_train, settings, folder_of(trial, self.out), cutoff)

    def _show(self, bar: ProgressBar, title: str, progress: float) -> None:
        bar.update(len(self.summaries) + progress, title)

    def _record(
        self, trial: Trial, summary: Any, bar: ProgressBar, running: Container[Trial] = ()
    ) -> None:
        check_same_data(summary, self.data.fingerprint, folder_of(trial, self.out))
        self.summaries[trial] = summary
        outcome = f"{summary['status']} by step {summary['steps']}"
        if summary["status"] == "finished":
            outcome = f"val loss {summary['initial_val_loss']:.3f} -> {summary['val_loss']:.3f}"
        self._show(bar, _name(trial), 0)
        bar.print(f"[{len(self.summaries)}/{self.plan.run_count}] {_name(trial)}: {outcome}")
        # A widened search may come to runs that an earlier one made.
        self.find_ended(running)


def _train(
    settings: Settings,
    folder: RunFolder,
    cutoff: Cutoff | None,
    task: Task,
    show: Callable[[float], None],
    should_stop: Callable[[], bool],
) -> Record:
    steps = total_steps(settings, task.data)
    return train(
        task, settings, folder, lambda done: show(done["step"] / steps), should_stop, cutoff=cutoff
    )


def _name(trial: Trial) -> str:
    settings = ", ".join([f"lr {trial.lr:g}", *trial.changes])
    return f"{label_of(trial.optimizer)}, {settings}, seed {trial.seed}"
