"""`rankone check` passes a sound build, and each of its probes finds a fault planted for it."""

import dataclasses
import json
import math

import pytest
import torch

import rankone
from rankone.check import cases, command, probes, timing
from rankone.cli import main

CPU = torch.device("cpu")


def case_named(label):
    return next(case for case in cases.cases_for(CPU) if case.label == label)


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command on one optimizer, with the given milliseconds for each path."""

    def run(label, *flags, fused=1.0, portable=2.0):
        times = {True: fused, False: portable, None: 4.0}
        monkeypatch.setattr(command, "cases_for", lambda device: [case_named(label)])
        monkeypatch.setattr(
            timing.Stopwatch, "milliseconds", lambda self, factory, fused=None: times[fused]
        )
        status = main(["check", "--device", "cpu", *flags])
        output = capsys.readouterr().out
        return status, json.loads(output) if flags else output

    return run


def failures(report):
    return {(each["path"], each["check"]) for each in report["checks"] if not each["passed"]}


def plant(monkeypatch, name, before=None, after=None, **forced):
    """Spoils an optimizer's fused path only."""

    class Planted(getattr(rankone, name)):
        def __init__(self, params, **settings):
            self.is_spoilt = settings.get("fused", False)
            super().__init__(params, **(settings | forced if self.is_spoilt else settings))

        @torch.no_grad()
        def step(self):
            if self.is_spoilt and before:
                before(self)
            super().step()
            if self.is_spoilt and after:
                after(self)

    monkeypatch.setattr(rankone, name, Planted)
    return Planted


def test_every_optimizer_is_checked():
    assert {case.optimizer for case in cases.cases_for(CPU)} == rankone.optimizers.ALL.keys()


def test_a_sound_optimizer_passes_in_one_table(check):
    status, output = check("Lion")
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    headings, _, *rows = filter(None, table)
    assert status == 0
    assert output.isascii()
    assert headings[2:-2] == ["float32", "bfloat16", "rounding", "resume", "scaler"]
    assert [(*row[:2], *row[-2:]) for row in rows] == [
        ("Lion", "portable", "2.00", "0.50"),
        ("Lion", "fused", "1.00", "0.25"),
        ("fused AdamW", "-", "4.00", "1.00"),
        ("torch.optim.Muon", "-", "4.00", "1.00"),
    ]
    assert "All checks passed. Keep the default path, fused: it is 2.0 times" in output


def test_the_faster_path_is_recommended(check):
    status, report = check("Lion", "--json", fused=3.0)
    assert (status, report["passed"], report["recommended_path"]) == (0, True, "portable")
    assert report["advice"].startswith("Pass fused=False")


def test_the_advice_for_a_gpus_kernels_names_the_groups_key():
    path, advice = command._advise("portable", ["fused"], [])
    assert (path, advice.partition(" in ")[0]) == ("fused", 'Put "fused": True')


def test_a_wrong_update_fails_the_command(check, monkeypatch):
    plant(monkeypatch, "Muon", lr=1.01 * case_named("Muon").settings["lr"])
    status, output = check("Muon")
    assert status == 1
    assert "- Muon, fused, float32: off by 0.01 in " in output
    assert "Muon, portable," not in output
    assert "FAILED" in output
    assert "Pass fused=False: the default path, fused, failed." in output


def test_one_nan_fails_every_comparison(check, monkeypatch):
    def spoil(optimizer):
        optimizer.param_groups[0]["params"][-1].view(-1)[-1] = math.nan

    plant(monkeypatch, "Lion", after=spoil)
    status, report = check("Lion", "--json")
    assert (status, report["passed"]) == (1, False)
    assert failures(report) == {
        ("fused", name) for name in ("float32", "bfloat16", "rounding", "resume", "scaler")
    }


def test_an_exception_is_a_finding(check, monkeypatch):
    def fail(optimizer):
        raise RuntimeError("an illegal memory access\nand a long trace")

    plant(monkeypatch, "Lion", before=fail)
    status, report = check("Lion", "--json")
    assert (status, report["recommended_path"]) == (1, "portable")
    problems = {each["problem"] for each in report["checks"] if each["path"] == "fused"}
    assert problems == {"RuntimeError: an illegal memory access"}


def finds(probe, label):
    """Whether the probe fails the fused path, once it has passed the portable one."""
    subject = probes.Subject(case_named(label).with_settings("small"), CPU)
    sound, spoilt = probe(subject, False), probe(subject, True)
    assert sound.error <= sound.limit
    return not spoilt.error <= spoilt.limit


