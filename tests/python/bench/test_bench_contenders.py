"""The benchmark is fair: every contender takes the same step, and the check would notice if not."""

import dataclasses
import math

import pytest
import torch

import rankone
from rankone.bench import plain
from rankone.bench.contenders import contenders
from rankone.bench.memory import peak_extra_bytes
from rankone.bench.trial import Arena, Trial
from rankone.bench.workloads import MODELS, STEPS, Model
from rankone.check import reference
from spectra import relative_error, sample
from trajectory import assert_within, follow, make_weights

CPU = torch.device("cpu")
SHAPES = [(48, 16), (16, 48), (24, 40)]
SETTINGS = {"lr": plain.LR, "weight_decay": plain.WEIGHT_DECAY}
RULES = {
    "muon": reference.Muon,
    "snsu": reference.SNSU,
    "normuon": reference.NorMuon,
    "lion": reference.Lion,
    "normalizedsgd": reference.NormalizedSGD,
    "adamw": reference.AdamW,
}


def test_every_optimizer_with_a_step_of_its_own_is_timed():
    # OAM's step is Muon's and AdamW's, and LionK's is its potential's.
    expected = {name.lower(): each for name, each in rankone.optimizers.ALL.items()}
    del expected["oam"], expected["lionk"]
    assert {step.partition("-")[0] for step in STEPS} == {*expected, "adamw"}
    for step, constructor in expected.items():
        ours = contenders(step, CPU, "float32")[0]
        assert type(ours.make(make_weights(SHAPES, CPU))) is constructor


@pytest.mark.parametrize(
    "contender",
    [c for step in RULES for c in contenders(step, CPU, "float32") if not c.is_option],
    ids=lambda contender: f"{contender.step}-{contender.name}",
)
def test_each_contender_follows_the_papers_for_several_steps(contender, monkeypatch):
    settings = dict(SETTINGS)
    if contender.package:
        pytest.importorskip(contender.package)
    if contender.name == "heavyball":
        monkeypatch.setattr("heavyball.utils.compile_mode", None)
        direction = contender.reference.keywords["direction"]
        settings["ns_coefficients"] = direction.keywords["coefficients"]
    weights = make_weights(SHAPES, CPU)
    updates = follow(
        contender.make(weights), weights, lambda *position: RULES[contender.step](**settings)
    )
    in_half_precision = contender.package and contender.step == "muon"
    assert_within(updates, 0.08 if in_half_precision else 1e-3)


@pytest.mark.parametrize(
    "option",
    [c for step in RULES for c in contenders(step, CPU, "float32") if c.is_option],
    ids=lambda contender: f"{contender.step}-{contender.name}",
)
def test_each_option_is_in_effect_and_agrees_with_its_plain_equations(option):
    arena = Arena(Model(((384, 128), (64, 128)), layers=1), CPU, denormal=None)
    default = contenders(option.step, CPU, "float32")[0]
    trial = Trial(option, arena, range(2))
    assert trial.error < 1e-3
    if option.name.endswith("state"):
        assert trial.state_bytes < 0.51 * Trial(default, arena, range(2)).state_bytes
    else:
        assert Trial(dataclasses.replace(option, make=default.make), arena, range(2)).error > 1e-3


@pytest.mark.parametrize("shape", [(64, 8), (48, 8), (8, 37)])
def test_the_plain_hadamard_step_is_orthogonal_and_random(shape):
    torch.manual_seed(0)
    gradient = sample("gaussian", shape).float()
    first, second = (plain.hadamard_basis_step(gradient.clone()) for _ in range(2))
    assert first.square().sum().item() == pytest.approx(max(shape), rel=1e-4)
    assert torch.cosine_similarity(first.flatten(), gradient.flatten(), dim=0) > 0.9
    assert relative_error(first, second) > 0.05


@pytest.mark.parametrize("shape", [(20, 8), (8, 20)])
def test_the_plain_gaussian_step_is_algorithm_one(shape):
    gradient = sample("gaussian", shape)
    torch.manual_seed(0)
    basis = reference.newton_schulz(torch.randn(20, 20))
    rule = reference.ROBN(lr=1, draw=lambda size, step: basis if shape[0] == 20 else basis.T)
    torch.manual_seed(0)
    actual = plain.gaussian_basis_step(gradient.float())
    assert relative_error(actual, rule.direction(gradient, 1)) <= 1e-3


@pytest.mark.parametrize("step", ["muon", "robn", "lion"])
@pytest.mark.parametrize("fault", [0.0, -1.0, float("nan")])
def test_the_check_catches_one_wrong_matrix(step, fault):
    def make(weights):
        def spoil(*_):
            weights[-1].grad.mul_(fault)

        optimizer = honest.make(weights)
        optimizer.register_step_pre_hook(spoil)
        return optimizer

    honest = contenders(step, CPU, "float32")[0]
    arena = Arena(Model(((64, 32),), layers=3), CPU, denormal=None)
    assert Trial(honest, arena, range(3)).error < 0.05
    assert Trial(dataclasses.replace(honest, make=make), arena, range(3)).error > 0.5


def test_the_models_have_their_published_sizes():
    def elements(name):
        return MODELS[name].layers * sum(map(math.prod, MODELS[name].layer))

    assert elements("vit-b") == 84_934_656
    assert elements("resnet-18") == 11_689_512 - 513_000 - 9_600  # Less its head and norms.
    tied_embedding_and_positions = (50257 + 2048) * 768
    assert (elements("qwen3") + tied_embedding_and_positions) // 10**6 == 134


def test_the_work_in_a_vit_layer():
    def cubes(step, form):
        return sum(getattr(STEPS[step].flops(*s), form) for s in MODELS["vit-b"].layer) / 768**3

    assert (cubes("muon", "plain"), cubes("muon", "least")) == (280, 128)
    assert cubes("snsu", "least") == 120


def test_peak_memory_sees_a_temporary(device):
    peak = peak_extra_bytes(lambda: torch.ones(2**24, device=device), device)
    if peak is None:
        pytest.skip("this platform does not report peak memory")
    assert peak == pytest.approx(2**26, rel=0.1)
    assert peak_extra_bytes(lambda: None, device) < 2**22
