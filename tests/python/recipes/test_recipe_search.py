"""The search within a budget, and the decision that a comparison ends in."""

import html
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import rankone
from rankone.recipes.common.presets import resolve, starts_of
from rankone.recipes.common.settings import OPTIMIZERS
from rankone.recipes.comparison.decision import decide, in_words
from rankone.recipes.comparison.plan import Plan
from rankone.recipes.tasks import load_task
from rankone.recipes.training.cutoff import Cutoff
from rankone.recipes.training.optimizers import as_python, build_optimizer
from recipe_support import compare, error_line, metrics, press_ctrl_c, read_json, train, weights

RELEASED = Path(__file__).parent / "fixtures" / "comparison-v1"
UNTUNED = starts_of("lm", "small", tuned=False)
TUNE = ("--optimizers", "adamw", "muon", "--budget", 6, "--seeds", 2)


def searched(optimizer, loss_of, budget=12, **fields):
    """Plays a plan against a loss of (lr, options), and returns its runs and best settings."""
    fields = {"rates": 3, "seeds": 1, "starts": UNTUNED, **fields}
    plan, summaries = Plan(task="lm", optimizers=[optimizer], budget=budget, **fields), {}
    while pending := plan.pending(summaries):
        settings = plan.settings_of(pending[0])
        loss = loss_of(settings.lr, settings.optimizer_options)
        summaries[pending[0]] = {
            "status": "diverged" if loss is None else "finished",
            "val_loss": loss,
        }
    return list(summaries), plan.settings_of(plan.repeats(optimizer, summaries)[0])


def away(value, best):
    return math.log2(value / best) ** 2


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("budget", [3, 12, 40])
def test_every_optimizer_spends_the_same_budget(optimizer, budget):
    trials, _ = searched(optimizer, lambda lr, options: away(lr, 0.004), budget)
    assert len({trial.folder for trial in trials}) == budget


@pytest.mark.parametrize(("lr", "adamw"), [(0.08, 0.012), (0.00125, 0.003), (0.02, 0.000375)])
def test_both_rates_are_found_beyond_the_first_edge(lr, adamw):
    trials, best = searched(
        "muon", lambda x, options: away(x, lr) + away(options["adamw.lr"], adamw)
    )
    assert (best.lr, best.optimizer_options["adamw.lr"]) == (lr, adamw)
    assert min(trial.lr for trial in trials) < lr < max(trial.lr for trial in trials)


@pytest.mark.parametrize(("multiple", "options"), [(1, {}), (4, {"matrix_lr": 0.04})])
def test_the_matrices_rate_leaves_its_default_only_to_do_better(multiple, options):
    def loss_of(lr, options):
        return away(lr, 1.5e-3) + away(options.get("matrix_lr", 0.01), 0.01 * multiple)

    _, best = searched("muonadamw", loss_of)
    assert (best.lr, best.optimizer_options) == (1.5e-3, options)


def test_the_long_preset_searches_every_optimizers_decay():
    plan = Plan(task="vit", preset="long", optimizers=list(OPTIMIZERS), rates=1, seeds=1)
    assert all("weight_decay" in [axis.name for axis in axes] for axes in plan.axes.values())


def test_oams_attention_rate_is_found():
    def loss_of(lr, options):
        return away(lr, 4e-4) + away(options.get("attention_lr", 0.015), 0.06)

    assert searched("oam", loss_of)[1].optimizer_options == {"attention_lr": 0.06}


@pytest.mark.parametrize(("name", "beta2", "decay"), [("adamw", 0.995, 0.4), ("lion", 0.97, 0.1)])
def test_adamw_and_lion_tune_betas_and_decay(name, beta2, decay):
    def loss_of(lr, options):
        betas = options.get("betas", (0.9, 0.999 if name == "adamw" else 0.99))
        misses = abs(options.get("weight_decay", -1) - decay) + abs(betas[1] - beta2)
        return misses + abs(betas[0] - 0.9)

    assert searched(name, loss_of)[1].optimizer_options == {
        "betas": [0.9, beta2],
        "weight_decay": decay,
    }


