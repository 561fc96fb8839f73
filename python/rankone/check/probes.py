"""The questions put to each case on each path. Each answer is an error, which has a limit."""

import copy
import functools
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rankone.check.cases import Case
from rankone.check.expected import STEPS, Expected, Move, as_matrix

_DTYPES = (torch.float32, torch.bfloat16)
_FLOAT32_LIMIT = 1e-3
# Newton–Schulz in bfloat16, the coarsest default, is off by about 0.02 on these gradients.
_NARROW_LIMIT = 0.05
# A momentum that is stored narrow is off by about a third of these.
_STATE_LIMITS = {None: _FLOAT32_LIMIT, torch.bfloat16: 0.01, torch.int8: 0.03}
_ROUNDING_LIMIT = 0.2
# Fewer entries would leave the mean of their random roundings too uncertain.
_ROUNDING_ENTRIES = 2**14
_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Finding:
    """The worst error and where it is. A limit of 0 asks for equal bits."""

    error: float
    limit: float
    where: str = ""


class Subject:
    """One case on one device. Only the comparison with the equations needs its large matrices."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        self.small = Expected(case, ())
        self.whole = Expected(case, case.large) if case.large else self.small
        self.in_float32: dict[str, Any] = {"ns_dtype": torch.float32} if case.iterates else {}
        self.float32_limit = _STATE_LIMITS[case.settings.get("state_dtype")]
        self.default_limit = _NARROW_LIMIT if case.iterates else self.float32_limit


class _Run:
    def __init__(
        self,
        expected: Expected,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        size: float = 1.0,
        **settings: Any,
    ) -> None:
        self._expected = expected
        self.model = copy.deepcopy(expected.model).to(device, dtype)
        self.model.load_state_dict({name: expected.start(name, size) for name in expected.moves})
        self.weights = dict(self.model.named_parameters())
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)
        self.optimizer = expected.case.build(self.model, **settings)
        self.start = self.values()

    def values(self) -> dict[str, Tensor]:
        return {name: as_matrix(weight) for name, weight in self.weights.items()}

    def set_gradients(self, step: int, scale: float = 1.0) -> None:
        """In place, since a captured graph goes on reading the same memory."""
        for name, weight in self.weights.items():
            assert weight.grad is not None
            weight.grad.copy_(self._expected.gradients[name][step] * scale)

    def step(self, *steps: int) -> None:
        for step in steps:
            self.set_gradients(step)
            self.optimizer.step()

    def follow(self, steps: int) -> Iterator[tuple[str, Move, Tensor, Tensor]]:
        """Each part's place, its expected move, and its values before and after each step."""
        after = self.start
        for step in range(steps):
            self.step(step)
            before, after = after, self.values()
            for name, parts in self._expected.moves.items():
                for move in (part[step] for part in parts):
                    where = f"{name} at step {step + 1}"
                    yield where, move, before[name][move.rows], after[name][move.rows]

    def distances(self, other: "_Run", note: str) -> Iterator[tuple[float, str]]:
        """How far each weight is from `other`'s, as a share of how far that one has moved."""
        mine = self.values()
        for name, theirs in other.values().items():
            yield _ratio(mine[name] - theirs, theirs - other.start[name]), f"{name}, {note}"


def _ratio(part: Tensor, whole: Tensor) -> float:
    return float(part.norm() / whole.norm())


def _worst(errors: Iterable[tuple[float, str]], limit: float) -> Finding:
    error, where = max(errors, key=lambda pair: math.inf if math.isnan(pair[0]) else pair[0])
    return Finding(error, limit, where)


def _against_equations(run: _Run, limit: float, spacing: float = 0.0) -> Finding:
    """An entry may be off by the `spacing` of its dtype, which rounding needs."""

    def errors() -> Iterator[tuple[float, str]]:
        for where, move, before, after in run.follow(STEPS):
            change = move.change(before)
            miss = (after - before - change).abs() - spacing * (before + change).abs()
            yield _ratio(miss.clamp(min=0) * move.is_certain, change), where

    return _worst(errors(), limit)


def float32(subject: Subject, fused: bool) -> Finding:
    run = _Run(subject.whole, subject.device, fused=fused, **subject.in_float32)
    finding = _against_equations(run, subject.float32_limit)
    # The wider limit would also pass a state that had stayed in float32.
    if wanted := subject.case.settings.get("state_dtype"):
        for name, weight in run.weights.items():
            kept = {each.dtype for each in run.optimizer.state[weight].values()}
            if weight.ndim > 1 and wanted not in kept:
                raise TypeError(f"the momentum of {name} is not {wanted}")
    return finding


def default_precision(subject: Subject, fused: bool) -> Finding | None:
    if not subject.case.iterates:
        return None
    return _against_equations(_Run(subject.whole, subject.device, fused=fused), _NARROW_LIMIT)


def bfloat16(subject: Subject, fused: bool) -> Finding:
    run = _Run(subject.whole, subject.device, torch.bfloat16, fused=fused)
    return _against_equations(run, subject.default_limit, torch.finfo(torch.bfloat16).eps)


