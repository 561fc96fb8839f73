"""Which rule and settings a parameter gets, from torch's own layers, names and bare tensors."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import rankone
from optim_cases import (
    OWN_RULE,
    Net,
    assert_equal,
    assert_same_weights,
    assert_steps_as,
    build,
    route_of,
    routing_optimizers,
    rules,
    run,
    unowned,
    weight,
)
from rankone._binary import _C

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROLES = {
    "embedding": """model.embed_tokens.weight transformer.wpe.weight shared.weight cls_token
        pos_embed tok_embeddings.weight blocks.0.attn.rel_pos_h wte.lora_embedding_A.default""",
    "head": """lm_head.weight _orig_mod.module.fc.weight head.fc.weight classifier.1.weight
        output.weight embed_out.weight cls.predictions.decoder.weight
        score.modules_to_save.default.weight lm_head.lora_B.default.weight""",
    "norm_or_bias": """0.bias q_norm.weight ln_f.weight LayerNorm.weight attn.in_proj_bias gamma_1
        experts.gate_up_proj_bias relative_position_bias_table fc1.weight_g
        0.parametrizations.weight.original0""",
    "query": """q_proj.weight self.query.weight SelfAttention.q.weight attn.to_q.weight wq.weight
        attn.q_proj_weight heads.0.W_query.weight q_proj.lora_A.default.weight""",
    "key": "k_proj.base_layer.weight key.parametrizations.weight.original k_lin.weight",
    "query_key_value": "attn.qkv.weight c_attn.weight in_proj_weight Wqkv.weight qkv_proj.weight",
    "experts": "mlp.experts.gate_up_proj layers.3.experts.w1.weight",
    "other": """weight 0.weight fc1.weight blocks.0.fc.weight mlp.fc.weight decoder.0.weight
        attention.output.dense.weight patch_embed.proj.weight embed_proj.weight v_proj.weight
        mixer.in_proj.weight experts.3.w1.weight query_key_value.weight norm1.linear.weight
        c_attn.lora_A.default.weight multi_head.out.weight .""",
}


@pytest.mark.parametrize("role", ROLES)
def test_the_usual_names(role):
    names = ROLES[role].split()
    assert {name: _C.role_of_name(name) for name in names} == dict.fromkeys(names, role)


def matrices(model):
    return {name for name, rule in rules(rankone.Muon(model)).items() if rule == "muon"}


def test_the_table():
    assert str(rankone.Muon(Net()).routing()).splitlines() == [
        "name           shape    rule   why",
        "embed.weight   (11, 8)  adamw  embedding",
        "q_proj.weight  (8, 8)   muon   linear",
        "qkv.weight     (24, 8)  muon   linear",
        "up.weight      (8, 24)  muon   linear",
        "up.bias        (8,)     adamw  fewer than two dimensions",
        "norm.weight    (8,)     adamw  fewer than two dimensions",
        "norm.bias      (8,)     adamw  fewer than two dimensions",
        "head.weight    (11, 8)  adamw  output head",
    ]


def test_the_last_layer_of_a_plain_network_is_its_head():
    assert matrices(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))) == {"0.weight", "1.weight"}
    assert matrices(nn.ModuleDict({"fc1": nn.Linear(4, 4), "fc2": nn.Linear(4, 2)})) == {
        "fc1.weight"
    }


def test_activation_checkpointing_and_compiled_layers_change_nothing():
    def routes(model):
        return [entry[1:] for entry in rankone.Muon(model).routing()]

    layers = [nn.Linear(4, 4) for _ in range(3)]
    blocks = [nn.ModuleDict({"down": layer}) for layer in layers]
    for parts in (layers, blocks):
        plain = nn.Sequential(*parts)
        for wrap in (checkpoint_wrapper, functools.partial(torch.compile, backend="eager")):
            assert routes(wrap(plain)) == routes(plain)
            assert routes(nn.Sequential(*map(wrap, parts))) == routes(plain)


def test_a_lone_layer_or_a_block_has_no_head():
    assert matrices(nn.Linear(4, 4)) == {"weight"}
    assert "linear2.weight" in matrices(nn.TransformerEncoderLayer(8, 2, 16))
    blocks = nn.ModuleList(nn.ModuleDict({"down": nn.Linear(4, 4)}) for _ in range(2))
    assert matrices(blocks) == {"0.down.weight", "1.down.weight"}


def test_experts_that_are_registered_after_a_named_head_are_no_heads():
    experts = (nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 7)) for _ in range(2))
    mixture = nn.ModuleDict({"experts": nn.ModuleDict({"local": nn.ModuleList(experts)})})
    model = nn.ModuleDict({"first": nn.Linear(7, 7), "head": nn.Linear(7, 11), "mixture": mixture})
    hidden = {f"mixture.experts.local.{i}.{layer}.weight" for i in (0, 1) for layer in (0, 2)}
    assert matrices(model) == {"first.weight", *hidden}


def test_torchs_layers():
    model = nn.ModuleDict(
        {
            "one": nn.Conv1d(4, 6, 3),
            "grouped": nn.Conv2d(4, 6, 3, groups=2),
            "depthwise": nn.Conv2d(4, 4, 3, groups=4),
            "upsample": nn.ConvTranspose2d(4, 6, 3),
            "whiten": nn.LayerNorm((4, 4)),
            "bag": nn.EmbeddingBag(4, 4),
            "pair": nn.Bilinear(4, 4, 4),
            "rnn": nn.GRUCell(4, 4),
        }
    )
    expected = {"one.weight", "grouped.weight", "upsample.weight", "rnn.weight_ih", "rnn.weight_hh"}
    assert matrices(model) == expected
    optimizer = rankone.Muon(model)
    assert [entry.name for entry in optimizer.routing() if entry.transposed] == ["upsample.weight"]
    run(optimizer, model.parameters(), 1)


def test_parametrized_layers():
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(4, 4, 3)),
        parametrizations.spectral_norm(nn.Linear(4, 4)),
        parametrizations.weight_norm(nn.Embedding(4, 4)),
        parametrizations.weight_norm(nn.Linear(4, 4)),
    )
    assert matrices(model) == {
        "0.parametrizations.weight.original1",
        "1.parametrizations.weight.original",
    }


def test_names_give_three_dimensions_a_layout():
    shapes = {"conv1.weight": (4, 2, 3), "moe.experts.w1": (2, 4, 6), "pos_embed": (1, 5, 4)}
    optimizer = rankone.Muon([(name, weight(shape)) for name, shape in shapes.items()])
    assert [(entry.rule, entry.layout) for entry in optimizer.routing()] == [
        ("muon", "flatten"),
        ("muon", "stack"),
        ("adamw", None),
    ]


@routing_optimizers
def test_adamw_has_defaults_of_its_own(name):
    model, twin, own = Net(torch.float64), Net(torch.float64), {"eps": 1e-5, "momentum": 0.5}
    optimizer = build(name, [{"params": model, **own}], weight_decay=0.3)
    run(optimizer, [model.up.weight], 3)
    run(build(name, twin, **own, weight_decay=0.3), [twin.up.weight], 3)
    assert_same_weights(model, twin)
    assert_steps_as(optimizer, model.embed.weight, torch.optim.AdamW, weight_decay=0.3)
    assert_steps_as(optimizer, model.up.bias, torch.optim.AdamW, weight_decay=0)


@routing_optimizers
@pytest.mark.parametrize("in_group", [False, True])
def test_adamw_overrides_give_torchs_adamw(name, in_group, device, fused):
    settings = {"lr": 3e-4, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    model, twin = Net(torch.float64, device), Net(torch.float64, device)
    if in_group:
        optimizer = build(name, [{"params": model, "adamw": settings}], fused=fused)
    else:
        optimizer = build(name, model, adamw=settings, fused=fused)
    run(optimizer, model.parameters(), 3)
    run(torch.optim.AdamW(twin.parameters(), **settings), twin.parameters(), 3)
    for key in ("embed.weight", "up.bias"):
        torch.testing.assert_close(
            model.get_parameter(key), twin.get_parameter(key), rtol=0, atol=1e-14
        )


def test_a_groups_settings_reach_both_of_its_rules():
    first, second = (nn.Linear(4, 4, dtype=torch.float64) for _ in range(2))
    groups = [
        {"params": first, "lr": 0.5, "weight_decay": 0.25, "tag": "a"},
        {"params": second, "lr_ratio": 0.5, "tag": "b"},
        {"params": []},
    ]
    optimizer = rankone.Muon(groups, lr=0.002)
    assert [group.get("tag") for group in optimizer.param_groups] == ["a", "b", None]
    for param, reference, rate, decay in (
        (first.weight, rankone.Muon, 0.5, 0.25),
        (second.weight, rankone.Muon, 0.001, 0.1),
        (first.bias, torch.optim.AdamW, 0.25, 0.25),
        (second.bias, torch.optim.AdamW, 0.0005, 0),
    ):
        assert_steps_as(optimizer, param, reference, lr=rate, weight_decay=decay)


@routing_optimizers
def test_an_explicit_rule_wins(name):
    model, own = Net(), OWN_RULE[name]
    groups = [{"params": model.embed, "rule": own}, {"params": model.qkv, "rule": "adamw"}]
    assert [entry[2:] for entry in build(name, groups).routing()] == [
        (own, "rule given"),
        ("adamw", "rule given"),
    ]


def test_lion_takes_everything():
    model = nn.Sequential(Net(), nn.Conv1d(2, 2, 2))
    for params in (model, model.parameters()):
        assert [entry.rule for entry in rankone.Lion(params).routing()] == ["lion"] * 10


def test_a_groups_decay_never_reaches_query_and_key():
    model, before = Net(torch.float64), Net(torch.float64)
    optimizer = rankone.OAM([{"params": model, "weight_decay": 0.5}], warmup_steps=0)
    assert optimizer.rates() == pytest.approx({"attention": 0.015, "adam": 1e-3})
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    optimizer.step()
    assert_equal(model.q_proj.weight, before.q_proj.weight)
    assert_equal(model.qkv.weight[:16], before.qkv.weight[:16])
    torch.testing.assert_close(
        [model.qkv.weight[16:], model.up.weight],
        [0.9995 * before.qkv.weight[16:], 0.9995 * before.up.weight],
        rtol=0,
        atol=1e-14,
    )


def test_oam_reads_a_split_in_three_as_query_key_and_value():
    optimizer = rankone.OAM([{"params": weight((12, 8)), "split": [8, 2, 2]}])
    assert optimizer.routing()[0].rule == ("attention", "attention", "adam")


@routing_optimizers
def test_a_bare_model_warns(name):
    params = [param for _, param in unowned(Net().named_parameters())]
    by_shape = [{"params": [p for p in params if p.ndim == ndim]} for ndim in (2, 1)]
    for bare in (params, by_shape):
        with pytest.warns(UserWarning, match="Pass the module itself") as caught:
            optimizer = build(name, bare)
        assert len(caught) == 1
        assert caught[0].filename.endswith("optim_cases.py")
        assert {(len(e.shape), e.rule) for e in optimizer.routing()} == {
            (2, OWN_RULE[name]),
            (1, "adamw"),
        }


@routing_optimizers
def test_flattened_weights_warn(name):
    with pytest.warns(UserWarning, match="no hidden weight matrix.*Pass the module"):
        build(name, [("_flat_param", weight((64,)))])


def test_oam_is_not_misled_by_a_neighbouring_layer():
    block = nn.ModuleDict({"attn": nn.MultiheadAttention(8, 2), "proj": nn.Linear(16, 8)})
    assert route_of(rankone.OAM(block), block.attn.in_proj_weight).split == (8, 8, 8)
    block = nn.ModuleDict({"qkv": nn.Linear(8, 24), "proj": nn.Linear(16, 8)})
    with pytest.warns(UserWarning, match="cannot tell where"):
        rankone.OAM(block)


def test_oam_without_attention_warns():
    with pytest.warns(UserWarning, match='no query or key.*rule="attention"'):
        rankone.OAM([param for _, param in unowned(Net().named_parameters())])
    with pytest.warns(UserWarning, match=r"cannot tell where.*attn\.qkv\.weight.*`split`"):
        rankone.OAM([("attn.qkv.weight", weight((12, 8)))])
