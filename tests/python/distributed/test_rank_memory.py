"""The memory that a step borrows does not grow with the number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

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


@pytest.mark.parametrize(("size", "layout"), [(3, "ddp"), (4, "hybrid")])
def test_directions_that_reach_their_copies_in_rounds(world, size, layout):
    weights = [(8, 600_000), (8, 600_000), (12, 8), (8, 20)]
    world(size).run(check_matches_one_process, "Muon", layout, weights, None, {"steps": [0]})
