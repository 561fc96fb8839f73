"""A model with its optimizer: one step, one evaluation, and the state between steps."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import rankone
from rankone.recipes.basis_variation import BasisVariation
from rankone.recipes.batches import Batches
from rankone.recipes.data.order import derive_seed
from rankone.recipes.machine import Machine
from rankone.recipes.optimizers import build_optimizer, lr_factor
from rankone.recipes.settings import Settings
from rankone.recipes.tasks.base import Batch, Task


def total_steps(settings: Settings, task: Task) -> int:
    samples = (settings.epochs or 0) * task.data.train_size
    return settings.steps or math.ceil(samples / settings.batch_size)


class Trainer:
    """Every random draw is seeded from its place in the run, so the state holds no generator."""

    def __init__(self, task: Task, settings: Settings, machine: Machine) -> None:
        self._task = task
        self._settings = settings
        self._machine = machine
        self.total_steps = total_steps(settings, task)
        self.steps_done = 0
        self.batches = Batches(task, settings, machine.device)
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        self.model = task.build_model().to(machine.device)
        self.optimizer = build_optimizer(settings, task, self.model, self.total_steps)
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._scaler = torch.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        self._variation = None
        if settings.monitor_every and isinstance(self.optimizer, rankone.ROBN):
            self._variation = BasisVariation(self.optimizer, settings.monitor_every, machine)

    def step(self, batches: Iterator[Batch]) -> dict[str, float]:
        """Takes the next step's micro-batches from `batches`, and returns the step's metrics."""
        step = self.steps_done + 1
        factor = lr_factor(self._settings, step, self.total_steps)
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        metrics = self._accumulate_gradients(step, batches)
        if self._settings.clip_grad_norm:
            self._scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.clip_grad_norm)
        started = self._machine.clock()
        self._scaler.step(self.optimizer)
        metrics["optimizer_seconds"] = self._machine.clock() - started
        if self._variation:
            metrics |= self._variation.take()
            metrics["optimizer_seconds"] -= metrics["monitor_seconds"]
        self._scaler.update()
        self.steps_done = step
        return {"lr": self._settings.lr * factor, **metrics}

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        self.model.eval()
        totals = _Totals("val", self._task)
        for inputs, targets in self.batches.validation():
            totals.add(*self._forward(inputs, targets, label_smoothing=0.0), targets)
        return totals.means()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps_done,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._scaler.load_state_dict(state["scaler"])
        self.steps_done = state["step"]

    def _accumulate_gradients(self, step: int, batches: Iterator[Batch]) -> dict[str, float]:
        self.model.train()
        self.optimizer.zero_grad()
        totals = _Totals("train", self._task)
        for positions in self.batches.passes(step):
            inputs, targets = next(batches)
            torch.manual_seed(derive_seed(self._settings.seed, "dropout", positions.start))
            loss, logits = self._forward(inputs, targets, self._task.label_smoothing)
            share = len(positions) / self._settings.batch_size
            self._scaler.scale(loss * share).backward()
            totals.add(loss.detach(), logits.detach(), targets)
        return totals.means()

    def _forward(
        self, inputs: torch.Tensor, targets: torch.Tensor, label_smoothing: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with self._machine.autocast():
            logits = self.model(inputs)
        # Mixed images have a probability for each class; other targets are class numbers.
        flat_targets = targets if targets.is_floating_point() else targets.flatten()
        flat_logits = logits.flatten(0, -2).float()
        return cross_entropy(flat_logits, flat_targets, label_smoothing=label_smoothing), logits


class _Totals:
    """Averages over passes of unequal size, without waiting for the device after each."""

    def __init__(self, prefix: str, task: Task) -> None:
        self._prefix = prefix
        self._reports_accuracy = task.reports_accuracy
        self._samples = 0
        self._sums: dict[str, list[torch.Tensor]] = {}

    def add(self, loss: torch.Tensor, logits: torch.Tensor, targets: torch.Tensor) -> None:
        self._samples += len(targets)
        self._sums.setdefault("loss", []).append(loss * len(targets))
        if self._reports_accuracy and not targets.is_floating_point():
            self._sums.setdefault("accuracy", []).append((logits.argmax(-1) == targets).sum())

    def means(self) -> dict[str, float]:
        return {
            f"{self._prefix}_{name}": sum(torch.stack(sums).tolist()) / self._samples
            for name, sums in self._sums.items()
        }
