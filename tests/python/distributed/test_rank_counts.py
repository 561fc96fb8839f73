"""The bytes and the work of each rank, against the formulas of docs/distributed.md."""

import math

import pytest
import torch

from rank_cases import start

# Twelve of each, so that they divide among 2, 3 and 4 ranks.
SHAPES = [(24, 12), (12, 48), (12, 12)] * 12
ELEMENTS = sum(map(math.prod, SHAPES))


def counts_of(name, layout, weights, settings=None):
    return start(name, layout, weights, **settings or {}).step([0, 1]).optimizer.step_counts()


def check_bytes(ranks):
    return 8 * (ranks - 1)


def muon_flops(shape):
    n, m = sorted(shape)
    return n * n * min(15 * m + 5 * n, 6 * m + 14 * n)


@pytest.mark.parametrize(("ns_dtype", "width"), [(torch.float32, 4), (torch.bfloat16, 2)])
@pytest.mark.parametrize(
    ("ranks", "layout", "shards"),
    [
        (2, "ddp", 1),
        (3, "ddp", 1),
        (2, "rows", 2),
        (3, "rows", 3),
        (4, "hybrid", 2),
        (4, "grid", 4),
    ],
)
def test_muons_bytes_and_work(world, ranks, layout, shards, ns_dtype, width):
    sent = ELEMENTS * (4 * (shards - 1) + width * (ranks - 1)) // (ranks * shards)
    for counts in world(ranks).run(counts_of, "Muon", layout, SHAPES, {"ns_dtype": ns_dtype}):
        assert counts.bytes_sent == sent + check_bytes(ranks)
        assert counts.collectives == (2 if shards == 1 else 3)
        assert counts.matrices == len(SHAPES) // ranks
        assert counts.flops == sum(map(muon_flops, SHAPES)) / ranks


def test_the_rational_forms_work(world):
    work = sum(min(shape) ** 2 * (3 * max(shape) + min(shape)) for shape in SHAPES)
    for counts in world(2).run(counts_of, "Muon", "ddp", SHAPES, {"polar": "rational"}):
        assert counts.flops == work / 2


def test_the_checks_at_set_up_are_not_counted(world):
    world(2).run(check_set_up_counts)


def check_set_up_counts():
    run = start("Muon", "ddp", [(6, 5)])
    assert run.optimizer.step_counts() == (0, 0, 0, 0)
    last = run.step([0]).optimizer.step_counts()
    run.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3, 3))]})
    assert run.optimizer.step_counts() == last


def test_ranks_are_balanced_by_cost_and_not_by_count(world):
    shapes = [(8, 8)] * 8 + [(16, 16)]
    counts = world(2).run(counts_of, "Muon", "ddp", shapes)
    assert [each.matrices for each in counts] == [1, 8]
    assert counts[0].flops == counts[1].flops


@pytest.mark.parametrize("name", ["NormalizedSGD", "OAM"])
def test_all_norms_take_one_collective(world, name):
    weights = [(shape, {"rule": "adam"} if name == "OAM" else {}) for shape in SHAPES]
    for counts in world(3).run(counts_of, name, "rows", weights):
        assert counts == (4 * len(SHAPES) * 2 + check_bytes(3), 2, 0, 0)


EXPERTS = [((6, 8, 4), {"layout": "stack"})]


@pytest.mark.parametrize(
    ("ranks", "layout", "name", "weights", "settings", "matrices"),
    [
        (3, "rows", "Lion", SHAPES, {}, 0),
        (3, "rows", "Muon", [((9, 4), {"rule": "adamw"})], {}, 0),
        (3, "ddp", "Lion", SHAPES, {}, 0),
        (3, "ddp", "NormalizedSGD", SHAPES, {}, 0),
        (3, "rows", "Muon", EXPERTS, {}, 2),
        (3, "rows", "OAM", EXPERTS, {}, 2),
        (4, "hybrid", "ROBN", EXPERTS, {}, 3),
        (2, "rows", "SNSU", SHAPES, {}, len(SHAPES)),
        (3, "rows", "SNSU", SHAPES, {"blocks": 6}, 2 * len(SHAPES)),
        (4, "hybrid", "SNSU", SHAPES, {}, len(SHAPES)),
    ],
)
def test_steps_that_send_only_their_digest(world, ranks, layout, name, weights, settings, matrices):
    for counts in world(ranks).run(counts_of, name, layout, weights, settings):
        assert counts[:3] == (check_bytes(ranks), 1, matrices)


def test_snsu_moves_only_the_blocks_that_shards_cut(world):
    # Shards of 4 rows hold the first and last blocks of 3 whole, and cut the two between them.
    counts = world(3).run(counts_of, "SNSU", "rows", [(12, 10)], {"blocks": 4})
    assert sum(each.matrices for each in counts) == 4
    assert sum(each.bytes_sent - check_bytes(3) for each in counts) == 2 * 4 * (2 + 1) * 10
