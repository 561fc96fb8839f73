"""Turns a user's group and its routes into complete parameter groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from rankone._routing import ADAM_RULES, Route, Rule

Group = dict[str, Any]

# In a group that mixes Adam with a matrix rule, Adam's own values of these are nested.
_NESTED = ("lr_ratio", "weight_decay", "eps")
_SET_BY_ROUTING = ("params", "param_names", "rule", "layout", "split", "transposed")
_RATES = ("lr", "lr_ratio", "attention_lr")


@dataclass(frozen=True)
class Defaults:
    """What an optimizer fills into its groups."""

    lr: float | torch.Tensor
    shared: Group  # settings of every group
    rules: dict[str, Group]  # the optimizer's own rule, then its Adam; "lr" is the rule's real rate
    vector_weight_decay: float | None = None  # None: vectors need no group of their own

    @property
    def own_rule(self) -> str:
        return next(iter(self.rules))

    @property
    def adam_rule(self) -> str:
        return next(reversed(self.rules))


class CapturableGroup(Group):
    """A group whose `lr` is a tensor on its parameters' device, for a captured graph to read.

    Replaying a graph runs no Python, so a number assigned to "lr" goes into that tensor at once.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and isinstance(value, Real) and isinstance(self.get(key), torch.Tensor):
            self[key].fill_(value)
        else:
            super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def place_lr(self) -> None:
        device = self["params"][0].device if self["params"] else None
        self["lr"] = torch.as_tensor(self["lr"], dtype=torch.float32, device=device)


def plain(value: Any) -> Any:
    """Python's own numbers and tuples for NumPy's and Hydra's, so that `weights_only` loads."""
    if hasattr(value, "tolist") and not isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(plain, value)) if is_sequence else value


