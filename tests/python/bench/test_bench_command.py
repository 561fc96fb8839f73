"""`rankone bench` from its arguments to its output. No test here depends on a real time."""

import argparse
import dataclasses
import json
import sys

import pytest
import torch

from rankone.bench import machine, options, plain, ranks, suite, trial
from rankone.bench.contenders import Contender, contenders
from rankone.bench.workloads import MODELS, STEPS, Model
from rankone.cli import main

QUICK = "--models small --layers 3 --repeats 2 --budget 1000"


@pytest.fixture
def command(capsys, monkeypatch):
    limits = machine.Machine("Test CPU", 1e10, {"float32": 1e11})
    monkeypatch.setattr(suite, "measure_machine", lambda device: limits)

    def run(arguments):
        try:
            status = main(["bench", *QUICK.split(), *arguments.split()])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def set_lion_peers(monkeypatch):
    """Replaces Lion's peers with the plain equations under other names, with given changes."""

    def set_peers(**changes_by_name):
        def with_peers(step, *arguments):
            found = contenders(step, *arguments)
            if step != "lion":
                return found
            model = dataclasses.replace(found[2], package="torch")
            peers = [dataclasses.replace(model, name=n, **c) for n, c in changes_by_name.items()]
            return found[:3] + peers

        monkeypatch.setattr(options, "contenders", with_peers)

    return set_peers


@pytest.fixture
def clock(monkeypatch):
    """Makes each step take `clock.rates[name]` seconds a matrix, and logs the timed ones."""
    clock = argparse.Namespace(rates={}, turns=[])
    time_step = trial.Trial.time_step

    def fake_time_step(self):
        time_step(self)
        clock.turns.append(self.contender.name)
        return clock.rates.get(self.contender.name, 1.0) * len(self.positions)

    monkeypatch.setattr(trial.Trial, "time_step", fake_time_step)
    return clock


def test_every_step_runs_and_agrees(command, device):
    status, output, _ = command(
        f"--device {device} --contenders rankone-portable plain-fp32 --json"
    )
    assert status == 0
    results = json.loads(output)
    assert results["format_version"] == 1
    assert [race["step"] for race in results["races"]] == list(STEPS)
    for race in results["races"]:
        assert [row["contender"] for row in race["rows"]][:2] == ["rankone", "rankone-portable"]
        assert race["relative_time"]["fused AdamW"] > 0
        for row in race["rows"]:
            assert (row["agrees"], row["timed_matrices"]) == (True, 3)
            assert len(row["samples_seconds"]) == 2
    for race in results["races"][1:3]:
        assert "rankone's Muon" in race["relative_time"]


def test_options_are_timed_when_asked_for_and_where_they_apply(command, monkeypatch):
    def rows(arguments):
        status, output, _ = command(f"--steps muon --json {arguments}")
        assert status == 0, output
        return [row["contender"] for row in json.loads(output)["races"][0]["rows"]]

    asked = ["rankone-cautious", "rankone-int8-state", "rankone-qkv", "rankone-heads"]
    assert rows(f"--contenders {' '.join(asked)}") == ["rankone", *asked[:2]]
    monkeypatch.setitem(MODELS, "small", Model(((384, 128), (64, 128)), layers=1))
    assert rows(f"--contenders {' '.join(asked)}") == ["rankone", *asked]
    monkeypatch.setattr("rankone.bench.contenders._muon_peers", list)
    assert rows("") == ["rankone", "rankone-portable", "plain-fp32"]


@pytest.mark.parametrize("arguments", ["--models lora --layers 1", "--dtype bfloat16"])
def test_thin_and_narrow_weights_run_and_agree(command, arguments):
    status, output, _ = command(
        f"{arguments} --steps muon robn lion normalizedsgd --contenders plain-fp32"
    )
    assert status == 0, output
    assert ("bfloat16 weights" in output) == ("bfloat16" in arguments)


