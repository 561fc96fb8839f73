"""A run's files. The training loop reaches the disk only through `RunFolder` and `MetricsLog`."""

import dataclasses
import json
import math
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch

from rankone.recipes.common import storage
from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import Settings, differences, restore
from rankone.recipes.training.log import MetricsLog

Record = dict[str, Any]

_NUMBER = int | float
_LOSS = int | float | None  # None stands for a number that is not finite.
_MACHINE = dict.fromkeys(("device", "hardware", "precision", "python", "torch", "rankone"), str)
_SUMMARY = {
    "status": {"finished", "diverged", "dropped"},
    **dict.fromkeys(("steps", "peak_memory_bytes", "optimizer_state_bytes", "parameters"), int),
    **dict.fromkeys(("train_seconds", "optimizer_seconds", "optimizer_ms_per_step"), _NUMBER),
    **dict.fromkeys(("data", "data_fingerprint"), str),
    "initial_val_loss": _LOSS,
    "basis_variation?": {"mean": _NUMBER, "standard_error": _LOSS, "steps": int},
    "machine": {**_MACHINE, "threads": int},
}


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
        """Exists once the run has finished, diverged or been dropped from a search."""
        if not self._summary.exists():
            return None
        summary = storage.read_json(self._summary)
        storage.check_fields(summary, _SUMMARY, self._summary)
        outcome = _NUMBER if summary["status"] == "finished" else _LOSS
        metrics = {name: _LOSS for name in summary if name.startswith(("val_", "train_"))}
        fields = metrics | dict.fromkeys(("val_loss", "train_loss", "tuning_loss?"), outcome)
        storage.check_fields(summary, fields, self._summary)
        if summary["steps"] < 1:
            raise RecipeError(f"{self._summary}: steps cannot be {summary['steps']}")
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
        storage.write_json(self._settings, dataclasses.asdict(settings))
        with storage.replacing(self._metrics) as file:
            file.writelines(f"{storage.to_json(record)}\n".encode() for record in kept)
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
        return storage.check_format(state, self._checkpoint)

    def finish(self, summary: Record) -> None:
        storage.write_json(self._summary, summary)
        if not self.keep_weights:
            self._checkpoint.unlink(missing_ok=True)


def _read_record(line: str, step: int) -> Record:
    record = json.loads(line)
    if not isinstance(record, dict) or record.get("step") != step:
        raise ValueError(line)
    needed = {"train_loss": _LOSS, "optimizer_seconds": _NUMBER} if step else {"val_loss": _LOSS}
    fields = dict.fromkeys(record, _LOSS) | needed | {"seconds": _NUMBER}
    storage.check_fields(record, fields, f"step {step}")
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
