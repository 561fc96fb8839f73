"""Hands parameter groups and their state to the C++ engine. This runs at every step."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from rankone import _shards
from rankone._binary import _C
from rankone._groups import Group
from rankone._ranks import Ranks
from rankone._routing import ADAM_RULES, Rule

if TYPE_CHECKING:
    from rankone._C import _Group

State = dict[torch.Tensor, dict[str, Any]]

_NO_STATE: Mapping[str, Any] = {}


def state_keys(rule: Rule) -> tuple[str, ...]:
    """torch's names for a rule's momentum, and for its second moment if it has one."""
    parts = (rule,) if isinstance(rule, str) else rule
    if any(part in ADAM_RULES for part in parts):
        return "exp_avg", "exp_avg_sq"
    return ("exp_avg",) if parts[0] in ("lion", "lionk") else ("momentum_buffer",)


def names(group: Group, start: int) -> Sequence[str]:
    """What to call the parameters of a group whose first one is at position `start`."""
    given, count = group.get("param_names", ()), len(group["params"])
    return given if len(given) == count else _positions(start, count)


def all_names(groups: Sequence[Group]) -> list[str]:
    found: list[str] = []
    for group in groups:
        found += names(group, len(found))
    return found


@functools.cache
def _positions(start: int, count: int) -> tuple[str, ...]:
    return tuple(f"parameter {index}" for index in range(start, start + count))


def _rule_settings(group: Group) -> list[Group]:
    rule = group["rule"]
    if not isinstance(rule, str):
        settings = {name: _part_settings(group, name) for name in set(rule)}
        return [settings[name] for name in rule]
    if rule == "adamw" and "momentum" in group and "max_momentum" in group:
        # Where the optimizer's defaults have no betas, torch's schedulers cycle this key.
        return [{**group, "betas": (group["momentum"], group["betas"][1])}]
    return [group]


def _part_settings(group: Group, rule: str) -> Group:
    settings = {**group, **group.get(rule, {}), "rule": rule}
    if rule == "adamw" and "max_momentum" in group:
        # A scheduler cycles the matrix rule's momentum, and AdamW's follows.
        beta1 = group["momentum"] if "momentum" in group else group["betas"][0]
        settings["betas"] = (beta1, settings["betas"][1])
    return settings


def _pack(groups: Sequence[Group], state: State) -> "list[_Group]":
    packed: list[_Group] = []
    start, state_of = 0, state.get
    for group in groups:
        params = group["params"]
        momentum_key, stop = state_keys(group["rule"])[0], start + len(params)
        slots = [
            (name, index, param, get("step"), get(momentum_key), get("exp_avg_sq"))
            for name, index, param in zip(
                names(group, start), range(start, stop), params, strict=True
            )
            for get in (state_of(param, _NO_STATE).get,)
        ]
        packed.append((group, _rule_settings(group), slots))
        start = stop
    return packed


def check_agreement(groups: Sequence[Group], ranks: Ranks) -> None:
    ranks.check_agreement(_pack(groups, {}))


def check(groups: Sequence[Group], state: State, ranks: Ranks) -> None:
    """Raise if a step would refuse these settings, shapes or state."""
    for group, rules, slots in ranks.localize(_pack(groups, state)):
        # Quantized and other frozen tensors are welcome for as long as they get no gradient.
        _C.check_group((group, rules, [slot for slot in slots if slot[2].is_floating_point()]))


def step(
    groups: Sequence[Group],
    state: State,
    ranks: Ranks,
    grad_scale: torch.Tensor | None,
    found_inf: torch.Tensor | None,
) -> None:
    """Step all groups or none, and keep the state that the engine had to create."""
    created = _C.step(ranks.localize(_pack(groups, state)), grad_scale, found_inf)
    if ranks.shares:
        _shards.mark_changed(param for group in groups for param in group["params"])
    if created:
        owners = [(param, group["rule"]) for group in groups for param in group["params"]]
        for index, steps, *moments in created:
            param, rule = owners[index]
            placed = (_shards.like(param, moment) for moment in moments if moment is not None)
            moments_by_key = zip(state_keys(rule), placed, strict=True)
            state.setdefault(param, {}).update(moments_by_key, step=steps)


def observe(
    groups: Sequence[Group], state: State, grad_scale: torch.Tensor | None
) -> list[dict[str, Any]]:
    """The theory's quantities for each matrix of the step that has just been taken."""
    return _C.observe(_pack(groups, state), grad_scale)


def lyapunov_excess(groups: Sequence[Group], state: State) -> float:
    """What the Lyapunov function adds to the loss."""
    return _C.lyapunov_excess(_pack(groups, state))
