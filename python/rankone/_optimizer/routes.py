"""Keeps each weight's route, whatever is done to `param_groups`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from rankone._binary import _C
from rankone._distributed.shards import whole_shape
from rankone._optimizer.groups import ORIGIN, Group, read_given
from rankone._optimizer.groups import route as route_anew
from rankone._optimizer.table import TABLE

GroupRoutes = list[_C.Route | None]


class _Mark(NamedTuple):
    """Tells a tensor from a later one that has got its id."""

    identity: tuple[int, int, type]
    shape: torch.Size | None


def _mark(param: torch.Tensor) -> _Mark:
    shape = None if is_lazy(param) else whole_shape(param)
    return _Mark((id(param), param._cdata, type(param)), shape)


class Routes:
    """It holds no weight, so that one which is swapped out can be freed."""

    def __init__(self, optimizer: str) -> None:
        self.of_groups: list[GroupRoutes] = []
        self.elsewhere: dict[int, list[_C.Route]] = {}  # by group: some that other ranks step
        self.first_stream = 0
        self.given_at_once = 0  # how many groups the constructor got
        self._optimizer = optimizer
        self._ids: list[list[int]] = []
        self._marks: list[list[_Mark]] = []
        self._lazy: list[torch.Tensor] = []
        self._names: dict[tuple[int, bool], list[str]] = {}

    def take(self, groups: Sequence[Group], routes: Sequence[GroupRoutes], first: int = 0) -> None:
        """Make these the routes of the groups from position `first` on."""
        self.of_groups[first:] = routes
        self._ids[first:] = [list(map(id, group["params"])) for group in groups]
        self._marks[first:] = [list(map(_mark, group["params"])) for group in groups]
        self._lazy = self._lazy if first else []
        self._lazy += [param for group in groups for param in group["params"] if is_lazy(param)]
        self._names = {}

    def extended(
        self, groups: Sequence[Group], routes: Sequence[GroupRoutes], first: int | None = None
    ) -> "Routes":
        """A copy with these groups' routes at the end, or from position `first` on."""
        other = Routes(self._optimizer)
        vars(other).update(
            {k: list(v) if isinstance(v, list) else v for k, v in vars(self).items()}
        )
        other.take(groups, routes, len(self.of_groups) if first is None else first)
        return other

    def fit(self, groups: Sequence[Group]) -> bool:
        """Whether the groups are as they were last seen. This runs at every step."""
        ids = [list(map(id, group["params"])) for group in groups if ORIGIN in group]
        is_as_seen = len(ids) == len(groups) and ids == self._ids
        return is_as_seen and not (self._lazy and self._has_new_shapes())

    def _has_new_shapes(self) -> bool:
        return not all(map(is_lazy, self._lazy))

    def follow_edits(self, present: Sequence[Group], owner: torch.optim.Optimizer) -> None:
        """Trainers swap weights and add groups directly, and lazy layers get their shapes."""
        routes = self._after_edits(present)
        if self._has_new_shapes():  # They may show that a layer was not the last after all.
            for group, kept in zip(present, routes, strict=True):
                pairs = zip(group["params"], kept, strict=True)
                kept[:] = [route if owner.state.get(param) else None for param, route in pairs]
        if any(None in kept for kept in routes) or not all(ORIGIN in group for group in present):
            given = [read_given(group, self._optimizer) for group in present]
            routed = route_anew(given, self._optimizer, owner.defaults, present, self.first_stream)
            for group, filled, kept, fresh in zip(
                present, routed.groups, routes, routed.routes, strict=True
            ):
                of_weight = dict(zip(filled["params"], fresh, strict=True))
                kept[:] = [
                    route or of_weight[p] for p, route in zip(group["params"], kept, strict=True)
                ]
                if ORIGIN not in group:
                    group.update(filled | {"params": group["params"]})
        self.take(present, routes)

    def _after_edits(self, groups: Sequence[Group]) -> list[GroupRoutes]:
        """The routes that these groups' weights have kept or taken over, and None for the rest."""
        before = zip(self._marks, self.of_groups, strict=True)
        known = {mark: route for each in before for mark, route in zip(*each, strict=True)}
        marks = [list(map(_mark, group["params"])) for group in groups]
        routes = [list(map(known.get, each)) for each in marks]
        for group, now, own, earlier, kept in zip(
            groups, marks, routes, self._marks, self.of_groups, strict=False
        ):
            if not TABLE[self._optimizer].needs_shapes and len(now) == 1:
                continue  # It may be another group's flat vector, and is routed as well anew.
            pairs = list(zip(now, earlier, strict=False))
            if len(now) == len(earlier) and all(
                new == old or new not in known for new, old in pairs
            ):
                # Swapped in, as Accelerate does.
                for at, (new, old) in enumerate(pairs):
                    if new.shape == old.shape or len(new.shape or ()) == 1:
                        own[at] = kept[at]
            elif own == [None] and ORIGIN in group and len(now[0].shape or ()) == 1:
                # One flat vector in place of matrices must be refused, and not given AdamW.
                own[0] = next((route for route in kept if route and not route.role), None)
        return routes

    def names(self, position: int, start: int, *, are_compared: bool) -> list[str]:
        """For a group with no `param_names`. Ranks compare positions: their wrappers may differ."""
        key = position, are_compared
        if key not in self._names:
            self._names[key] = [
                (route and not are_compared and route.name) or f"parameter {index}"
                for index, route in enumerate(self.of_groups[position], start)
            ]
        return self._names[key]

    def __getstate__(self) -> dict[str, Any]:
        saved = [
            [r and (r.is_vector, r.name, r.encode(self._optimizer), r.reason) for r in routes]
            for routes in self.of_groups
        ]
        return vars(self) | {
            "of_groups": saved,
            "_ids": [],
            "_marks": [],
            "_names": {},
            "elsewhere": {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.of_groups = [
            [each and self._opened(*each) for each in saved] for saved in state["of_groups"]
        ]

    def _opened(self, is_vector: bool, name: str, code: list[int], reason: str) -> _C.Route:
        route = _C.Route(is_vector, name).decode(self._optimizer, code)
        route.reason = reason
        return route
