"""What the tests of the Python optimizers share."""

import itertools

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import rankone
from rankone._optimizer.table import TABLE

WITH_LION_K = {name: row.own_rule for name, row in TABLE.items()}
OWN_RULE = {name: rule for name, rule in WITH_LION_K.items() if name != "LionK"}
# These give AdamW to whatever is not a hidden matrix.
WITH_ADAMW = [name for name in OWN_RULE if "matrix_lr" in TABLE[name].keys]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

every_optimizer = pytest.mark.parametrize("name", OWN_RULE)
with_lion_k = pytest.mark.parametrize("name", WITH_LION_K)
routing_optimizers = pytest.mark.parametrize("name", WITH_ADAMW)


def takes(name, option):
    return option in TABLE[name].defaults


def adam_rule(name):
    return TABLE[name].adam_rule


def build(name, params, **settings):
    """An optimizer whose first steps are large enough to see, in the same precision everywhere."""
    preferred = {"lr": 0.01}
    if name == "OAM":
        preferred["warmup_steps"] = 0
    if takes(name, "ns_dtype"):
        preferred["ns_dtype"] = torch.float32
    if name == "LionK":
        preferred["potential"] = rankone.potentials.RotatedL1()
    return getattr(rankone, name)(params, **preferred | settings)


def build_on_own_rule(name, params, group=None, **settings):
    group = {"params": params, "rule": WITH_LION_K[name], **(group or {})}
    return build(name, [group], **settings)


def randn(shape, seed=0, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def weight(shape, seed=0, dtype=torch.float32, device="cpu"):
    return nn.Parameter(randn(shape, seed, dtype, device))


def with_grad(value, grad):
    param = nn.Parameter(value.detach().clone())
    param.grad = grad.clone()
    return param


class Net(nn.Module):
    """One parameter of each kind that routing tells apart."""

    def __init__(self, dtype=torch.float32, device="cpu", width=8):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.q_proj = nn.Linear(width, width, bias=False)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(3 * width, width)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 11, bias=False)
        with torch.no_grad():
            for seed, param in enumerate(self.parameters()):
                param.copy_(0.3 * randn(param.shape, seed))
        self.to(device, dtype)

    def forward(self, tokens):
        return self.head(self.norm(self.up(self.qkv(self.q_proj(self.embed(tokens))).tanh())))

    def loss(self):
        tokens = torch.arange(11, device=self.head.weight.device)
        return nn.functional.cross_entropy(self(tokens), tokens.roll(1))


def set_grads(params, step):
    for position, param in enumerate(params):
        param.grad = randn(param.shape, 1000 * (step + 1) + position, param.dtype, param.device)


def run(optimizer, params, steps):
    """Steps on gradients that depend only on the step's number and the position in `params`."""
    params = list(params)
    for step in range(steps) if isinstance(steps, int) else steps:
        set_grads(params, step)
        optimizer.step()


def clones(params):
    return [param.detach().clone() for param in params]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_weights(model, other):
    assert_equal(list(model.parameters()), list(other.parameters()))


def assert_same_state_dict(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    assert_equal(actual["state"], expected["state"])


def assert_steps_as(optimizer, param, reference, **settings):
    """A float64 weight moves as a copy of it does under `reference([copy], **settings)`."""
    copy = nn.Parameter(param.detach().clone())
    optimizer.zero_grad()
    run(optimizer, [param], 3)
    run(reference([copy], **settings), [copy], 3)
    torch.testing.assert_close(param, copy, rtol=0, atol=1e-12)


def peak_bytes(step, device):
    """The most that `step` held at once, beyond the state that it created."""
    module = torch.get_device_module(device)
    if hasattr(module, "max_memory_allocated"):
        module.reset_peak_memory_stats(device)
        step()
        return module.max_memory_allocated(device) - module.memory_allocated(device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    held = list(itertools.accumulate(event.nbytes() for event in events))
    return max(held) - held[-1]


def rules(optimizer):
    return {entry.name: entry.rule for entry in optimizer.routing()}


def route_of(optimizer, param):
    params = [each for group in optimizer.param_groups for each in group["params"]]
    return next(e for e, each in zip(optimizer.routing(), params, strict=True) if each is param)


def unowned(named_parameters):
    """Copies that no module holds, so that only their names and shapes say what they are."""
    copies = {}
    return [
        (name, copies.setdefault(p, nn.Parameter(p.detach(), p.requires_grad)))
        for name, p in named_parameters
    ]


def kept(state):
    """What a weight's rule keeps, without its route."""
    return {key: value for key, value in state.items() if key != "_route"}


def group_of(optimizer, param):
    return next(g for g in optimizer.param_groups if any(p is param for p in g["params"]))
