"""The report of which rule each parameter got."""

from typing import NamedTuple

from rankone._binary import _C
from rankone._distributed.shards import whole_shape
from rankone._optimizer.engine import Weights

Rule = str | tuple[str, ...]  # a tuple names one rule for each part of `split`


class _Columns(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rule: Rule
    reason: str


class RoutingEntry(_Columns):
    """One parameter's route. It unpacks as `(name, shape, rule, reason)`.

    Attributes:
        name (str): The parameter's name in its model.
        shape (tuple[int, ...]): The parameter's shape.
        rule (str | tuple[str, ...]): Such as `"muon"` or `"adamw"`, or one rule for each part.
        reason (str): Why it got that rule.
        layout: `"flatten"` or `"stack"`: how three or more dimensions are read as matrices.
        transposed: Whether it is stored as (in, out).
        split: The output sizes of a fused weight's parts.
        split_of: The sizes that those parts' shape factors come from.
        role: `"embedding"`, `"head"` or `"vector"`, for a weight that gets AdamW.
        decays: False for a weight that is spared weight decay, such as a bias.
    """

    layout: str | None = None
    transposed: bool = False
    split: tuple[int, ...] = ()
    split_of: tuple[int, ...] = ()
    role: str | None = None  # "embedding", "head" or "vector" under AdamW
    decays: bool = True


class Routing(tuple[RoutingEntry, ...]):
    """One entry for each parameter, in the optimizer's order. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("name", "shape", "rule", "why")]
        rows += [(name, str(shape), _rule_text(rule), why) for name, shape, rule, why in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def report(weights: Weights) -> Routing:
    each = zip(
        weights.names(), weights.params(), weights.all_routes(), weights.routes_now(), strict=True
    )
    return Routing(
        _entry(name, tuple(whole_shape(param)), routed, now)
        if routed and now
        else RoutingEntry(name, (), "none", "it has no shape yet")
        for name, param, routed, now in each
    )


def _entry(name: str, shape: tuple[int, ...], routed: _C.Route, now: _C.Route) -> RoutingEntry:
    rule = now.rules[0] if len(now.rules) == 1 else tuple(now.rules)
    entry = RoutingEntry(
        name, shape, rule, routed.reason if now.rules == routed.rules else "changed later"
    )
    entry.layout, entry.transposed = now.layout, now.transposed
    entry.split, entry.split_of = tuple(now.split), tuple(now.split_of)
    entry.role, entry.decays = now.role or None, not now.is_undecayed
    return entry


def _rule_text(rule: Rule) -> str:
    if isinstance(rule, str):
        return rule
    repeats = len(rule) // 3
    if repeats > 1 and rule == rule[:3] * repeats:
        return f"{repeats} × {_rule_text(rule[:3])}"
    return "/".join(rule)
