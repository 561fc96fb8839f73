import math

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rankone
from rankone.cli import main
from rankone.recipes.common import storage
from rankone.recipes.common.presets import resolve
from rankone.recipes.common.settings import OPTIMIZERS
from rankone.recipes.data.order import chunks, samples_at
from rankone.recipes.tasks import load_task
from rankone.recipes.training.machine import Machine
from rankone.recipes.training.trainer import Trainer
from recipe_support import error_line, metrics, read_json, set_flags, train, untimed, weights


def test_each_epoch_is_a_new_shuffle_however_it_is_cut():
    whole = samples_at(range(30), size=10, seed=3)
    epochs = whole.reshape(3, 10)
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    pieces = [samples_at(piece, size=10, seed=3) for piece in chunks(range(30), 7)]
    assert np.concatenate(pieces).tolist() == whole.tolist()
    assert samples_at(range(30), size=10, seed=4).tolist() != whole.tolist()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_trains_the_language_model(optimizer, device, tmp_path):
    assert train("lm", tmp_path, optimizer=optimizer, steps=20, device=device) == 0
    summary = read_json(tmp_path / "summary.json")
    assert summary["val_loss"] < summary["initial_val_loss"] - 0.05


@pytest.mark.large
@pytest.mark.parametrize(("task", "chance"), [("vit", 1 / 10), ("mlp", 1 / 3)])
def test_the_classifiers_learn(task, chance, device, tmp_path):
    settings = {"steps": 400, "batch_size": 32, "eval_samples": "none", "device": device}
    assert train(task, tmp_path, "--lr", 0.03, **settings) == 0
    assert read_json(tmp_path / "summary.json")["val_accuracy"] > chance + 0.25


def test_what_a_run_writes(tmp_path):
    train("mlp", tmp_path, "--seed", 4, optimizer="lion", steps=7, evaluations=3)
    names = {"settings.json", "metrics.jsonl", "summary.json", "checkpoint.pt", "tensorboard"}
    assert {path.name for path in tmp_path.iterdir()} == names
    settings, summary = read_json(tmp_path / "settings.json"), read_json(tmp_path / "summary.json")
    assert (settings["optimizer"], settings["seed"], settings["format_version"]) == ("lion", 4, 2)
    records = metrics(tmp_path)
    assert [record["step"] for record in records] == list(range(8))
    assert [record["step"] for record in records if "val_loss" in record] == [0, 3, 5, 7]
    assert summary["val_loss"] == records[-1]["val_loss"]
    assert summary["parameters"] == 10 * 12 + 12 * 3
    assert 0 < summary["optimizer_seconds"] < summary["train_seconds"]
    assert summary["peak_memory_bytes"] > 2**20
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in events] == pytest.approx(
        [record["train_loss"] for record in records[1:]]
    )


def test_validation_is_the_mean_over_held_out_samples(tmp_path):
    overrides = {"samples": "330", "batch_size": "10", "device": "cpu"}
    settings = resolve("mlp", "small", "adamw", overrides)
    task = load_task(settings, tmp_path)
    trainer = Trainer(task, settings, Machine(settings))
    features, labels = task.val_batch(np.arange(33))
    logits = trainer.model(features).detach()
    assert trainer.evaluate() == pytest.approx(
        {
            "val_loss": torch.nn.functional.cross_entropy(logits, labels).item(),
            "val_accuracy": (logits.argmax(1) == labels).sum().item() / 33,
        }
    )
    trained_on, _ = task.train_batch(np.arange(task.data.train_size))
    assert len(torch.cat([trained_on, features]).unique(dim=0)) == 330


def test_uneven_micro_batches_add_up_to_the_batch(tmp_path):
    train("mlp", tmp_path / "whole", optimizer="normalizedsgd", batch_size=10)
    train("mlp", tmp_path / "cut", optimizer="normalizedsgd", batch_size=10, micro_batch_size=4)
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    for cut, whole in zip(*(untimed(metrics(tmp_path / n)) for n in ("cut", "whole")), strict=True):
        assert cut == pytest.approx(whole, rel=1e-5)


def test_epochs_count_the_training_set(tmp_path):
    train("mlp", tmp_path, steps="none", epochs=2, batch_size=100)
    assert read_json(tmp_path / "summary.json")["steps"] == math.ceil(2 * 360 / 100)


