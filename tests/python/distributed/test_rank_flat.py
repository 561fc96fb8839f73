"""Ranges of flattened weights: cut anywhere, and as FSDP1 cuts them."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import rankone
from optim_cases import Net, assert_equal, build, every_optimizer, randn, rules, with_lion_k
from rank_cases import assert_same_updates, every_kind_of_weight, start
from rankone._distributed.flat import FlatShard


def cut_at_random(run, seed):
    """Each rank's vectors, which take the weights' place. Some are empty, and some whole."""
    chance, shards = random.Random(seed), {}
    for param in run.params:
        ends = [chance.randint(-5, param.numel() + 5) for _ in range(dist.get_world_size() - 1)]
        ends = [0, *sorted(min(max(end, 0), param.numel()) for end in ends), param.numel()]
        ranges = [(ends[rank], ends[rank + 1] - ends[rank]) for rank in range(len(ends) - 1)]
        held = param.detach().flatten().narrow(0, *ranges[dist.get_rank()]).clone()
        shards[param] = FlatShard(param.shape, ranges, dist.group.WORLD, held, None)
    run.optimizer._ranks.add_flat(shards)
    return list(shards.values())


def check_any_ranges(name, fused, dtype, seed):
    alone, shared = (
        start(name, "alone", every_kind_of_weight(name), dtype, fused=fused) for _ in range(2)
    )
    shards = cut_at_random(shared, seed)

    def held(values):
        return [x.flatten().narrow(0, *each.held) for x, each in zip(values, shards, strict=True)]

    for step in range(3):
        alone.step([step])
        for shard, grad in zip(shards, held([param.grad for param in alone.params]), strict=True):
            shard.holder.grad = grad
        shared.optimizer.step()
    pairs = zip(shards, held(shared.start), strict=True)
    updates = [shard.holder.double() - first for shard, first in pairs]
    assert_same_updates(updates, held(alone.updates()), 0 if name == "Lion" else 1e-4)


@with_lion_k
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("size", "seed"), [(2, 0), (3, 1), (3, 2)])
def test_any_ranges_step_as_one_process(world, name, fused, size, seed):
    dtype = torch.bfloat16 if name == "Lion" else torch.float32
    world(size).run(check_any_ranges, name, fused, dtype, seed)


def check_whole_checkpoint(state_dtype):
    alone = start("NorMuon", "alone", [(7, 48)] * 3, state_dtype=state_dtype).step()
    saved = alone.optimizer.state_dict()
    for group in saved["param_groups"]:
        group["state_dtype"] = None
    plain, shared = (start("NorMuon", "alone", [(7, 48)] * 3) for _ in range(2))
    shards = cut_at_random(shared, 3)
    for run in (plain, shared):
        run.optimizer.load_state_dict(saved)
    for whole, param, shard in zip(plain.params, shared.params, shards, strict=True):
        expected = plain.optimizer.state[whole]["momentum_buffer"].flatten().narrow(0, *shard.held)
        assert_equal(shared.optimizer.state[param]["momentum_buffer"], expected)
    saved = shared.optimizer.state_dict()
    saved["state"][0]["_range"] = (1, shards[0].held[1] + 1)
    with pytest.raises(ValueError, match="the number of ranks and the ZeRO settings"):
        shared.optimizer.load_state_dict(saved)


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
def test_ranges_load_a_whole_checkpoint_but_not_other_ranges(world, state_dtype):
    world(3).run(check_whole_checkpoint, state_dtype)


def check_int8_is_refused():
    run = start("Muon", "alone", [(7, 48)], state_dtype=torch.int8)
    (shard,) = cut_at_random(run, 0)
    shard.holder.grad = randn(shard.holder.shape)
    with pytest.raises(ValueError, match="int8 needs shards of whole rows, but w0 was flattened"):
        run.optimizer.step()


def test_int8_momentum_is_refused_on_ranges(world):
    world(2).run(check_int8_is_refused)


def fsdp1(model, **how):
    how = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy([nn.Embedding])} | how
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **how)


def train(model, optimizer, steps, is_shared=True):
    for step in steps:
        tokens = (torch.arange(24) * 7 + step) % 11
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()] if is_shared else tokens
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), (tokens + 1) % 11).backward()
        optimizer.step()


def whole_weights(model):
    with FullyShardedDataParallel.summon_full_params(model):
        return [param.detach().clone() for param in model.parameters()]


def check_fsdp1(name, is_built_first, strategy):
    alone, model = Net(torch.float64), Net(torch.float64)
    reference = build(name, alone)
    optimizer = build(name, model) if is_built_first else None
    model = fsdp1(model, sharding_strategy=ShardingStrategy[strategy])
    optimizer = optimizer or build(name, model.parameters())
    assert list(rules(optimizer).values()) == list(rules(reference).values())
    train(alone, reference, range(3), is_shared=False)
    train(model, optimizer, range(3))
    torch.testing.assert_close(whole_weights(model), list(alone.parameters()), rtol=0, atol=1e-6)


@every_optimizer
@pytest.mark.parametrize(
    ("size", "is_built_first", "strategy"),
    [(2, True, "FULL_SHARD"), (3, False, "FULL_SHARD"), (2, False, "NO_SHARD")],
)
def test_fsdp1_trains_as_one_process(world, name, size, is_built_first, strategy):
    world(size).run(check_fsdp1, name, is_built_first, strategy)


def state_of(model, optimizer):
    keys = "model_state_dict", "optim_state_dict"
    return dict(zip(keys, get_state_dict(model, optimizer), strict=True))


def check_fsdp1_resumes(name, how, folder):
    models = [fsdp1(Net(), **how) for _ in range(2)]
    first, second = (build(name, model.parameters()) for model in models)
    train(models[0], first, range(2))
    checkpoint.save(state_of(models[0], first), checkpoint_id=folder)
    saved = state_of(models[1], second)
    checkpoint.load(saved, checkpoint_id=folder)
    set_state_dict(models[1], second, **saved)
    for model, optimizer in zip(models, (first, second), strict=True):
        train(model, optimizer, range(2, 4))
    assert_equal(whole_weights(models[1]), whole_weights(models[0]))
    states = [
        get_state_dict(*each)[1]["state"] for each in zip(models, (first, second), strict=True)
    ]
    for ours, theirs in zip(*(state.values() for state in states), strict=True):
        assert ours["step"] == theirs["step"] == 4
        assert ours["_route"] == theirs["_route"]


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("Muon", {}),
        ("NorMuon", {}),
        ("NorMuon", {"sharding_strategy": ShardingStrategy.NO_SHARD}),
        ("Lion", {}),
        ("Lion", {"use_orig_params": False}),
    ],
)
def test_fsdp1_resumes_exactly(world, name, how, tmp_path):
    world(3).run(check_fsdp1_resumes, name, how, tmp_path)


def check_a_ranks_own_int8_state(uses_orig_params):
    models = [fsdp1(Net(), use_orig_params=uses_orig_params) for _ in range(2)]
    first, second = (build("Lion", each.parameters(), state_dtype=torch.int8) for each in models)
    train(models[0], first, range(2))
    models[1].load_state_dict(models[0].state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for model, optimizer in zip(models, (first, second), strict=True):
        train(model, optimizer, range(2, 5))
    assert_equal(whole_weights(models[1]), whole_weights(models[0]))


@pytest.mark.parametrize("uses_orig_params", [False, True])
def test_each_of_fsdp1s_ranks_may_save_lions_int8_state(world, uses_orig_params):
    world(2).run(check_a_ranks_own_int8_state, uses_orig_params)


def check_monitor_is_refused():
    optimizer = rankone.Muon(fsdp1(Net()))
    with pytest.raises(ValueError, match="FSDP1 has flattened them"):
        rankone.Monitor(optimizer, health=True, theory=False)


def test_the_monitor_refuses_flattened_weights(world):
    world(2).run(check_monitor_is_refused)


def check_flat_parameters_are_refused():
    with pytest.raises(ValueError, match="Pass use_orig_params=True"):
        rankone.Muon(fsdp1(Net(), use_orig_params=False))


def test_fsdp1s_flat_parameters_are_refused(world):
    world(2).run(check_flat_parameters_are_refused)
