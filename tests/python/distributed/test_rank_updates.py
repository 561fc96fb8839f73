"""Given the same gradients, any ranks take the step that one process takes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import rankone
from optim_cases import assert_equal, every_optimizer, randn
from rank_cases import (
    assert_ranks_identical,
    assert_same_updates,
    check_matches_one_process,
    every_kind_of_weight,
    mesh_of,
    place,
    start,
    take_steps,
    whole,
)

LAYOUTS = [
    *((size, layout) for size in (2, 3) for layout in ("ddp", "rows", "columns")),
    (3, "copies"),
    (4, "hybrid"),
    (4, "grid"),
]
every_layout = pytest.mark.parametrize(("size", "layout"), LAYOUTS)
three_ranks = pytest.mark.parametrize("layout", ["ddp", "rows"])


@every_optimizer
@every_layout
def test_updates_match_one_process(world, size, layout, name, fused):
    weights = every_kind_of_weight(name)
    world(size).run(check_matches_one_process, name, layout, weights, {"fused": fused})


@pytest.mark.parametrize("name", ["Lion", "Muon", "ROBN"])
@pytest.mark.parametrize(("size", "layout"), [(2, "ddp"), (3, "rows"), (3, "columns"), (4, "grid")])
def test_stochastic_rounding_is_keyed_on_the_place_in_the_whole(world, size, layout, name, fused):
    settings = {"fused": fused, "dtype": torch.bfloat16, "seed": 5}
    weights = every_kind_of_weight(name)
    world(size).run(check_matches_one_process, name, layout, weights, settings, None, 0)


@pytest.mark.parametrize("name", ["ROBN", "Lion"])
def test_ranks_with_no_process_group_stay_identical(world, name):
    world(2).run(check_independent_ranks, name)


def check_independent_ranks(name):
    torch.manual_seed(dist.get_rank())
    run = start(name, "alone", every_kind_of_weight(name), torch.bfloat16).step()
    assert_ranks_identical(run.weights())
    assert run.optimizer.step_counts() == (0, 0, 0, 0)


class WeightedSigns(rankone.potentials.Potential):
    """A user's potential, whose direction depends on the whole matrix."""

    def subgradient(self, m):
        return m.sign() * m.abs().mean(0) / m.abs().mean()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LionK", {"potential": rankone.potentials.RotatedL1(seed=1)}),
        ("LionK", {"potential": WeightedSigns()}),
        ("Muon", {"dtype": torch.float64}),
        ("Muon", {"dtype": torch.float16, "ns_dtype": torch.bfloat16}),
        ("Muon", {"polar": "rational"}),
        ("NorMuon", {"polar": "rational", "fused": False}),
        ("SNSU", {"polar": "auto", "ns_dtype": None}),
        ("SNSU", {"blocks": 3}),
        ("ROBN", {"basis": "gaussian"}),
        ("ROBN", {"basis": "haar", "seed": 3}),
        ("OAM", {"warmup_steps": 5, "attention_momentum": 0.9, "max_grad_norm": 8.0}),
        ("OAM", {"max_grad_norm": None}),
        ("Muon", {"capturable": True}),
    ],
)
@three_ranks
def test_other_settings_match_one_process(world, layout, name, settings):
    world(3).run(check_matches_one_process, name, layout, every_kind_of_weight(name), settings)


@pytest.mark.parametrize("name", ["NormalizedSGD", "OAM", "Muon"])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e-10), (torch.float32, 1e30), (torch.float64, 1e200)]
)
def test_norms_over_shards_neither_overflow_nor_vanish(world, name, dtype, scale, fused):
    settings = {"fused": fused, "dtype": dtype}
    world(3).run(check_matches_one_process, name, "rows", [(7, 6)], settings, {"scale": scale})


@pytest.mark.parametrize("name", ["NormalizedSGD", "OAM"])
def test_a_norm_over_shards_may_pass_float32s_range(world, name, fused):
    arguments = (name, "rows", [(300, 200)], {"fused": fused}, {"scale": 5e37})
    world(3).run(check_matches_one_process, *arguments)


@every_optimizer
def test_zeros_only_decay_and_a_nan_stays_in_its_matrix(world, name, fused):
    world(3).run(check_zeros_and_nan, name, fused)


def check_zeros_and_nan(name, fused):
    weights = [((6, 5), {"weight_decay": 0.5})] * 3
    runs = [start(name, layout, weights, fused=fused) for layout in ("alone", "rows")]
    grads = [torch.zeros(6, 5), randn((6, 5)), randn((6, 5))]
    grads[1][5, 0] = torch.nan
    for run, layout in zip(runs, ("alone", "rows"), strict=True):
        for param, grad in zip(run.params, grads, strict=True):
            param.grad = place(grad, layout).detach()
        run.optimizer.step()
    alone, shared = (run.updates() for run in runs)
    assert_same_updates(shared[::2], alone[::2])
    assert_equal(shared[1].isnan(), alone[1].isnan())


