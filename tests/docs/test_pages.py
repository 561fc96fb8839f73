"""The manual's Python runs, and prints what the pages say."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import rankone

ROOT = Path(__file__).parents[2]


def blocks(page, *languages):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language in languages]


def run(page, scope):
    found = blocks(page, "python", "pycon")
    assert found
    for language, code in found:
        if language == "python":
            exec(compile(code, page, "exec"), scope)
        else:
            session = doctest.DocTestParser().get_doctest(code, scope, page, page, 0)
            assert doctest.DocTestRunner(verbose=False).run(session).failed == 0


def test_the_quick_start_runs_alone_and_shows_its_output(capsys):
    scope = {}
    with torch.random.fork_rng(devices=[]):
        run("docs/quickstart.md", scope)
    ((_, shown),) = blocks("docs/quickstart.md", "text")
    assert shown in capsys.readouterr().out
    assert scope["tuned_loss"] < scope["muon_loss"] < scope["adamw_loss"] < 2


def test_the_readmes_optimizer_trains_every_weight(scope):
    model = scope["model"]
    alone = {"model": model}
    run("README.md", alone)
    before = [param.detach().clone() for param in model.parameters()]
    alone["optimizer"].step()
    assert {entry.rule for entry in alone["optimizer"].routing()} == {"muon", "adamw"}
    for old, new in zip(before, model.parameters(), strict=True):
        assert (new - old).abs().max() > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "page", ["checkpoints", "cuda", "groups", "matrix-rate", "monitor", "potentials", "theory"]
)
def test_a_pages_examples_run(page, scope):
    run(f"docs/{page}.md", scope | {"nn": torch.nn})


def test_the_migration_page_takes_over_torchs_two_optimizers(scope):
    params = dict(scope["model"].named_parameters())
    rules = {entry.name: entry.rule for entry in scope["optimizer"].routing()}
    old = {
        rule: cls([params[name] for name in rules if rules[name] == rule])
        for rule, cls in (("muon", torch.optim.Muon), ("adamw", torch.optim.AdamW))
    }
    for optimizer in old.values():
        optimizer.step()
    scope["checkpoint"] = {rule: optimizer.state_dict() for rule, optimizer in old.items()}
    run("docs/migration.md", scope)
    for rule, key in (("muon", "momentum_buffer"), ("adamw", "exp_avg_sq")):
        assert old[rule].state
        for param, state in old[rule].state.items():
            assert torch.equal(scope["optimizer"].state[param][key], state[key])


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"^::: rankone\.(\w+)$", page, re.MULTILINE))
    assert listed >= set(rankone.__all__) - {"__version__"}