def test_a_beta_is_not_followed_towards_one():
    _, best = searched("lion", lambda lr, options: -options.get("betas", (0.9, 0.99))[1])
    assert 0.99 < best.optimizer_options["betas"][1] <= 0.999


def test_a_search_starts_from_the_constructors_defaults():
    model = torch.nn.TransformerEncoderLayer(8, 2, 8)
    plan = Plan(task="lm", optimizers=["adamw", "lion", "oam"], rates=1, seeds=1, starts=UNTUNED)
    starts = {name: {a.name: a.value_at(0) for a in axes} for name, axes in plan.axes.items()}
    for name, optimizer in (
        ("lion", rankone.Lion(model)),
        ("adamw", torch.optim.AdamW(model.parameters())),
    ):
        assert optimizer.param_groups[0]["betas"] == (starts[name]["beta1"], starts[name]["beta2"])
    default, given = (
        rankone.OAM(model),
        rankone.OAM(model, attention_lr=starts["oam"]["attention_lr"]),
    )
    assert default.state_dict() == given.state_dict()


def test_a_search_comes_down_from_rates_that_all_diverge():
    _, best = searched("muon", lambda lr, options: None if lr > 1e-4 else away(lr, 4e-5))
    assert 2e-5 < best.lr < 8e-5


def test_an_option_that_the_user_gave_stays_fixed():
    for optimizer, overrides in (
        ("muon:adamw.lr=0.1", {}),
        ("muon", {"optimizer.adamw.lr": "0.1"}),
    ):
        trials, _ = searched(optimizer, lambda lr, options: away(lr, 0.02), overrides=overrides)
        assert not any(trial.options for trial in trials)


def test_only_a_run_far_behind_at_half_time_is_dropped():
    rival = [{"step": 10 * n, "val_loss": loss} for n, loss in enumerate([5, 3, 2, 1.5, 1])]
    cutoff = Cutoff.behind(rival)
    drops = [cutoff.drops({"step": s, "val_loss": x}) for s, x in ((20, 3.1), (20, 3.3), (10, 9))]
    assert drops == [False, True, False]
    assert Cutoff.behind([rival[0], rival[-1]]) is None


def test_hopeless_runs_end_early(tmp_path):
    search = ("--optimizers", "lion:lr=0.01", "--rates", 1, "--rate-factor", 1e4, "--budget", 3)
    assert (
        compare(
            "mlp",
            tmp_path,
            *search,
            "--seeds",
            1,
            steps=60,
            evaluations=4,
            eval_samples=40,
            batch_size=50,
        )
        == 0
    )
    (entry,) = read_json(tmp_path / "results.json")["optimizers"]
    statuses = [(trial["lr"], trial["status"]) for trial in entry["search"]]
    assert statuses == [(0.01, "finished"), (100, "diverged"), (1e-6, "dropped")]
    assert metrics(next(tmp_path.glob("runs/*/lr1e-06-*")))[-1]["step"] == 30
    assert "dropped</td>" in (tmp_path / "report.html").read_text()


def test_the_halves_of_the_validation_data_share_nothing(tmp_path):
    train("mlp", tmp_path, score_apart=True, eval_samples="none")
    sizes = {
        "width": 12,
        "layers": 1,
        "samples": 400,
        "features": 10,
        "informative": 6,
        "classes": 3,
    }
    task = load_task(
        resolve("mlp", "small", "muon", {k: str(v) for k, v in sizes.items()}), tmp_path
    )
    model, summary = task.build_model(), read_json(tmp_path / "summary.json")
    model.load_state_dict(weights(tmp_path))
    for first, name in enumerate(["tuning_loss", "val_loss"]):
        features, labels = task.val_batch(np.arange(first, 40, 2))
        loss = torch.nn.functional.cross_entropy(model(features), labels).item()
        assert summary[name] == pytest.approx(loss)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    assert compare("mlp", out, *TUNE) == 0
    return out