def checked_rate(name: str, value: Any) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or a one-element tensor, but got {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, but got {value}")
    return float(value)


def check_rule(rule: Any, defaults: Defaults) -> None:
    parts = rule if isinstance(rule, tuple | list) else (rule,)
    if not parts or not all(isinstance(part, str) and part in defaults.rules for part in parts):
        known = " or ".join(map(repr, defaults.rules))
        raise ValueError(f"rule must be {known}, or one of those a part, but got {rule!r}")


def checked_overrides(name: str, overrides: Any, keys: Sequence[str]) -> Group:
    if overrides is None:
        return {}
    if not isinstance(overrides, dict) or overrides.keys() - set(keys):
        raise ValueError(f"{name} must be a dict of some of {keys}, but got {overrides!r}")
    if "lr" in overrides:
        checked_rate(f"{name}'s lr", overrides["lr"])
    return overrides


def read_user_group(group: Any, defaults: Defaults) -> Group:
    """A checked copy, which leaves the user's dict as it was."""
    if not isinstance(group, Mapping):
        raise TypeError(f"a parameter group must be a dict, but got {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"a parameter group needs 'params', but got only {list(group)}")
    known = {*defaults.shared, *_RATES, "rule", "split", defaults.adam_rule}
    known = known.union(*defaults.rules.values())
    given = {key: plain(value) if key in known else value for key, value in group.items()}
    if "param_names" in given:
        names, params = list(given["param_names"]), list(given["params"])
        if len(names) != len(params):
            raise ValueError(f"param_names has {len(names)} names for {len(params)} params")
        given["params"] = zip(names, params, strict=True)
    if given.get("rule") is not None:
        check_rule(given["rule"], defaults)
    if not isinstance(given.get("split") or (), tuple):
        raise TypeError(f"split must list the output size of each part, but got {given['split']!r}")
    for key in _RATES:
        if key in given:
            checked_rate(key, given[key])
    adam = defaults.adam_rule
    checked_overrides(adam, given.get(adam), (*defaults.rules[adam], "lr_ratio"))
    return given


def make_groups(
    given: Group, routes: Sequence[Route], defaults: Defaults
) -> list[tuple[Group, list[Route]]]:
    """One group for each kind of route. The first of them stands for the user's group."""
    has_decay = "weight_decay" in given or "weight_decay" in _adam_overrides(given, "adamw")
    separates_vectors = defaults.vector_weight_decay is not None and not has_decay
    buckets: dict[tuple[Any, ...], list[Route]] = {}
    for route in routes:
        is_adam = route.rule in ADAM_RULES
        is_vector = is_adam and separates_vectors and route.weight.param.ndim < 2
        # Flattening changes nothing for a matrix, so the two can share a group.
        layout = None if route.layout == "flatten" else route.layout
        key = (is_adam, is_vector, route.rule, layout, route.transposed, route.split)
        buckets.setdefault(key, []).append(route)
    if not routes:
        rule = given.get("rule") or defaults.own_rule
        buckets[rule in ADAM_RULES, False, rule, None, False, given.get("split") or ()] = []

    groups: list[tuple[Group, list[Route]]] = []
    has_matrices = not all(is_adam for is_adam, *_ in buckets)
    for key in sorted(buckets, key=lambda key: key[:2]):
        _, is_vector, rule, _, transposed, split = key
        members = buckets[key]
        group = {
            "params": [route.weight.param for route in members],
            "rule": rule,
            "layout": next((route.layout for route in members if route.layout), None),
            "transposed": transposed,
            "split": split,
            **_settings(given, rule, defaults, has_matrices),
        }
        if group["capturable"] not in (True, False):
            raise TypeError(f"capturable must be a bool, but got {group['capturable']!r}")
        if is_vector:
            group["weight_decay"] = defaults.vector_weight_decay
        if members and all(route.weight.name for route in members):
            group["param_names"] = [route.weight.name for route in members]
        groups.append((CapturableGroup(group) if group["capturable"] else group, members))
    return groups


def _settings(given: Group, rule: Rule, defaults: Defaults, has_matrices: bool) -> Group:
    parts = {rule} if isinstance(rule, str) else set(rule)
    used = [name for name in defaults.rules if name in parts]
    lr, ratios = _rates(given, used, defaults)
    first, *beside = (
        {"lr_ratio": ratios[name], **_rule_settings(given, name, defaults, has_matrices)}
        for name in used
    )
    group = {**defaults.shared, **first, "lr": lr}
    for adam in beside:
        nested = {*_NESTED, *defaults.rules[defaults.own_rule]}
        group.update({key: adam[key] for key in adam if key not in nested})
        group[defaults.adam_rule] = {key: adam[key] for key in adam if key in nested}
    return group


def _rule_settings(given: Group, rule: str, defaults: Defaults, has_matrices: bool) -> Group:
    """A rule's defaults under those of the user's settings that were meant for it."""
    not_meant = {*_SET_BY_ROUTING, *_RATES, defaults.adam_rule}
    if rule in ADAM_RULES and has_matrices:
        not_meant |= defaults.rules[defaults.own_rule].keys() - {"weight_decay"}
    if rule == "attention" and (given.get("rule") is None or "adam" in given["rule"]):
        not_meant.add("weight_decay")
    meant = {key: value for key, value in given.items() if key not in not_meant}
    settings = {**defaults.rules[rule], **meant, **_adam_overrides(given, rule)}
    del settings["lr"]
    return settings


def _adam_overrides(given: Group, rule: str) -> Group:
    return (given.get(rule) or {}) if rule in ADAM_RULES else {}


def _rates(
    given: Group, rules: Sequence[str], defaults: Defaults
) -> tuple[float | torch.Tensor, dict[str, float]]:
    """The group's `lr`, and each rule's ratio to it."""
    lr = given.get("lr", defaults.lr)
    rates = {}
    for rule in rules:
        rate = given.get("lr", defaults.rules[rule]["lr"])
        if rule == "attention":
            rate = given.get("attention_lr", rate)
        rates[rule] = float({"lr": rate, **_adam_overrides(given, rule)}["lr"])
    if not lr and any(rates.values()):
        lr = max(rates.values())  # there is no ratio to zero
    ratios = {rule: rate / float(lr) if lr else 1.0 for rule, rate in rates.items()}
    if "lr_ratio" not in given:
        return lr, ratios
    # With a rule it is that rule's ratio. Without, it scales the rate of whichever rule applies.
    unit = (ratios[rules[0]] or 1.0) if given.get("rule") else 1.0
    return lr, {rule: ratio / unit * float(given["lr_ratio"]) for rule, ratio in ratios.items()}
