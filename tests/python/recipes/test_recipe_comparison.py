import base64
import json
import re
import shutil
import statistics
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image

from rankone.cli import main
from rankone.recipes.comparison.plan import Plan, Trial, new_choices
from rankone.recipes.training.objectives import CrossEntropy
from recipe_support import compare, error_line, metrics, press_ctrl_c, read_json, untimed

DEFAULTS = [
    "adamw",
    "normalizedsgd",
    "lion",
    "muonadamw",
    "normuonadamw",
    "snsuadamw",
    "robnadamw",
    "oam",
]
SEARCH = ("--optimizers", "adamw", "robn:basis=haar", "--rates", 3, "--seeds", 2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def entries(out):
    return {entry["optimizer"]: entry for entry in read_json(out / "results.json")["optimizers"]}


def all_runs(out):
    return {run.relative_to(out): untimed(metrics(run)) for run in out.glob("runs/*/*")}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    out = tmp_path_factory.mktemp("searched")
    assert compare("mlp", out, *SEARCH) == 0
    return out


def test_only_the_demo_is_quick_by_default():
    demo = {"optimizers": DEFAULTS, "rates": 1, "seeds": 1}
    tuned = demo | {"rates": 3, "budget": 12, "seeds": 3}
    assert new_choices("lm", {}, {}) == demo
    assert new_choices("lm", {"data": "a.txt"}, {}) == tuned
    assert new_choices("vit", {}, {}) == tuned
    assert new_choices("lm", {}, {"budget": 12}) == tuned
    assert new_choices("vit", {}, {"rates": 5}) == demo | {"rates": 5, "seeds": 3}


def test_the_demo_can_run_twice(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert compare("lm", None, "--optimizers", "lion") == 0
    assert compare("lm", None) == 0
    out, printed = tmp_path / "runs" / "compare-lm-2", capsys.readouterr().out
    assert list(entries(out)) == DEFAULTS
    for entry in entries(out).values():
        assert re.search(rf"{entry['label']} .* {entry['val_loss']['mean']:.3f} ", printed)
        assert entry["edge"] is None
    with Image.open(out / "loss.png") as plot:
        assert plot.width > 1000


def test_seeds_follow_the_best_rate_that_did_not_diverge():
    plan = Plan(task="lm", optimizers=["muon:lr=0.1"], rates=4, rate_factor=10, seeds=3)
    search = plan.pending({})
    assert [trial.lr for trial in search] == [0.01, 0.1, 1, 10]
    summaries = {
        trial: {"status": "finished" if loss else "diverged", "val_loss": loss}
        for trial, loss in zip(search, [3.0, 1.0, 2.0, None], strict=True)
    }
    assert plan.pending(dict(list(summaries.items())[:3])) == search[3:]
    assert plan.pending(summaries) == [Trial("muon:lr=0.1", 0.1, seed) for seed in (1, 2)]


def test_every_optimizer_gets_the_same_weights_and_batches(tmp_path, monkeypatch):
    seen, forward = {}, CrossEntropy._forward

    def record(self, network, inputs, targets, label_smoothing):
        run = seen.setdefault((self._settings.seed, self._settings.optimizer), [])
        run += [inputs, targets] if run else [w.detach().clone() for w in network.parameters()]
        return forward(self, network, inputs, targets, label_smoothing)

    monkeypatch.setattr(CrossEntropy, "_forward", record)
    arguments = ("--optimizers", "adamw", "robn:basis=gaussian", "--rates", 1, "--seeds", 2)
    compare("vit", tmp_path, *arguments, augment=True, mixup=1)
    for seed in (0, 1):
        torch.testing.assert_close(seen[seed, "adamw"], seen[seed, "robn"], rtol=0, atol=0)
    assert not torch.equal(seen[0, "adamw"][-8], seen[1, "adamw"][-8])


def test_results_agree_with_the_runs(searched):
    assert len(all_runs(searched)) == 2 * (3 + 1)
    assert not list(searched.rglob("*.pt"))
    entry = entries(searched)["robn:basis=haar"]
    assert entry["lr"] == min(entry["search"], key=lambda trial: trial["val_loss"])["lr"]
    runs = sorted(searched.glob(f"runs/robn+basis=haar/lr{entry['lr']:g}-seed*"))
    losses = [read_json(run / "summary.json")["val_loss"] for run in runs]
    assert entry["val_loss"] == pytest.approx(
        {"mean": statistics.mean(losses), "std": abs(losses[0] - losses[1]) / 2**0.5}
    )
    assert [run["curve"]["val_loss"][-1] for run in entry["runs"]] == losses


def test_the_report_needs_no_other_file(searched):
    page = Page(searched / "report.html")
    assert not page.tags & {"script", "link", "iframe"}
    assert len(page.links) == 2
    for link in page.links:
        image = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(image).tag.endswith("svg")
    for entry in entries(searched).values():
        assert "{mean:.3f} ± {std:.3f}".format(**entry["val_loss"]) in page.text


def test_a_path_stays_text_in_the_report_and_terminal(tmp_path, capsys):
    name = "<script>[bold]$_$ & :smile:.txt"
    (tmp_path / name).write_text("some text to learn from " * 20)
    compare("lm", tmp_path / "out", "--quick", "--optimizers", "lion", data=tmp_path / name)
    page = Page(tmp_path / "out" / "report.html")
    assert "script" not in page.tags
    assert name in page.text
    assert name in capsys.readouterr().out


def test_edges_and_divergence_are_flagged(tmp_path, capsys):
    names = ["adamw:lr=1e-9", "adamw:lr=0.01", "adamw:lr=10", "lion:lr=1e30"]
    search = ("--rates", 3, "--rate-factor", 1000, "--seeds", 1)
    assert compare("mlp", tmp_path, "--optimizers", *names, *search) == 0
    timid, right, bold, wild = entries(tmp_path).values()
    assert [timid["edge"], right["edge"], bold["edge"]] == ["highest", None, "lowest"]
    assert [trial["status"] for trial in bold["search"]] == ["finished", "diverged", "diverged"]
    assert (wild["lr"], wild["runs"]) == (None, [])
    for text in (capsys.readouterr().out, Page(tmp_path / "report.html").text):
        assert "AdamW (lr=1e-9)'s best rate is the highest tried" in text
        assert "Lion (lr=1e30) diverged at every rate" in text


def test_resume_repeats_no_step(searched, tmp_path, monkeypatch, capsys):
    steps_taken = press_ctrl_c(monkeypatch, during_step=15)
    assert compare("mlp", tmp_path, *SEARCH) == 130
    capsys.readouterr()
    assert "add --resume" in error_line(compare("mlp", tmp_path, *SEARCH), capsys)
    status = compare("mlp", tmp_path, "--resume", width=13)
    assert "width was 12, now 13" in error_line(status, capsys)
    assert main(["compare", "mlp", "--out", str(tmp_path), "--resume"]) == 0
    assert len(steps_taken) == 8 * 6
    assert all_runs(tmp_path) == all_runs(searched)


def test_resume_can_widen_the_search(tmp_path, monkeypatch):
    steps_taken = press_ctrl_c(monkeypatch, during_step=None)
    compare("mlp", tmp_path, "--optimizers", "lion", "--rates", 2, "--seeds", 1)
    compare("mlp", tmp_path, "--optimizers", "muon", "lion", "--rates", 3, "--resume")
    assert [len(entry["search"]) for entry in entries(tmp_path).values()] == [3, 3]
    assert len(steps_taken) == 6 * 6


def test_a_wider_search_keeps_the_seeds_of_an_unchanged_best_rate(tmp_path, monkeypatch):
    steps_taken = press_ctrl_c(monkeypatch, during_step=None)
    # Of two timid rates the higher wins, and the third rate lies below both.
    compare("mlp", tmp_path, "--optimizers", "lion", "--rates", 2, "--seeds", 3)
    before = entries(tmp_path)["lion"]
    assert compare("mlp", tmp_path, "--rates", 3, "--resume") == 0
    assert entries(tmp_path)["lion"]["runs"] == before["runs"]
    assert len(steps_taken) == (3 + 2) * 6


@pytest.mark.parametrize(
    "change",
    [{"seeds": 2.0}, {"task": "MLP"}, {"preset": "Paper"}, {"optimizers": []}, {"jobs": None}],
    ids=str,
)
def test_a_damaged_plan_is_named(change, searched, tmp_path, capsys):
    plan = shutil.copytree(searched, tmp_path / "out") / "comparison.json"
    plan.write_text(json.dumps(read_json(plan) | change))
    status = compare("mlp", plan.parent, "--resume")
    assert "comparison.json: is not a comparison's plan" in error_line(status, capsys)


def test_parallel_runs_equal_serial_ones(searched, tmp_path):
    assert compare("mlp", tmp_path, *SEARCH, "--jobs", 2) == 0
    assert all_runs(tmp_path) == all_runs(searched)
    assert "Up to 2 runs shared the machine" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--optimizers", "adamw", "robn:basis=fourier"], "fourier"),
        (["--optimizers", "muon", "Muon"], "names one twice"),
        (["--rates", 10**9], "rates should be less than or equal to 25"),
        (["--seeds", 0], "seeds should be greater than 0"),
        (["--rate-factor", "nan"], "rate_factor should be a finite number"),
        (["--jobs", 0], "--jobs must be from 1"),
        (["--jobs", 10**12], "--jobs must be from 1 to 1,024"),
    ],
)
def test_a_mistake_is_found_before_the_first_run(arguments, words, tmp_path, capsys):
    assert words in error_line(compare("mlp", tmp_path / "out", *arguments), capsys)
    assert not list(tmp_path.iterdir())
