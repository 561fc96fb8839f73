"""ctest runs the C++ half of the tutorial."""

import re
import runpy
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]


def test_the_python_tutorial_trains_with_its_own_rule():
    with torch.random.fork_rng(devices=[]):
        scope = runpy.run_path(str(ROOT / "examples/python/own_optimizer.py"))
    assert scope["loss"] < 0.02
    assert 0 < scope["monitor"].records[-1]["constraint"] <= 1

    weight = scope["model"][0].weight
    decayed = weight.detach() * (1 - 0.02 * 0.5)
    scope["optimizer"].step()
    torch.testing.assert_close((weight - decayed).norm(dim=1), torch.full((32,), 0.02))


@pytest.mark.parametrize(("language", "suffix"), [("python", "py"), ("cpp", "cpp")])
def test_the_page_shows_the_code_that_is_run(language, suffix):
    page = (ROOT / "docs/potentials.md").read_text(encoding="utf-8")
    shown = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)[0]
    source = (ROOT / f"examples/{language}/own_optimizer.{suffix}").read_text(encoding="utf-8")
    assert "subgradient" in shown
    assert shown in source