def test_one_half_picks_and_the_other_scores(tuned):
    results = read_json(tuned / "results.json")
    for entry in results["optimizers"]:
        runs = [read_json(f) for f in tuned.glob(f"runs/{entry['optimizer']}/*seed0/summary.json")]
        best = min(runs, key=lambda run: run["tuning_loss"] or math.inf)
        assert len(runs) == 6
        assert entry["runs"][0]["val_loss"] == best["val_loss"] != best["tuning_loss"]
    page = " ".join(html.unescape((tuned / "report.html").read_text()).split())
    assert "a budget of 6 runs" in page
    assert page.endswith(f"{results['decision']['python']}</code></pre> </body> </html>")


def test_a_search_resumes_and_takes_more_budget(tuned, tmp_path, monkeypatch, capsys):
    def outcome(out):
        return [(e["search"], e["val_loss"]) for e in read_json(out / "results.json")["optimizers"]]

    press_ctrl_c(monkeypatch, during_step=38)
    assert compare("mlp", tmp_path, *TUNE, "--budget", 5) == 130
    assert compare("mlp", tmp_path, "--budget", 6, "--resume") == 0
    assert outcome(tmp_path) == outcome(tuned)
    line = read_json(tmp_path / "results.json")["decision"]["python"]
    assert capsys.readouterr().out.endswith(f"{line}\n")


def test_settings_that_the_budget_missed_are_named(tuned):
    adamw = read_json(tuned / "results.json")["optimizers"][0]
    assert "beta1" in adamw["untuned"]
    assert "The budget ran out before AdamW" in (tuned / "report.html").read_text()


@pytest.mark.parametrize("flag", ["--rates", "--rate-factor"])
def test_a_search_keeps_its_first_rates(flag, tuned, capsys):
    assert "widen it with" in error_line(compare("mlp", tuned, "--resume", flag, 5), capsys)


def test_a_budget_must_cover_the_rates(tmp_path, capsys):
    assert "must cover" in error_line(compare("mlp", tmp_path, "--budget", 2, "--full"), capsys)


def test_a_version_1_comparison_continues(tmp_path):
    """The fixture is `--optimizers lion --rates 2 --seeds 1`, less its report and TensorBoard."""
    out = shutil.copytree(RELEASED, tmp_path / "out")
    before = [read_json(file)["val_loss"] for file in sorted(out.rglob("summary.json"))]
    assert compare("mlp", out, "--resume", "--budget", 3) == 0
    (entry,) = read_json(out / "results.json")["optimizers"]
    assert [trial["val_loss"] for trial in entry["search"]][:-1] == before


def test_a_comparison_of_0662c61_goes_on_with_its_own_defaults(tmp_path):
    out = shutil.copytree(RELEASED.with_name("comparison-0662c61"), tmp_path / "out")
    for _ in ("as released", "as saved today"):
        for run in sorted(out.glob("runs/*/*")):  # One rate is under the old cap, and one over it.
            before = read_json(run / "summary.json")["val_loss"]
            shutil.rmtree(run)
            assert compare("mlp", out, "--resume", layers=2) == 0
            assert read_json(run / "summary.json")["val_loss"] == pytest.approx(before, rel=1e-6)
    results = read_json(out / "results.json")
    assert "polar='newton_schulz', matrix_lr=0.03" in results["decision"]["python"]


@pytest.mark.filterwarnings("ignore:rankone.OAM found no query")
@pytest.mark.parametrize("task_name", ["vit", "mlp"])
def test_the_line_of_python_builds_the_same_optimizer(task_name, tmp_path):
    sizes = {"samples": "100"} if task_name == "mlp" else {}
    task = load_task(resolve(task_name, "small", "muon", sizes), tmp_path)
    names = {"torch": torch, "rankone": rankone, "model": task.build_model()}
    variants = ["muon:ns_dtype=bf16:adamw.betas=0.8,0.9", "adamw:weight_decay=0.4:betas=0.8,0.9"]
    variants += ["snsu:from_adamw=true", "normuon:state_dtype=int8:adamw.vector.lr=0.1"]
    for optimizer in [*OPTIMIZERS, *variants]:
        settings = resolve(task_name, "small", optimizer, {})
        exec(as_python(settings, total_steps=200), names)
        expected = build_optimizer(settings, names["model"], total_steps=200)
        groups, wanted = (
            [
                {**group, "param_names": None}
                for group in each.state_dict()["param_groups"]
                if group["params"]
            ]
            for each in (names["optimizer"], expected)
        )
        assert groups == wanted
        if isinstance(expected, rankone.Optimizer):
            assert [r.rule for r in names["optimizer"].routing()] == [
                r.rule for r in expected.routing()
            ]