@pytest.mark.parametrize(
    ("label", "probe", "forced"),
    [
        ("Muon", probes.float32, {"nesterov": False}),
        ("Muon", probes.float32, {"weight_decay": 0.29}),
        ("Muon", probes.float32, {"adamw": {"lr": 0.1, "betas": (0.8, 0.9)}}),
        ("Muon", probes.default_precision, {"ns_steps": 4}),
        ("Muon, rational", probes.default_precision, {"polar": "newton_schulz"}),
        ("Muon", probes.bfloat16, {"adjust_lr_fn": "none"}),
        ("Muon", probes.rounding, {"stochastic_rounding": False}),
        ("Lion", probes.rounding, {"stochastic_rounding": False}),
        ("Lion", probes.float32, {"betas": (0.7, 0.89)}),
        ("NorMuon", probes.float32, {"beta2": 0.75}),
        ("NorMuon, split heads", probes.float32, {"split_attention": "qkv"}),
        ("Muon, split qkv", probes.default_precision, {"split_attention": None}),
        ("Muon, cautious decay", probes.bfloat16, {"cautious_decay": False}),
        ("Lion, cautious decay", probes.float32, {"cautious_decay": False}),
        ("NormalizedSGD, int8 state", probes.float32, {"momentum": 0.75}),
        ("NormalizedSGD, rates by role", probes.float32, {"adamw": cases._ADAMW}),
        ("SNSU", probes.float32, {"blocks": 1}),
        ("ROBN", probes.float32, {"seed": 4}),
        ("ROBN", probes.float32, {"eps": 1e-8}),
        ("OAM", probes.float32, {"max_grad_norm": None}),
        ("OAM", probes.float32, {"warmup_steps": 0}),
    ],
)
def test_a_wrong_term_is_found(monkeypatch, label, probe, forced):
    plant(monkeypatch, case_named(label).optimizer, **forced)
    assert finds(probe, label)


@pytest.mark.parametrize("name", ["bfloat16", "int8"])
def test_state_that_stays_wide_is_found(monkeypatch, name):
    plant(monkeypatch, "NormalizedSGD", state_dtype=None)
    with pytest.raises(TypeError, match=rf"is not torch\.{name}"):
        finds(probes.float32, f"NormalizedSGD, {name} state")


def test_lost_state_is_found(monkeypatch):
    planted = plant(monkeypatch, "ROBN")
    load = planted.load_state_dict
    planted.load_state_dict = lambda self, state: None if self.is_spoilt else load(self, state)
    assert finds(probes.resume, "ROBN")


@pytest.mark.parametrize("attribute", ["found_inf", "grad_scale"])
def test_a_scaler_that_is_ignored_is_found(monkeypatch, attribute):
    plant(monkeypatch, "Muon", before=lambda optimizer: setattr(optimizer, attribute, None))
    assert finds(probes.grad_scaler, "Muon")


def test_a_replay_with_a_stale_rate_is_found(monkeypatch):
    """Eager steps stand in for the graph, so this shows the comparison and not the capture."""

    def captured(optimizer):
        optimizer.is_captured = True
        optimizer.step()
        return optimizer.step

    def forget_the_schedule(optimizer):
        for group in optimizer.param_groups if hasattr(optimizer, "is_captured") else ():
            group["lr"] = case_named("ROBN").settings["lr"]

    plant(monkeypatch, "ROBN", before=forget_the_schedule)
    monkeypatch.setattr(probes, "_captured", captured)
    assert finds(probes.graph_capture, "ROBN")


def test_steps_are_watched_for_waiting(monkeypatch):
    """torch's switch is replaced by a flag, which the planted step reads as torch would."""
    modes = [0]

    def wait(optimizer):
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    monkeypatch.setattr(torch.cpu, "get_sync_debug_mode", lambda: modes[-1], raising=False)
    monkeypatch.setattr(torch.cpu, "set_sync_debug_mode", modes.append, raising=False)
    plant(monkeypatch, "Lion", before=wait)
    with pytest.raises(RuntimeError, match="synchronizing"):
        finds(probes.no_waiting, "Lion")
    assert modes == [0, *["error", 0] * 4]


def test_every_case_passes_on_the_stand_in(on_stand_in, device, monkeypatch, capsys):
    """Without the large matrices, and with a small model to time."""

    class Brief(timing.Stopwatch):
        def __init__(self, device):
            super().__init__(device)
            self._shapes = {"blocks.0.attn.proj.weight": (16, 16)}

    small = [dataclasses.replace(case, large=()) for case in cases.cases_for(CPU)]
    if device.type == "mps":  # It waits for that basis's QR, which a real one would not report.
        small = [case for case in small if case.settings.get("basis") != "haar"]
    monkeypatch.setattr(command, "cases_for", lambda device: small)
    monkeypatch.setattr(command, "Stopwatch", Brief)
    monkeypatch.setattr(timing, "_SECONDS_EACH", 0)
    status = main(["check", "--device", str(device), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [each for each in report["checks"] + report["timings"] if each["problem"]] == []
    assert status == 0
    watched = {each["path"] for each in report["checks"] if each["check"] == "no wait"}
    assert watched == ({"portable"} if device.type == "mps" else {"portable", "fused"})


def test_a_device_without_kernels_checks_the_portable_path(check, monkeypatch):
    monkeypatch.setattr(command, "why_no_kernels", lambda device: "none were built")
    status, report = check("Lion", "--json")
    assert (status, report["no_fused_path"]) == (0, "none were built")
    assert {each["path"] for each in report["checks"]} == {"portable"}


def test_a_missing_device_is_one_line(capsys):
    assert main(["check", "--device", "cuda:99"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'cuda:99' is not available" in line
