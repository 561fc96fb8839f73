"""Condenses a run's metrics into `summary.json`."""

import math
import statistics

import torch

from rankone.recipes.tasks import Task
from rankone.recipes.training.basis_variation import summarize_variation
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.run_folder import Record
from rankone.recipes.training.trainer import Trainer

_CLOSING_SHARE = 0.05


def has_blown_up(record: Record) -> bool:
    losses = (record.get(name, 0) for name in ("train_loss", "val_loss", "tuning_loss"))
    return not all(map(math.isfinite, losses))


def summarize(
    history: list[Record], task: Task, trainer: Trainer, machine: Machine, peak_memory: int
) -> Record:
    start, *steps = history
    last = steps[-1]
    closing = steps[-math.ceil(_CLOSING_SHARE * len(steps)) :]
    training: Record = {
        name: statistics.fmean(record[name] for record in closing)
        for name in ("train_loss", "train_accuracy")
        if all(name in record for record in closing)
    }
    # A normalized step is bounded, so too high a rate often ends in a huge loss and not in NaN.
    twice_as_bad = start["val_loss"] + abs(start["val_loss"])
    if has_blown_up(last) or min(last["val_loss"], training["train_loss"]) > twice_as_bad:
        status = "diverged"
    else:
        status = "finished" if last["step"] == trainer.total_steps else "dropped"
    scores = last if status == "finished" else dict.fromkeys(start)
    final = {name: scores[name] for name in scores if name.startswith(("val_", "tuning_"))}
    optimizer_seconds = [record["optimizer_seconds"] for record in steps]
    return {
        "status": status,
        "steps": last["step"],
        **final,
        "initial_val_loss": start["val_loss"],
        **training,
        **summarize_variation(steps),
        "train_seconds": last["seconds"],
        "optimizer_seconds": sum(optimizer_seconds),
        "optimizer_ms_per_step": 1000 * statistics.median(optimizer_seconds),
        "peak_memory_bytes": peak_memory,
        "optimizer_state_bytes": _state_bytes(trainer.optimizer),
        "parameters": sum(weight.numel() for weight in trainer.model.parameters()),
        "data": task.data.description,
        "data_fingerprint": task.data.fingerprint,
        "machine": machine.describe(),
    }


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
