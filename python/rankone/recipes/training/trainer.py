"""A model with its optimizer: one step, one evaluation, and the state between steps."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import rankone
from rankone.recipes.common.settings import Settings
from rankone.recipes.data.order import derive_seed
from rankone.recipes.tasks.base import Batch, Task
from rankone.recipes.training.basis_variation import BasisVariation
from rankone.recipes.training.batches import Batches
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.optimizers import build_optimizer, lr_factor
from rankone.recipes.training.parallel import Team, accumulating


def total_steps(settings: Settings, task: Task) -> int:
    samples = (settings.epochs or 0) * task.data.train_size
    return settings.steps or math.ceil(samples / settings.batch_size)


class Trainer:
    """Every random draw is seeded from its place in the run, so the state holds no generator."""

    def __init__(self, task: Task, settings: Settings, machine: Machine) -> None:
        self._task = task
        self._settings = settings
        self._machine = machine
        self._team = team = machine.team
        self.total_steps = total_steps(settings, task)
        self.steps_done = 0
        self.batches = Batches(task, settings, machine.device, team)
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        self.model = task.build_model().to(machine.device)
        self._network = team.spread(self.model, machine.device)
        self.optimizer = build_optimizer(settings, task, self.model, self.total_steps, team)
        self._base_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._scaler = torch.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        self._variation = None
        monitors = settings.monitor_every and team.parallel != "fsdp"  # It needs whole weights.
        if monitors and isinstance(self.optimizer, rankone.ROBN):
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
        with closing(self.batches.validation()) as batches:
            for (inputs, targets), counts in batches:
                loss, logits = self._forward(inputs, targets, label_smoothing=0.0)
                if counts:
                    totals.add(loss, logits, targets)
        return totals.means(self._team)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps_done,
            "model": self._team.whole(self.model.state_dict()),
            "optimizer": self._team.whole(self.optimizer.state_dict()),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not (isinstance(state["step"], int) and 0 < state["step"] <= self.total_steps):
            raise ValueError(f"it is at step {state['step']!r} of {self.total_steps}")
        placed_like, live = self._team.placed_like, self.model.state_dict()
        self.model.load_state_dict(
            {name: placed_like(live.get(name), saved) for name, saved in state["model"].items()}
        )
        weights = dict(enumerate(p for g in self.optimizer.param_groups for p in g["params"]))
        placed = {
            index: {key: placed_like(weights.get(index), saved) for key, saved in entry.items()}
            for index, entry in state["optimizer"]["state"].items()
        }
        self.optimizer.load_state_dict(state["optimizer"] | {"state": placed})
        self._scaler.load_state_dict(state["scaler"])
        self.steps_done = state["step"]

    def _accumulate_gradients(self, step: int, batches: Iterator[Batch]) -> dict[str, float]:
        self.model.train()
        self.optimizer.zero_grad()
        totals = _Totals("train", self._task)
        passes = self.batches.passes(step)
        for positions in passes:
            inputs, targets = next(batches)
            torch.manual_seed(derive_seed(self._settings.seed, "dropout", positions.start))
            # The ranks' gradients are averaged, not summed.
            share = len(positions) * self._team.size / self._settings.batch_size
            with accumulating(self._network, is_last_pass=positions is passes[-1]):
                loss, logits = self._forward(inputs, targets, self._task.label_smoothing)
                self._scaler.scale(loss * share).backward()
            totals.add(loss.detach(), logits.detach(), targets)
        return totals.means(self._team)

    def _forward(
        self, inputs: torch.Tensor, targets: torch.Tensor, label_smoothing: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        with self._machine.autocast():
            logits = self._network(inputs)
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

    def means(self, team: Team) -> dict[str, float]:
        mine = {name: sum(torch.stack(sums).tolist()) for name, sums in self._sums.items()}
        counts, totals = zip(*team.gather((self._samples, mine)), strict=True)
        return {
            f"{self._prefix}_{name}": sum(each.get(name, 0) for each in totals) / sum(counts)
            for name in totals[0]
        }
