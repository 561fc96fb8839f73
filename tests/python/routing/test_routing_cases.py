"""The table of cases that tests/cpp/routing/cases_test.cpp reads too."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import rankone
from optim_cases import group_of

TABLE = re.sub(r"(?m)^#.*", "", (Path(__file__).parents[2] / "routing_cases.txt").read_text())
CASES = [case.strip().splitlines() for case in TABLE.split("\n== ")[1:]]
ROLE_BY_EPS = {0.1: "embedding", 0.2: "head", 0.3: "vector"}


def add(holder, path, kind, words):
    """Adds the module, layer or tensor, and returns any weight."""
    *parents, name = path.split(".")
    for parent in parents:
        if not hasattr(holder, parent):
            holder.add_module(parent, nn.Module())
        holder = getattr(holder, parent)
    sizes = [int(word) for word in words if word.isdigit()]
    if kind == "Tensor":
        holder.register_parameter(name, nn.Parameter(torch.zeros(sizes)))
        weight = getattr(holder, name)
        weight._no_weight_decay = "marked" in words
        return weight.requires_grad_("frozen" not in words)
    if kind == "Module":
        layer = type(words[0], (nn.Module,), {})()
        vars(layer).update((key, int(n)) for key, n in (word.split("=") for word in words[1:]))
    elif kind.startswith("Conv"):
        layer = getattr(nn, kind)(*sizes[:3], groups=sizes[3])
    else:
        layer = nn.LayerNorm(sizes) if kind == "LayerNorm" else getattr(nn, kind)(*sizes)
    holder.add_module(name, layer.requires_grad_("frozen" not in words))
    return next(layer.parameters(), None)


def text_of(group, weight):
    rule = group["rule"] if isinstance(group["rule"], str) else "/".join(group["rule"])
    split, split_of = (",".join(map(str, group.get(key, ()))) for key in ("split", "split_of"))
    words = [rule, weight.ndim == 3 and group["layout"], group["transposed"] and "transposed"]
    words += [split, split_of and f"of {split_of}", ROLE_BY_EPS.get(group.get("eps"))]
    words += [rule == "adamw" and group["weight_decay"] == 0 and "undecayed"]
    return " ".join(filter(None, words))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].split()[2])
def test_each_weight_gets_its_route(case):
    name, source, _, *flags = case[0].split()
    model, weights, expected = nn.Module(), {}, {}
    for line in case[1:]:
        layer, _, route = line.partition("-> ")
        path, kind, *words = layer.split()
        if (weight := add(model, path, kind, words)) is not None:
            weights[path], expected[path] = weight, route
    options = {"split_attention": flags[0]} if {"qkv", "heads"} & set(flags) else {}
    if "roles" in flags:
        options["adamw"] = {role: {"eps": eps} for eps, role in ROLE_BY_EPS.items()}
    params = {"module": model, "names": model.named_parameters(), "tensors": model.parameters()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = getattr(rankone, name)(params[source], **options)
    assert {path: text_of(group_of(optimizer, w), w) for path, w in weights.items()} == expected
    assert any("cannot tell" in str(each.message) for each in caught) == ("warns" in flags)
