from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import nn

from rankone.recipes.data.order import Indices

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class DataInfo:
    description: str
    train_size: int
    val_size: int
    fingerprint: str
    notes: list[str]


class Task(ABC):
    """Data and a model."""

    data: DataInfo

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model, initialized from torch's global generator."""


class BuiltInTask(Task):
    """It keeps no state. Its samples are read by index, and its model gives their logits."""

    label_smoothing = 0.0
    reports_accuracy = True

    @abstractmethod
    def train_batch(self, indices: Indices) -> Batch:
        """Inputs and targets. Augmentation draws from torch's global generator, and no other."""

    @abstractmethod
    def val_batch(self, indices: Indices) -> Batch: ...
