"""Signals, a full disk and edited files: the run is saved or refused in one line."""

import contextlib
import json
import resource
import shutil

import pytest

from rankone.cli import main
from recipe_support import (
    compare,
    error_line,
    press_ctrl_c,
    read_json,
    terminate_the_group,
    tiny_command,
    train,
)

ENDLESS = {"steps": 10**6, "checkpoint_seconds": 10**6}


def test_sigterm_to_the_data_workers_too_saves_the_checkpoint(tmp_path):
    command = tiny_command("train", "mlp", tmp_path, "--optimizer", "lion", workers=2, **ENDLESS)
    terminate_the_group(command, lambda: tmp_path.glob("metrics.jsonl"), count=1)


def test_sigterm_to_a_comparisons_jobs_saves_each_checkpoint(tmp_path):
    search = ("--optimizers", "lion", "muon", "--quick", "--jobs", 2)
    command = tiny_command("compare", "mlp", tmp_path, *search, **ENDLESS)
    terminate_the_group(command, lambda: tmp_path.rglob("metrics.jsonl"), count=2)


@contextlib.contextmanager
def files_limited_to(size):
    """Writes fail at the same places as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("size", "settings", "named"),
    [
        (100, {}, "settings.json"),
        (5000, {"width": 2000}, "checkpoint.pt"),
        (100_000, {"width": 2000}, "checkpoint.pt"),
        (3000, {"steps": 200}, ""),
    ],
)
def test_a_full_disk_loses_nothing(size, settings, named, tmp_path, monkeypatch, capsys):
    press_ctrl_c(monkeypatch, during_step=3)
    train("mlp", tmp_path, **settings)
    capsys.readouterr()
    before = (tmp_path / "checkpoint.pt").read_bytes()
    with files_limited_to(size):
        status = train("mlp", tmp_path, "--resume", **settings)
    assert error_line(status, capsys) == f"rankone: {tmp_path / named}: File too large"
    assert (tmp_path / "checkpoint.pt").read_bytes() == before
    assert not list(tmp_path.glob("*.partial"))
    assert train("mlp", tmp_path, "--resume", **settings) == 0


MISSING = object()
WRONG = [MISSING, None, "x", [{}], {"x": {}}, True, -1, 10**400]


def edits(content):
    """Each copy of `content` with one value, at any depth, missing or replaced."""
    for key, value in content.items():
        inner = [edit for _, edit in edits(value)] if isinstance(value, dict) else []
        for wrong in (*WRONG, *inner):
            rest = {name: content[name] for name in content if name != key}
            yield (key, wrong), rest if wrong is MISSING else rest | {key: wrong}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    assert compare("mlp", out, "--optimizers", "robn:momentum=0.9", "--quick") == 0
    return out


@pytest.mark.parametrize("name", ["settings.json", "summary.json"])
def test_no_edit_of_a_runs_file_ends_in_a_traceback(name, compared, tmp_path, capsys):
    run = shutil.copytree(next(compared.glob("runs/*/*")), tmp_path / "run")
    command = ["train", "mlp", "--optimizer", "robn", "--out", str(run), "--resume"]
    original = read_json(run / name)
    for (key, wrong), edited in edits(original):
        (run / name).write_text(json.dumps(edited))
        status = main(command)
        complaint = capsys.readouterr().err
        is_optional = key.endswith("accuracy") or key == "basis_variation"
        if status or (wrong is MISSING and not is_optional) or wrong == [{}]:
            assert (status, complaint.count("\n")) == (2, 1), (key, wrong)
            assert name in complaint, (key, wrong)


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("summary.json", {"val_loss": "low"}, "summary.json: val_loss should be a valid number"),
        ("summary.json", {"val_loss": None}, "summary.json: val_loss should be a valid number"),
        ("summary.json", {"machine": {}}, "summary.json: machine.device is missing"),
        ("settings.json", {"optimizer_options": [1]}, "optimizer_options should be a valid dict"),
        ("settings.json", {"steps": "6"}, "steps should be a valid integer, got '6'"),
        ("metrics.jsonl", {"seconds": "x"}, "metrics.jsonl: is damaged: step 0: seconds should"),
    ],
)
def test_a_comparison_names_an_edited_run(name, edit, words, compared, tmp_path, capsys):
    (file,) = shutil.copytree(compared, tmp_path / "out").rglob(name)
    content, end = json.JSONDecoder().raw_decode(text := file.read_text())
    file.write_text(json.dumps(content | edit) + text[end:])
    assert words in error_line(compare("mlp", tmp_path / "out", "--resume"), capsys)


@pytest.mark.parametrize("option", ["amsgrad=x", "maximize=2", "betas=0.9,", "eps=1,2"])
def test_a_bad_option_of_the_baseline_is_named_before_the_run(option, tmp_path, capsys):
    status = train("mlp", tmp_path / "run", optimizer=f"adamw:{option}")
    assert option.partition("=")[0] in error_line(status, capsys)
    assert not list(tmp_path.iterdir())
