"""The limits that this machine sets on a step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from rankone._tools.devices import hardware_name, seconds_for

from .workloads import Shape, Step, as_matrix

# Enough to fill one, for its bandwidth and for its products.
_ACCELERATOR_ELEMENTS = 2**28
_ACCELERATOR_SIDE = 8192


@dataclass(frozen=True)
class Machine:
    name: str
    bytes_per_second: float
    # By dtype. Half precision is listed only where it beats float32.
    flops_per_second: dict[str, float]

    def least_seconds(
        self, step: Step, shapes: Sequence[Shape], weight_bytes: int = 4
    ) -> tuple[float, str]:
        """The time that the step's least work takes at the measured rates, and which rate binds."""
        rates = self.flops_per_second
        rate = max(rates.values()) if step.half_precision else rates["float32"]
        # A narrow weight saves on its read, its write and its gradient.
        traffic = (step.bytes_per_element - 3 * (4 - weight_bytes)) * sum(map(math.prod, shapes))
        return max(
            (traffic / self.bytes_per_second, "memory"),
            (sum(step.flops(*as_matrix(shape)).least for shape in shapes) / rate, "matrix"),
        )


def _best_seconds(call: Callable[[], object], device: torch.device, tries: int = 5) -> float:
    return min(seconds_for(call, device) for _ in range(tries))


def _bandwidth(device: torch.device) -> float:
    # In place and far larger than any cache, like a step's own passes.
    total, term = torch.ones(
        2, 2**26 if device.type == "cpu" else _ACCELERATOR_ELEMENTS, device=device
    )
    return 3 * int(total.nbytes) / _best_seconds(lambda: total.add_(term), device)


def _matrix_rate(size: int, dtype: torch.dtype, device: torch.device) -> float:
    left, right, product = torch.randn(3, size, size, device=device).to(dtype)
    return 2 * size**3 / _best_seconds(lambda: torch.mm(left, right, out=product), device)


def _matrix_rates(device: torch.device) -> dict[str, float]:
    size = 1536 if device.type == "cpu" else _ACCELERATOR_SIDE
    rates = {"float32": _matrix_rate(size, torch.float32, device)}
    for name in ("float16", "bfloat16"):
        dtype = getattr(torch, name)
        # An emulated product is so slow that it must be ruled out on a small one.
        if _matrix_rate(size // 8, dtype, device) > rates["float32"] / 4:
            rates[name] = _matrix_rate(size, dtype, device)
    return {name: rate for name, rate in rates.items() if rate >= rates["float32"]}


def measure_machine(device: torch.device) -> Machine:
    return Machine(hardware_name(device), _bandwidth(device), _matrix_rates(device))
