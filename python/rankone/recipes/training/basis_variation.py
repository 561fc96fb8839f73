"""Follows ROBN's basis variation, the quantity that its convergence proof needs to average out."""

import math
import statistics
from typing import Any

import rankone
from rankone.recipes.training.machine import Machine


class BasisVariation:
    """Hands each observation to the metrics, which unlike a monitor outlive a resume."""

    def __init__(self, optimizer: rankone.ROBN, every: int, machine: Machine) -> None:
        self._machine = machine
        self._seconds = 0.0
        # The monitor works inside `step()`. Hooks on either side keep it out of the timings.
        optimizer.register_step_post_hook(self._start_clock)
        self._monitor = rankone.Monitor(optimizer, every=every)
        optimizer.register_step_post_hook(self._stop_clock)

    def take(self) -> dict[str, float]:
        """The last step's `monitor_seconds` and, if it was observed, its sum over the matrices."""
        metrics = {"monitor_seconds": self._seconds}
        if records := self._monitor.records:
            metrics["basis_variation"] = sum(record["basis_variation"] for record in records)
        records.clear()
        self._seconds = 0.0
        return metrics

    def _start_clock(self, *_: object) -> None:
        self._seconds -= self._machine.clock()

    def _stop_clock(self, *_: object) -> None:
        self._seconds += self._machine.clock()


def summarize_variation(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """The run's mean, with a standard error that takes the steps as independent."""
    values = [record["basis_variation"] for record in steps if "basis_variation" in record]
    if not values or not all(map(math.isfinite, values)):
        return {}
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    mean = statistics.fmean(values)
    return {"basis_variation": {"mean": mean, "standard_error": error, "steps": len(values)}}