@pytest.mark.parametrize("name", ["muonadamw", "muon:from_adamw=true"])
def test_the_line_of_python_is_the_one_word_change(name):
    assert as_python(resolve("lm", "small", name, {}), total_steps=9) == (
        "optimizer = rankone.MuonAdamW(model.parameters(), lr=0.004, betas=(0.8, 0.995), "
        "weight_decay=0.025)"
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_group_starts_at_the_runs_rate(optimizer, tmp_path):
    """The trainer writes one rate to all groups."""
    settings = resolve("vit", "small", optimizer, {})
    task = load_task(settings, tmp_path)
    groups = build_optimizer(settings, task.build_model(), total_steps=10).param_groups
    assert {group["lr"] for group in groups} == {settings.lr}


def results_of(**curves):
    """Each optimizer's losses at steps 0, 10 and 20, a list a seed. Muon is half as fast."""

    def entry(name, seeds):
        seconds = [0, 2, 4] if name == "muon" else [0, 1, 2]
        finals = [losses[-1] for losses in seeds]
        deviation = np.std(finals, ddof=1) if len(seeds) > 1 else None
        runs = [
            {"status": "finished", "val_loss": losses[-1]}
            | {"curve": {"step": [0, 10, 20], "seconds": seconds, "val_loss": losses}}
            for losses in seeds
        ]
        return {"optimizer": name, "label": name, "python": name, "diverged_seeds": 0} | {
            "runs": runs,
            "val_loss": {"mean": np.mean(finals), "std": deviation},
        }

    settings = {"schedule": "cosine", "warmup": 0.1, "clip_grad_norm": None}
    results = {"optimizers": [entry(*item) for item in curves.items()], "settings": settings}
    return results | {"decision": decide(results)}


def test_the_decision():
    results = results_of(
        adamw=[[5, 4, 2.75], [5, 4, 3.25]],
        lion=[[5, 5, 4], [5, 5, 4]],
        muon=[[5, 2, 1], [5, 3, 1.25]],
        snsu=[[5, 4, 1.125], [5, 4, 1.5]],
    )
    decision = results["decision"]
    assert decision["to_baseline"]["muon"] == pytest.approx({"steps": 8, "seconds": 1.6})
    assert decision["to_baseline"]["adamw"] == {"steps": 20, "seconds": 2}
    assert decision["to_baseline"]["lion"] is None
    assert in_words(results)[:4] == [
        "Use muon.",
        "Its loss is 0.188 below that of snsu, which is within the seeds' spread, "
        "so take it as a tie.",
        "Its loss is 1.88 below that of adamw, which is beyond the seeds' spread.",
        "It reaches the final loss of adamw in 40% of the steps and 80% of the time "
        "that AdamW needs.",
    ]


def test_a_loss_that_only_rose_recommends_nothing():
    results = results_of(adamw=[[1, 2, 3]], muon=[[1, 1, 2]])
    assert results["decision"]["to_baseline"] == {}
    assert in_words(results)[0].startswith("Use none yet")


def test_a_lead_that_divergence_decided_says_so():
    results = results_of(adamw=[[5, 4, 3]], muon=[[5, 2, 1]])
    results["optimizers"][1]["diverged_seeds"] = 1
    words = in_words(results | {"decision": decide(results)})
    assert words[:2] == ["Use adamw.", "muon reached a lower loss, but diverged on more seeds."]


def test_one_seed_and_no_adamw_claim_nothing():
    results = results_of(lion=[[5, 4, 3]], muon=[[5, 2, 1]])
    assert results["decision"]["to_baseline"] == {}
    assert "one seed cannot tell" in in_words(results)[1]
