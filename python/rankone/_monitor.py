"""Follows the theory's quantities along a run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch

from rankone import _engine, _monitor_output, _shards
from rankone._monitor_output import Record
from rankone._optimizer import Optimizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.utils.tensorboard import SummaryWriter


class Monitor:
    """Describes each matrix that a potential has moved, after every `every`-th step.

    `records` holds the latest `max_records` dicts. With X the new weight, M the new momentum, N
    the look-ahead, and y = weight_decay X / shape factor, each has `step`, `name`, and:

        potential         K(M)
        constraint        dual_norm(y), at most 1 inside the set that weight decay draws X into
        fenchel_gap       K(M) + ⟨y, M⟩
        gamma             K(N) + ⟨y, N⟩
        delta             ⟨∇K(N) − ∇K(M), N − M⟩
        basis_variation   K(M) in the next step's basis, less K(M)

    Outside the set the same formulas are reported, and the gap and gamma may then be negative.
    With no weight decay, `constraint` is 0 and the gap is K(M). The run itself is not affected.

    Example:
        >>> monitor = rankone.Monitor(optimizer, every=10)
    """

    def __init__(
        self, optimizer: Optimizer, every: int = 1, *, max_records: int | None = 100_000
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Monitor follows one of rankone's optimizers, but got {type(optimizer).__name__}; "
                "if that is a wrapper, pass the optimizer inside it"
            )
        names = _engine.all_names(optimizer.param_groups)
        for name, param in zip(names, _params(optimizer), strict=True):
            if _shards.is_dtensor(param):
                raise ValueError(f"Monitor needs whole weights, but {name} is a DTensor")
        _check_count("every", every)
        if max_records is not None:
            _check_count("max_records", max_records)
        self.records: list[Record] = []
        self._optimizer, self._every, self._max_records = optimizer, every, max_records
        self._steps = 0  # 0 until it has been read from the optimizer's state
        self._overflows: list[torch.Tensor] = []
        self._variation = _RunningMean()
        self._max_constraint = math.nan
        self._hooks = [
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_load_state_dict_post_hook(self._forget_count),
        ]

    def summary(self, loss: float | torch.Tensor | None = None) -> dict[str, Any]:
        """Figures over all observed steps, those dropped from `records` too.

        `mean_basis_variation` and its `standard_error` are of each step's sum over the matrices.
        `max_constraint` is the largest of the last observed step. Given the `loss` at the present
        weights, less its minimum if that is known, `lyapunov` is the Lyapunov function there.
        """
        lyapunov = None
        if loss is not None:
            loss = loss.item() if isinstance(loss, torch.Tensor) else float(loss)
            with self._own_random_state():
                excess = _engine.lyapunov_excess(
                    self._optimizer.param_groups, self._optimizer.state
                )
            lyapunov = loss + excess
        return {
            "observed_steps": self._variation.count,
            "mean_basis_variation": self._variation.mean(),
            "standard_error": self._variation.standard_error(),
            "max_constraint": self._max_constraint,
            "lyapunov": lyapunov,
        }

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draw each quantity against the step, and save the figure if `path` is given."""
        figure = _monitor_output.plot(self.records)
        if path is not None:
            figure.savefig(path)
        return figure

    def to_jsonl(self, path: str | PathLike[str]) -> None:
        """Write a line of JSON for each record, with null for a number that is not finite."""
        _monitor_output.write_jsonl(self.records, path)

    def to_tensorboard(self, writer: SummaryWriter | str | PathLike[str]) -> None:
        """Add the records as scalars tagged "quantity/name", to a SummaryWriter or a folder."""
        _monitor_output.write_tensorboard(self.records, writer)

    def close(self) -> None:
        """Stop following the optimizer. The records stay."""
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _forget_count(self, _: object) -> None:
        self._steps = 0
        self._overflows.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, *_: object) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        if not self._count_step():
            return
        optimizer = self._optimizer
        with self._own_random_state():
            seen = _engine.observe(
                optimizer.param_groups, optimizer.state, getattr(optimizer, "grad_scale", None)
            )
        if not seen:
            return
        self._variation.add(sum(record["basis_variation"] for record in seen))
        self._max_constraint = _monitor_output.largest(record["constraint"] for record in seen)
        self.records += ({"step": self._steps, **record} for record in seen)
        if self._max_records is not None:
            del self.records[: -self._max_records]

    def _count_step(self) -> bool:
        """Whether to observe this step. Between observed steps nothing is read from a device."""
        if all(param.grad is None for param in _params(self._optimizer)):
            return False
        # GradScaler sets this for the length of a step, which does nothing if it is not zero.
        overflow = getattr(self._optimizer, "found_inf", None)
        if self._steps == 0:
            states = self._optimizer.state.values()
            self._steps = max(
                (int(state["step"]) for state in states if "step" in state), default=0
            )
        else:
            self._steps += 1
            if overflow is not None:
                self._overflows.append(overflow)
            if self._steps % self._every == 0:
                self._steps -= sum(map(bool, self._overflows))
                self._overflows.clear()
        return self._steps > 0 and self._steps % self._every == 0 and not overflow

    def _own_random_state(self) -> Any:
        """A potential of the user's may draw from torch's generators."""
        devices = {param.get_device() for param in _params(self._optimizer) if param.is_cuda}
        return torch.random.fork_rng(devices, device_type="cuda")


class _RunningMean:
    """Welford's method."""

    def __init__(self) -> None:
        self.count = 0
        self._mean = 0.0
        self._squares = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        deviation = value - self._mean
        self._mean += deviation / self.count
        self._squares += deviation * (value - self._mean)

    def mean(self) -> float:
        return self._mean if self.count else math.nan

    def standard_error(self) -> float:
        if self.count < 2:
            return math.nan
        return math.sqrt(self._squares / (self.count - 1) / self.count)


def _params(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, but got {value}")
