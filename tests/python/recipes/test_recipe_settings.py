import subprocess
import sys
from pathlib import Path

import pytest
import torch

from optim_cases import OWN_RULE, WITH_ADAMW, assert_steps_as, rules
from rankone.cli import main
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.presets import resolve
from rankone.recipes.common.settings import SETTINGS_OF_TASK
from rankone.recipes.tasks import load_task
from rankone.recipes.training.optimizers import build_optimizer, lr_factor
from recipe_support import error_line, tiny_command, train


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        ("lm", {"steps": "0"}, "steps should be greater than 0, got '0'"),
        ("lm", {"steps": "1.5"}, "steps should be a valid integer.*, got '1.5'"),
        ("lm", {"lr": "nan"}, "lr should be a finite number, got 'nan'"),
        ("lm", {"lr": "0,01"}, "lr should be a valid number.*, got '0,01'"),
        ("lm", {"precision": "fp8"}, "precision should be 'auto', 'fp32', 'bf16' or 'fp16'"),
        ("lm", {"learned_positions": "maybe"}, "should be a valid boolean.*, got 'maybe'"),
        ("lm", {"layers": "1000000000"}, "layers should be less than or equal to 10000"),
        ("lm", {"workers": "100000"}, "workers should be less than or equal to 1024"),
        ("lm", {"epochs": "1e308"}, "epochs should be less than"),
        ("lm", {"optimizer.momentum": "9" * 400}, "optimizer.momentum must be a number"),
        ("lm", {"data": ""}, "data: String should have at least 1 character"),
        ("lm", {"widht": "8"}, "did you mean width"),
        ("lm", {"momentum": "0.9"}, "optimizer.momentum"),
        ("lm", {"heads": "5"}, r"width \(96\) must be a multiple of heads \(5\)"),
        ("lm", {"heads": "32"}, "even width / heads"),
        ("lm", {"steps": "5", "epochs": "2"}, "give steps .* or epochs"),
        ("lm", {"steps": "none"}, "cannot both be none"),
        ("lm", {"optimizer.betas": "0.9;0.99"}, "optimizer.betas must be a number"),
        ("vit", {"context": "8"}, "vit has no setting 'context'"),
        ("mlp", {"data": "rows.csv"}, "mlp generates its own data"),
    ],
)
def test_a_bad_setting_is_named(task, overrides, message):
    with pytest.raises(RecipeError, match=message):
        resolve(task, "small", "muon", overrides)


def test_steps_and_epochs_replace_one_another():
    by_steps = resolve("vit", "paper", "muon", {"steps": "7"})
    by_epochs = resolve("vit", "small", "muon", {"epochs": "2"})
    assert (by_steps.steps, by_steps.epochs) == (7, None)
    assert (by_epochs.steps, by_epochs.epochs) == (None, 2)


def test_an_optimizers_own_options_win_over_shared_ones():
    shared = {"lr": "0.5", "optimizer.momentum": "0.8", "optimizer.nesterov": "false"}
    settings = resolve("mlp", "small", "ROBN:lr=0.25:momentum=0.7:basis=haar", shared)
    assert (settings.optimizer, settings.lr) == ("robn", 0.25)
    assert settings.optimizer_options == {"momentum": 0.7, "nesterov": False, "basis": "haar"}


def built(optimizer, tmp_path, **overrides):
    settings = resolve("vit", "small", optimizer, overrides)
    task = load_task(settings, tmp_path)
    return build_optimizer(settings, task.build_model(), total_steps=200)


def test_options_reach_the_optimizer(tmp_path):
    optimizer = built("muon:ns_steps=3:ns_dtype=fp64:adamw.betas=0.8,0.9", tmp_path)
    (group,) = optimizer.param_groups
    assert (group["ns_steps"], group["ns_dtype"]) == (3, torch.float64)
    bias = group["params"][-1]
    bias.data = bias.data.double()
    adamw = {"lr": optimizer.rates()["adamw"], "betas": (0.8, 0.9), "weight_decay": 0}
    assert_steps_as(optimizer, bias, torch.optim.AdamW, **adamw)


def test_the_options_of_record_runs_reach_the_optimizer(tmp_path):
    options = "beta2=0.9:cautious_decay=true:split_attention=heads:state_dtype=int8"
    optimizer = built(f"normuon:{options}:adamw.lr=0.003:adamw.head.lr=0.5", tmp_path)
    wanted = {"beta2": 0.9, "cautious_decay": True, "split_attention": "heads"}
    assert optimizer.param_groups[0].items() >= (wanted | {"state_dtype": torch.int8}).items()
    rates = optimizer.rates()
    assert (rates["adamw"], rates["adamw/head"]) == pytest.approx((0.003, 0.5))


@pytest.mark.parametrize("name", ["muonadamw", "muon:from_adamw=true"])
def test_a_class_in_adamws_place_starts_from_the_baselines_settings(name, tmp_path):
    baseline = built("adamw", tmp_path).param_groups[0]
    optimizer = built(f"{name}:matrix_lr=0.03", tmp_path)
    assert optimizer.rates() == pytest.approx({"muon": 0.03, "adamw": baseline["lr"]})
    (group,) = optimizer.param_groups
    for key in ("betas", "eps", "weight_decay"):
        assert group[key] == baseline[key]


