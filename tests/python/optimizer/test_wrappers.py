"""What wrappers and trainers do to an optimizer's groups, and what interrupts a step."""

import _thread
import copy
import math
import signal

import pytest
import torch
from torch import nn

import rankone
from optim_cases import (
    Net,
    assert_equal,
    assert_same_state_dict,
    assert_same_weights,
    assert_steps_as,
    build,
    build_on_own_rule,
    clones,
    every_optimizer,
    route_of,
    routing_optimizers,
    rules,
    run,
    set_grads,
    weight,
)


class Rebuilding(torch.optim.Optimizer):
    """Fills its arguments into the groups and builds the real optimizer on those, as SAM does."""

    def __init__(self, params, base, **settings):
        super().__init__(params, {"rho": 0.05, **settings})
        self.base = base(self.param_groups, **settings)
        self.param_groups = self.base.param_groups
        self.base.defaults.update(rho=0.05)


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (rankone.Muon, {"lr": 0.02, "weight_decay": 0.05, "eps": 1e-12}),
        (rankone.ROBN, {"lr": 0.02, "adamw": {"lr": 3e-4, "weight_decay": 0.01}}),
        (rankone.OAM, {"lr": 2e-3, "warmup_steps": 0}),
        (rankone.Muon.from_adamw, {"lr": 3e-3, "weight_decay": 0.1}),
    ],
)
def test_a_wrapper_that_rebuilds_the_groups_changes_no_update(base, settings):
    model, twin = Net(), Net()
    wrapper = Rebuilding(model.named_parameters(), base, **settings)
    run(wrapper.base, model.parameters(), 2)
    run(base(twin, **settings), twin.parameters(), 2)
    assert_same_weights(model, twin)
    wrapper.base.add_param_group({"params": Net()})
    assert {group["rho"] for group in wrapper.param_groups} == {0.05}


@pytest.mark.parametrize(
    ("group", "adamw", "rate", "decay"),
    [
        ({"lr": 0.02, "weight_decay": 0.1}, None, 1e-3, 0.1),
        ({"lr": 0.02, "weight_decay": 0.1}, {"lr": 3e-4, "weight_decay": 0.3}, 3e-4, 0.3),
        ({"lr": 0.005, "weight_decay": 0.2}, {"lr": 3e-4, "weight_decay": 0.3}, 7.5e-5, 0.2),
        ({"lr": 0.02, "rule": "adamw"}, None, 0.02, 0.1),
        ({"lr": 0.02, "rule": "adamw"}, {"lr": 3e-4}, 0.02, 0.1),
        ({"lr": 0.5, "weight_decay": 0.2}, {"embedding": {"lr": 0.3, "weight_decay": 0}}, 0.3, 0),
    ],
)
def test_adamws_rate_and_decay_in_a_group_with_its_own(group, adamw, rate, decay):
    model = Net(torch.float64)
    optimizer = rankone.Muon([{"params": model, **group}], lr=0.02, adamw=adamw)
    assert_steps_as(optimizer, model.embed.weight, torch.optim.AdamW, lr=rate, weight_decay=decay)


def test_sam_trains_with_adamw_at_its_own_rate():
    library = pytest.importorskip("pytorch_optimizer")
    model = Net()
    sam = library.SAM(model.named_parameters(), rankone.Muon, lr=0.02)
    assert sam.base_optimizer.rates() == pytest.approx({"muon": 0.02, "adamw": 1e-3})
    first = model.loss().item()
    for _ in range(80):
        for half in (sam.first_step, sam.second_step):
            model.loss().backward()
            half(zero_grad=True)
    assert model.loss().item() < 0.8 * first


def flatten(group):
    flat = nn.Parameter(torch.cat([param.detach().flatten() for param in group["params"]]))
    flat.grad, group["params"] = torch.ones_like(flat), [flat]
    return flat


@routing_optimizers
@pytest.mark.parametrize("in_place", [False, True])
def test_flattened_matrices_are_refused(name, in_place):
    model = Net()
    optimizer = build(name, model)
    if in_place:
        model.up.weight.data = model.up.weight.data.flatten()
    else:
        flatten(optimizer.param_groups[0])
    set_grads(model.parameters(), 0)
    before = clones(model.parameters())
    with pytest.raises(ValueError, match=r"flat vector, in a way that rankone does not know"):
        optimizer.step()
    assert_equal(list(model.parameters()), before)
    assert not optimizer.state


