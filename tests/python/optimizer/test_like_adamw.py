"""Seeded loops, each run on torch.optim.AdamW and on ours in its place."""

import io
import random

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import rankone
from optim_cases import Net, clones, set_grads
from rankone.check import reference

STEPS = 9
MATRICES = {"q_proj.weight", "qkv.weight", "up.weight"}
RULES = {
    "MuonAdamW": reference.Muon,
    "NorMuonAdamW": reference.NorMuon,
    "SNSUAdamW": reference.SNSU,
}


def timms(name, **settings):
    return lambda o: getattr(pytest.importorskip("timm.scheduler"), name)(o, **settings)


def transformers(name):
    return lambda o: pytest.importorskip("transformers").get_scheduler(name, o, 3, STEPS)


def one_each(optimizer, top):
    return [top / (position + 1) for position in range(len(optimizer.param_groups))]


# These keep no list with an entry for each group, so a group may be added under them.
OPEN_ENDED = {
    "none": lambda o: None,
    "StepLR": lambda o: torchs.StepLR(o, 2, 0.5),
    "ExponentialLR": lambda o: torchs.ExponentialLR(o, 1.3),
    "ReduceLROnPlateau": lambda o: torchs.ReduceLROnPlateau(o, factor=0.5, patience=1),
}
SCHEDULERS = OPEN_ENDED | {
    "LambdaLR": lambda o: torchs.LambdaLR(
        o, [lambda step, top=top: top * min(step, 4) for top in one_each(o, 0.5)]
    ),
    "CosineAnnealingLR": lambda o: torchs.CosineAnnealingLR(o, STEPS, 1e-5),
    "OneCycleLR": lambda o: torchs.OneCycleLR(o, one_each(o, 2e-2), STEPS + 1),
    "CyclicLR": lambda o: torchs.CyclicLR(o, 1e-4, one_each(o, 8e-3), 3),
    "SequentialLR": lambda o: torchs.SequentialLR(
        o, [torchs.LinearLR(o, 0.1, total_iters=3), torchs.ExponentialLR(o, 0.7)], [3]
    ),
    "timm cosine": timms("CosineLRScheduler", t_initial=STEPS, warmup_t=3, warmup_lr_init=1e-6),
    "timm step": timms("StepLRScheduler", decay_t=3, decay_rate=0.5, warmup_t=2),
    "transformers linear": transformers("linear"),
    "transformers cosine": transformers("cosine"),
}


