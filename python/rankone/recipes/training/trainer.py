"""A model with its optimizer: one step, one evaluation, and the state between steps."""

import math
from collections.abc import Iterator
from typing import Any

import torch

import rankone
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import Settings
from rankone.recipes.data.order import derive_seed
from rankone.recipes.tasks.base import DataInfo, Task
from rankone.recipes.training.basis_variation import BasisVariation
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.objectives import objective_of
from rankone.recipes.training.optimizers import build_optimizer, lr_factor, refusals


def total_steps(settings: Settings, data: DataInfo) -> int:
    size = getattr(settings, "batch_size", None) or getattr(settings, "batches_per_step", 1)
    return settings.steps or math.ceil((settings.epochs or 0) * data.train_size / size)


def validation_size(settings: Settings, data: DataInfo) -> int:
    """In samples, or for a user's own task in batches."""
    return min(data.val_size, getattr(settings, "eval_samples", None) or data.val_size)


class Trainer:
    """Every random draw is seeded from its place in the run, so the state holds no generator."""

    def __init__(self, task: Task, settings: Settings, machine: Machine) -> None:
        if settings.score_apart and validation_size(settings, task.data) < 2:
            raise RecipeError("score_apart needs two or more validation samples or batches")
        self._settings = settings
        self._machine = machine
        self._team = team = machine.team
        self.total_steps = total_steps(settings, task.data)
        self.steps_done = 0
        self.objective = objective_of(task, settings, machine)
        torch.manual_seed(derive_seed(settings.seed, "weights"))
        self.model = task.build_model().to(machine.device)
        self._network = team.spread(self.model, machine.device)
        self.optimizer = build_optimizer(settings, self.model, self.total_steps, team)
        self._scaler = torch.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
        self._variation = None
        monitors = settings.monitor_every and team.parallel != "fsdp"  # It needs whole weights.
        if monitors and isinstance(self.optimizer, rankone.ROBN):
            self._variation = BasisVariation(self.optimizer, settings.monitor_every, machine)

    def step(self, batches: Iterator[Any]) -> dict[str, float]:
        """Takes the next step's micro-batches from `batches`, and returns the step's metrics."""
        step = self.steps_done + 1
        factor = lr_factor(self._settings, step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = self._settings.lr * factor
        self.model.train()
        self.optimizer.zero_grad()
        metrics = self.objective.accumulate(self._network, step, batches, self._backward)
        with refusals(f"{self._settings.optimizer} cannot step this model"):
            if limit := self._settings.clip_grad_norm:
                self._scaler.unscale_(self.optimizer)
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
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
        if not self._settings.score_apart:
            return self.objective.evaluate(self._network, slice(None))
        # Settings are picked on every other sample, and scored on the rest.
        tuning, scores = (self.objective.evaluate(self._network, slice(n, None, 2)) for n in (0, 1))
        return {**scores, "tuning_loss": tuning["val_loss"]}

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
        entries = state["optimizer"]["state"]
        if isinstance(self.optimizer, torch.optim.AdamW):  # rankone's cut whole tensors themselves.
            weights = dict(enumerate(p for g in self.optimizer.param_groups for p in g["params"]))
            entries = {
                index: {key: placed_like(weights.get(index), saved) for key, saved in entry.items()}
                for index, entry in entries.items()
            }
        self.optimizer.load_state_dict(state["optimizer"] | {"state": entries})
        self._scaler.load_state_dict(state["scaler"])
        self.steps_done = state["step"]

    def _backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()
