"""The memory that a step borrows does not grow with the number of ranks."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rankone
from optim_cases import peak_bytes
from rank_cases import check_matches_one_process, options_of, place
from rankone._distributed import flat


def scratch_of(layout, shapes, device, **settings):
    params = [place(torch.ones(shape, device=device), layout) for shape in shapes]
    optimizer = rankone.Muon(params, **options_of(layout) | settings)
    holders = params
    if layout == "flat":
        shards = {}
        for param in params:
            length = -(-param.numel() // dist.get_world_size())
            ranges = flat.cut(param.shape, 0, length, dist.group.WORLD)
            held = nn.Parameter(torch.ones(length, device=device))
            shards[param] = flat.FlatShard(param.shape, ranges, dist.group.WORLD, held, None)
        optimizer._ranks.add_flat(shards)
        holders = [shard.holder for shard in shards.values()]
    for holder in holders:
        holder.grad = holder.detach()[...].clone()
    optimizer.step()
    return peak_bytes(optimizer.step, device)


@pytest.mark.parametrize("layout", ["ddp", "flat"])
def test_scratch_does_not_grow_with_the_ranks(fake_world, layout):
    """Each rank owns 4 MiB of directions, so a copy for each of 32 ranks would take 128."""
    scratch = {}
    for size in (8, 32):
        fake_world(size)
        scratch[size] = scratch_of(layout, [(16, 2**16)] * size, torch.device("cpu"), ns_steps=1)
    assert 2**22 < scratch[32] <= scratch[8] + 2**22 + 2**20  # and the direction itself


class Allocations(TorchDispatchMode):
    """The most bytes that operators' new tensors held at once. They may be on "meta"."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def storages(values):
            return [x.untyped_storage() for x in tree_leaves(values) if torch.is_tensor(x)]

        given = {each._cdata for each in storages((args, kwargs))}
        result = operator(*args, **kwargs or {})
        for storage in storages(result):
            if storage._cdata not in given:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("size", [64, 256])
def test_a_7b_model_under_ddp_borrows_at_most_4_gib(fake_world, size):
    fake_world(size)
    shapes = ([(4096, 4096)] * 4 + [(4096, 11008)] * 3) * 32
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    optimizer = rankone.Muon(params, ns_dtype=torch.float16, process_group=dist.group.WORLD)
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer.step()
    with Allocations() as allocations:
        optimizer.step()
    assert 2**29 < allocations.peak <= 4 * 2**30


@pytest.mark.parametrize(("size", "layout"), [(3, "ddp"), (4, "hybrid")])
def test_directions_that_reach_their_copies_in_rounds(world, size, layout):
    weights = [(8, 600_000), (8, 600_000), (12, 8), (8, 20)]
    world(size).run(check_matches_one_process, "Muon", layout, weights, None, {"steps": [0]})
