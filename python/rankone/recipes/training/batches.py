"""Loads micro-batches, in this process or in workers, with the same result."""

import signal
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import BuiltInSettings
from rankone.recipes.data.order import chunks, derive_seed, samples_at
from rankone.recipes.tasks.base import Batch, BuiltInTask
from rankone.recipes.training.parallel import ALONE, Team

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Batches:
    """Close each generator when done with it: only that ends its workers."""

    def __init__(
        self, task: BuiltInTask, settings: BuiltInSettings, device: torch.device, team: Team = ALONE
    ) -> None:
        if settings.batch_size % team.size:
            raise RecipeError(
                f"batch_size ({settings.batch_size}) must be a multiple of the ranks ({team.size})"
            )
        self._team = team
        self._share = settings.batch_size // team.size
        self._samples_per_pass = min(self._share, settings.samples_per_pass)
        self._task = task
        self._settings = settings
        self._device = device

    def passes(self, step: int) -> list[range]:
        """The positions in the data order that each of this rank's passes of `step` takes."""
        first = (step - 1) * self._settings.batch_size + self._team.rank * self._share
        return chunks(range(first, first + self._share), self._samples_per_pass)

    def training(self, steps: range) -> Generator[Batch, None, None]:
        passes = (positions for step in steps for positions in self.passes(step))
        return self._load(_Training(self._task, self._settings.seed), passes)

    def validation(self, part: slice) -> Generator[tuple[Batch, bool], None, None]:
        """Batches, and whether each counts: under FSDP every rank must make as many passes."""
        size = self._task.data.val_size
        count = min(size, self._settings.eval_samples or size)
        passes = chunks(range(count)[part], self._samples_per_pass)
        mine = passes[self._team.rank :: self._team.size]
        padding = passes[: len(passes[:: self._team.size]) - len(mine)]
        with closing(self._load(_Validation(self._task, count), mine + padding)) as batches:
            yield from ((batch, number < len(mine)) for number, batch in enumerate(batches))

    def _load(self, source: "_Source", passes: Iterable[range]) -> Generator[Batch, None, None]:
        loader = DataLoader(
            source,
            batch_size=None,
            sampler=passes,
            num_workers=self._settings.workers,
            worker_init_fn=_ignore_interrupts,
            pin_memory=self._device.type == "cuda" and self._settings.workers > 0,
        )
        # Workers inherit the mask, which guards them until they have started.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            batches: Any = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for batch in batches:
                if isinstance(batch, RecipeError):
                    raise batch
                inputs, targets = (part.to(self._device, non_blocking=True) for part in batch)
                yield inputs, targets
        finally:
            if loader.num_workers:
                # At exit Python would send them SIGTERM, and wait for ever.
                batches._shutdown_workers()


class _Source(Dataset[Batch | RecipeError]):
    def __getitem__(self, positions: range) -> Batch | RecipeError:
        try:
            return self.load(positions)
        except RecipeError as error:
            # Raised in a worker, it would come back wrapped in a traceback.
            return error

    def load(self, positions: range) -> Batch:
        raise NotImplementedError


class _Training(_Source):
    def __init__(self, task: BuiltInTask, seed: int) -> None:
        self._task = task
        self._seed = seed

    def load(self, positions: range) -> Batch:
        torch.default_generator.manual_seed(derive_seed(self._seed, "augment", positions.start))
        size = self._task.data.train_size
        return self._task.train_batch(samples_at(positions, size, self._seed))


class _Validation(_Source):
    def __init__(self, task: BuiltInTask, count: int) -> None:
        self._task = task
        self._count = count

    def load(self, positions: range) -> Batch:
        # Evenly spaced, since a folder's images are sorted by class.
        return self._task.val_batch(np.array(positions) * self._task.data.val_size // self._count)


def _ignore_interrupts(worker: int) -> None:
    """A terminal or a job scheduler signals every process, but the run must finish its step."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
