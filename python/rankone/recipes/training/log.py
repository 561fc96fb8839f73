"""A run's metrics, one record a step."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rankone._tools.output import to_json
from rankone.recipes.common import storage


class History:
    """In memory: all the log that a rank other than the first keeps."""

    def __init__(self, history: list[dict[str, Any]]) -> None:
        self.history = history

    def write(self, record: dict[str, Any]) -> None:
        self.history.append(record)

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass


class MetricsLog(History):
    """In JSON Lines and as TensorBoard events.

    TensorBoard's own writer is a thread, which on a full disk dies with a traceback.
    """

    def __init__(self, path: Path, events: Path, history: list[dict[str, Any]]) -> None:
        super().__init__(history)
        self._folder = path.parent
        self._file = path.open("a", encoding="utf-8", buffering=1)
        events.mkdir(exist_ok=True)
        # TensorBoard reads the files in name order, and forgets the steps from a start's on.
        name = f"events.out.tfevents.{time.time():.6f}"
        self._events = RecordWriter((events / name).open("wb"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=len(history), session_log=SessionLog(status=SessionLog.START))

    def write(self, record: dict[str, Any]) -> None:
        super().write(record)
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in record.items()
            if name != "step"
        ]
        with storage.naming(self._folder):
            self._file.write(to_json(record) + "\n")
            self._add_event(step=record["step"], summary=Summary(value=values))
            self._events.flush()

    def sync(self) -> None:
        """Call before a checkpoint, so that the log on disk is never behind it."""
        with storage.naming(self._folder):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with storage.naming(self._folder), self._file:
            self._events.close()

    def _add_event(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
