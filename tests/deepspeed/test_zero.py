"""Every optimizer under the real DeepSpeed, on Gloo."""

import copy
import functools
import gc
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from under_deepspeed import (
    Model,
    config_of,
    distance,
    in_groups,
    library,
    optimizer_of,
    start,
    tokens_of,
    train,
    train_alone,
    weights_of,
)

import rankone
from optim_cases import assert_equal, with_lion_k

every_stage = pytest.mark.parametrize("stage", [1, 2, 3])
every_size = pytest.mark.parametrize("size", [2, 3])
MUON = functools.partial(optimizer_of, "Muon")
NORMUON = functools.partial(optimizer_of, "NorMuon")
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def check_trains_and_resumes(name, stage, folder):
    make = functools.partial(optimizer_of, name)
    first, second = (start(make, config_of(stage)) for _ in range(2))
    train(first, range(2))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    unbroken = train(first, range(2, 4))
    assert_equal(train(second, range(2, 4)), unbroken)
    return distance(unbroken, train_alone(make, range(4)))


@with_lion_k
@every_stage
@every_size
def test_it_trains_as_one_process_and_resumes_exactly(world, size, stage, name, tmp_path):
    assert max(world(size).run(check_trains_and_resumes, name, stage, tmp_path)) <= 1e-4


def check_setting(stage, zero, more, how):
    engine = start(NORMUON, config_of(stage, zero, **more), **how)
    alone = train_alone(NORMUON, range(3), how.get("frozen", ()), more.get("gradient_clipping"))
    return distance(train(engine, range(3)), alone)


FROZEN = ("embed.weight", "qkv.weight", "up.bias")
SETTINGS = {
    "callable": ({}, {}, {"is_callable": True}),
    "clipping": ({}, {"gradient_clipping": 0.05}, {}),
    "accumulation": ({}, {"gradient_accumulation_steps": 2}, {}),
    "frozen": ({}, {}, {"frozen": FROZEN}),
    "offload": (OFFLOAD, {}, {}),
    "reordered": ({"round_robin_gradients": True, "sub_group_size": 50, **OFFLOAD}, {}, {}),
    "subgroups": ({"parameter_alignment": True, "sub_group_size": 50}, {}, {}),
}


@pytest.mark.parametrize("setting", SETTINGS)
@every_stage
@every_size
def test_deepspeeds_settings(world, size, stage, setting):
    assert max(world(size).run(check_setting, stage, *SETTINGS[setting])) <= 1e-4


@pytest.mark.parametrize("is_callable", [False, True])
@every_size
def test_a_model_that_zero_init_has_cut_gets_the_matrix_rule(world, size, is_callable):
    how = {"is_cut_from_the_start": True, "is_callable": is_callable, "frozen": FROZEN}
    assert max(world(size).run(check_setting, 3, {}, {}, how)) <= 1e-4