def rounding(subject: Subject, fused: bool) -> Finding:
    """Steps well below bfloat16's spacing must arrive on average. To nearest, they would vanish."""
    size = 2048 * subject.case.settings["lr"]
    run = _Run(subject.small, subject.device, torch.bfloat16, size, fused=fused, weight_decay=0.0)

    def errors() -> Iterator[tuple[float, str]]:
        for where, move, before, after in run.follow(1):
            if before.numel() >= _ROUNDING_ENTRIES:
                change = move.change(torch.zeros_like(before))  # Without the decay.
                arrived = ((after - before) * change).sum() / change.square().sum()
                yield abs(arrived.item() - 1), where

    return _worst(errors(), _ROUNDING_LIMIT)


def resume(subject: Subject, fused: bool) -> Finding:
    def errors() -> Iterator[tuple[float, str]]:
        for dtype in _DTYPES:
            first, second = (_Run(subject.small, subject.device, dtype, fused=fused) for _ in "12")
            first.step(0)
            file = io.BytesIO()
            torch.save([first.model.state_dict(), first.optimizer.state_dict()], file)
            file.seek(0)
            weights, state = torch.load(file, map_location="cpu", weights_only=True)
            second.model.load_state_dict(weights)
            second.optimizer.load_state_dict(state)
            for run in (first, second):
                run.step(1, 2)
            yield from second.distances(first, str(dtype))

    return _worst(errors(), limit=0)


def grad_scaler(subject: Subject, fused: bool) -> Finding:
    """Scaled gradients give the same steps, and an overflow between them gives none."""
    new_run = functools.partial(
        _Run, subject.small, subject.device, fused=fused, **subject.in_float32
    )
    plain = new_run()
    plain.step(0, 1)

    def errors() -> Iterator[tuple[float, str]]:
        # With `capturable` the optimizer unscales and skips by itself, on the device.
        for capturable in (False, True):
            run = new_run(capturable=capturable)
            scaler = torch.GradScaler(subject.device.type, init_scale=_LOSS_SCALE)
            for step, overflows in ((0, False), (2, True), (1, False)):
                run.set_gradients(step, scaler.scale(torch.ones((), device=subject.device)).item())
                if overflows:
                    gradient = run.model.lm_head.weight.grad
                    assert gradient is not None
                    gradient[0].fill_(math.inf)
                scaler.step(run.optimizer)
                scaler.update()
            yield from run.distances(plain, f"{capturable=}")

    return _worst(errors(), _FLOAT32_LIMIT)


@contextmanager
def _waiting_raises(device: torch.device) -> Iterator[None]:
    module = torch.get_device_module(device)
    previous = module.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        module.set_sync_debug_mode("error")
        try:
            yield
        finally:
            module.set_sync_debug_mode(previous)


def no_waiting(subject: Subject, fused: bool) -> Finding:
    """After the first step, neither a step nor one under `GradScaler` synchronizes."""
    for dtype in _DTYPES:
        run = _Run(subject.whole, subject.device, dtype, fused=fused)
        run.step(0)
        with _waiting_raises(subject.device):
            run.optimizer.step()
    run = _Run(subject.whole, subject.device, fused=fused, capturable=True)
    run.step(0)
    scaler = torch.GradScaler(subject.device.type, init_scale=_LOSS_SCALE)
    scaler.scale(torch.ones((), device=subject.device))  # Creates the scale.
    with _waiting_raises(subject.device):
        scaler.step(run.optimizer)
        scaler.update()
    return Finding(0.0, limit=0)


def _captured(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """Takes one step, which creates the state, and records another without taking it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # A capture that fails does not put the stream back, so this does.
    with torch.cuda.stream(stream):
        optimizer.step()
        with torch.cuda.graph(graph, stream=stream):
            optimizer.step()
    torch.cuda.current_stream().wait_stream(stream)
    return graph.replay


def graph_capture(subject: Subject, fused: bool) -> Finding | None:
    """Replays follow new gradients, a falling rate and the step count, as eager steps do."""
    settings = subject.case.settings
    if settings.get("basis") == "haar" or settings.get("polar") == "rational":
        return None  # cuSOLVER does not promise that its factorizations can be captured.

    def errors() -> Iterator[tuple[float, str]]:
        for dtype in _DTYPES:
            eager, graphed = (
                _Run(subject.whole, subject.device, dtype, fused=fused, capturable=True)
                for _ in "12"
            )
            eager.step(0)
            graphed.set_gradients(0)
            replay = _captured(graphed.optimizer)
            for step in range(1, STEPS):
                for group in (*eager.optimizer.param_groups, *graphed.optimizer.param_groups):
                    group["lr"] = float(group["lr"]) / 2
                eager.step(step)
                graphed.set_gradients(step)
                replay()
            yield from graphed.distances(eager, str(dtype))

    # cuBLAS may choose other kernels inside a graph.
    return _worst(errors(), subject.default_limit)


Probe = Callable[[Subject, bool], Finding | None]


def probes_for(device: torch.device) -> dict[str, Probe]:
    probes: dict[str, Probe] = {
        "float32": float32,
        "default": default_precision,
        "bfloat16": bfloat16,
        "rounding": rounding,
        "resume": resume,
        "scaler": grad_scaler,
    }
    if hasattr(torch.get_device_module(device), "set_sync_debug_mode"):
        probes["no wait"] = no_waiting
    # Capture comes last, since one that fails can spoil what follows.
    if device.type == "cuda":
        probes["graph"] = graph_capture
    return probes
