import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from rankone.cli import main
from recipe_support import (
    assert_same_run,
    error_line,
    metrics,
    press_ctrl_c,
    read_json,
    tiny_command,
    train,
    weights,
)

FIXTURE = Path(__file__).parent / "fixtures" / "run-v1"
AUGMENTED = {"augment": True, "mixup": 0.8, "cutmix": 1, "drop_path": 0.5, "layers": 2}


@pytest.mark.parametrize(
    ("task", "optimizer", "settings"),
    [
        ("lm", "oam", {"learned_positions": True, "warmup": 0.7}),
        ("lm", "adamw", {"precision": "fp16"}),
        ("vit", "robn", AUGMENTED | {"micro_batch_size": 4}),
        ("mlp", "robn:basis=gaussian", {"batch_size": 200}),
    ],
)
def test_ctrl_c_then_resume_equals_an_unbroken_run(
    task, optimizer, settings, device, tmp_path, monkeypatch, capsys
):
    settings = settings | {"optimizer": optimizer, "device": device, "deterministic": True}
    train(task, tmp_path / "unbroken", **settings)
    steps_taken = press_ctrl_c(monkeypatch, during_step=3)
    assert train(task, tmp_path / "broken", **settings) == 130
    assert "--resume" in capsys.readouterr().err
    torch.manual_seed(99)
    assert train(task, tmp_path / "broken", "--resume", **settings) == 0
    assert len(steps_taken) == 6
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_workers_load_the_same_batches(tmp_path):
    train("vit", tmp_path / "here", **AUGMENTED)
    train("vit", tmp_path / "workers", **AUGMENTED, workers=2)
    assert_same_run(tmp_path / "workers", tmp_path / "here")


def test_kill_9_then_resume_equals_an_unbroken_run(tmp_path):
    # With a checkpoint at every step, most of the time is spent writing one.
    settings = {"steps": 120, "batch_size": 50, "checkpoint_seconds": 0}
    killed, log = tmp_path / "killed", tmp_path / "killed" / "metrics.jsonl"
    command = tiny_command("train", "mlp", killed, "--optimizer", "robn", "--resume", **settings)
    moments = random.Random(0)
    for step in (moments.randrange(5, 20), moments.randrange(40, 60)):
        with subprocess.Popen([sys.executable, "-m", "rankone.recipes", *command]) as process:
            while not log.exists() or log.read_bytes().count(b"\n") <= step:
                assert process.poll() is None
                time.sleep(0.001)
            time.sleep(moments.uniform(0, 0.005))
            process.kill()
        assert not (killed / "summary.json").exists()
    assert main(command) == 0
    train("mlp", tmp_path / "unbroken", optimizer="robn", **settings | {"checkpoint_seconds": 60})
    assert_same_run(killed, tmp_path / "unbroken")


@pytest.fixture
def interrupted(tmp_path, monkeypatch, capsys):
    out = tmp_path / "run"
    press_ctrl_c(monkeypatch, during_step=3)
    assert train("mlp", out) == 130
    capsys.readouterr()
    return out


def test_what_a_kill_leaves_after_the_checkpoint_is_dropped(interrupted, tmp_path):
    with (interrupted / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "seconds": 9, "train_loss": 9}\n{"step": 5, "sec')
    (interrupted / "checkpoint.pt.partial").write_bytes(b"PK")
    assert train("mlp", interrupted, "--resume") == 0
    train("mlp", tmp_path / "unbroken")
    assert_same_run(interrupted, tmp_path / "unbroken")
    assert not list(interrupted.glob("*.partial"))


def test_a_failed_save_keeps_the_last_checkpoint(interrupted, monkeypatch, capsys):
    def fill_the_disk(state, file):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    before = (interrupted / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space left" in error_line(train("mlp", interrupted, "--resume"), capsys)
    assert (interrupted / "checkpoint.pt").read_bytes() == before


def test_resume_needs_no_repeated_settings(interrupted):
    assert main(["train", "mlp", "--optimizer", "muon", "--out", str(interrupted), "--resume"]) == 0
    assert read_json(interrupted / "summary.json")["steps"] == 6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "holds an unfinished run; add --resume"),
        (["--resume", "--steps", 9], "steps was 6, now 9"),
        (["--resume", "--optimizer", "lion"], "optimizer was muon, now lion"),
        (["--resume", "--optimizer", "muon:ns_steps=2"], "optimizer.ns_steps was unset, now 2"),
        (["--resume", "--preset", "paper"], "preset was small, now paper"),
    ],
)
def test_another_run_cannot_take_over_the_folder(arguments, words, interrupted, capsys):
    assert words in error_line(train("mlp", interrupted, *arguments), capsys)
    assert len(metrics(interrupted)) == 4