def check_half_precision(stage, more):
    """Given DeepSpeed's own gradients, the float32 masters move as one process's weights do."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    engine, twin = start(MUON, config_of(stage, **more)), Model()
    optimizer = MUON(in_groups(twin))
    for step in range(3):
        engine.backward(engine(tokens_of(step).chunk(dist.get_world_size())[dist.get_rank()]))
        for ours, theirs in zip(twin.parameters(), engine.module.parameters(), strict=True):
            ours.grad = safe_get_full_grad(theirs).float().clone()
        engine.step()
        optimizer.step()
    masters = [safe_get_full_fp32_param(param) for param in engine.module.parameters()]
    return distance(masters, [param.detach() for param in twin.parameters()])


BF16 = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    ("stage", "more"),
    [(1, BF16), (2, BF16), (3, BF16), (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}})],
)
def test_bfloat16(world, stage, more):
    assert max(world(3).run(check_half_precision, stage, more)) <= 1e-4


def check_stage_0():
    engine = start(MUON, config_of(0, **BF16), frozen=FROZEN[1:])
    train(engine, range(2))
    alone = MUON(in_groups(model := Model(FROZEN[1:])))
    pairs = zip(alone.routing(), (p for g in alone.param_groups for p in g["params"]), strict=True)
    trained = [entry for entry, param in pairs if param.requires_grad]
    assert list(engine.basic_optimizer.routing()) == trained
    assert model.embed.weight.requires_grad


def test_the_master_copies_of_stage_0_keep_their_weights_routes(world):
    world(2).run(check_stage_0)


def check_overflow(stage, precision):
    # torch computes in float16 on any CPU, but DeepSpeed asks for instructions that few have.
    library().get_accelerator().is_fp16_supported = lambda: True
    skipping, unbroken = (start(MUON, config_of(stage, **precision)) for _ in range(2))
    train(skipping, [0])
    train(skipping, [7], scale=math.inf if dist.get_rank() == 1 else 1.0)
    assert skipping.skipped_steps == 1
    assert_equal(train(skipping, [1, 2]), train(unbroken, range(3)))


@pytest.mark.parametrize(
    "precision",
    [
        {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 2}},
        {"bf16": {"enabled": True, "check_grad_overflow": True}},
    ],
)
@every_stage
def test_an_overflow_on_one_rank_leaves_no_trace(world, stage, precision):
    world(2).run(check_overflow, stage, precision)


def in_adamws_place(groups):
    groups[-1]["lr"] = 0.02  # It sets the peak that the matrices' rate follows.
    return rankone.MuonAdamW(groups, lr=0.005, ns_dtype=torch.float32)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (0, 1, 0.5, 0.2, 0.1)[step])


def check_schedule(stage, folder):
    first, second = (start(in_adamws_place, config_of(stage)) for _ in range(2))
    for engine in (first, second):
        engine.lr_scheduler = warm_up(engine.basic_optimizer)
    gc.freeze()
    rates = first.basic_optimizer.rates() if dist.get_rank() == 0 else {"muon": 0, "adamw": 0}
    gc.unfreeze()
    assert set(rates.values()) == {0}
    train(first, range(2))
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    alone = train_alone(in_adamws_place, range(4), schedule=warm_up)
    return distance(train(second, range(2, 4)), alone)


@every_stage
def test_a_schedule_from_zero_over_several_groups(world, stage, tmp_path):
    assert max(world(2).run(check_schedule, stage, tmp_path)) <= 1e-4


def state_entries(stage):
    engine = start(MUON, config_of(stage))
    train(engine, [0])
    state = engine.basic_optimizer.state.values()
    momenta = [entry.get("momentum_buffer", entry.get("exp_avg")) for entry in state if entry]
    return sum(each.untyped_storage().nbytes() // 4 for each in momenta)


@every_stage
def test_a_ranks_state_is_its_share(world, stage):
    entries = sum(param.numel() for param in Model().parameters())
    shares = world(3).run(state_entries, stage)
    assert sum(shares) == entries
    assert max(shares) <= entries / 3 + 10  # DeepSpeed pads a little


def lion_with_adamw_first(groups):
    return rankone.Lion([groups[2] | {"rule": "adamw"}, groups[0]], lr=0.01, weight_decay=0.1)


def check_lions_groups(stage):
    engine = start(lion_with_adamw_first, config_of(stage, {"sub_group_size": 50}))
    return distance(train(engine, range(3)), train_alone(lion_with_adamw_first, range(3)))


@every_stage
def test_lions_flat_slices_keep_their_groups_rules(world, stage):
    assert max(world(2).run(check_lions_groups, stage)) <= 1e-4


def layers():
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(8, 8, bias=False), nn.Tanh())]
    return [nn.Embedding(11, 8), *hidden, nn.Linear(8, 11, bias=False)]


def check_pipeline():
    loss, whole = nn.functional.cross_entropy, nn.Sequential(*layers())
    stage = library().pipe.PipelineModule(layers(), 2, loss_fn=loss, partition_method="uniform")
    config = config_of(1) | {"train_micro_batch_size_per_gpu": len(tokens_of(0))}
    engine, *_ = library().initialize(
        model=stage, optimizer=MUON(stage.parameters()), config=config
    )
    alone = MUON(whole)
    for tokens in map(tokens_of, range(3)):
        engine.train_batch(iter([(tokens, (tokens + 1) % 11)]))
        alone.zero_grad()
        loss(whole(tokens), (tokens + 1) % 11).backward()
        alone.step()
    own = dict(stage.named_parameters())
    assert len(own) == 3
    torch.testing.assert_close(own, {name: whole.get_parameter(name) for name in own})


def test_a_pipelines_stages_train_as_the_whole_model(world):
    world(2).run(check_pipeline)
    world(2).stop()  # DeepSpeed keeps the pipeline's groups for every later engine of a process.


class WithExperts(Model):
    def __init__(self, ways):
        super().__init__()
        from deepspeed.moe.layer import MoE

        torch.manual_seed(0)
        expert = nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 7))
        self.mixture = MoE(7, expert, 2, ep_size=ways, capacity_factor=2, use_rts=False)
        self.q_proj.register_forward_hook(lambda _, __, hidden: hidden + self.mixture(hidden)[0])


def train_with_experts(stage, ways):
    library()
    from deepspeed.moe.utils import configure_moe_param_groups

    model = WithExperts(ways)
    first, optimizer = weights_of(model), MUON(configure_moe_param_groups([*model.parameters()]))
    engine, *_ = library().initialize(model=model, optimizer=optimizer, config=config_of(stage))
    updates = [now - then for now, then in zip(train(engine, range(3)), first, strict=True)]
    return updates, {entry.name: entry.rule for entry in optimizer.routing()}


def check_experts(stage, ways):
    """At stage 0, each rank's optimizer steps whole weights, as one process does."""
    (ours, rules), (whole, _) = train_with_experts(stage, ways), train_with_experts(0, ways)
    assert rules["mixture.deepspeed_moe.experts.deepspeed_experts.0.2.weight"] == "muon"
    errors = [(one - other).norm() / other.norm() for one, other in zip(ours, whole, strict=True)]
    assert torch.stack(errors).max() <= 1e-4


