"""How a task's batches become gradients and validation figures."""

import collections
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import BuiltInSettings, OwnSettings, Settings
from rankone.recipes.data.order import derive_seed, seed_generators
from rankone.recipes.tasks.base import Batch, BuiltInTask, Task
from rankone.recipes.tasks.own import OwnTask, mapped, tensors_of
from rankone.recipes.training.batches import Batches
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.parallel import Team, accumulating

Backward = Callable[[Tensor], None]


class Objective(ABC):
    @abstractmethod
    def batches(self, steps: range) -> Generator[Any, None, None]:
        """What `accumulate` takes from, over these steps. Close it afterwards."""

    @abstractmethod
    def accumulate(
        self, network: nn.Module, step: int, batches: Iterator[Any], backward: Backward
    ) -> dict[str, float]:
        """Adds up one step's gradients, and returns its training metrics."""

    @abstractmethod
    def evaluate(self, network: nn.Module, part: slice) -> dict[str, float]:
        """The means over that part of the validation data."""


def objective_of(task: Task, settings: Settings, machine: Machine) -> Objective:
    if isinstance(task, OwnTask) and isinstance(settings, OwnSettings):
        return OwnLoss(task, settings, machine)
    assert isinstance(task, BuiltInTask)
    assert isinstance(settings, BuiltInSettings)
    return CrossEntropy(task, settings, machine)


class CrossEntropy(Objective):
    def __init__(self, task: BuiltInTask, settings: BuiltInSettings, machine: Machine) -> None:
        self._task = task
        self._settings = settings
        self._machine = machine
        self._team = machine.team
        self._batches = Batches(task, settings, machine.device, machine.team)

    def batches(self, steps: range) -> Generator[Batch, None, None]:
        return self._batches.training(steps)

    def accumulate(
        self, network: nn.Module, step: int, batches: Iterator[Batch], backward: Backward
    ) -> dict[str, float]:
        totals = _Totals("train", self._task)
        passes = self._batches.passes(step)
        for positions in passes:
            inputs, targets = next(batches)
            torch.manual_seed(derive_seed(self._settings.seed, "dropout", positions.start))
            # The ranks' gradients are averaged, not summed.
            share = len(positions) * self._team.size / self._settings.batch_size
            with accumulating(network, is_last_pass=positions is passes[-1]):
                loss, logits = self._forward(network, inputs, targets, self._task.label_smoothing)
                backward(loss * share)
            totals.add(loss.detach(), logits.detach(), targets)
        return totals.means(self._team)

    def evaluate(self, network: nn.Module, part: slice) -> dict[str, float]:
        totals = _Totals("val", self._task)
        with closing(self._batches.validation(part)) as batches:
            for (inputs, targets), counts in batches:
                loss, logits = self._forward(network, inputs, targets, label_smoothing=0.0)
                if counts:
                    totals.add(loss, logits, targets)
        return totals.means(self._team)

    def _forward(
        self, network: nn.Module, inputs: Tensor, targets: Tensor, label_smoothing: float
    ) -> tuple[Tensor, Tensor]:
        with self._machine.autocast():
            logits = network(inputs)
        # Mixed images have a probability for each class; other targets are class numbers.
        flat_targets = targets if targets.is_floating_point() else targets.flatten()
        flat_logits = logits.flatten(0, -2).float()
        return cross_entropy(flat_logits, flat_targets, label_smoothing=label_smoothing), logits


class _Totals:
    """Averages over passes of unequal size, without waiting for the device after each."""

    def __init__(self, prefix: str, task: BuiltInTask) -> None:
        self._prefix = prefix
        self._reports_accuracy = task.reports_accuracy
        self._samples = 0
        self._sums: dict[str, list[Tensor]] = {}

    def add(self, loss: Tensor, logits: Tensor, targets: Tensor) -> None:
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


class OwnLoss(Objective):
    def __init__(self, task: OwnTask, settings: OwnSettings, machine: Machine) -> None:
        if machine.team.parallel:
            raise RecipeError("a task of your own runs in one process; leave out --parallel")
        self._task = task
        self._settings = settings
        self._machine = machine

    def batches(self, steps: range) -> Generator[list[Any], None, None]:
        """An iterable cannot seek, so a resumed run reads the earlier batches again."""
        count, batches = self._settings.batches_per_step, self._task.training(self._settings.seed)
        # Now, and not in the generator, where it would count as the first step's time.
        for _ in range((steps.start - 1) * count if steps else 0):
            next(batches)
        return (list(itertools.islice(batches, count)) for _ in steps)

    def accumulate(
        self, network: nn.Module, step: int, batches: Iterator[list[Any]], backward: Backward
    ) -> dict[str, float]:
        losses = []
        # All are read first, so that a loader's failure leaves the model as the last step did.
        own = next(batches)
        seed_generators(derive_seed(self._settings.seed, "dropout", step))
        for batch in own:
            with self._machine.autocast():
                loss = self._task.loss(network, self._placed(batch))
            if not loss.requires_grad:
                raise self._task.code.mistake("loss", "returned a tensor that has no gradient")
            with self._task.code.blaming("loss"):
                backward(loss / len(own))
            losses.append(loss.detach().float())
        return {"train_loss": torch.stack(losses).mean().item()}

    def evaluate(self, network: nn.Module, part: slice) -> dict[str, float]:
        sums: dict[str, float] = collections.defaultdict(float)
        samples: dict[str, int] = collections.Counter()
        with closing(self._task.validation()) as batches, self._machine.autocast():
            for batch in itertools.islice(batches, part.start, part.stop, part.step):
                size = next((len(x) for x in tensors_of(batch) if x.ndim and len(x)), 1)
                loss = self._task.loss(network, self._placed(batch)).item()
                metrics = self._task.metrics(network, self._placed(batch))
                for name, value in {"loss": loss, **metrics}.items():
                    sums[name] += size * value
                    samples[name] += size
        return {f"val_{name}": total / samples[name] for name, total in sums.items()}

    def _placed(self, batch: Any) -> Any:
        return mapped(batch, lambda tensor: tensor.to(self._machine.device))
