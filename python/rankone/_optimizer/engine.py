"""Hands groups, routes and state to the C++ engine. This runs at every step."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rankone._binary import _C
from rankone._distributed import deepspeed, shards
from rankone._distributed.ranks import Ranks
from rankone._optimizer.groups import ORIGIN, CapturableGroup, Group
from rankone._optimizer.routes import Routes

if TYPE_CHECKING:
    from rankone._C import _Packed

State = dict[torch.Tensor, dict[str, Any]]

# In a weight's state, since that is all that torch.distributed.checkpoint keeps for each weight.
ROUTE = "_route"


class Weights(NamedTuple):
    """An optimizer's groups, with what it takes to step them."""

    optimizer: str
    groups: Sequence[Group]
    routes: Routes
    ranks: Ranks

    def params(self) -> list[torch.Tensor]:
        return [param for group in self.groups for param in group["params"]]

    def all_routes(self) -> list[_C.Route | None]:
        return [route for routes in self.routes.of_groups for route in routes]

    def routes_now(self) -> list[_C.Route | None]:
        """Under each group's `rule`, `layout`, `split` and `transposed` as they are now."""
        found: list[_C.Route | None] = []
        for group, routes in zip(self.groups, self.routes.of_groups, strict=True):
            now = iter(_C.routes_in(self.optimizer, group, list(filter(None, routes))))
            found += [route and next(now) for route in routes]
        return found

    def names(self) -> list[str]:
        return [name for names in self._names(are_compared=False) for name in names]

    def read(
        self,
        state: State,
        only: Callable[[torch.Tensor], bool] | None = None,
        *,
        reads_rates: bool = False,
    ) -> _C.Groups:
        """This rank's part of the groups, in the engine's terms. A bad setting raises."""
        return _C.Groups(self.optimizer, self._pack(state, only), False, reads_rates)

    def check(self, first: int = 0) -> _C.Groups:
        """Raise if a step would refuse the settings or shapes of the groups from `first` on."""
        # Frozen tensors are welcome for as long as they get no gradient.
        packed = self._pack({}, lambda param: param.requires_grad, first)
        for _, _, _, params, *_ in packed:
            params[:] = [p if p is None else _as_checked(p) for p in params]
        engine = _C.Groups(self.optimizer, packed, False, False)
        engine.check()
        return engine

    def step(
        self, state: State, grad_scale: torch.Tensor | None, found_inf: torch.Tensor | None
    ) -> None:
        """Step all groups or none, and keep the state that the engine had to create."""
        if self.ranks.shares:
            self.ranks.begin_step(self.params())
        engine = _C.Groups(self.optimizer, self._pack(state), True, False)
        try:
            engine.step(grad_scale, found_inf)
        finally:
            # Ctrl-C arrives when the weights have already moved. A refusal leaves nothing to keep.
            if made := engine.created():
                self.keep(made, engine, state)
            for group, peak in zip(self.groups, engine.peaks(), strict=False):
                _keep_peak(group[ORIGIN], peak)
        if self.ranks.shares:
            shards.mark_changed(self.params())

    def keep(
        self, made: Mapping[int, Mapping[str, torch.Tensor]], engine: _C.Groups, state: State
    ) -> None:
        """Add what the engine made to `state`, placed on the ranks as each parameter is."""
        if not made:
            return
        params, routes, is_sharded = self.params(), self.all_routes(), engine.declared()
        for index in sorted(made):
            entry = state.setdefault(params[index], {})
            for key, value in made[index].items():
                entry[key] = shards.like(params[index], value) if is_sharded[index][key] else value
            if (route := routes[index]) and "step" in made[index]:
                entry[ROUTE] = self.saved_route(route, entry)

    def saved_route(self, route: _C.Route, entry: Mapping[str, Any]) -> torch.Tensor:
        # torch.distributed.checkpoint wants all of the state on one device.
        device = getattr(entry.get("step"), "device", "cpu")
        code = route.encode(self.optimizer)
        if torch.device(device).type == "cpu":
            return torch.tensor(code, device=device)
        # As a kernel's arguments, since the host would wait for a copy.
        saved = torch.zeros(len(code), dtype=torch.int64, device=device)
        torch._foreach_add_(saved.unbind(), code)
        return saved

    def check_agreement(self, first: int = 0) -> None:
        """A collective: all ranks raise unless their groups from `first` on are alike."""
        members, index = [], sum(len(group["params"]) for group in self.groups[:first])
        names = self._names(are_compared=True) if self.ranks.shares else []
        for position in range(first, len(names)):
            group, routes = self.groups[position], self.routes.of_groups[position]
            settings = _C.describe(self.optimizer, group, position)
            for name, param, route in zip(names[position], group["params"], routes, strict=True):
                if route:
                    label = f"{name} at position {index}"
                    members.append(
                        (param, label, f"{route.describe()}, stream {route.stream}", settings)
                    )
                index += 1
        self.ranks.check_agreement(members)

    def _names(self, are_compared: bool) -> list[list[str]]:
        found, start = [], 0
        for position, group in enumerate(self.groups):
            names = group.get("param_names", [])
            if len(names) != len(group["params"]) or not names:
                names = self.routes.names(position, start, are_compared=are_compared)
            found.append(names if isinstance(names, list) else list(names))
            start += len(names)
        return found

    def _pack(
        self, state: State, only: Callable[[torch.Tensor], bool] | None = None, first: int = 0
    ) -> "list[_Packed]":
        packed: list[_Packed] = []
        # Hashing a tensor runs Python.
        by_id = dict(zip(map(id, state), state.values(), strict=True))
        each = zip(self.groups, self._names(self.ranks.shares), self.routes.of_groups, strict=True)
        for position, (group, names, routes) in itertools.islice(enumerate(each), first, None):
            params: list[Any] = list(group["params"])
            if only is not None:
                params = [param if only(param) else None for param in params]
            states = list(map(by_id.get, map(id, params)))
            grads, shardings = [], []
            if self.ranks.shares:
                params = [route and param for route, param in zip(routes, params, strict=True)]
                params, grads, states, shardings = self.ranks.localize(names, params, states)
            lr = group.lr_on_device() if isinstance(group, CapturableGroup) else None
            if position in self.routes.elsewhere:
                routes = [*routes, *self.routes.elsewhere[position]]
            packed.append((group, lr, names, params, states, routes, grads, shardings))
        return packed


def _as_checked(param: torch.Tensor) -> torch.Tensor:
    if (shape := deepspeed.whole_shape(param)) is not None:
        return param.new_empty(shape, device="meta", requires_grad=True)
    # A shard has forgotten that it is trainable.
    return param if param.requires_grad else param.detach().requires_grad_()


def _keep_peak(origin: dict[str, Any], peak: float | torch.Tensor) -> None:
    if isinstance(peak, float):
        origin["peak_lr"] = peak
    elif isinstance(origin["peak_lr"], torch.Tensor):
        origin["peak_lr"].copy_(peak)  # in place, for a graph that is replayed
    else:
        with torch.inference_mode(False):
            origin["peak_lr"] = peak.clone()