def test_channels_last_weights_race_contiguous_copies(command, monkeypatch):
    layouts = {}
    time_step = trial.Trial.time_step

    def spy(self):
        layouts[self.contender.name] = self._matrices[0][1].weight.is_contiguous()
        return time_step(self)

    monkeypatch.setattr(trial.Trial, "time_step", spy)
    monkeypatch.setitem(MODELS, "small", Model(((16, 8, 3, 3),), layers=1, channels_last=True))
    status, output, _ = command("--steps muon robn lion --contenders rankone-contiguous plain-fp32")
    assert status == 0, output
    assert (layouts["rankone"], layouts["rankone-contiguous"]) == (False, True)
    assert "as fast as rankone-contiguous" not in output


def test_the_headline_is_against_the_fastest_other_contender(command, clock, set_lion_peers):
    set_lion_peers(quick={}, slow={})
    clock.rates = {"rankone": 2, "plain-fp32": 8, "quick": 3, "slow": 50, "torch-fused": 4}
    clock.rates |= {"rankone-portable": 6, "torch-foreach": 5}
    status, output, _ = command("--steps lion")
    assert status == 0
    assert "rankone is 1.50x as fast as quick, the fastest rival." in output
    assert "rankone takes 0.500x the time of fused AdamW." in output
    assert "rankone-portable takes 1.20x the time of foreach AdamW." in output


def test_the_rational_form_has_a_headline_of_its_own(command, clock):
    clock.rates.update({"rankone-rational": 0.5, "plain-fp32": 4.0})
    status, output, _ = command("--steps muon --contenders rankone-rational plain-fp32")
    assert status == 0, output
    assert "rankone is 4.00x as fast as plain-fp32" in output
    assert "rankone-rational is 8.00x as fast as plain-fp32, the fastest rival." in output


def test_contenders_take_turns(command, clock, set_lion_peers):
    set_lion_peers()
    command("--steps lion --repeats 3")
    rounds = [clock.turns[-15:][start : start + 5] for start in (0, 5, 10)]
    assert all(len(set(names)) == 5 for names in rounds)
    assert len({names[0] for names in rounds}) == 3


def test_a_very_slow_peer_is_timed_on_less_and_marked(command, clock, set_lion_peers, monkeypatch):
    monkeypatch.setitem(MODELS, "small", Model(((8, 8), (8, 8)), layers=1))
    set_lion_peers(slow={}, slower={})
    clock.rates = {"slow": 100, "slower": 200}
    (race,) = json.loads(command("--steps lion --layers 10 --json")[1])["races"]
    timed = {row["contender"]: row["timed_matrices"] for row in race["rows"]}
    assert (timed["rankone"], timed["plain-fp32"], timed["slow"], timed["slower"]) == (20, 20, 2, 1)
    assert [row["median_seconds"] for row in race["rows"][-2:]] == pytest.approx([2000, 4000])
    table = command("--steps lion --layers 10")[1]
    assert "~2000 s" in table
    assert "slow: timed on 2 of 20 matrices" in table


def test_rankone_and_the_plain_equations_meet_on_the_same_matrices(command, clock):
    clock.rates = {"plain-fp32": 500}
    (race,) = json.loads(command("--steps normalizedsgd --json")[1])["races"]
    assert [row["timed_matrices"] for row in race["rows"]] == [1, 1, 1]


def test_missing_and_failing_peers_are_reported(command, set_lion_peers):
    def fail(weights):
        raise RuntimeError("no kernel for this device")

    set_lion_peers(missing={"package": "a_package_that_is_not_there"}, broken={"make": fail})
    status, output, _ = command("--steps lion")
    assert status == 0
    assert "missing: not installed: pip install a-package-that-is-not-there" in output
    assert "broken: failed: RuntimeError: no kernel for this device" in output