def test_gradients_are_clipped_to_the_given_norm(tmp_path):
    overrides = {"samples": "300", "clip_grad_norm": "0.01", "precision": "fp16", "device": "cpu"}
    settings = resolve("mlp", "small", "lion", overrides | {"batch_size": "8", "width": "8"})
    trainer = Trainer(load_task(settings, tmp_path), settings, Machine(settings))
    trainer.step(trainer.objective.batches(range(1, 2)))
    gradients = torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])
    assert gradients.norm().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(precision, device, tmp_path):
    losses = {}
    for name in ("fp32", precision):
        train("lm", tmp_path / name, "--precision", name, device=device)
        losses[name] = read_json(tmp_path / name / "summary.json")["val_loss"]
    assert 0 < abs(losses[precision] - losses["fp32"]) < 0.05


@pytest.mark.parametrize("lr", [30, 1e30], ids=["huge loss", "not finite"])
def test_divergence_is_recorded(lr, tmp_path, capsys):
    assert train("mlp", tmp_path, "--lr", lr, optimizer="lion") == 1
    summary = read_json(tmp_path / "summary.json")
    assert (summary["status"], summary["val_loss"]) == ("diverged", None)
    assert (summary["steps"] < 6) == (lr == 1e30)
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert "Diverged" in capsys.readouterr().out


def test_the_basis_variation_is_the_monitors(tmp_path, monkeypatch):
    monitors, hours = [], []

    class SlowMonitor(rankone.Monitor):
        def __init__(self, optimizer, every):
            super().__init__(optimizer, every=every)
            optimizer.register_step_post_hook(lambda *_: hours.append(3600))
            monitors.append(self)

    monkeypatch.setattr(rankone, "Monitor", SlowMonitor)
    monkeypatch.setattr(Machine, "clock", lambda self: sum(hours))
    train("mlp", tmp_path, optimizer="robn", monitor_every=2)
    summary, expected = read_json(tmp_path / "summary.json"), monitors[0].summary()
    assert expected["standard_error"] > 0
    assert summary["basis_variation"] == pytest.approx(
        {
            "mean": expected["mean_basis_variation"],
            "standard_error": expected["standard_error"],
            "steps": 3,
        }
    )
    assert (sum(hours), summary["optimizer_seconds"], summary["train_seconds"]) == (21600, 0, 0)


def test_a_finished_run_is_not_overwritten(tmp_path, capsys):
    train("mlp", tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert "holds a finished run" in error_line(train("mlp", tmp_path, "--seed", 1), capsys)
    assert train("mlp", tmp_path, "--resume") == 0
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["settings.json", "summary.json", "checkpoint.pt"])
def test_another_programs_files_are_not_overwritten(name, tmp_path, capsys):
    (tmp_path / name).write_text("{}")
    assert name in error_line(train("mlp", tmp_path), capsys)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_two_commands_cannot_share_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(storage, "LOCK_PATIENCE_SECONDS", 0)
    with storage.claim(tmp_path):
        assert "another rankone command" in error_line(train("mlp", tmp_path), capsys)


def test_default_folders_are_numbered(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert [train("mlp", None), train("mlp", None), train("mlp", None, "--resume")] == [0, 0, 0]
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["mlp-muon", "mlp-muon-2"]
    assert capsys.readouterr().out.endswith("mlp-muon-2\n")


@pytest.mark.large
@pytest.mark.parametrize(
    ("task", "optimizer", "reduced", "millions"),
    [
        # Bytes stand in for GPT-2's tokenizer, which is a download; the vocabulary keeps its size.
        ("lm", "oam", {"tokenizer": "bytes", "context": 32}, 134.5 - (2048 - 32) * 768 / 1e6),
        # The preset's dense basis takes minutes a step on a CPU; mlp runs it.
        ("vit", "robn:basis=hadamard", {"workers": 0}, 85.8),
        ("mlp", "robn", {"samples": 500}, 10.0),
    ],
)
def test_paper_presets_take_real_steps(task, optimizer, reduced, millions, device, tmp_path, quick):
    if quick and optimizer == "robn":
        optimizer += ":basis=hadamard"
    reduced = reduced | {"steps": 1, "batch_size": 2, "eval_samples": 1, "device": device}
    command = ["train", task, "--preset", "paper", "--optimizer", optimizer, "--out", str(tmp_path)]
    assert main([*command, *set_flags(reduced)]) == 0
    (tmp_path / "checkpoint.pt").unlink()  # Up to 1.6 GB, and pytest keeps its folders.
    summary = read_json(tmp_path / "summary.json")
    assert summary["parameters"] / 1e6 == pytest.approx(millions, abs=0.1)
    assert 0 < abs(summary["val_loss"] - summary["initial_val_loss"]) < math.inf
