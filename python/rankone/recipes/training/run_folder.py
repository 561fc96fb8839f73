"""A run's files. The training loop reaches the disk only through `RunFolder` and `MetricsLog`."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, Literal, cast

import torch
from pydantic import BaseModel

from rankone._tools.output import to_json
from rankone.recipes.common import storage
from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import Settings, differences, restore
from rankone.recipes.common.validation import Count, Number, Whole, explaining
from rankone.recipes.training.log import MetricsLog

Record = dict[str, Any]

_SETTINGS_VERSION = 2


class _Machine(BaseModel, strict=True):
    device: str
    hardware: str
    threads: Count
    precision: str
    python: str
    torch: str
    rankone: str


class _Variation(BaseModel, strict=True):
    mean: Number
    standard_error: Number | None
    steps: Count


class _Measures(BaseModel, strict=True, extra="allow"):
    """A task names its own metrics. None stands for a number that is not finite."""

    __pydantic_extra__: dict[str, Number | None]


class _Start(_Measures):
    seconds: Number
    val_loss: Number | None


class _Step(_Measures):
    seconds: Number
    optimizer_seconds: Number
    train_loss: Number | None


class _Summary(_Measures):
    status: Literal["finished", "diverged", "dropped"]
    steps: Count
    val_loss: Number | None
    initial_val_loss: Number | None
    train_loss: Number | None
    basis_variation: _Variation | None = None
    train_seconds: Number
    optimizer_seconds: Number
    optimizer_ms_per_step: Number
    peak_memory_bytes: Whole
    optimizer_state_bytes: Whole
    parameters: Whole
    data: str
    data_fingerprint: str
    machine: _Machine


class _Finished(_Summary):
    val_loss: Number
    train_loss: Number
    tuning_loss: Number = math.nan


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
        values, version = storage.read_json(self._settings, _SETTINGS_VERSION)
        with explaining(f"{self._settings}: is not a run's settings: "):
            return restore(values, version)

    def summary(self) -> Record | None:
        """Exists once the run has finished, diverged or been dropped from a search."""
        if not self._summary.exists():
            return None
        summary, _ = storage.read_json(self._summary)
        with explaining(f"{self._summary}: "):
            (_Finished if summary.get("status") == "finished" else _Summary).model_validate(summary)
        return summary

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

    def start(self, settings: Settings, step: int) -> MetricsLog:
        """Opens the log to continue after `step`, dropping whatever a killed run wrote past it."""
        self.path.mkdir(parents=True, exist_ok=True)
        kept = self.metrics(through=step) if step else []
        storage.write_json(self._settings, settings.model_dump(), _SETTINGS_VERSION)
        with storage.replacing(self._metrics) as file:
            file.writelines(f"{to_json(record)}\n".encode() for record in kept)
        return MetricsLog(self._metrics, self.path / "tensorboard", kept)

    def metrics(self, through: int) -> list[Record]:
        """The records of steps 0 to `through`."""
        with self._metrics.open(encoding="utf-8-sig") as file:
            lines = (line for line in file if not line.isspace())
            try:
                return [_read_record(next(lines, ""), step) for step in range(through + 1)]
            except (ValueError, RecursionError) as error:
                raise RecipeError(f"{self._metrics}: is damaged before step {through}") from error
            except RecipeError as error:
                raise RecipeError(f"{self._metrics}: is damaged: {error}") from error

    def save_checkpoint(self, state: Record) -> None:
        with storage.replacing(self._checkpoint) as file:
            sink = _Sink(file)
            torch.save({"format_version": storage.FORMAT_VERSION, **state}, cast(BinaryIO, sink))
            if sink.error:
                raise sink.error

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
        storage.take_version(state, self._checkpoint)
        return dict(state)

    def finish(self, summary: Record) -> None:
        storage.write_json(self._summary, summary)
        if not self.keep_weights:
            self._checkpoint.unlink(missing_ok=True)


def _read_record(line: str, step: int) -> Record:
    record = json.loads(line)
    if not isinstance(record, dict) or record.get("step") != step:
        raise ValueError(line)
    with explaining(f"step {step}: "):
        (_Step if step else _Start).model_validate(record)
    return {name: math.nan if value is None else value for name, value in record.items()}


class _Sink:
    """Keeps a failed write's error from torch's writer, which would bury it under its own."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        try:
            if not self.error:
                self._file.write(data)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        pass
