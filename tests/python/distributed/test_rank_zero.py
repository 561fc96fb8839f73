"""torch's ZeroRedundancyOptimizer, which builds an optimizer for each rank's share."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import rankone
from optim_cases import Net, assert_same_weights, run


def test_groups_that_routing_would_split_are_refused_on_every_rank(world):
    world(2).run(check_refusal)


def check_refusal():
    with pytest.raises(ValueError, match="process_group="):
        ZeroRedundancyOptimizer(Net().parameters(), rankone.Muon, lr=0.02)
    dist.barrier()


def test_groups_that_stay_whole_train_and_resume(world):
    world(2).run(check_training)


def start(is_sharded):
    model = Net()
    groups = [
        {"params": [model.q_proj.weight, model.qkv.weight, model.up.weight]},
        {"params": [model.embed.weight, model.head.weight], "rule": "adamw", "lr": 3e-3},
        {"params": [model.up.bias]},  # empty on one rank
    ]
    if is_sharded:
        optimizer = ZeroRedundancyOptimizer(groups, rankone.Muon, lr=0.02)
        assert [group["rule"] for group in optimizer.param_groups] == ["muon", "adamw", "adamw"]
    else:
        optimizer = rankone.Muon(groups, lr=0.02)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        run(optimizer, model.parameters(), [step])
        scheduler.step()


def check_training():
    alone, shared, resumed = start(False), start(True), start(True)
    train(*alone, range(4))
    train(*shared, range(2))
    for rank in range(2):
        shared[1].consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy([each.state_dict() for each in shared])
    for each, state_dict in zip(resumed, saved, strict=True):
        each.load_state_dict(state_dict)
    train(*resumed, range(2, 4))
    assert_same_weights(resumed[0], alone[0])