def test_an_entrywise_rule_takes_a_flat_vector():
    optimizer = rankone.Lion(Net(), lr=0.5)
    flat = flatten(optimizer.param_groups[0])
    before = flat.detach().clone()
    optimizer.step()
    assert_equal(flat.detach(), before - 0.5)


@pytest.mark.parametrize(("name", "other"), [("Muon", "body/adamw"), ("OAM", "body/adam")])
def test_the_rates_of_a_named_group_have_distinct_names(name, other):
    optimizer = build(name, [{"params": Net(), "name": "body"}])
    assert [group["name"] for group in optimizer.param_groups] == ["body"]
    assert list(optimizer.rates()) == ["body", other]


@pytest.mark.filterwarnings("ignore")
def test_lightning_ramps_a_whole_backbone_and_logs_each_group(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch import callbacks, loggers

    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.top = nn.Linear(4, 4), nn.Linear(4, 4)

        def training_step(self, batch):
            self.log_dict({f"lr/{k}": v for k, v in self.optimizers().optimizer.rates().items()})
            return self.top(self.backbone(batch)).square().mean()

        def configure_optimizers(self):
            optimizer = rankone.Muon([{"params": self.top, "name": "top"}], lr=0.08)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def fit(epochs, checkpoint=None):
        ramp = callbacks.BackboneFinetuning(1, lambda _: 2, backbone_initial_lr=1e-3)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=[ramp, callbacks.LearningRateMonitor()],
            logger=loggers.CSVLogger(tmp_path),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Tuned(), torch.utils.data.DataLoader(torch.ones(1, 4)), ckpt_path=checkpoint)
        return trainer

    checkpoint = fit(3).checkpoint_callback.best_model_path
    logged = fit(5, checkpoint).callback_metrics
    assert [float(logged[key]) for key in ("lr/muon", "lr/adamw")] == pytest.approx([8e-3, 1e-4])
    # As the last layer of the whole model, all of `top` gets AdamW.
    assert float(logged["lr/top"]) == pytest.approx(1e-3 * 0.9**4)


@pytest.mark.parametrize("rule", ["muon", "adamw"])
def test_a_group_with_a_rule_is_the_same_whether_empty_or_not(rule):
    def groups(params):
        given = [{"params": params, "rule": rule, "weight_decay": 0.1}, {"params": weight((2, 2))}]
        return [group | {"params": None} for group in rankone.Muon(given).param_groups]

    assert groups([]) == groups([weight((3, 3)), weight((3,))])


def test_another_optimizers_keys_are_kept_and_ignored():
    foreign = {"warmup_steps": 100, "max_grad_norm": 1e-6, "blocks": [0, 1], "matrix_lr": 5}
    model, twin = Net(), Net()
    optimizer = build("Muon", [{"params": model, **foreign}])
    optimizer.load_state_dict(optimizer.state_dict())
    run(optimizer, model.parameters(), 2)
    run(build("Muon", twin), twin.parameters(), 2)
    assert_same_weights(model, twin)
    assert all(foreign.items() <= group.items() for group in optimizer.param_groups)


@pytest.mark.filterwarnings("ignore:.*bare matrices")
def test_timm_builds_muon_for_a_vit():
    timm = pytest.importorskip("timm")
    from timm.optim import OptimInfo, create_optimizer_v2
    from timm.optim._optim_factory import default_registry

    default_registry.register(
        OptimInfo("rankonemuon", rankone.Muon, has_eps=False, has_momentum=True)
    )
    shape = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
    model = timm.models.VisionTransformer(**shape, num_classes=3)
    settings = {"lr": 0.02, "weight_decay": 0.05, "momentum": 0.95}
    expected = rules(rankone.Muon(model))
    for how in (
        {"param_group_fn": lambda module: module},
        {"fallback_list": ["head.*"], "fallback_no_weight_decay": True},
        {"fallback_list": ["head.*"], "fallback_no_weight_decay": True, "layer_decay": 0.8},
    ):
        optimizer = create_optimizer_v2(model, "rankonemuon", **settings, **how)
        found = {name: route_of(optimizer, p).rule for name, p in model.named_parameters()}
        assert found == expected
        assert optimizer.rates() == pytest.approx({"muon": 0.02, "adamw": 1e-3})
        run(optimizer, model.parameters(), 1)