class Loop:
    """A training script. Two with one seed make the same draws, whichever optimizer they name."""

    def __init__(self, make, schedule, seed):
        self.make, self.schedule, self.random = make, schedule, random.Random(seed)
        self.model, draw = Net(torch.float64), self.random
        self.arguments = self.draw_settings()
        self.has_tensor_rate = draw.random() < 0.3
        self.is_named = draw.random() < 0.3
        names = [name for name, _ in self.model.named_parameters()]
        draw.shuffle(names)
        cuts = sorted(draw.sample(range(1, len(names)), draw.randint(0, 3)))
        parts = [names[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        self.groups = [(part, self.draw_settings()) for part in parts]
        is_late = len(parts) > 1 and schedule in OPEN_ENDED
        self.late = [self.groups.pop()] if is_late else []
        self.build()

    def draw_settings(self):
        draw = self.random
        settings = {
            "lr": draw.choice([0.0, 2e-4, 3e-3, 2e-2]),
            "weight_decay": draw.choice([0.0, 0.01, 0.3]),
            "betas": draw.choice([(0.9, 0.95), (0.5, 0.7)]),
            "eps": draw.choice([1e-10, 1e-3]),
            "maximize": draw.random() < 0.3,
        }
        return {key: value for key, value in settings.items() if draw.random() < 0.5}

    def group(self, names, settings):
        params = [self.model.get_parameter(name) for name in names]
        return {
            "params": [*zip(names, params, strict=True)] if self.is_named else params,
            **settings,
        }

    def build(self):
        arguments = dict(self.arguments)
        if self.has_tensor_rate:
            arguments["lr"] = torch.tensor(arguments.get("lr", 1e-3), dtype=torch.float64)
        self.dicts = [self.group(*each) for each in self.groups]
        self.optimizer = self.make(self.dicts, **arguments)
        self.scheduler = SCHEDULERS[self.schedule](self.optimizer)

    def meddle(self):
        draw, optimizer = self.random, self.optimizer
        if self.late and draw.random() < 0.3:
            self.groups.append(self.late.pop())
            self.dicts.append(self.group(*self.groups[-1]))
            optimizer.add_param_group(self.dicts[-1])
        group, chance = draw.choice(optimizer.param_groups), draw.random()
        if chance < 0.1:
            group["lr"] = draw.choice([0.0, 5e-4, 0.05])
        elif chance < 0.2:
            for each in reversed(optimizer.param_groups):
                each["lr"] *= 0.5
        elif chance < 0.4:
            group["weight_decay"] = draw.random()
        elif chance < 0.5:
            group.update(betas=(0.7, 0.8), eps=1e-5)
        elif chance < 0.7:
            self.resume()

    def resume(self):
        file = io.BytesIO()
        torch.save([each and each.state_dict() for each in (self.optimizer, self.scheduler)], file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.build()
        self.optimizer.load_state_dict(saved[0])
        if self.scheduler:
            self.scheduler.load_state_dict(saved[1])

    def step(self, step):
        set_grads(self.model.parameters(), step)
        self.optimizer.step()
        if self.schedule.startswith("timm") or self.schedule == "ReduceLROnPlateau":
            self.scheduler.step(step + 1)
        elif self.scheduler:
            self.scheduler.step()

    def is_spared(self, position, weight):
        """A vector decays only in a group that was given a decay of its own."""
        usual = self.arguments.get("weight_decay", 0.01)
        return weight.ndim < 2 and self.groups[position][1].get("weight_decay", usual) == usual


def matrix_rate(peak):
    """docs/matrix-rate.md"""
    return min(10 * peak, max(0.01, min(2 * peak, 0.03)))


def assert_same_groups(ours, theirs):
    assert len(ours.optimizer.param_groups) == len(theirs.optimizer.param_groups)
    each = zip(ours.optimizer.param_groups, theirs.optimizer.param_groups, ours.groups, strict=True)
    for group, expected, (names, _) in each:
        assert [*map(id, group["params"])] == [id(ours.model.get_parameter(name)) for name in names]
        for key in expected.keys() - {"params"}:
            assert (type(group[key]), group[key]) == (type(expected[key]), expected[key]), key


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|optimizer.step)")
def test_any_loop_stays_as_it_is(schedule, seed):
    name = [*RULES][seed % len(RULES)]
    ours, theirs = (
        Loop(make, schedule, f"{schedule} {seed}")
        for make in (getattr(rankone, name), torch.optim.AdamW)
    )
    rules, peak = {name_: RULES[name](lr=0, polar="rational") for name_ in MATRICES}, 0
    for step in range(STEPS):
        ours.meddle()
        theirs.meddle()
        assert_same_groups(ours, theirs)
        groups = [group | {"lr": float(group["lr"])} for group in theirs.optimizer.param_groups]
        members = [(at, key) for at, (names, _) in enumerate(theirs.groups) for key in names]
        peak = max([peak, *(groups[at]["lr"] for at, key in members if key in MATRICES)])
        before = dict(zip(ours.model.state_dict(), clones(ours.model.parameters()), strict=True))
        theirs.model.load_state_dict(before)
        ours.step(step)
        theirs.step(step)

        for position, key in members:
            group, expected = groups[position], theirs.model.get_parameter(key).detach()
            if key in MATRICES:
                ratio, rule = matrix_rate(peak) / peak if peak else 1, rules[key]
                rule.lr, rule.weight_decay = group["lr"] * ratio, group["weight_decay"] / ratio
                rule.maximize = group["maximize"]
                rule.momentum = group["betas"][0] if "max_momentum" in group else 0.95
                expected = rule.step(before[key], ours.model.get_parameter(key).grad, step + 1)
            elif theirs.is_spared(position, expected):
                expected = expected + group["lr"] * group["weight_decay"] * before[key]
            actual = ours.model.get_parameter(key).detach()
            torch.testing.assert_close(
                actual, expected, rtol=0, atol=1e-11, msg=f"{key}, step {step}"
            )
    assert_same_groups(ours, theirs)
