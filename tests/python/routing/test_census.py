"""A sample of the census, and the architectures whose layers are easiest to misread."""

import random

import pytest
import torch
from torch import nn

for library in ("timm", "torchvision", "transformers"):
    pytest.importorskip(library)

from census import architectures, report, survey, verdict  # noqa: E402
from census.trace import trace  # noqa: E402

HARD = """timm/halonet26t timm/levit_128s timm/mobilenetv3_small_050
    torchvision/googlenet torchvision/fasterrcnn_mobilenet_v3_large_fpn transformers/detr
    transformers/funnel transformers/gpt_neox transformers/rwkv transformers/xlnet"""


def test_a_seeded_sample():
    results = list(map(survey.survey, random.Random(0).sample(architectures.names(), 10)))
    assert report.meets_targets(results), report.text_of(results)


@pytest.mark.parametrize("name", HARD.split())
def test_a_hard_architecture(name):
    result = survey.survey(name)
    assert (result.why_not_built, result.why_not_traced) == ("", "")
    assert (result.raised, result.misses) == ({}, {})


class ByHead(nn.Module):
    """Its fused weight holds a query, a key and a value for each of two heads in turn."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Embedding(9, 8), nn.Linear(8, 24), nn.Linear(8, 5)

    def forward(self, tokens):
        query, key, value = self.b(self.a(tokens)).view(7, 2, 3, 4).permute(2, 1, 0, 3)
        attended = (query @ key.mT).softmax(-1) @ value
        return self.c(attended.transpose(0, 1).flatten(1))


def test_the_trace_tells_right_routes_from_wrong_ones():
    model = ByHead().to("meta")
    params = {name[0]: p for name, p in model.named_parameters() if p.ndim == 2}
    findings = trace(params, model, [torch.arange(7)], {})

    def is_right(judge, name, rules, split=()):
        route = verdict.Route(params[name].shape, tuple(rules.split()), split, False, "")
        return judge(route, findings[name]) is None

    assert [is_right(verdict.of_muon, name, "muon") for name in "abc"] == [False, True, False]
    assert [is_right(verdict.of_muon, name, "adamw") for name in "abc"] == [True, False, True]
    assert is_right(verdict.of_oam, "b", "attention attention adam " * 2, (4,) * 6)
    assert not is_right(verdict.of_oam, "b", "attention attention adam", (8,) * 3)
    assert not any(is_right(verdict.of_oam, "b", rule) for rule in ("attention", "adam"))
    assert is_right(verdict.of_heads, "b", "muon", (4,) * 6)
    assert not is_right(verdict.of_heads, "b", "muon", (2,) * 12)
