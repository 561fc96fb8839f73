"""What a single accelerator can show of the distributed step."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stand_in_device
from device_cases import synchronization_is_an_error
from optim_cases import OWN_RULE, every_optimizer
from rank_cases import assert_same_updates, every_kind_of_weight, mesh_of, placed_like, start
from worlds import COLLECTIVE_TIMEOUT, LOOPBACK

# Its first step compares the ranks' copies, which has to read them.
DDP = pytest.param("ddp", marks=pytest.mark.waits)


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
    assert (counts.collectives > 1) == (name not in ("Lion", "NormalizedSGD"))
    return counts


@every_optimizer
@pytest.mark.parametrize("dim", [0, 1])
def test_shards_of_ranks_that_share_the_device(world, device, name, dim, fused):
    """Gloo carries a GPU's tensors too, so one GPU can run the kernels on real shards."""
    if device.type == "mps":
        pytest.skip("Gloo does not carry MPS's tensors")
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


@pytest.fixture
def one_of_many(on_stand_in, fake_world):
    """Rank 1 of 64, on a device without float64."""
    fake_world(64)
    with stand_in_device.without_float64():
        yield


@pytest.mark.parametrize("name", [*OWN_RULE, "NorMuon"])
@pytest.mark.parametrize("layout", [DDP, "rows", "hybrid"])
def test_one_rank_of_many_never_waits_and_needs_no_float64(
    one_of_many, name, layout, device, fused
):
    weights = [(128, 16)] * 8 + [(70, 24), (3, 40)]
    run = start(name, layout, weights, device=device, fused=fused)
    for param in run.params:
        param.grad = torch.ones_like(param)
    if layout == "ddp":
        run.optimizer.step()
    with synchronization_is_an_error(device):
        run.optimizer.step()
        run.optimizer.step()
    is_local = name == "Lion" or (name, layout) == ("NormalizedSGD", "ddp")
    assert (run.optimizer.step_counts().collectives > 1) != is_local


class CollectivesOn(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.names = device, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        places = {x.device.type for x in tree_leaves(args) if torch.is_tensor(x)}
        if operator.namespace == "c10d" and self.device.type in places:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*OWN_RULE, "NorMuon"])
@pytest.mark.parametrize("layout", [DDP, "rows"])
def test_construction_runs_each_kind_of_collective_that_a_step_will(
    one_of_many, name, layout, device
):
    """And no other, since NCCL allocates its buffers at the first of a kind."""
    with CollectivesOn(device) as construction:
        run = start(name, layout, [(128, 16), (70, 24)], device=device)
    assert run.optimizer.step_counts() == (0, 0, 0, 0)
    for param in run.params:
        param.grad = torch.ones_like(param)
    with CollectivesOn(device) as step:
        run.optimizer.step()
    assert sorted(construction.names) == sorted(set(step.names))
    assert step.names or name in ("Lion", "NormalizedSGD")
