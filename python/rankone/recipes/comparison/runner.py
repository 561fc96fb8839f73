"""Carries out a plan's runs, here or in several processes."""

import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Container
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.synchronize import Event
from pathlib import Path

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import Settings
from rankone.recipes.comparison.plan import Plan, Trial, label_of
from rankone.recipes.tasks import Task, load_task
from rankone.recipes.training.cutoff import Cutoff
from rankone.recipes.training.loop import check_same_data, train
from rankone.recipes.training.run_folder import Record, RunFolder
from rankone.recipes.training.terminal import ProgressBar, stop_watching_loaders
from rankone.recipes.training.trainer import total_steps


def folder_of(trial: Trial, out: Path) -> RunFolder:
    return RunFolder(out / trial.folder, keep_weights=False)


def ended_runs(plan: Plan, task: Task, out: Path) -> dict[Trial, Record]:
    """The summaries already in `out`, each checked to belong to this plan and this data."""
    summaries: dict[Trial, Record] = {}
    _add_ended(summaries, plan, task, out)
    return summaries


def _add_ended(
    summaries: dict[Trial, Record],
    plan: Plan,
    task: Task,
    out: Path,
    running: Container[Trial] = (),
) -> None:
    def waiting() -> list[Trial]:
        return [trial for trial in plan.pending(summaries) if trial not in running]

    while found := _ended_among(waiting(), plan, task, out):
        summaries |= found


def _ended_among(trials: list[Trial], plan: Plan, task: Task, out: Path) -> dict[Trial, Record]:
    found = {}
    for trial in trials:
        folder = folder_of(trial, out)
        folder.check_usable(plan.settings_of(trial), resume=True)
        if summary := folder.summary():
            check_same_data(summary, task.data.fingerprint, folder)
            found[trial] = summary
    return found


@dataclasses.dataclass
class Runner:
    plan: Plan
    task: Task
    out: Path
    summaries: dict[Trial, Record]
    bar: ProgressBar
    should_stop: Callable[[], bool]

    def run_here(self) -> None:
        while pending := self.plan.pending(self.summaries):
            self._record(pending[0], self._train(pending[0]))

    def run_in_processes(self, jobs: int, cache: Path, given: object | None) -> None:
        # A forked child could use neither CUDA nor the parent's OpenMP threads.
        context = multiprocessing.get_context("spawn")
        stop = context.Event()
        running: dict[Future[Record], Trial] = {}
        with ProcessPoolExecutor(jobs, context, _start_worker, (stop, given)) as pool:
            try:
                while pending := self.plan.pending(self.summaries):
                    waiting = [trial for trial in pending if trial not in running.values()]
                    for trial in waiting[: jobs - len(running)]:
                        job = (self.plan.settings_of(trial), folder_of(trial, self.out), cache)
                        running[pool.submit(_train_in_worker, *job, self._cutoff(trial))] = trial
                    self.bar.update(len(self.summaries), f"{len(running)} runs at once")
                    done, _ = wait(running, timeout=0.25, return_when=FIRST_COMPLETED)
                    for future in done:
                        self._record(running.pop(future), future.result(), running.values())
                    if self.should_stop():
                        raise KeyboardInterrupt
            except BrokenProcessPool as error:
                if self.should_stop():
                    raise KeyboardInterrupt from error
                raise RecipeError(
                    f"one of the {jobs} processes died, perhaps out of memory; "
                    "continue with --resume and fewer --jobs"
                ) from error
            finally:
                stop.set()

    def _train(self, trial: Trial) -> Record:
        settings = self.plan.settings_of(trial)
        steps = total_steps(settings, self.task)

        def show(record: Record) -> None:
            self.bar.update(len(self.summaries) + record["step"] / steps, _name(trial))

        folder, cutoff = folder_of(trial, self.out), self._cutoff(trial)
        return train(self.task, settings, folder, show, self.should_stop, cutoff=cutoff)

    def _cutoff(self, trial: Trial) -> Cutoff | None:
        if not (rival := self.plan.rival_of(trial, self.summaries)):
            return None
        return Cutoff.behind(folder_of(rival, self.out).metrics(self.summaries[rival]["steps"]))

    def _record(self, trial: Trial, summary: Record, running: Container[Trial] = ()) -> None:
        check_same_data(summary, self.task.data.fingerprint, folder_of(trial, self.out))
        self.summaries[trial] = summary
        outcome = f"{summary['status']} by step {summary['steps']}"
        if summary["status"] == "finished":
            outcome = f"val loss {summary['initial_val_loss']:.3f} -> {summary['val_loss']:.3f}"
        count = f"[{len(self.summaries)}/{self.plan.run_count}]"
        self.bar.update(len(self.summaries), _name(trial))
        self.bar.print(f"{count} {_name(trial)}: {outcome}")
        # A widened search may come to runs that an earlier one made.
        _add_ended(self.summaries, self.plan, self.task, self.out, running)


def _name(trial: Trial) -> str:
    settings = ", ".join([f"lr {trial.lr:g}", *trial.changes])
    return f"{label_of(trial.optimizer)}, {settings}, seed {trial.seed}"


@dataclasses.dataclass
class _Worker:
    """What a worker process keeps between its runs."""

    stop: Event
    given: object | None
    task: Task | None = None


_worker: _Worker


def _start_worker(stop: Event, given: object | None) -> None:
    global _worker
    _worker = _Worker(stop, given)
    # The parent takes Ctrl-C, and `stop` lets each run save its checkpoint first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _train_in_worker(
    settings: Settings, folder: RunFolder, cache: Path, cutoff: Cutoff | None
) -> Record:
    if _worker.task is None:
        _worker.task = load_task(settings, cache, _worker.given)
    settings = dataclasses.replace(settings, threads=settings.threads or 1)
    # SIGTERM may come from a job scheduler and again from the pool. It waits for the checkpoint.
    terminated = threading.Event()

    def defer(*_: object) -> None:
        terminated.set()
        stop_watching_loaders()

    signal.signal(signal.SIGTERM, defer)

    def should_stop() -> bool:
        return terminated.is_set() or _worker.stop.is_set()

    try:
        return train(_worker.task, settings, folder, should_stop=should_stop, cutoff=cutoff)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if terminated.is_set():
            signal.raise_signal(signal.SIGTERM)
