"""What a single accelerator can show of the distributed step."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Shard

from optim_cases import OWN_RULE, every_optimizer
from rank_cases import assert_same_updates, every_kind_of_weight, mesh_of, placed_like, start
from worlds import COLLECTIVE_TIMEOUT, LOOPBACK


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_one_rank_on_nccl(device, backend, tmp_path, monkeypatch):
    """One rank still checks agreement by an all-gather, and sends itself every direction."""
    if device.type != "cuda":
        pytest.skip("NCCL needs a GPU")
    for name, value in {**LOOPBACK, "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group(backend, (tmp_path / "store").as_uri(), COLLECTIVE_TIMEOUT, 1, 0)
    try:
        for name in OWN_RULE:
            for layout in ("ddp", "rows"):
                check_one_rank(name, layout, every_kind_of_weight(name), 1e-3, device=device)
        # Several buckets, whose directions come back in float16 from batches of another size.
        shapes = [(512, 16384)] * 9
        counts = check_one_rank("Muon", "ddp", shapes, 2e-2, device=device, ns_dtype=None)
        assert counts.collectives >= 3
    finally:
        dist.destroy_process_group()
        mesh_of.cache_clear()


def check_one_rank(name, layout, weights, tolerance, **settings):
    alone, shared = (start(name, each, weights, **settings).step() for each in ("alone", layout))
    assert_same_updates(shared.updates(), alone.updates(), tolerance)
    counts = shared.optimizer.step_counts()
    assert (counts.collectives > 0) == (name not in ("Lion", "NormalizedSGD"))
    return counts


@every_optimizer
@pytest.mark.parametrize("dim", [0, 1])
def test_shards_of_ranks_that_share_the_device(world, device, name, dim, fused):
    """Gloo carries a GPU's tensors too, so one GPU can run the kernels on real shards."""
    world(3).run(check_shards, name, dim, device, fused)


def check_shards(name, dim, device, fused):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    weights = [weight for weight in every_kind_of_weight(name) if weight[0] not in ((), (5,))]
    dtype = torch.bfloat16 if name == "Lion" else torch.float32
    alone, shared = (
        start(name, layout, weights, dtype, device, fused=fused).step()
        for layout in ("alone", (mesh, [Shard(dim)]))
    )

    def shards(values):
        pairs = zip(shared.params, values, strict=True)
        return [placed_like(param, value).to_local().double() for param, value in pairs]

    ours = [param.detach().to_local().double() for param in shared.params]
    updates = [now - then for now, then in zip(ours, shards(shared.start), strict=True)]
    assert_same_updates(updates, shards(alone.updates()), 0 if name == "Lion" else 1e-3)
