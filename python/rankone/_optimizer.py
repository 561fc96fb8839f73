"""The torch.optim.Optimizer that all of ours are presets of."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, TypeVar, overload

import torch

from rankone import _checkpoint, _engine, _groups, _migration, _shards
from rankone._groups import CapturableGroup, Group, Placement
from rankone._ranks import Ranks, StepCounts
from rankone._routing import Routing, RoutingEntry

Params = (
    torch.nn.Module
    | Iterable[torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]]
    | Iterable[dict[str, Any]]
)
_Loss = TypeVar("_Loss")
_NO_GROUP: Group = {"params": []}


class Options(TypedDict, total=False):
    """The keyword arguments of every optimizer."""

    maximize: bool
    fused: bool | None
    capturable: bool
    seed: int
    stochastic_rounding: bool | None
    process_group: "torch.distributed.ProcessGroup | None"


class Optimizer(torch.optim.Optimizer):
    """Routes parameters into groups, owns their state, and has the engine step them."""

    _name: ClassVar[str]  # stored in checkpoints; in lower case, the optimizer's own rule

    def __init__(self, params: Params, options: Options, **settings: Any) -> None:
        self._ranks = Ranks(options.pop("process_group", None))
        preset = _groups.preset(self._name)
        if unknown := sorted(options.keys() - preset.defaults.keys()):
            key = unknown[0]
            is_adamws = key in ("betas", "eps") and "adamw" in settings
            remedy = f"; to set AdamW's, pass adamw={{{key!r}: ...}}" if is_adamws else ""
            raise TypeError(f"{self._name}() got an unexpected keyword argument {key!r}{remedy}")
        groups = _as_groups(params)
        self._placements: list[Placement] = []
        self._given_groups = 0
        # Only on request, as in torch: Lightning refuses to clip the gradients of such optimizers.
        self._step_supports_amp_scaling = bool(options.get("fused") or options.get("capturable"))
        # torch would add the groups one by one, but what routing adds belongs after all of them.
        super().__init__([_NO_GROUP], _groups.plain({**preset.defaults, **settings, **options}))
        for doubt in self._add_groups(groups):
            warnings.warn(f"rankone.{self._name} {doubt}", stacklevel=3)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Route a group's parameters, and append one group for each rule and layout in it."""
        for doubt in [] if param_group is _NO_GROUP else self._add_groups([param_group]):
            warnings.warn(f"rankone.{self._name} {doubt}", stacklevel=2)

    def _add_groups(self, groups: Sequence[Any]) -> list[str]:
        given = [_groups.read_given(group, self._name) for group in groups]
        added, placements, doubts = _groups.complete(
            given, self._name, self.defaults, self._given_groups
        )
        for group in added:
            group.update(_checkpoint.stamp(self._name))
        _check_disjoint(self.param_groups + added)
        self._ranks.check_agreement(_engine.pack(self.param_groups + added, {}))
        _engine.check(self.param_groups + added, self._ranks)

        for group in added:
            if isinstance(group, CapturableGroup):
                group.place_lr()
        self._placements += placements
        self._given_groups += len(given)
        self.param_groups.extend(added)
        return doubts

    def routing(self) -> Routing:
        """Each parameter's name, shape and rule, and why it got that rule."""
        members = [(p, group["rule"]) for group in self.param_groups for p in group["params"]]
        names, placements = _engine.all_names(self.param_groups), self._current_placements()
        return Routing(
            RoutingEntry(name, tuple(p.shape), rule, why if rule == routed else "changed later")
            for (p, rule), name, (routed, why, _) in zip(members, names, placements, strict=True)
        )

    def step_counts(self) -> StepCounts:
        """What this rank sent and computed in the last step that it shared with other ranks."""
        return self._ranks.counts()

    def _current_placements(self) -> list[Placement]:
        count = sum(len(group["params"]) for group in self.param_groups)
        if count == len(self._placements):
            return self._placements
        # Someone has edited `param_groups` directly.
        return [Placement("", "", (0, index)) for index in range(count)]

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Update every parameter that has a gradient. If any is refused, nothing changes."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        self._find_late_shards()
        only_allocates = not self.state and _is_allocation_step(self.param_groups, self._ranks)
        for group in self.param_groups:
            if isinstance(group, CapturableGroup):
                group.place_lr()
        # GradScaler sets these two for the length of the step.
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        with torch.no_grad():
            _engine.step(self.param_groups, self.state, self._ranks, grad_scale, found_inf)
        if only_allocates:
            for state in self.state.values():
                state["step"].zero_()

    def _find_late_shards(self) -> None:
        """Accelerate shards a model after its optimizer is built, and swaps the shards in."""
        if not self.state and not self._ranks.shares:
            self._ranks.check_agreement(_engine.pack(self.param_groups, {}))

    def state_dict(self) -> dict[str, Any]:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return super().state_dict()
        # torch.distributed.checkpoint needs state for every trainable parameter, and no dtypes.
        if self.state:
            _checkpoint.fill_in_state(self.param_groups, self.state, self._ranks)
        return _checkpoint.with_dtype_names(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a checkpoint's settings and copy its state. On an error, nothing changes."""
        if isinstance(state_dict, Mapping):
            state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            replacement = pre_hook(self, state_dict)
            state_dict = state_dict if replacement is None else replacement
        _checkpoint.check_is_state_dict(state_dict)
        if not _checkpoint.is_ours(state_dict):
            order = [placement.order for placement in self._current_placements()]
            state_dict = _migration.convert(state_dict, self.param_groups, order, self._name)
        self._find_late_shards()
        groups, state = _checkpoint.read(state_dict, self.param_groups, self._name, self._ranks)

        self.state.clear()
        self.state.update(state)
        _overwrite_groups(self.param_groups, groups)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def load_state_dicts(self, *state_dicts: dict[str, Any]) -> None:
        """Take over from optimizers that shared a model, such as torch's Muon and AdamW."""
        for state_dict in state_dicts:
            _checkpoint.check_is_state_dict(state_dict)
        self.load_state_dict(_migration.merge(state_dicts))

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_placements", "_given_groups", "_ranks", "_step_supports_amp_scaling")
        return super().__getstate__() | {name: getattr(self, name) for name in ours}


def _as_groups(params: Any) -> list[Any]:
    groups: list[Any]
    if isinstance(params, torch.nn.Module):
        items, groups = list(params.parameters()), [{"params": params}]
    elif isinstance(params, Iterable) and not isinstance(params, torch.Tensor | Mapping | set):
        items = list(params)
        groups = items if items and isinstance(items[0], Mapping) else [{"params": items}]
    else:
        raise TypeError(
            "params must be a module, or a list of tensors, named tensors or groups, but got "
            f"{type(params).__name__}"
        )
    if not items:
        raise ValueError("optimizer got an empty parameter list")
    return groups


def _check_disjoint(groups: Sequence[Group]) -> None:
    seen: dict[torch.Tensor, str] = {}
    for name, param in zip(_engine.all_names(groups), _engine.params_of(groups), strict=True):
        if param in seen:
            raise ValueError(f"{seen[param]} appears in more than one parameter group")
        seen[param] = name


def _is_allocation_step(groups: Sequence[Group], ranks: Ranks) -> bool:
    """torch.distributed.checkpoint creates state by a step with lr 0 and gradients of zero."""
    rates = (group["lr"] for group in groups)
    # Its zero is on the host; reading any other would wait for the device.
    if not all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates):
        return False
    grads = (_shards.local(param.grad) for param in _engine.params_of(groups))
    return not ranks.anywhere(any(g.is_sparse or g.any() for g in grads if g is not None))


def _overwrite_groups(groups: Sequence[Group], loaded: Sequence[Group]) -> None:
    """In place, and into a tensor `lr`, because captured graphs and users hold on to those."""
    filled: dict[torch.Tensor, float] = {}
    for group, settings in zip(groups, loaded, strict=True):
        lr, value = group["lr"], settings["lr"]
        if isinstance(lr, torch.Tensor):
            can_share = filled.setdefault(lr, value) == value
            settings["lr"] = (lr if can_share else lr.clone()).fill_(value)
        group.clear()
        group.update(settings)
        if isinstance(group, CapturableGroup):
            group.place_lr()
