"""A run's files. The training loop reaches the disk only through `RunFolder` and `MetricsLog`."""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from rankone.recipes.common import storage
from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import Settings, differences, restore

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path, *, keep_weights: bool = True) -> None:
        self.path = path
        self.keep_weights = keep_weights
        self._settings = path / "settings.json"
        self._metrics = path / "metrics.jsonl"
        self._checkpoint = path / "checkpoint.pt"
        self._summary = path / "summary.json"

    def saved_settings(self) -> Settings | None:
        if not self._settings.exists():
            return None
        values = storage.read_json(self._settings)
        try:
            return restore(values)
        except (RecipeError, TypeError) as error:
            raise RecipeError(f"{self._settings}: is not a run's settings: {error}") from error

    def summary(self) -> Record | None:
        """Exists once the run has finished or diverged."""
        return storage.read_json(self._summary) if self._summary.exists() else None

    def check_usable(self, settings: Settings, *, resume: bool) -> None:
        """Refuses to lose a run's progress, or to continue it under other settings."""
        saved = self.saved_settings()
        if saved is None:
            for file in (self._metrics, self._checkpoint, self._summary):
                if file.exists():
                    raise RecipeError(f"{file}: would be overwritten; choose another --out")
        elif resume:
            if changed := differences(saved, settings):
                raise RecipeError(f"{self.path}: holds another run: {'; '.join(changed[:4])}")
        elif self._summary.exists():
            raise RecipeError(f"{self.path}: holds a finished run; choose another --out")
        elif self._checkpoint.exists():
            raise RecipeError(
                f"{self.path}: holds an unfinished run; add --resume, or choose another --out"
            )

    def start(self, settings: Settings, step: int) -> "MetricsLog":
        """Opens the log to continue after `step`, dropping whatever a killed run wrote past it."""
        self.path.mkdir(parents=True, exist_ok=True)
        storage.write_json(self._settings, dataclasses.asdict(settings))
        kept = self.metrics(through=step) if step else []
        with storage.replacing(self._metrics) as file:
            file.writelines(f"{storage.to_json(record)}\n".encode() for record in kept)
        return MetricsLog(self._metrics, self.path / "tensorboard", kept)

    def metrics(self, through: int) -> list[Record]:
        """The records of steps 0 to `through`."""
        with self._metrics.open(encoding="utf-8") as file:
            try:
                return [_read_record(file.readline(), step) for step in range(through + 1)]
            except ValueError as error:
                raise RecipeError(f"{self._metrics}: is damaged before step {through}") from error

    def save_checkpoint(self, state: Record) -> None:
        with storage.replacing(self._checkpoint) as file:
            torch.save({"format_version": storage.FORMAT_VERSION, **state}, file)

    def load_checkpoint(self) -> Record | None:
        if not self._checkpoint.exists():
            return None
        try:
            # torch writes checksums but does not read them.
            with zipfile.ZipFile(self._checkpoint) as archive:
                if part := archive.testzip():
                    raise zipfile.BadZipFile(f"wrong checksum in {part}")
            state = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
        except Exception as error:  # Unzipping and unpickling raise errors of every kind.
            raise RecipeError(
                f"{self._checkpoint}: is damaged or unreadable: {first_line(error)}"
            ) from error
        return storage.check_format(state, self._checkpoint)

    def finish(self, summary: Record) -> None:
        storage.write_json(self._summary, summary)
        if not self.keep_weights:
            self._checkpoint.unlink(missing_ok=True)


def _read_record(line: str, step: int) -> Record:
    record = json.loads(line)
    if not isinstance(record, dict) or record.get("step") != step:
        raise ValueError(line)
    return record


class History:
    """One record a step, in memory: all the log that a rank other than the first keeps."""

    def __init__(self, history: list[Record]) -> None:
        self.history = history

    def write(self, record: Record) -> None:
        self.history.append(record)

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


class MetricsLog(History):
    """One record a step, in JSON Lines and as TensorBoard events."""

    def __init__(self, path: Path, events: Path, history: list[Record]) -> None:
        super().__init__(history)
        self._file = path.open("a", encoding="utf-8", buffering=1)
        self._events = SummaryWriter(str(events), purge_step=len(history), max_queue=1000)

    def write(self, record: Record) -> None:
        super().write(record)
        self._file.write(storage.to_json(record) + "\n")
        for name, value in record.items():
            if name != "step":
                self._events.add_scalar(name, value, record["step"])

    def sync(self) -> None:
        """Call before a checkpoint, so that the log on disk is never behind it."""
        os.fsync(self._file.fileno())
        self._events.flush()

    def close(self) -> None:
        self._file.close()
        self._events.close()
