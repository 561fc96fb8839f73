"""One contender on one set of matrices: its check, its memory and its timed steps."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rankone._tools.devices import seconds_for

from .contenders import CONTIGUOUS, Contender, Factory
from .counting import tensors_in
from .memory import peak_extra_bytes
from .workloads import STEPS, Model, Shape


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor
    gradient: Tensor


class Arena:
    """A model's weights and gradients, which all contenders share. Each keeps its own state.

    Matrices of one shape hold the same values at separate addresses, so one reference update
    checks them all.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device,
        denormal: float | None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model, self.device, self.denormal, self.dtype = model, device, denormal, dtype
        self.shapes = model.shapes
        generator = torch.Generator().manual_seed(0)
        self.initial = {
            shape: _Matrix(*(0.02 * torch.randn(2, *shape, generator=generator)).to(device, dtype))
            for shape in model.layer
        }
        if dtype != torch.float32:  # Beside larger weights, rounding would hide the checked update.
            for initial in self.initial.values():
                initial.weight.zero_()
        layout = torch.channels_last if model.channels_last else torch.contiguous_format
        self.matrices = [self.new_matrix(shape, memory_format=layout) for shape in self.shapes]
        self._expected: dict[tuple[Factory, Shape], Tensor] = {}

    def share_of_work(self, step: str, positions: Sequence[int]) -> float:
        costs = [STEPS[step].cost(shape) for shape in self.shapes]
        return sum(costs[i] for i in positions) / sum(costs)

    def new_matrix(self, shape: Shape, **conversion: Any) -> _Matrix:
        initial = self.initial[shape]
        weight, gradient = (
            x.to(copy=True, **conversion) for x in (initial.weight, initial.gradient)
        )
        return _Matrix(torch.nn.Parameter(weight), gradient)

    def expected_update(self, reference: Factory, shape: Shape) -> Tensor:
        if (reference, shape) not in self._expected:
            matrix = self.new_matrix(shape, dtype=torch.float32)
            matrix.weight.grad = matrix.gradient
            reference([matrix.weight]).step()
            self._expected[reference, shape] = matrix.weight.detach() - self.initial[shape].weight
        return self._expected[reference, shape]


def _disagreement(update: Tensor, expected: Tensor, gradient: Tensor, random: bool) -> Tensor:
    if not random:
        return torch.div((update - expected).norm(), expected.norm())
    # Updates in different random bases still share their length and their slope.
    ours, theirs = (torch.stack([x.norm(), (x * gradient).sum()]) for x in (update, expected))
    return (ours / theirs - 1).abs().max()


class Trial:
    """Creating one takes an untimed first step, which yields `error` and `extra_bytes`."""

    def __init__(self, contender: Contender, arena: Arena, positions: Sequence[int]) -> None:
        self.contender, self.arena, self.positions = contender, arena, list(positions)
        self.samples: list[float] = []
        self._matrices = [(arena.shapes[i], arena.matrices[i]) for i in positions]
        if contender.name == CONTIGUOUS:
            self._matrices = [(shape, arena.new_matrix(shape)) for shape, _ in self._matrices]
        for shape, matrix in self._matrices:
            matrix.weight.detach().copy_(arena.initial[shape].weight)
        self._optimizer = contender.make([matrix.weight for _, matrix in self._matrices])

        self._measured_step()
        self.error = self._error()
        if contender.compiles:  # The first step measured the compiler.
            self._measured_step()

    @property
    def is_partial(self) -> bool:
        return len(self.positions) < len(self.arena.shapes)

    @property
    def model_seconds(self) -> float:
        """The median step, scaled up to the whole model if only some of it was timed."""
        share = self.arena.share_of_work(self.contender.step, self.positions)
        return statistics.median(self.samples) / share

    @property
    def tolerance(self) -> float:
        step = STEPS[self.contender.step]
        # Half-precision products and independent random bases are both good to about a tenth.
        if step.half_precision or step.random:
            return 0.15
        return 1e-3 if self.arena.dtype == torch.float32 else 0.02

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self._optimizer.state))

    def time_step(self) -> float:
        self._prepare(self.arena.denormal)
        return seconds_for(self._optimizer.step, self.arena.device)

    def _prepare(self, denormal: float | None) -> None:
        # Some peers overwrite or drop the gradients.
        for shape, matrix in self._matrices:
            matrix.weight.grad = matrix.gradient.copy_(self.arena.initial[shape].gradient)
        if denormal is not None:
            for _, matrix in self._matrices:
                matrix.gradient.zero_()
            for tensor in tensors_in(self._optimizer.state):
                if tensor.numel() > 1:
                    tensor.fill_(denormal)

    def _measured_step(self) -> None:
        def step() -> None:
            self.untimed_seconds = seconds_for(self._optimizer.step, self.arena.device)

        self._prepare(denormal=None)
        state_before = self.state_bytes
        peak = peak_extra_bytes(step, self.arena.device)
        new_state = self.state_bytes - state_before
        self.extra_bytes = None if peak is None else max(0, peak - new_state)

    def _error(self) -> float:
        """The worst matrix's relative error, infinite for a NaN."""
        random, errors = STEPS[self.contender.step].random, []
        for shape, matrix in self._matrices:
            initial = self.arena.initial[shape]
            expected = self.arena.expected_update(self.contender.reference, shape)
            update = matrix.weight.detach().float() - initial.weight
            errors.append(_disagreement(update, expected, initial.gradient, random))
        worst = torch.stack(errors).max().item()
        return math.inf if math.isnan(worst) else worst