def test_timm_is_optional(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    status, output, _ = command("--steps muon lion --contenders timm plain-fp32 --json")
    results = json.loads(output)
    assert (status, results["peer_versions"]) == (0, {})
    for race in results["races"]:
        assert race["absent"] == {"timm": "not installed: pip install timm"}
        assert race["fastest_other"] == "plain-fp32"


def test_a_result_that_is_not_finite_is_null_in_json(command, set_lion_peers):
    set_lion_peers(nan={"make": lambda weights: plain.Plain(weights, lambda n: n * torch.nan)})
    status, output, _ = command("--steps lion --json")
    row = json.loads(output)["races"][0]["rows"][-1]
    assert (status, row["contender"], row["error"], row["agrees"]) == (1, "nan", None, False)


def test_the_table_for_ranks():
    row = {"model": "small", "step": "muon", "matrices": 4, "parallel": "ddp", "speedup": 1.5}
    row |= {"median_seconds": 2.0, "samples_seconds": [1.5, 2.0, 2.5], "flops": [1, 3]}
    row |= {"bytes_sent": [8, 4096], "collectives": [3, 2], "error": torch.nan, "agrees": False}
    build = {"threads": 1, "version": "1", "torch": "2"}
    scaling = {"device": "cpu", "ranks": 2, "backend": "gloo", "build": build, "rows": [row]}
    cells = [cell.strip() for cell in ranks.as_table(scaling).splitlines()[4].split("|")[2:-1]]
    assert cells == ["2.00 s", "50%", "1.50x", "4,096 B", "3", "75%", "not finite DISAGREES"]


def test_a_result_that_disagrees_fails_the_run(command, set_lion_peers):
    set_lion_peers(wrong={"make": lambda weights: plain.Plain(weights, torch.neg)})
    status, output, _ = command("--steps lion")
    assert status == 1
    assert [line.split()[1] for line in output.splitlines() if "DISAGREES" in line] == ["wrong"]


def test_the_denormal_case_times_denormal_momentum():
    seen = []

    def make(weights):
        return plain.Plain(weights, lambda look_ahead: seen.append(look_ahead) or look_ahead)

    arena = trial.Arena(Model(((4, 4),), layers=1), torch.device("cpu"), denormal=1e-39)
    trial.Trial(Contender("lion", "spy", make, make), arena, [0]).time_step()
    assert ((seen[-1] > 0) & (seen[-1] < torch.finfo(torch.float32).tiny)).all()


def test_the_chart(command, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "speed.png"
    assert command(f"--steps robn lion --contenders plain-fp32 --chart {path}")[0] == 0
    assert path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--layers 0", "--layers: expected a positive integer, got '0'"),
        ("--budget nan", "--budget: expected a positive number, got 'nan'"),
        ("--steps moun", "invalid choice: 'moun'"),
        ("--contenders tim", "--contenders has no 'tim'"),
        ("--device abacus", "device 'abacus' is not available"),
        ("--device cuda:99", "device 'cuda:99' is not available"),
        ("--device meta", "device 'meta' is not available"),
        ("--ranks 2", "--ranks takes no --budget"),
        ("--chart speed.txt", "--chart must name a .png file, got speed.txt"),
        ("--chart no/such/speed.png", "does not exist"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(command, arguments, message):
    status, output, errors = command(arguments)
    assert (status, output) == (2, "")
    assert message in errors
    assert "measuring" not in errors


def test_the_limits_are_measured_and_the_slower_one_binds(device, quick, monkeypatch):
    if quick:
        monkeypatch.setattr(machine, "_ACCELERATOR_ELEMENTS", 2**16)
        monkeypatch.setattr(machine, "_ACCELERATOR_SIDE", 128)
    measured = machine.measure_machine(device)
    assert measured.bytes_per_second > 0
    assert min(measured.flops_per_second.values()) == measured.flops_per_second["float32"] > 0
    limits = machine.Machine("", 1e10, {"float32": 1e11, "float16": 1e12})
    square = [(1000, 1000)]
    assert limits.least_seconds(STEPS["lion"], square) == (20e6 / 1e10, "memory")
    assert limits.least_seconds(STEPS["muon"], square) == (20e9 / 1e12, "matrix")
    assert limits.least_seconds(STEPS["robn-gaussian"], square) == (24e9 / 1e11, "matrix")
