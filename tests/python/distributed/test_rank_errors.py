"""What one rank gets wrong, every rank raises, and they can all go on afterwards."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import rankone
from optim_cases import assert_equal, randn, weight
from rank_cases import error_of, mesh_of, start, take_steps, whole


def set_up_last_rank_apart(layout, weights, settings):
    if dist.get_rank() < dist.get_world_size() - 1:
        weights, settings = None, {}
    start("ROBN", layout, weights or [(6, 5)], **settings)


@pytest.mark.parametrize("layout", ["ddp", "rows"])
@pytest.mark.parametrize(
    ("weights", "settings", "words"),
    [
        (None, {"lr": 0.5}, "rank 0 has lr=0.01 in group 0, but rank 2 has lr=0.5 in group 0"),
        (None, {"seed": 2}, "rank 0 has seed=0 in group 0, but rank 2 has seed=2"),
        (None, {"dtype": torch.float64}, "rank 2 has w0 at position 0, torch.float64"),
        ([(6, 4)], {}, "rank 2 has w0 at position 0, torch.float32 of shape (6, 4)"),
        ([(6, 5), (6, 5)], {}, "rank 0 has nothing more, but rank 2 has w1"),
    ],
)
def test_ranks_that_disagree_at_set_up_all_raise(world, layout, weights, settings, words):
    messages = world(3).run(error_of, set_up_last_rank_apart, layout, weights, settings)
    assert len(set(messages)) == 1
    assert words in messages[0]


def set_up_with_one_rank_frozen():
    frozen = weight((4, 4)).requires_grad_(dist.get_rank() == 0)
    rankone.Muon([("mixer", frozen)], process_group=dist.group.WORLD)


def test_a_weight_that_only_some_ranks_freeze_is_refused_at_set_up(world):
    for message in world(2).run(error_of, set_up_with_one_rank_frozen):
        assert message.startswith("the ranks disagree: rank 0 has mixer")
        assert "on cpu, frozen" in message


def add_a_different_group():
    optimizer = start("Muon", "ddp", [(6, 5)]).optimizer
    try:
        optimizer.add_param_group({"params": [weight((4, 4))], "ns_steps": 1 + dist.get_rank()})
    finally:
        assert len(optimizer.param_groups) == 1


def test_a_group_that_is_added_later_is_checked_too(world):
    for message in world(2).run(error_of, add_a_different_group):
        assert "rank 0 has ns_steps=1 in group 1, but rank 1 has ns_steps=2" in message


def spoil_one_gradient(layout, is_sparse):
    run = start("Muon", layout, [(6, 5)] * 4).step([0])
    before = run.weights()
    if dist.get_rank() == 1:
        run.params[2].grad = run.params[2].grad.to_sparse() if is_sparse else None
    try:
        run.optimizer.step()
    finally:
        assert_equal(run.weights(), before)
        unbroken = start("Muon", "alone", [(6, 5)] * 4).step([0, 1])
        assert_equal(run.step([1]).weights(), unbroken.weights())


@pytest.mark.parametrize("layout", ["ddp", "rows"])
def test_a_gradient_that_one_rank_lacks_raises_on_all(world, layout):
    for message in world(3).run(error_of, spoil_one_gradient, layout, False):
        assert "rank 0 has a gradient for w2, but rank 1 has no gradient for w2" in message


def test_a_gradient_that_one_rank_refuses_raises_on_all(world):
    for message in world(3).run(error_of, spoil_one_gradient, "ddp", True):
        assert "w2 must be dense" in message


def step_with_an_edited_split():
    run = start("Muon", "rows", [((6, 5), {"split": (2, 4)})])
    run.optimizer.param_groups[0]["split"] = (6, 4)
    run.step()


def test_a_setting_that_is_spoiled_later_is_refused(world):
    for message in world(2).run(error_of, step_with_an_edited_split):
        assert "split [6, 4] adds up to 10" in message


def set_up_with_placement(shape, placement):
    value = randn(shape)
    if placement == "partial":
        placed = DTensor.from_local(value, mesh_of(2), [Partial()])
    elif placement == "strided":
        placed = DTensor.from_local(value, mesh_of(2), [_StridedShard(0, split_factor=2)])
    elif placement == "uneven":
        shard = value[:1] if dist.get_rank() == 0 else value[1:]
        placed = DTensor.from_local(
            shard, mesh_of(2), [Shard(0)], shape=value.shape, stride=value.stride()
        )
    else:
        placed = distribute_tensor(value, mesh_of(2), [Shard(placement)], src_data_rank=None)
    rankone.Muon([("mixer.weight", nn.Parameter(placed))])


@pytest.mark.parametrize(
    ("shape", "placement", "words"),
    [
        ((4, 4), "partial", "has the placement Partial"),
        ((4, 4), "strided", "has the placement _StridedShard"),
        ((4, 4, 2, 2), 2, "has the placement Shard(2)"),
        ((4, 4), "uneven", "must have shape [2, 4]"),
    ],
)
def test_an_unsupported_placement_is_refused_on_every_rank(world, shape, placement, words):
    for message in world(2).run(error_of, set_up_with_placement, shape, placement):
        assert "mixer" in message
        assert words in message


def test_an_elementwise_rule_takes_a_shard_of_any_dimension(world):
    world(2).run(check_inner_dimension)


def check_inner_dimension():
    value = randn((3, 4, 5, 2), dtype=torch.bfloat16)
    placed = distribute_tensor(value, mesh_of(2), [Shard(2)], src_data_rank=None)
    params = [nn.Parameter(value.clone()), nn.Parameter(placed)]
    for param in params:
        take_steps(rankone.Lion([param], lr=1e-3), [param], range(3))
    assert_equal(whole(params[1]), params[0])


def test_the_monitor_follows_copies_and_refuses_shards(world):
    world(2).run(check_monitor)


def check_monitor():
    runs = [start("Muon", layout, [(6, 5)] * 2) for layout in ("alone", "ddp")]
    monitors = [rankone.Monitor(run.optimizer) for run in runs]
    for run in runs:
        run.step()
    assert monitors[0].records == monitors[1].records != []
    with pytest.raises(ValueError, match="Monitor needs whole weights, but w0 is a DTensor"):
        rankone.Monitor(start("Muon", "rows", [(6, 5)]).optimizer)


def test_a_process_group_of_the_wrong_type_is_refused():
    with pytest.raises(TypeError, match=r"process_group must be a torch.* but got 'gloo'"):
        rankone.Muon([weight((4, 4))], process_group="gloo")


def test_a_copy_keeps_the_process_group_and_a_pickle_drops_it(world):
    world(2).run(check_copies)


def check_copies():
    run = start("ROBN", "ddp", [(6, 5)] * 2).step()
    copies = copy.deepcopy(run.optimizer), pickle.loads(pickle.dumps(run.optimizer))
    run.step([3])
    for optimizer, matrices in zip(copies, (1, 0), strict=True):
        params = [group["params"][0] for group in optimizer.param_groups]
        take_steps(optimizer, params, [3])
        assert_equal(params, run.params)
        assert optimizer.step_counts().matrices == matrices


def test_a_subgroup_shares_only_among_its_ranks(world):
    world(3).run(check_subgroup)


def check_subgroup():
    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        shared = start("Muon", "alone", [(6, 5)] * 2, process_group=group).step()
        assert_equal(shared.weights(), start("Muon", "alone", [(6, 5)] * 2).step().weights())
        assert shared.optimizer.step_counts().matrices == 1


def change_on_last_rank(name, layout, settings, change, earlier_steps):
    run = start(name, layout, [(12, 5)] * 2, **settings).step(range(earlier_steps))
    group, before = run.optimizer.param_groups[1], run.weights()
    kept = dict(group)
    if dist.get_rank() == 1:
        group.update(change)
    try:
        run.step([5])
    finally:
        assert_equal(run.weights(), before)
        group.update(kept)
        run.step([5])


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize(
    ("name", "layout", "settings", "change", "words"),
    [
        ("Muon", "ddp", {}, {"lr": 0.5}, "rank 0 has lr=0.01 in group 1, but rank 1 has lr=0.5"),
        ("Muon", "rows", {}, {"ns_steps": 2}, "rank 1 has ns_steps=2 in group 1"),
        ("SNSU", "rows", {"blocks": 3}, {"blocks": 2}, "rank 1 has blocks=2"),
        ("Muon", "ddp", {}, {"lr": math.nan}, "lr must be finite"),
        ("Muon", "rows", {}, {"lr": "high"}, "lr must be a number"),
    ],
)
def test_a_setting_that_changes_on_one_rank_raises_on_all(
    world, name, layout, settings, change, words, earlier_steps
):
    arguments = name, layout, settings, change, earlier_steps
    for message in world(2).run(error_of, change_on_last_rank, *arguments):
        assert words in message


@pytest.mark.parametrize("layout", ["ddp", "rows"])
@pytest.mark.parametrize(
    ("settings", "words"), [({"lr": math.nan}, "lr must be finite"), ({"rl": 1}, "argument 'rl'")]
)
def test_a_refusal_at_set_up_raises_on_all(world, layout, settings, words):
    for message in world(2).run(error_of, set_up_last_rank_apart, layout, None, settings):
        assert words in message


def test_the_monitors_health_figures_are_those_of_whole_weights(world):
    world(2).run(check_health)


def check_health():
    runs = [start("Muon", layout, [(7, 5), (1, 4)]) for layout in ("alone", "rows")]
    monitors = [rankone.Monitor(run.optimizer, health=True, theory=False) for run in runs]
    for run in runs:
        run.step()
    assert len(monitors[0].health) == 6
    for alone, shared in zip(*(monitor.health for monitor in monitors), strict=True):
        assert shared.pop("name") == alone.pop("name")
        assert shared == pytest.approx(alone, rel=1e-4)