@every_optimizer
@three_ranks
@pytest.mark.parametrize(
    ("shapes", "skip"),
    [([(6, 5)] * 4, ()), ([(6, 5)], ()), ([(6, 5)] * 4, (1,)), ([(4, 6)], ())],
    ids=["4 matrices", "1 matrix", "a gradient is None", "shards of 2, 2 and 0 rows"],
)
def test_work_that_does_not_divide_by_three(world, layout, name, shapes, skip):
    world(3).run(check_matches_one_process, name, layout, shapes, None, {"skip": skip})


@three_ranks
def test_buckets_follow_one_another(world, layout):
    counts = world(3).run(check_many_buckets, layout)
    assert min(counts) >= 4


def check_many_buckets(layout):
    shapes = [(9, 150_000)] * 7 + [(150_000, 6), (5, 5)]
    alone, shared = (start("Muon", each, shapes, ns_steps=1) for each in ("alone", layout))
    assert_equal(shared.step([0]).weights(), alone.step([0]).weights())
    return shared.optimizer.step_counts().collectives


def test_channels_last_and_mixed_dtypes_under_ddp(world):
    world(2).run(check_strides_and_dtypes)


def check_strides_and_dtypes():
    results = []
    for group in (None, dist.group.WORLD):
        params = [
            nn.Parameter(randn((6, 4, 3, 3)).to(memory_format=torch.channels_last)),
            nn.Parameter(randn((8, 6)).T),
            *(nn.Parameter(randn((6, 8), 1, dtype)) for dtype in (torch.bfloat16, torch.float64)),
        ]
        take_steps(rankone.Muon(params, lr=0.1, process_group=group), params, range(2))
        assert params[0].is_contiguous(memory_format=torch.channels_last)
        results.append(params)
    assert_equal(*results)


def test_parameters_on_different_meshes_share_one_optimizer(world):
    world(4).run(check_several_meshes)


def check_several_meshes():
    mesh = mesh_of(2, 1, 2)
    layouts = [
        (mesh["inner"], [Shard(0)]),
        (mesh["outer"], [Shard(1)]),
        (mesh["middle", "inner"], [Replicate(), Shard(0)]),
        (mesh, [Shard(0), Replicate(), Shard(0)]),
        (mesh_of(4), [Shard(0)]),
    ]
    values = [randn((9, 6), seed) for seed in range(len(layouts) + 1)]
    alone = [nn.Parameter(value.clone()) for value in values]
    shared = [
        nn.Parameter(distribute_tensor(value.clone(), *layout, src_data_rank=None))
        for value, layout in zip(values, layouts, strict=False)
    ] + [nn.Parameter(values[-1])]
    take_steps(rankone.ROBN(alone), alone, range(2))
    take_steps(rankone.ROBN(shared, process_group=dist.group.WORLD), shared, range(2))
    assert_equal([whole(param) for param in shared], alone)


def test_a_gradient_that_is_a_partial_sum_is_summed(world):
    world(2).run(check_partial_gradient)


def check_partial_gradient():
    alone, shared = (start("Muon", layout, [(6, 5)]) for layout in ("alone", "copies"))
    terms = [randn((6, 5), rank) for rank in range(2)]
    alone.params[0].grad = terms[0] + terms[1]
    grad = torch.distributed.tensor.DTensor.from_local(
        terms[dist.get_rank()], mesh_of(2), [Partial()]
    )
    shared.params[0].grad = grad
    for run in (alone, shared):
        run.optimizer.step()
    assert_equal(shared.weights(), alone.weights())
    assert_equal(grad.to_local(), randn((6, 5), dist.get_rank()))


@three_ranks
def test_an_overflow_under_a_grad_scaler_changes_nothing(world, layout):
    world(3).run(check_overflow, layout)


def check_overflow(layout):
    runs = {each: start("OAM", each, [(6, 5)] * 2, fused=True) for each in ("alone", layout)}
    for each, run in runs.items():
        scaler = torch.GradScaler("cpu", init_scale=4.0)
        scaler.scale(torch.ones(()))
        for step in range(3):
            for seed, param in enumerate(run.params):
                grad = randn(param.shape, 10 * step + seed)
                grad[0, 0] = torch.inf if step == 1 else 1
                param.grad = place(grad, each).detach()
            scaler.step(run.optimizer)
            scaler.update()
        assert [int(state["step"]) for state in run.optimizer.state.values()] == [2, 2]
    assert_same_updates(runs[layout].updates(), runs["alone"].updates())
