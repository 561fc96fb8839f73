"""A short timing of whole steps on a transformer's matrices. `rankone bench` is the long one."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rankone._tools.devices import seconds_for

Factory = Callable[..., torch.optim.Optimizer]
PEERS: dict[str, Factory] = {
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "torch.optim.Muon": torch.optim.Muon,
}
_SECONDS_EACH = 0.15
_FEWEST_STEPS = 3
# torch's Muon multiplies in bfloat16, which some CPUs take a hundred times longer over.
_TOO_SLOW_TO_REPEAT_SECONDS = 2.0


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # ViT-B's matrices on an accelerator.
        width, layers = (256, 2) if device.type == "cpu" else (768, 12)
        sides = {"attn.qkv": (3, 1), "attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
        self._shapes = {
            f"blocks.{layer}.{name}.weight": (rows * width, columns * width)
            for layer in range(layers)
            for name, (rows, columns) in sides.items()
        }
        self.workload = f"the float32 matrices of {layers} transformer layers of width {width}"

    def milliseconds(self, factory: Factory, **settings: Any) -> float:
        """The median step, after a first one that creates the state."""
        optimizer = factory(self._weights, **settings)
        first = seconds_for(optimizer.step, self._device)
        if first > _TOO_SLOW_TO_REPEAT_SECONDS and self._device.type == "cpu":
            return 1000 * first
        times: list[float] = []
        while len(times) < _FEWEST_STEPS or sum(times) < _SECONDS_EACH:
            times.append(seconds_for(optimizer.step, self._device))
        return 1000 * statistics.median(times)

    @functools.cached_property
    def _weights(self) -> list[tuple[str, nn.Parameter]]:
        weights = []
        for name, shape in self._shapes.items():
            weight = nn.Parameter(0.02 * torch.randn(shape, device=self._device))
            weight.grad = torch.randn_like(weight)
            weights.append((name, weight))
        return weights
