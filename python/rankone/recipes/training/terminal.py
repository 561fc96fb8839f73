"""What the commands show while they work, and how they take Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from rankone.recipes.tasks.base import DataInfo


def new_console() -> Console:
    # Paths and option values are the user's text, not markup.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def announce_data(console: Console, data: DataInfo) -> None:
    console.print(f"Data: {data.description}", *data.notes, sep="\n")


class ProgressBar:
    """A live bar on a terminal. A log file gets only the lines given to `print`."""

    def __init__(self, console: Console, total: int) -> None:
        self._total = total
        self._first: tuple[float, float] | None = None
        self._done = self._drawn_at = 0.0
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            auto_refresh=False,  # Its thread could hold a lock just as a run is forked.
            speed_estimate_period=300,
            disable=not console.is_terminal,
        )
        self._bar = self._progress.add_task("starting", total=total)

    def __enter__(self) -> "ProgressBar":
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress.stop()

    def update(self, done: float, description: str) -> None:
        if self._first is None:
            # Work from before a resume must not count towards the speed.
            self._first = (time.monotonic(), done)
            self._progress.reset(self._bar, completed=int(done))
        self._done = done
        self._progress.update(self._bar, completed=done, description=description)
        if time.monotonic() - self._drawn_at > 0.5:
            self._drawn_at = time.monotonic()
            self._progress.refresh()

    def print(self, line: str) -> None:
        if self._first is not None and self._first[1] < self._done < self._total:
            since, done_then = self._first
            pace = (time.monotonic() - since) / (self._done - done_then)
            line += f"  ({timedelta(seconds=round(pace * (self._total - self._done)))} left)"
        self._progress.console.print(line)


@contextmanager
def deferred_interrupts() -> Iterator[Callable[[], bool]]:
    """Turns the first Ctrl-C or SIGTERM into a request to stop. A second one acts at once."""
    requested = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()  # No other can take signals.
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        restore()
        requested.set()
        stop_watching_loaders()

    for number in previous:
        signal.signal(number, request)
    try:
        yield requested.is_set
    finally:
        restore()


def stop_watching_loaders() -> None:
    """If the same signal ends a loader's worker, torch must not raise in the middle of a save."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
