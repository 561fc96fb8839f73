"""Follows the theory's quantities, and the health of each weight, along a run."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch

from rankone._binary import _C
from rankone._distributed import shards
from rankone._distributed.ranks import Ranks
from rankone._optimizer.base import Optimizer
from rankone.monitor import _health, _output
from rankone.monitor._output import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.utils.tensorboard import SummaryWriter

_FORMAT_VERSION = 1


class Monitor:
    """Records what an optimizer's steps do. A monitored run is bit-equal to an unmonitored one.

    It can follow the health of each weight, which is cheap, and the quantities of the theory,
    which take exact norms: four SVDs for each matrix under `Muon`. An observed step waits for the
    device, and the other steps only count. Steps that `GradScaler` skips or that have no gradient
    are not counted, and the replays of a CUDA graph are not seen.

    The theory's quantities are these, with K the exact potential, X the new weight, M the new
    momentum, N the look-ahead, and y = weight_decay X / shape factor:

        potential         K(M)
        constraint        dual_norm(y), at most 1 inside the set that weight decay draws X into
        fenchel_gap       K(M) + ⟨y, M⟩
        gamma             K(N) + ⟨y, N⟩
        delta             ⟨∇K(N) − ∇K(M), N − M⟩
        basis_variation   K(M) in the next step's basis, less K(M)

    Outside that set the same formulas are reported, so the gap and `gamma` may be negative. With
    no weight decay y is 0. Otherwise `constraint` is NaN for a potential with no `dual_norm`.
    `gamma` and `delta` are NaN if β₂ is 0 and β₁ is not, since N is rebuilt from M.

    Args:
        optimizer: One of rankone's. If a trainer has wrapped it, pass the one inside. Weights that
            DeepSpeed or FSDP1 has flattened are refused.
        every: Observe the steps whose number is a multiple of this.
        max_records: How many of the latest dicts each list keeps. `None` keeps all.
        health: If true, fill the list `health`. An observed step then holds a copy of the weights.
        theory: If true, fill the list `records`. It must be false for sharded weights, where
            every rank needs a monitor.

    Attributes:
        health (list[dict]): A dict for each observed step and each weight that had a gradient:
            `step`, `name`, and the root mean squares `gradient_rms`, `update_rms` (which includes
            decay) and `weight_rms`.
        records (list[dict]): A dict for each observed step and each matrix that a potential
            moved: `step`, `name` and the theory's quantities. If a weight holds several matrices,
            each has its number added to the name, in brackets.

    Examples:
        >>> with rankone.Monitor(optimizer, health=True, theory=False) as monitor:
        ...     optimizer.step()
        >>> list(monitor.health[0])
        ['step', 'name', 'gradient_rms', 'update_rms', 'weight_rms']

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendices C and D.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        every: int = 1,
        *,
        max_records: int | None = 100_000,
        health: bool = False,
        theory: bool = True,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"Monitor follows one of rankone's optimizers, but got {type(optimizer).__name__}; "
                "if that is a wrapper, pass the optimizer inside it"
            )
        if not (health or theory):
            raise ValueError("Monitor has nothing to follow with theory=False; pass health=True")
        _check_unflattened(optimizer)
        if theory:
            _check_whole(optimizer)
        _check_count("every", every)
        if max_records is not None:
            _check_count("max_records", max_records)
        self.records: list[Record] = []
        self.health: list[Record] = []
        self._has_health, self._has_theory = health, theory
        self._before: dict[torch.Tensor, torch.Tensor] = {}
        self._optimizer, self._every, self._max_records = optimizer, every, max_records
        self._steps = 0  # 0 until it has been read from the optimizer's state
        self._overflows: list[torch.Tensor] = []
        self._variation = _RunningMean()
        self._max_constraint = math.nan
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_load_state_dict_post_hook(self._forget_count),
        ]

    def summary(self, loss: float | torch.Tensor | None = None) -> dict[str, Any]:
        """Sum up the theory's quantities over all observed steps, even those `records` dropped.

        Args:
            loss: The loss at the present weights, less its minimum if you know that.

        Returns:
            A dict. `observed_steps` is their number. `mean_basis_variation` and its
                `standard_error` are of each step's sum over the matrices; with `every=1` that
                error is overstated. `max_constraint` is the largest of the last observed step.
                `lyapunov` is the Lyapunov value at the coming step's basis and rate, or `None`
                without `loss`.
        """
        lyapunov = None
        if loss is not None:
            _check_whole(self._optimizer)
            loss = loss.item() if isinstance(loss, torch.Tensor) else float(loss)
            with self._own_random_state():
                excess = _read(self._optimizer).lyapunov_excess()
            lyapunov = loss + excess
        return {
            "observed_steps": self._variation.count,
            "mean_basis_variation": self._variation.mean(),
            "standard_error": self._variation.standard_error(),
            "max_constraint": self._max_constraint,
            "lyapunov": lyapunov,
        }

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draw each quantity against the step, with matplotlib.

        Past ten weights, a panel has one curve: the largest for `constraint` and the health
        figures, and the sum for the rest.

        Args:
            path: A file to save the figure in, if any.
        """
        figure = _output.plot(self.records, self.health)
        if path is not None:
            figure.savefig(path)
        return figure

    def to_jsonl(self, path: str | PathLike[str]) -> None:
        """Write a line of JSON for each record, with null for a number that is not finite.

        Args:
            path: The file to write. It is replaced if it exists.
        """
        _output.write_jsonl(self.records + self.health, path)

    def to_tensorboard(self, writer: SummaryWriter | str | PathLike[str]) -> None:
        """Add the records to TensorBoard, as scalars tagged "quantity/name".

        Args:
            writer: A `SummaryWriter`, or a folder to write to.
        """
        _output.write_tensorboard(self.records + self.health, writer)

    def state_dict(self) -> dict[str, Any]:
        """Return the records and the running figures as plain data, in a format of version 1."""
        return {
            "format_version": _FORMAT_VERSION,
            "records": [dict(record) for record in self.records],
            "health": [dict(record) for record in self.health],
            "variation": dataclasses.asdict(self._variation),
            "max_constraint": self._max_constraint,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from an earlier monitor, as in a resumed run. On an error, nothing changes.

        Args:
            state_dict: What that monitor's `state_dict()` returned.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, but got {type(state_dict).__name__}")
        version = state_dict.get("format_version", _FORMAT_VERSION)
        if version != _FORMAT_VERSION:
            raise ValueError(
                f"the monitor's state has format version {version!r}, but this rankone reads "
                f"{_FORMAT_VERSION}; upgrade rankone"
            )
        try:
            records, health = ([dict(r) for r in state_dict[key]] for key in ("records", "health"))
            variation = _RunningMean(**state_dict["variation"])
            max_constraint = float(state_dict["max_constraint"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"this is not a Monitor's state_dict: {error!r}") from error
        self._variation, self._max_constraint = variation, max_constraint
        for kept, loaded in ((self.records, records), (self.health, health)):
            kept.clear()
            self._keep(kept, loaded)

    def close(self) -> None:
        """Stop following the optimizer, as the end of a `with` block does. The records stay."""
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
    def _before_step(self, *_: object) -> None:
        _check_unflattened(self._optimizer)  # DeepSpeed flattens after the optimizer is built.
        if not self._has_health or _is_capturing():
            return
        if ((self._steps or self._steps_taken()) + 1) % self._every == 0:
            self._before = _health.copies_of(_params(self._optimizer))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, *_: object) -> None:
        before, self._before = self._before, {}
        if _is_capturing() or not self._count_step():
            return
        optimizer = self._optimizer
        grad_scale = getattr(optimizer, "grad_scale", None)
        if before:
            names = optimizer._weights().names()
            seen = _health.measure(names, _params(optimizer), before, grad_scale)
            self._keep(self.health, ({"step": self._steps, **record} for record in seen))
        if not self._has_theory:
            return
        _check_whole(optimizer)  # Accelerate shards a model late.
        with self._own_random_state():
            seen = _read(optimizer).observe(grad_scale)
        if not seen:
            return
        self._variation.add(sum(record["basis_variation"] for record in seen))
        self._max_constraint = _output.largest(record["constraint"] for record in seen)
        self._keep(self.records, ({"step": self._steps, **record} for record in seen))

    def _keep(self, records: list[Record], new: Iterable[Record]) -> None:
        records += new
        if self._max_records is not None:
            del records[: -self._max_records]

    def _steps_taken(self) -> int:
        states = self._optimizer.state.values()
        return max((int(state["step"]) for state in states if "step" in state), default=0)

    def _count_step(self) -> bool:
        """Whether to observe this step. Between observed steps nothing is read from a device."""
        if all(param.grad is None for param in _params(self._optimizer)):
            return False
        # GradScaler sets this for the length of a step, which does nothing if it is not zero.
        overflow = getattr(self._optimizer, "found_inf", None)
        if self._steps == 0:
            self._steps = self._steps_taken()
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


@dataclasses.dataclass
class _RunningMean:
    """Welford's method."""

    count: int = 0
    average: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        deviation = value - self.average
        self.average += deviation / self.count
        self.squares += deviation * (value - self.average)

    def mean(self) -> float:
        return self.average if self.count else math.nan

    def standard_error(self) -> float:
        if self.count < 2:
            return math.nan
        return math.sqrt(self.squares / (self.count - 1) / self.count)


def _params(optimizer: Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _read(optimizer: Optimizer) -> _C.Groups:
    """As a single process: under DDP, each rank has all that it takes."""
    return optimizer._weights()._replace(ranks=Ranks()).read(optimizer.state, reads_rates=True)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _check_unflattened(optimizer: Optimizer) -> None:
    if optimizer._weights().ranks.flat:
        raise ValueError(
            "Monitor needs whole weights or DTensors, but DeepSpeed or FSDP1 has flattened them"
        )


def _check_whole(optimizer: Optimizer) -> None:
    names = optimizer._weights().names()
    for name, param in zip(names, _params(optimizer), strict=True):
        if shards.is_dtensor(param):
            raise ValueError(
                f"Monitor needs whole weights, but {name} is a DTensor. Pass health=True, "
                "theory=False for the figures that work on shards, or use DDP."
            )


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, but got {value}")
