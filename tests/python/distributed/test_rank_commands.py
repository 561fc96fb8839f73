"""`rankone train --parallel` and `rankone bench --ranks`."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from rankone.cli import main
from recipe_support import (
    error_line,
    metrics,
    press_ctrl_c,
    read_json,
    tiny_command,
    train,
    untimed,
    weights,
)
from worlds import CASE_SECONDS, LOOPBACK


def train_on_rank(task, out, arguments, settings, interrupt_at=None):
    """The command's status, and what it printed."""
    printed = io.StringIO()
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Grad strides")  # DDP on a batch of one image
        if interrupt_at and dist.get_rank() == 1:
            press_ctrl_c(patch, interrupt_at)
        return train(task, out, *arguments, **settings), printed.getvalue()


def assert_close_runs(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=2e-4)
    pairs = zip(untimed(metrics(ours)), untimed(metrics(theirs)), strict=True)
    for record, expected in pairs:
        assert record == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("lm", {"optimizer": "oam", "micro_batch_size": 3}),
        ("vit", {"optimizer": "robn", "micro_batch_size": 1, "drop_path": 0.2, "layers": 2}),
        # Three validation passes for two ranks.
        ("mlp", {"micro_batch_size": 3, "eval_samples": 8, "clip_grad_norm": 0.5}),
        ("mlp", {"optimizer": "adamw", "micro_batch_size": 3}),
    ],
)
def test_ranks_train_as_one_process_does(world, task, settings, parallel, tmp_path):
    arguments = (task, tmp_path / "ranks", ["--parallel", parallel], settings)
    (status, printed), follower = world(2).run(train_on_rank, *arguments)
    assert (status, follower) == (0, (0, ""))
    assert "Finished 6 steps" in printed
    assert train(task, tmp_path / "alone", **settings) == 0
    assert_close_runs(tmp_path / "ranks", tmp_path / "alone")
    machine = read_json(tmp_path / "ranks/summary.json")["machine"]
    assert (machine["parallel"], machine["ranks"]) == (parallel, 2)


@pytest.mark.parametrize(
    ("optimizer", "first", "second"),
    [("muon", "fsdp", "ddp"), ("robn", "ddp", "fsdp"), ("adamw", "fsdp", "fsdp")],
)
def test_one_ranks_ctrl_c_stops_all_and_other_ranks_resume(
    world, optimizer, first, second, tmp_path
):
    out, settings = tmp_path / "ranks", {"optimizer": optimizer, "monitor_every": 0}
    stopped = world(2).run(train_on_rank, "mlp", out, ["--parallel", first], settings, 3)
    assert [status for status, _ in stopped] == [130, 130]
    assert metrics(out)[-1]["step"] == 3
    resumed = world(3).run(train_on_rank, "mlp", out, ["--parallel", second, "--resume"], settings)
    assert [status for status, _ in resumed] == [0, 0, 0]
    assert train("mlp", tmp_path / "alone", **settings) == 0
    assert_close_runs(out, tmp_path / "alone")


@pytest.mark.parametrize(("parallel", "recorded"), [("ddp", True), ("fsdp", False)])
def test_the_basis_variation_needs_whole_weights(world, parallel, recorded, tmp_path):
    arguments = ("mlp", tmp_path, ["--parallel", parallel], {"optimizer": "robn"})
    assert [status for status, _ in world(2).run(train_on_rank, *arguments)] == [0, 0]
    assert ("basis_variation" in read_json(tmp_path / "summary.json")) == recorded


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"batch_size": 7}, "batch_size (7) must be a multiple of the ranks (2)"),
        ({"device": "cpu:0"}, "would hold all 2 ranks"),
        ({}, "would be overwritten"),
    ],
)
def test_every_rank_hears_a_refusal(world, settings, words, tmp_path):
    if not settings:
        (tmp_path / "summary.json").write_text("{}")
    results = world(2).run(train_on_rank, "mlp", tmp_path, ["--parallel", "ddp"], settings)
    for status, printed in results:
        assert status == 2
        assert words in printed


def test_parallel_and_torchrun_need_each_other(tmp_path, capsys, monkeypatch):
    assert "torchrun" in error_line(train("mlp", tmp_path, "--parallel", "ddp"), capsys)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "--parallel ddp or --parallel fsdp" in error_line(train("mlp", tmp_path), capsys)


def test_under_torchrun(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(port), "-m", "rankone.recipes"]
    command = tiny_command("train", "mlp", tmp_path, "--optimizer", "snsu", "--parallel", "fsdp")
    done = subprocess.run(
        torchrun + command,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=CASE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Finished 6 steps") == 1
    assert read_json(tmp_path / "summary.json")["machine"]["ranks"] == 2


def test_the_benchmark_reports_the_bytes_of_the_formulas(capsys):
    command = "bench --ranks 2 --models small --layers 4 --steps muon snsu --repeats 2 --json"
    assert main(command.split()) == 0
    rows = {(r["step"], r["parallel"]): r for r in json.loads(capsys.readouterr().out)["rows"]}
    half = 4 * 64 * 64 * 4 // 2
    assert rows["muon", None]["bytes_sent"] == [0, 0]
    assert rows["snsu", "fsdp"]["bytes_sent"] == [8, 8]  # the digest
    assert rows["muon", "ddp"]["bytes_sent"] == rows["muon", "fsdp"]["bytes_sent"] == [half + 8] * 2
    assert all(row["error"] <= 1e-3 and len(row["samples_seconds"]) == 2 for row in rows.values())


def test_the_benchmark_refuses_what_does_not_apply_to_ranks(capsys):
    assert "takes no --chart" in error_line(main(["bench", "--ranks=2", "--chart=a.png"]), capsys)