@pytest.mark.parametrize("name", WITH_ADAMW)
def test_every_matrix_of_the_perceptron_gets_the_rule(name, tmp_path):
    settings = resolve("mlp", "small", name, {"samples": "100"})
    task = load_task(settings, tmp_path)
    optimizer = build_optimizer(settings, task.build_model(), total_steps=200)
    assert set(rules(optimizer).values()) == {OWN_RULE[name]}


def test_robn_draws_its_bases_from_the_runs_seed(tmp_path):
    assert built("robn", tmp_path, seed="5").param_groups[0]["seed"] == 5


def test_oam_warms_up_once_and_for_as_long_as_the_others(tmp_path):
    assert built("oam", tmp_path, warmup="0.1").param_groups[0]["warmup_steps"] == 20
    assert lr_factor(resolve("vit", "small", "oam", {}), 1, 200) == 1


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("cosine", [1, 0.85355, 0.5, 0.14645]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_the_schedule(schedule, after_warmup):
    settings = resolve("lm", "small", "muon", {"schedule": schedule, "warmup": "0.34"})
    factors = [lr_factor(settings, step, 6) for step in range(1, 7)]
    assert factors == pytest.approx([0.5, 1, *after_warmup], abs=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "settings", "words"),
    [
        ("sgd", {}, "unknown optimizer 'sgd'"),
        ("muon:momentum", {}, "expected KEY=VALUE"),
        ("muon:momentum=-1", {}, "momentum"),
        ("lion:from_adamw=true", {}, "lion has no from_adamw"),
        ("muon:state_dtype=int4", {}, "state_dtype"),
        ("muon:split_attention=rows", {}, "split_attention"),
        ("lion:blocks=2", {}, "blocks"),
        ("adamw:betas=2,2", {}, "beta"),
        ("muon", {"device": "abacus"}, "device 'abacus' is not available"),
        ("muon", {"informative": 50}, "informative=50"),
        ("muon", {"samples": 10**15}, "out of memory"),
    ],
)
def test_a_refused_run_leaves_nothing_behind(optimizer, settings, words, tmp_path, capsys):
    status = train("mlp", tmp_path / "run", optimizer=optimizer, **settings)
    assert words in error_line(status, capsys)
    assert not list(tmp_path.iterdir())


def test_a_model_too_large_for_memory_gets_one_line(tmp_path, capsys):
    status = train("lm", tmp_path / "run", width=2**24, min_vocabulary=2**24)
    assert "out of memory" in error_line(status, capsys)


def test_show_settings_prints_what_set_takes(capsys):
    assert (
        main(["train", "vit", "--preset", "paper", "--optimizer", "robn", "--show-settings"]) == 0
    )
    assert {"lr=0.0015", "optimizer.basis=gaussian"} <= set(capsys.readouterr().out.splitlines())


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "rankone.recipes.tasks.mlp", raising=False)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    line = error_line(train("mlp", tmp_path / "run"), capsys)
    assert "pip install 'rankone[recipes]' torch==2." in line


def test_only_vit_needs_the_vision_extra(tmp_path):
    commands = [tiny_command("compare", "mlp", tmp_path / "a", "--quick", "--optimizers", "lion")]
    commands += [
        tiny_command("train", t, tmp_path / t, "--optimizer", "lion") for t in ("lm", "vit")
    ]
    script = (
        "import sys; sys.modules.update(timm=None, torchvision=None); "
        f"from rankone.cli import main; print([main(command) for command in {commands!r}])"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.stdout.endswith("[0, 0, 2]\n"), ended.stderr
    assert "pip install 'rankone[vision]'" in ended.stderr


def test_the_long_preset_trains_every_seed_on_one_subset(tmp_path):
    first, second = (
        load_task(resolve("vit", "long", "robn", {"seed": seed}), tmp_path).data for seed in "01"
    )
    assert first == second
    assert (first.train_size, first.val_size) == (512, 180)


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[3] / "docs" / "recipes.md").read_text()
    names = {name for kind in SETTINGS_OF_TASK.values() for name in kind.model_fields}
    names -= {"task", "preset", "optimizer", "optimizer_options"}
    assert {name for name in names if f"`{name}`" not in manual} == set()


@pytest.mark.parametrize(
    ("task", "optimizer", "lr", "options"),
    [
        ("lm", "adamw", 5e-4, {"betas": [0.9, 0.999], "weight_decay": 0.025}),
        ("lm", "robn", 1e-3, {"adamw.lr": 8e-3}),
        ("vit", "oam", 5.7e-3, {"attention_lr": 0.06}),
    ],
)
def test_medium_presets_start_from_the_tuned_settings(task, optimizer, lr, options):
    settings = resolve(task, "medium", optimizer, {})
    assert (settings.lr, settings.optimizer_options) == (lr, options)
