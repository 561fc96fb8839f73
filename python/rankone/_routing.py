"""Chooses each parameter's rule, and reports the choice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rankone import _attention
from rankone._weights import Weight, read_weights

Rule = str | tuple[str, ...]  # a tuple names one rule for each part of `split`

ADAM_RULES = ("adamw", "adam")
_GIVEN = "rule given"
_UNKNOWN_PARTS = "fused attention whose parts are in an unknown order"


@dataclass(frozen=True)
class Route:
    weight: Weight
    rule: Rule
    reason: str
    layout: str | None = None
    transposed: bool = False
    split: tuple[int, ...] = ()


# Takes a weight, the optimizer's own rule, and the user's group.
Router = Callable[[Weight, str, Mapping[str, Any]], Route]


def _as_matrix(weight: Weight, rule: Rule, reason: str, given: Mapping[str, Any]) -> Route:
    return Route(
        weight,
        rule,
        reason,
        layout=given.get("layout") or weight.layout,
        transposed=given.get("transposed", weight.transposed),
        split=given.get("split") or (),
    )


def _without_shape_reading(weight: Weight) -> Weight:
    """An entrywise rule has no use for a layout, which would only divide its group."""
    return Weight(weight.param, weight.name)


def route_hidden(weight: Weight, rule: str, given: Mapping[str, Any]) -> Route:
    if weight.hidden:
        return _as_matrix(weight, rule, weight.reason, given)
    return Route(weight, "adamw", weight.reason)


def route_all(weight: Weight, rule: str, given: Mapping[str, Any]) -> Route:
    return _as_matrix(_without_shape_reading(weight), rule, "takes every parameter", given)


def route_attention(weight: Weight, rule: str, given: Mapping[str, Any]) -> Route:
    if weight.hidden and weight.role in ("query", "key"):
        return _as_matrix(weight, rule, weight.role, given)
    split = given.get("split") or ()
    is_fused = _attention.is_fused(weight)
    if weight.hidden and len(split) == 3 and (is_fused or weight.name is None):
        return _as_matrix(weight, (rule, rule, "adam"), "query, key and value", given)
    if not (weight.hidden and is_fused):
        return Route(weight, "adam", "neither query nor key")
    transposed = given.get("transposed", _attention.is_stored_transposed(weight))
    parts = _attention.fused_parts(weight, transposed)
    if parts is None:
        return Route(weight, "adam", _UNKNOWN_PARTS)
    rules = tuple(rule if is_query_or_key else "adam" for _, is_query_or_key in parts)
    reason = {2: "key and value", 3: "query, key and value"}.get(len(parts), "interleaved by head")
    sizes = tuple(size for size, _ in parts)
    return Route(weight, rules, reason, weight.layout, transposed, sizes)


def route_group(given: Mapping[str, Any], own_rule: str, router: Router) -> list[Route]:
    weights = read_weights(given["params"], has_layout=bool(given.get("layout")))
    rule = given.get("rule")
    if rule is None:
        return [router(weight, own_rule, given) for weight in weights]
    if rule in ADAM_RULES or (router is route_all and isinstance(rule, str)):
        weights = [_without_shape_reading(weight) for weight in weights]
    return [_as_matrix(weight, rule, _GIVEN, given) for weight in weights]


def doubts(routes: Sequence[Route], own_rule: str, is_whole_optimizer: bool) -> Iterator[str]:
    """Warnings about routing that has probably not done what the user meant."""
    routed = [route for route in routes if route.reason != _GIVEN]
    unknown = [
        route.weight.name
        for route in routed
        if route.reason == _UNKNOWN_PARTS and route.weight.param.requires_grad
    ]
    bare_rules = {route.rule for route in routed if route.weight.name is None}
    if unknown:
        yield (
            f"cannot tell where query, key and value lie in {unknown[0]} ({len(unknown)} such "
            "weights), so they get Adam. Pass them in a group with `split` and one `rule` a part."
        )
    elif is_whole_optimizer and routed and all(route.rule in ADAM_RULES for route in routes):
        yield (
            "found no query or key weight, so every parameter gets Adam. Pass the module or its "
            'named parameters, or put those weights in a group with rule="attention".'
            if own_rule == "attention"
            else "found no hidden weight matrix, so every parameter gets AdamW. Pass the module, "
            f'or put its matrices in a group with rule="{own_rule}". FSDP1 flattens weights into '
            "vectors and cannot be used."
        )
    elif {own_rule, "adamw"} <= bare_rules:
        yield (
            "got bare matrices and vectors, which is probably a whole model. Its embeddings and "
            f'output head cannot be told from hidden weights, and get rule "{own_rule}" instead of '
            "AdamW. Pass the module itself, or give each group a `rule`."
        )


class RoutingEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    rule: Rule
    reason: str


class Routing(tuple[RoutingEntry, ...]):
    """One entry for each parameter, in the optimizer's order. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("name", "shape", "rule", "why")]
        rows += [(name, str(shape), _rule_text(rule), why) for name, shape, rule, why in self]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _rule_text(rule: Rule) -> str:
    if isinstance(rule, str):
        return rule
    repeats = len(rule) // 3
    if repeats > 1 and rule == rule[:3] * repeats:
        return f"{repeats} × {_rule_text(rule[:3])}"
    return "/".join(rule)