def test_one_optimizer_a_weight_draws_distinct_bases_from_distinct_seeds():
    def updates(seeds):
        params = [weight((8, 4)) for _ in seeds]
        for seed, param in zip(seeds, params, strict=True):
            optimizer = rankone.ROBN([param], lr=0.1, seed=seed)
            param.register_post_accumulate_grad_hook(lambda _, step=optimizer.step: step())
        sum(param.sin().sum() for param in params).backward()
        return params

    assert torch.equal(*updates([0, 0]))
    assert not torch.allclose(*updates([0, 1]))


def test_a_duplicate_in_one_group_warns_and_steps_once():
    param, twin = weight((4, 4)), weight((4, 4))
    with pytest.warns(UserWarning, match="duplicate parameters"):
        run(rankone.Muon(iter([param, param])), [param], 1)
    run(rankone.Muon([twin]), [twin], 1)
    assert_equal(param, twin)


def test_a_checkpoints_names_replace_the_present_ones_if_it_has_any():
    optimizer = rankone.Muon([("new", weight((4, 4)))])
    optimizer.load_state_dict(rankone.Muon([weight((4, 4))]).state_dict())
    assert optimizer.param_groups[0]["param_names"] == ["new"]
    optimizer.load_state_dict(rankone.Muon([("old", weight((4, 4)))]).state_dict())
    assert optimizer.param_groups[0]["param_names"] == ["old"]


def test_adding_a_group_reads_no_earlier_one():
    optimizer = rankone.Muon([weight((2, 2))])
    optimizer.param_groups[0]["lr"] = math.nan
    optimizer.add_param_group({"params": [weight((2, 2))]})
    assert len(optimizer.param_groups) == 2


class Opaque(torch.Tensor):
    """Like torchao's weights: no storage, and few operators."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls._make_wrapper_subclass(cls, args[0].shape)
        raise NotImplementedError(func)


FROZEN = {
    "float8": lambda: torch.zeros(4, 4, dtype=torch.float8_e4m3fn),
    "subclass": lambda: Opaque._make_wrapper_subclass(Opaque, (4, 4)),
    "expanded": lambda: torch.zeros(4).expand(4, 4),
    "inference": torch.inference_mode()(lambda: torch.zeros(4, 4)),
}


@every_optimizer
@pytest.mark.parametrize("kind", FROZEN)
def test_an_odd_frozen_weight_is_left_alone_until_it_has_a_gradient(name, kind):
    odd, plain = nn.Parameter(FROZEN[kind](), requires_grad=False), weight((4, 4))
    optimizer = build_on_own_rule(name, [("odd", odd), ("plain", plain)])
    run(optimizer, [plain], 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert list(map(id, optimizer.state)) == [id(plain)]
    odd.grad = torch.ones(4, 4).to(odd.dtype)
    with pytest.raises((TypeError, ValueError), match="odd"):
        optimizer.step()


def test_ctrl_c_in_the_first_step_leaves_weights_and_state_together(monkeypatch, request):
    # A shell starts its background jobs with Ctrl-C ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    class Interrupted(rankone._optimizer.engine._C.Groups):
        def step(self, *arguments):
            super().step(*arguments)
            _thread.interrupt_main()  # Python raises it as soon as the engine has returned.

    model, twin = Net(), Net()
    optimizer, unbroken = build("Muon", model), build("Muon", twin)
    monkeypatch.setattr(rankone._optimizer.engine._C, "Groups", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(optimizer, model.parameters(), 1)
    monkeypatch.undo()
    run(unbroken, twin.parameters(), 1)
    assert_same_weights(model, twin)
    assert_same_state_dict(optimizer.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("step", [2**63 - 1, torch.tensor(2**63 - 1), 2**70, math.nan, 1e30])
def test_a_step_count_that_would_overflow_is_refused(step):
    model = Net()
    optimizer = build("Muon", model)
    run(optimizer, model.parameters(), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][7]["step"] = step
    with pytest.raises(ValueError, match=r"step of head\.weight must be a count"):
        optimizer.load_state_dict(saved)


def test_a_grad_scaler_may_step_when_there_is_no_gradient():
    optimizer, scaler = rankone.Muon(Net(), fused=True), torch.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert not optimizer.state
