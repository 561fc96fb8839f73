"""Cases in which some ranks could be left waiting for others."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import rankone
from optim_cases import assert_equal, randn, weight
from rank_cases import assert_ranks_identical, error_of, mesh_of, start


def lack_a_gradient_without_a_cpu_backend(device):
    # To the optimizer, this group is as NCCL alone is.
    group = dist.new_group(backend="cuda:gloo")
    alone = start("Muon", "alone", [(6, 5)] * 4, device=device).step([0])
    run = start("Muon", "alone", [(6, 5)] * 4, device=device, process_group=group).step([0])
    assert_equal(run.weights(), alone.weights())
    run.step([1], skip=[2] if dist.get_rank() == 1 else [])


def test_a_group_without_a_cpu_backend_gets_one_on_the_side(world, device):
    if device.type not in ("cpu", "cuda"):
        pytest.skip("only a CPU backend carries this device's tensors")
    for message in world(2).run(error_of, lack_a_gradient_without_a_cpu_backend, device):
        assert "rank 0 has a gradient for w2, but rank 1 has no gradient for w2" in message


def start_to_communicate_alone(name, weights, change):
    run = start(name, "rows", weights).step([0])
    assert run.optimizer.step_counts().collectives == 1
    if dist.get_rank() == 1:
        run.optimizer.param_groups[0].update(change)
    run.step([1])


@pytest.mark.parametrize(
    ("name", "weights", "change"),
    [
        ("SNSU", [(12, 5)], {"blocks": 1}),
        ("Muon", [((6, 8, 4), {"layout": "stack"})], {"layout": "flatten"}),
    ],
)
def test_one_rank_that_starts_to_communicate_makes_all_raise(world, name, weights, change):
    for message in world(2).run(error_of, start_to_communicate_alone, name, weights, change):
        assert "the ranks disagree" in message


def check_gradients_may_differ_where_nothing_is_sent():
    run = start("Lion", "rows", [(6, 5)] * 2)
    before = run.params[0].to_local().clone()
    run.step([0], skip=[0] if dist.get_rank() == 1 else [])
    assert torch.equal(run.params[0].to_local(), before) == (dist.get_rank() == 1)


def test_ranks_may_differ_in_their_gradients_where_nothing_is_sent(world):
    world(2).run(check_gradients_may_differ_where_nothing_is_sent)


class FailsOnTallMatrices(rankone.potentials.Potential):
    def subgradient(self, m):
        if m.shape[-2] > m.shape[-1]:
            raise ValueError("too tall")
        return m.sign()


def step_a_failing_potential(layout, weights):
    run = start("LionK", layout, weights, potential=FailsOnTallMatrices())
    try:
        run.step([0])
    finally:
        assert_ranks_identical(run.weights())
        assert all(each.isfinite().all() for each in run.weights())


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("ddp", [(6, 5), (5, 6), (4, 6)]),
        ("rows", [(6, 5), (5, 6), (4, 6)]),
        ("rows", [((1, 6, 5), {"layout": "stack"}), (5, 6)]),  # which the first rank holds whole
    ],
)
def test_a_potential_that_raises_on_its_owner_raises_on_all(world, layout, weights):
    for message in world(3).run(error_of, step_a_failing_potential, layout, weights):
        assert "too tall" in message


def step_experts(differing):
    rank = dist.get_rank()
    shared, expert = weight((6, 5)), weight((6, 5), rank if differing == "weights" else 0)
    named = [("mixer.weight", shared), ("expert.weight", expert)]
    optimizer = rankone.Muon([{"params": named, "rule": "muon"}], process_group=dist.group.WORLD)
    shared.grad = randn((6, 5)) * (1 + 1e-3 * rank)  # as rounding may leave it
    expert.grad = randn((6, 5), rank if differing == "gradients" else 0)
    try:
        optimizer.step()
    finally:
        assert_equal(shared, weight((6, 5)))
        assert not optimizer.state


@pytest.mark.parametrize(
    ("differing", "words"), [("weights", ""), ("gradients", "the gradient of ")]
)
def test_plain_tensors_that_differ_by_rank_are_refused(world, differing, words):
    for message in world(3).run(error_of, step_experts, differing):
        assert message.startswith(f"{words}expert.weight differs between rank 0 and rank 1")


def check_stages(optimizers_of_stages):
    stage = (mesh_of(2, 1, 2)["middle", "inner"], [Replicate(), Shard(0)])
    alone = start("Muon", "alone", [(6, 5)]).step()
    for _ in range(optimizers_of_stages[dist.get_rank() // 2]):
        assert_equal(start("Muon", stage, [(6, 5)]).step().weights(), alone.weights())
    # This hangs if torch has counted more process groups on one stage than on the other.
    dist.barrier(dist.new_group())


@pytest.mark.parametrize("optimizers_of_stages", [(0, 1), (1, 2)])
def test_a_pipeline_stage_needs_nothing_of_the_others(world, optimizers_of_stages):
    world(4).stop()  # so that no stage has its group already
    world(4).run(check_stages, optimizers_of_stages)


def test_a_stages_group_is_not_split_from_the_worlds(fake_world, monkeypatch):
    """With a `device_id`, torch splits NCCL's communicator, which is a collective of all ranks."""
    fake_world(8)
    stage = mesh_of(2, 2, 2)["middle", "inner"]
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    asked = []
    monkeypatch.setattr(dist.distributed_c10d, "_get_split_source", lambda *args: asked.append(1))
    start("Muon", (stage, [Replicate(), Shard(0)]), [(6, 5)]).step([0])
    assert not asked
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)
    dist.new_group([0, 1])
    assert asked
