"""The one training loop that the tasks share."""

import time
from collections.abc import Callable
from contextlib import closing

from rankone.recipes.common.errors import DataError, RecipeError, first_line
from rankone.recipes.common.settings import Settings
from rankone.recipes.tasks import Task
from rankone.recipes.training.cutoff import Cutoff
from rankone.recipes.training.log import History
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.parallel import ALONE, Team
from rankone.recipes.training.run_folder import Record, RunFolder
from rankone.recipes.training.summary import has_blown_up, summarize
from rankone.recipes.training.trainer import Trainer


def train(
    task: Task,
    settings: Settings,
    folder: RunFolder,
    on_record: Callable[[Record], None] = lambda record: None,
    should_stop: Callable[[], bool] = lambda: False,
    team: Team = ALONE,
    cutoff: Cutoff | None = None,
) -> Record:
    """Trains from the folder's checkpoint, or from the start, and returns the summary.

    Once `should_stop` is true, it saves a checkpoint and raises `KeyboardInterrupt`.
    """
    machine = Machine(settings, team)
    with machine.configured():
        run = _Run(task, settings, machine, folder)
        with closing(run.open_log()) as log, closing(run.batches):
            try:
                run.loop(log, on_record, should_stop, cutoff)
            except DataError as error:
                if should_stop():
                    raise KeyboardInterrupt from error
                raise
        summary = summarize(log.history, task, run.trainer, machine, run.peak_memory())
    team.from_leader(lambda: folder.finish(summary))
    return summary


class _Run:
    def __init__(self, task: Task, settings: Settings, machine: Machine, folder: RunFolder) -> None:
        self._data = task.data
        self._settings = settings
        self._machine = machine
        self._team = machine.team
        self._folder = folder
        self._earlier_peak_memory = 0
        self.trainer = Trainer(task, settings, machine)
        if checkpoint := self._team.from_leader(folder.load_checkpoint):
            self._restore(checkpoint)
        self._steps = range(self.trainer.steps_done + 1, self.trainer.total_steps + 1)
        self.batches = self.trainer.objective.batches(self._steps)

    def open_log(self) -> History:
        logs: list[History] = []

        def open_files() -> list[Record]:
            logs.append(self._folder.start(self._settings, self.trainer.steps_done))
            return logs[0].history

        history = self._team.from_leader(open_files)
        return logs[0] if logs else History(history)

    def loop(
        self,
        log: History,
        on_record: Callable[[Record], None],
        should_stop: Callable[[], bool],
        cutoff: Cutoff | None,
    ) -> None:
        trainer = self.trainer
        if not log.history:
            log.write({"step": 0, "seconds": 0.0, **trainer.evaluate()})
            on_record(log.history[-1])
        saved_at = time.monotonic()
        for step in self._steps:
            started = self._machine.clock()
            try:
                metrics = trainer.step(self.batches)
            except DataError:
                # The signal to stop has also ended the workers of the user's loader.
                if should_stop() and trainer.steps_done:
                    self._save(log)
                raise
            seconds = log.history[-1]["seconds"] + self._machine.clock() - started
            seconds -= metrics.pop("monitor_seconds", 0.0)
            if self._evaluates_at(step):
                metrics |= trainer.evaluate()
            log.write({"step": step, "seconds": seconds, **metrics})
            on_record(log.history[-1])
            if has_blown_up(metrics) or (cutoff and cutoff.drops(log.history[-1])):
                return
            due = time.monotonic() - saved_at >= self._settings.checkpoint_seconds
            # Saving takes every rank, so they decide together.
            stopping, due = map(any, zip(*self._team.gather((should_stop(), due)), strict=True))
            if stopping or due or (step == trainer.total_steps and self._folder.keep_weights):
                self._save(log)
                saved_at = time.monotonic()
            if stopping:
                raise KeyboardInterrupt

    def peak_memory(self) -> int:
        return max(self._earlier_peak_memory, *self._team.gather(self._machine.peak_memory()))

    def _evaluates_at(self, step: int) -> bool:
        """True at evenly spaced steps, the last among them."""
        count, total = self._settings.evaluations, self.trainer.total_steps
        return step * count // total > (step - 1) * count // total

    def _save(self, log: History) -> None:
        log.sync()
        extras = {"data_fingerprint": self._data.fingerprint, "peak_memory": self.peak_memory()}
        state = self.trainer.state_dict() | extras
        self._team.from_leader(lambda: self._folder.save_checkpoint(state))

    def _restore(self, checkpoint: Record) -> None:
        try:
            check_same_data(checkpoint, self._data.fingerprint, self._folder)
            self.trainer.load_state_dict(checkpoint)
            self._earlier_peak_memory = int(checkpoint["peak_memory"])
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise RecipeError(
                f"{self._folder.path}: the checkpoint does not fit this run: {first_line(error)}"
            ) from error


def check_same_data(saved: Record, fingerprint: str, folder: RunFolder) -> None:
    # What follows the "+" covers the files that a task imports, which earlier runs did not record.
    if saved["data_fingerprint"] not in (fingerprint, fingerprint.partition("+")[0]):
        raise RecipeError(
            f"{folder.path}: the data has changed since this run began, or the task's code has; "
            "choose another --out"
        )