@pytest.mark.large
@pytest.mark.parametrize(("stage", "ranks", "ways"), [(1, 2, 1), (2, 4, 2), (2, 2, 2)])
def test_experts_step_among_the_ranks_that_share_them(world, stage, ranks, ways):
    world(ranks).run(check_experts, stage, ways)
    world(ranks).stop()  # As after a pipeline.


def check_refusal(case, words):
    engine = start(MUON, config_of(2, {"elastic_checkpoint": case == "elastic"}))
    wrapper = engine.optimizer
    if case == "subclass":
        wrapper.__class__ = type("OtherZero", (type(wrapper),), {})
    elif case == "moved":
        engine.module.up.weight.data = engine.module.up.weight.data.clone()
    elif case == "foreign state":
        wrapper.state[wrapper.single_partition_of_fp32_groups[0]]["exp_avg"] = torch.zeros(3)
    before = copy.deepcopy(wrapper.single_partition_of_fp32_groups)
    with pytest.raises(ValueError, match=f"DeepSpeed {library().__version__}'s .*{words}"):
        train(engine, [0])
    assert_equal(wrapper.single_partition_of_fp32_groups, before)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("elastic", "elastic_checkpoint"),
        ("subclass", "OtherZero"),
        ("moved", "do not lie in one vector"),
        ("foreign state", "universal"),
    ],
)
def test_what_is_not_known_is_refused_by_name(world, case, words):
    world(2).run(check_refusal, case, words)


def check_monitor_is_refused():
    monitors = []

    def monitored(groups):
        monitors.append(rankone.Monitor(optimizer := MUON(groups), health=True))
        return optimizer

    with pytest.raises(ValueError, match="DeepSpeed or FSDP1 has flattened them"):
        train(start(monitored, config_of(2)), [0])


def test_a_monitor_from_before_the_flattening_refuses_to_go_on(world):
    world(2).run(check_monitor_is_refused)


def check_other_cut(folder):
    first = start(MUON, config_of(2))
    train(first, [0])
    first.save_checkpoint(folder)
    second = start(MUON, config_of(2, {"round_robin_gradients": True, **OFFLOAD}))
    with pytest.raises(ValueError, match="the ZeRO settings that it was saved with"):
        second.load_checkpoint(folder)


def test_a_checkpoint_that_was_cut_otherwise_is_refused(world, tmp_path):
    world(2).run(check_other_cut, tmp_path)
