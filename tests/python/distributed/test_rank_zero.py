"""torch's ZeroRedundancyOptimizer, which builds an optimizer for each rank's share."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import rankone
from optim_cases import OWN_RULE, Net, assert_same_weights, run


def two_layers():
    """On 4 ranks, some get no matrix and one gets nothing."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 9, bias=False), nn.Linear(9, 9, bias=False), nn.Linear(9, 2, bias=False)
    )


def by_layer(model):
    """Each rank lacks some of these groups, and the last sets the peak that the others follow."""
    params = list(model.parameters())
    return [{"params": [param], "lr": 0.002 * (at + 1)} for at, param in enumerate(params)]


GIVEN = {"bare": nn.Module.parameters, "by layer": by_layer}
CONSTRUCTORS = [getattr(rankone, name) for name in [*OWN_RULE, "MuonAdamW", "ROBNAdamW"]]


@pytest.mark.parametrize("constructor", CONSTRUCTORS)
@pytest.mark.parametrize("given", GIVEN)
@pytest.mark.parametrize(("size", "make"), [(2, Net), (3, Net), (4, two_layers)])
def test_a_model_trains_and_resumes_as_in_one_process(world, size, make, given, constructor):
    world(size).run(check_model, make, given, constructor)


def check_model(make, given, constructor):
    model, twin = make(), make()
    first = ZeroRedundancyOptimizer(GIVEN[given](model), constructor, lr=0.02)
    run(first, model.parameters(), 2)
    second = ZeroRedundancyOptimizer(GIVEN[given](model), constructor, lr=0.02)
    second.load_state_dict(consolidated(first))
    run(second, model.parameters(), range(2, 4))
    run(constructor(GIVEN[given](twin), lr=0.02), twin.parameters(), 4)
    assert_same_weights(model, twin)


def consolidated(optimizer):
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(optimizer.state_dict())
    return saved


def test_a_group_that_is_added_later_and_narrow_state(world):
    world(3).run(check_added_group)


def check_added_group():
    models = Net(), Net()
    dealt = functools.partial(ZeroRedundancyOptimizer, optimizer_class=rankone.ROBN)
    for model, make in zip(models, (dealt, rankone.ROBN), strict=True):
        params = list(model.parameters())
        optimizer = make(params[:2], lr=0.02, state_dtype=torch.int8)
        optimizer.add_param_group({"params": params[2:]})
        run(optimizer, params, 2)
        if make is dealt:
            optimizer.load_state_dict(consolidated(optimizer))
        run(optimizer, params, range(2, 4))
    assert_same_weights(*models)


def test_groups_train_and_resume(world):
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
        assert [group.get("rule") for group in optimizer.param_groups] == [None, "adamw", None]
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
