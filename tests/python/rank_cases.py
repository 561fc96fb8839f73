"""What the distributed tests share: ways to lay weights on ranks, and a run on any of them."""

import functools
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

from optim_cases import WITH_LION_K, adam_rule, build, randn

# The dimension of the weight that each dimension of the mesh cuts.
CUTS = {"rows": (0,), "columns": (1,), "hybrid": (None, 0), "grid": (0, 1), "copies": (None,)}


@functools.cache
def mesh_of(*shape, device="cpu"):
    names = (*("outer", "middle")[: len(shape) - 1], "inner")
    return init_device_mesh(device, shape, mesh_dim_names=names)


def place(value, layout):
    """A parameter in one of CUTS' layouts or on a (mesh, placements), or else a plain one."""
    if isinstance(layout, tuple):
        return nn.Parameter(distribute_tensor(value, *layout, src_data_rank=None))
    if layout not in CUTS:
        return nn.Parameter(value)
    size, cuts = dist.get_world_size(), CUTS[layout]
    mesh = mesh_of(*((size,) if len(cuts) == 1 else (2, size // 2)), device=value.device.type)
    placements = [Replicate() if dim is None or dim >= value.ndim else Shard(dim) for dim in cuts]
    return nn.Parameter(distribute_tensor(value, mesh, placements, src_data_rank=None))


def options_of(layout):
    return {"process_group": dist.group.WORLD} if layout == "ddp" else {}


def placed_like(param, value):
    if not isinstance(param, DTensor):
        return value
    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def take_steps(optimizer, params, steps, skip=(), scale=1.0):
    """Steps on gradients that are the same on any ranks, with none for the positions in `skip`."""
    for step in steps:
        for position, param in enumerate(params):
            grad = scale * randn(param.shape, 1000 * (step + 1) + position, torch.float64)
            grad = grad.to(param.device, param.dtype)
            param.grad = None if position in skip else placed_like(param, grad)
        optimizer.step()


@dataclass
class Run:
    params: list
    optimizer: torch.optim.Optimizer
    start: list

    def step(self, steps=range(3), **how):
        take_steps(self.optimizer, self.params, steps, **how)
        return self

    def weights(self):
        return [whole(param) for param in self.params]

    def updates(self):
        return [now.double() - then for now, then in zip(self.weights(), self.start, strict=True)]


def start(name, layout, weights, dtype=torch.float32, device="cpu", **settings):
    """`weights` lists shapes, or (shape, group settings); each gets a group of its own."""
    weights = [item if isinstance(item[-1], dict) else (item, {}) for item in weights]
    values = [randn(shape, seed, dtype, device) for seed, (shape, _) in enumerate(weights)]
    params = [place(value.clone(), layout) for value in values]
    groups = [
        {"params": [(f"w{position}", param)], "rule": WITH_LION_K[name], **group}
        for position, (param, (_, group)) in enumerate(zip(params, weights, strict=True))
    ]
    return Run(params, build(name, groups, **options_of(layout) | settings), values)


def error_of(function, *arguments):
    with pytest.raises((ValueError, TypeError)) as caught:
        function(*arguments)
    dist.barrier()
    return str(caught.value)


def every_kind_of_weight(name):
    own, adam = WITH_LION_K[name], adam_rule(name)
    return [
        (12, 8),
        (12, 8),
        (8, 20),
        (7, 7),
        (4, 6),
        (1, 9),
        (6, 4, 3, 3),
        ((5, 6, 8), {"layout": "stack"}),
        ((4, 8, 6), {"layout": "stack", "transposed": True, "split": (2, 4)}),
        ((16, 8), {"split": (8, 4, 4), "maximize": True}),
        ((16, 8), {"split": (6, 6, 4), "rule": (own, own, adam)}),
        ((8, 12), {"transposed": True, "lr_ratio": 0.5}),
        ((11, 8), {"rule": adam}),
        ((1, 5, 6), {"rule": adam}),
        ((5,), {"rule": adam}),
        ((), {"rule": adam}),
    ]


def assert_same_updates(actual, expected, tolerance=1e-3):
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error, size = (ours - theirs).norm(), theirs.norm()
        assert error <= tolerance * size, f"weight {position} is off by {error:.1e} in {size:.1e}"


def assert_ranks_identical(tensors):
    mine = torch.cat([tensor.double().flatten() for tensor in tensors])
    first = mine.clone()
    dist.broadcast(first, 0)
    assert torch.equal(mine, first), "this rank's weights differ from rank 0's"


def check_matches_one_process(name, layout, weights, settings=None, how=None, tolerance=1e-3):
    alone, shared = (
        start(name, each, weights, **settings or {}).step(**how or {}).updates()
        for each in ("alone", layout)
    )
    assert any(update.any() for update in alone)
    assert_same_updates(shared, alone, tolerance)
    assert_ranks_identical(shared)