def change_a_weight(file):
    weight = weights(file.parent)["0.weight"]
    file.write_bytes(file.read_bytes().replace(weight.numpy().tobytes(), bytes(weight.nbytes)))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (change_a_weight, "wrong checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:200]), "checkpoint.pt: is damaged"),
        (lambda file: file.write_bytes(b""), "checkpoint.pt: is damaged"),
        (lambda file: torch.save({"format_version": 2}, file), "has format version 2"),
        (lambda file: torch.save({"weight": torch.ones(1)}, file), "not written by rankone"),
        (lambda file: torch.save(torch.load(file) | {"model": {}}, file), "does not fit"),
        (lambda file: file.with_name("metrics.jsonl").write_text(""), "metrics.jsonl: is damaged"),
    ],
)
def test_a_damaged_run_is_refused(damage, words, interrupted, capsys):
    damage(interrupted / "checkpoint.pt")
    assert words in error_line(train("mlp", interrupted, "--resume"), capsys)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"steps": 6.5}, "steps should be a valid integer"),
        ({"schedule": "cos"}, "schedule should be 'cosine'"),
        ({"task": "MLP"}, "task should be one of"),
    ],
)
def test_saved_settings_are_checked(change, words, interrupted, capsys):
    file = interrupted / "settings.json"
    file.write_text(json.dumps(read_json(file) | change))
    line = error_line(train("mlp", interrupted, "--resume"), capsys)
    assert f"settings.json: is not a run's settings: {words}" in line


def test_a_log_out_of_step_with_the_checkpoint_is_refused(interrupted, capsys):
    log = interrupted / "metrics.jsonl"
    log.write_text(log.read_text().splitlines(keepends=True)[0] + log.read_text())
    assert "metrics.jsonl: is damaged" in error_line(train("mlp", interrupted, "--resume"), capsys)


def test_resuming_nothing_says_so(tmp_path, capsys):
    assert train("mlp", tmp_path / "mistyped", "--resume") == 0
    assert "Nothing to resume" in capsys.readouterr().out


def test_a_run_inside_its_data_folder_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text("some text " * 50)
    press_ctrl_c(monkeypatch, during_step=2)
    assert [train("lm", None, data="."), train("lm", None, "--resume", data=".")] == [130, 0]


def test_changed_data_is_refused(tmp_path, monkeypatch, capsys):
    text = tmp_path / "corpus.txt"
    text.write_text("the first draft " * 50)
    press_ctrl_c(monkeypatch, during_step=2)
    train("lm", tmp_path / "run", data=text)
    capsys.readouterr()
    text.write_text("the second draft " * 50)
    status = train("lm", tmp_path / "run", "--resume", data=text)
    assert "the data has changed" in error_line(status, capsys)


@pytest.mark.filterwarnings("ignore:.*checkpoint's routing")
def test_a_run_of_0662c61_ends_as_it_would_have(tmp_path):
    saved = shutil.copytree(FIXTURE.with_name("run-0662c61"), tmp_path / "saved")
    optimizer = "muon:from_adamw=true:ns_dtype=fp32"
    assert main(["train", "mlp", "--optimizer", optimizer, "--out", str(saved), "--resume"]) == 0
    torch.testing.assert_close(
        weights(saved), torch.load(FIXTURE.with_name("run-0662c61-weights.pt"))
    )


def test_a_version_1_run_continues(tmp_path):
    """The fixture is the run below, stopped by Ctrl-C in its third step."""
    saved = shutil.copytree(FIXTURE, tmp_path / "saved")
    assert main(["train", "mlp", "--optimizer", "robn", "--out", str(saved), "--resume"]) == 0
    assert metrics(saved)[:4] == metrics(FIXTURE)
    train("mlp", tmp_path / "today", optimizer="robn", lr=0.01)
    torch.testing.assert_close(weights(saved), weights(tmp_path / "today"))
