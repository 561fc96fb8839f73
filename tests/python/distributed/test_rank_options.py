"""NorMuon, cautious decay, split attention, narrow state and roles under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import rankone
from optim_cases import assert_equal
from rank_cases import (
    assert_ranks_identical,
    assert_same_updates,
    check_matches_one_process,
    every_kind_of_weight,
    mesh_of,
    options_of,
    place,
    take_steps,
    whole,
)


@pytest.mark.parametrize("layout", ["ddp", "rows", "columns"])
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_normuon_with_cautious_decay_matches_one_process(world, layout, state_dtype):
    settings = {"cautious_decay": True, "state_dtype": state_dtype, "ns_dtype": torch.float32}
    weights = every_kind_of_weight("NorMuon")
    world(3).run(check_matches_one_process, "NorMuon", layout, weights, settings)


def start(layout, state_dtype):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(12, 3, 80)
    model = nn.Sequential(nn.Embedding(7, 12), layer, nn.Linear(12, 7))
    if layout == "fsdp":
        fully_shard(model, mesh=mesh_of(dist.get_world_size()))
    optimizer = rankone.NorMuon.from_adamw(
        model,
        lr=3e-3,
        adamw={"embedding": {"lr": 0.1}},
        cautious_decay=True,
        split_attention="heads",
        state_dtype=state_dtype,
        ns_dtype=torch.float32,
        **options_of(layout),
    )
    return model, optimizer


def weights_after(model, optimizer, steps):
    take_steps(optimizer, list(model.parameters()), steps)
    return [whole(param) for param in model.parameters()]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])
def test_all_options_together_train_and_resume(world, layout, state_dtype, tmp_path):
    world(2).run(check_together, layout, state_dtype, tmp_path)


def check_together(layout, state_dtype, folder):
    model, optimizer = start(layout, state_dtype)
    first = weights_after(model, optimizer, [])
    weights_after(model, optimizer, range(2))
    checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    twin, resumed = start(layout, state_dtype)
    twin.load_state_dict(model.state_dict())
    saved = get_optimizer_state_dict(twin, resumed)
    checkpoint.load(saved, checkpoint_id=folder)
    set_optimizer_state_dict(twin, resumed, saved)
    wide = start(layout, None)
    wide[0].load_state_dict(model.state_dict())
    wide[1].load_state_dict(optimizer.state_dict())

    last = weights_after(model, optimizer, [2])
    assert_equal(weights_after(twin, resumed, [2]), last)
    assert_ranks_identical(last)

    def updates(weights):
        return [now - then for now, then in zip(weights, first, strict=True)]

    assert_same_updates(updates(weights_after(*wide, [2])), updates(last))
    alone = weights_after(*start("alone", state_dtype), range(3))
    # On shards, int8's scales cover other runs of entries, so the roundings are not the same ones.
    is_rounded_alike = (layout, state_dtype) != ("fsdp", torch.int8)
    assert_same_updates(updates(last), updates(alone), 1e-3 if is_rounded_alike else 4 / 127)


def test_int8_on_shards_of_columns_is_refused_at_construction(world):
    world(2).run(check_columns)


def check_columns():
    with pytest.raises(ValueError, match=r"int8 needs.*w has the placement Shard\(1\)"):
        rankone.Muon([("w", place(torch.ones(4, 4), "columns"))], state_dtype=torch.int8)
