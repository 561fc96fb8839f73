"""Compares a weight's route with what the trace found."""

import itertools
import re
from typing import NamedTuple

WRONG_SPLIT = "a fused weight is split wrongly"
SAFE = ("a hidden matrix got AdamW", "a query or key got Adam")


class Route(NamedTuple):
    shape: tuple
    rules: tuple
    split: tuple
    transposed: bool
    reason: str


def _rows(runs):
    """A set of rows, as the bits of an integer."""
    return sum((1 << stop) - (1 << start) for start, stop in runs)


def _parts(route):
    return [_rows([run]) for run in itertools.pairwise([0, *itertools.accumulate(route.split)])]


def of_muon(route, found):
    """What is wrong, or None. Where the trace leaves a weight's job open, either rule is right."""
    marks, is_matrix = set(found["marks"]), route.rules != ("adamw",)
    if "multiplied" not in marks:
        return "a table, gain or depthwise kernel got Muon" if is_matrix else None
    if "ends" in marks:
        return "an output layer got Muon" if is_matrix else None
    is_vector = sum(size > 1 for size in route.shape) < 2
    if is_vector or "feeds a layer" not in marks or marks & {"added", "may end", "adds to scores"}:
        return None
    return None if is_matrix else "a hidden matrix got AdamW"


def _is_cut_across(route, found):
    """Whether a part holds both rows that make scores and rows that do not."""
    scores = _rows(found["rows"].get("scores", ()))
    if route.transposed != ("transposed" in found["marks"]) and len(route.shape) == 2:
        return True
    return any(part & scores and part & ~scores for part in _parts(route))


def of_oam(route, found):
    scores, values = (_rows(found["rows"].get(use, ())) for use in ("scores", "values"))
    if scores & values:  # the same rows make both, or the trace lost track of them
        return None
    if route.split and (scores or values):
        rules = itertools.cycle(route.rules)  # one rule may stand for all parts
        chosen = [part for part in _parts(route) if next(rules) != "adam"]
        is_wrong = _is_cut_across(route, found) or sum(chosen) != scores
        return WRONG_SPLIT if is_wrong else None
    if "attention" not in route.rules:
        return "a query or key got Adam" if scores else None
    if values or (
        scores and scores.bit_count() < min(route.shape[0], route.shape[route.transposed])
    ):
        return "values or gates got the attention rule"
    # Low-rank factors and linear attention have queries and keys, but make no softmax's scores.
    may_attend = scores or {"mixed", "factor", "adds to scores"} & set(found["marks"])
    return None if may_attend else "neither query nor key got the attention rule"


def of_heads(route, found):
    """Under split_attention="heads", each part of a projection must be one head."""
    scores, values = (_rows(found["rows"].get(use, ())) for use in ("scores", "values"))
    if not route.split or scores & values or not (scores or values):
        return None
    sizes = {part.bit_count() for part in _parts(route) if part & (scores | values)}
    # Latent attention joins a head's key from two weights, which hides its size from the trace.
    is_joined = len(sizes) > 1 and len(found["head_sizes"]) < 3
    is_head = not found["head_sizes"] or is_joined or sizes <= set(found["head_sizes"])
    return None if is_head and not _is_cut_across(route, found) else WRONG_SPLIT


def misses(judge, routes, findings, is_warned):
    """By weight. The safe rule is no miss where the optimizer warned that it was unsure."""
    wrong = {name: judge(routes[name], found) for name, found in findings.items()}
    return {
        name: what
        for name, what in wrong.items()
        if what
        and not (is_warned and what in SAFE and re.search("unsure|unknown", routes[name].reason))
    }
