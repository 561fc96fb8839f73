"""The table of cases that tests/cpp/routing/cases_test.cpp reads too."""

from pathlib import Path

import pytest
import torch
from torch import nn

import rankone
from optim_cases import group_of

TABLE = (Path(__file__).parents[2] / "routing_cases.txt").read_text()
CASES = [case.strip().splitlines() for case in TABLE.split("\n== ")[1:]]


def add(holder, path, kind, sizes):
    """Adds the layer or tensor, and returns its weight."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(holder, parent):
            holder.add_module(parent, nn.Module())
        holder = getattr(holder, parent)
    if kind == "Tensor":
        holder.register_parameter(name, nn.Parameter(torch.zeros(sizes)))
        return getattr(holder, name)
    if kind.startswith("Conv"):
        layer = getattr(nn, kind)(*sizes[:3], groups=sizes[3])
    else:
        layer = nn.LayerNorm(sizes) if kind == "LayerNorm" else getattr(nn, kind)(*sizes)
    holder.add_module(name, layer)
    return next(layer.parameters())


def text_of(group):
    rule = group["rule"] if isinstance(group["rule"], str) else "/".join(group["rule"])
    split = ",".join(map(str, group["split"]))
    return " ".join(
        filter(None, [rule, group["layout"], "transposed" * group["transposed"], split])
    )


@pytest.mark.filterwarnings("ignore:rankone")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split()[2])
def test_each_weight_gets_its_route(case):
    name, source, _ = case[0].split()
    model, weights, expected = nn.Module(), {}, {}
    for line in case[1:]:
        layer, _, route = line.partition("-> ")
        path, kind, *sizes = layer.split()
        weights[path], expected[path] = add(model, path, kind, list(map(int, sizes))), route
    optimizer = getattr(rankone, name)(model if source == "module" else model.named_parameters())
    assert {path: text_of(group_of(optimizer, w)) for path, w in weights.items()} == expected
