"""What the portable path asks of an accelerator: operators, bytes and arithmetic, by count.

With `-s`, the tests of the budgets print the tables of docs/cuda.md.
"""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import rankone
from optim_cases import every_optimizer, takes
from rankone.bench.counting import bytes_of, count, count_step, meta_weights
from rankone.bench.workloads import MODELS
from rankone.check import reference
from spectra import gaussian, relative_error

aten = torch.ops.aten


def vit_b(dtype):
    def block():
        attention = nn.ModuleDict({"qkv": nn.Linear(768, 2304), "proj": nn.Linear(768, 768)})
        mlp = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072), nn.Linear(3072, 768))
        return nn.ModuleDict({"norm": nn.LayerNorm(768), "attn": attention, "mlp": mlp})

    with torch.device("meta"):
        model = nn.Module()
        model.cls_token = nn.Parameter(torch.empty(1, 1, 768))
        model.pos_embed = nn.Parameter(torch.empty(1, 197, 768))
        model.patch_embed = nn.Conv2d(3, 768, 16, 16)
        model.blocks = nn.Sequential(*(block() for _ in range(12)))
        model.norm, model.head = nn.LayerNorm(768), nn.Linear(768, 1000)
    for weight in model.to(dtype).parameters():
        weight.grad = torch.empty_like(weight)
    return model


def build(name, params, **settings):
    """With the products that a GPU has by default."""
    products = {"ns_dtype": torch.float16} if takes(name, "ns_dtype") else {}
    return getattr(rankone, name)(params, **products, **settings)


def reported(label, optimizer, layers=1):
    """Operators for each layer and bytes a weight, and then the same for the hidden copies."""
    counted = count_step(optimizer)
    weights = sum(x.numel() for group in optimizer.param_groups for x in group["params"])
    parts = (counted.operators, counted.hidden_copies)
    figures = [each for part in parts for each in (len(part) / layers, bytes_of(part) / weights)]
    print(
        "\n{}: {:.0f} operators, {:.0f} B; {:.0f} hidden copies, {:.0f} B".format(label, *figures)
    )
    return figures


# The most operators, and bytes a weight: with float32 weights, and with bfloat16 ones.
BUDGETS = {
    "Lion": [(80, 54), (130, 88)],
    "NormalizedSGD": [(160, 61), (250, 95)],
    "Muon": [(310, 114), (400, 149)],
    "NorMuon": [(430, 132), (520, 167)],
    "SNSU": [(360, 124), (400, 159)],
    "OAM": [(300, 92), (420, 117)],
    "ROBN": [(300, 134), (390, 169)],
}
# The same for the hidden copies, of those that have any.
HIDDEN_BUDGETS = {"Muon": (95, 18), "NorMuon": (95, 18), "SNSU": (95, 23), "OAM": (10, 5)}
# The most operators, and hidden copies, for one layer of four.
LAYER_BUDGETS = {
    ("Muon", "llama-1b"): (160, 55),
    ("Muon", "llama-7b"): (190, 65),
    ("ROBN", "llama-1b"): (100, 0),
    ("ROBN", "llama-7b"): (140, 0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@every_optimizer
def test_a_step_on_vit_b_is_within_its_budget(name, dtype):
    optimizer = build(name, vit_b(dtype), weight_decay=0.1)
    operators, moved, copies, copied = reported(f"{name}, {dtype}", optimizer)
    most_operators, most_bytes = BUDGETS[name][dtype == torch.bfloat16]
    assert operators <= most_operators
    assert 20 < moved <= most_bytes
    most_copies, most_copied = HIDDEN_BUDGETS.get(name, (0, 0))
    assert copies <= most_copies
    assert copied <= most_copied


@pytest.mark.parametrize(("name", "model"), LAYER_BUDGETS)
def test_a_layer_of_a_llama_is_within_its_budget(name, model):
    weights = meta_weights(MODELS[model].layer * 4, torch.float32)
    operators, _, copies, _ = reported(f"{name}, {model}", build(name, weights), layers=4)
    most_operators, most_copies = LAYER_BUDGETS[name, model]
    assert 20 < operators <= most_operators
    assert copies <= most_copies


@pytest.mark.parametrize(
    "options", [{"state_dtype": torch.int8}, {"cautious_decay": True}, {"maximize": True}], ids=str
)
@pytest.mark.parametrize("name", BUDGETS)
def test_no_option_reads_from_the_device(name, options):
    layer = nn.TransformerEncoderLayer(64, 2, 128, device="meta", dtype=torch.float16)
    for weight in layer.parameters():
        weight.grad = torch.empty_like(weight)
    optimizer = getattr(rankone, name)(layer, weight_decay=0.1, **options)
    optimizer.grad_scale = optimizer.found_inf = torch.empty((), device="meta")
    optimizer.step()
    assert len(optimizer.state) == len(list(layer.parameters()))


def test_the_heads_of_a_transposed_weight_are_not_launched_one_by_one():
    weights = meta_weights([(768, 2304)] * 12, torch.float32)
    group = {"params": weights, "transposed": True, "split": (64,) * 36}
    assert sum(each.launches for each in count_step(build("Muon", [group])).operators) <= 150


def test_the_peers_that_the_page_compares_with():
    adamw = torch.optim.AdamW(vit_b(torch.float32).parameters(), foreach=True)
    assert reported("AdamW(foreach=True)", adamw)[1] > BUDGETS["Lion"][0][1]
    for model in ("llama-1b", "llama-7b"):
        muon = torch.optim.Muon(meta_weights(MODELS[model].layer, torch.float32))
        assert reported(f"torch.optim.Muon, {model}", muon)[2] == 7 * 10


@pytest.mark.parametrize(
    ("side", "longer", "least", "most"),
    [(8192, 8192, 0.5, 0.6), (8192, 28672, 0.5, 0.6), (9000, 27000, 0.5, 0.6), (4096, 11008, 1, 1)],
)
def test_only_the_largest_symmetric_products_skip_their_lower_blocks(side, longer, least, most):
    m = torch.empty(side, longer, device="meta")
    multiplications = count(lambda: rankone.orthogonalize(m, ns_dtype=torch.float16)).flops // 2
    with_y, of_squares = side * side * longer, side**3
    # Each Gram matrix is followed by one product with Y, which is not symmetric.
    grams, squares = (5, 5) if side == longer else (2, 14)
    symmetric = multiplications - grams * with_y
    assert least <= symmetric / (grams * with_y + squares * of_squares) <= most


def test_a_cpus_strips_give_the_whole_product():
    m = gaussian((1930, 1937), seed=0)
    options = {"ns_steps": 1, "ns_coefficients": (1.0, -1e3, 1e6)}  # So that each term counts.
    result = rankone.orthogonalize(m.float(), ns_dtype=torch.float32, fused=False, **options)
    assert relative_error(result, reference.newton_schulz(m, **options)) <= 1e-5


class SettingsAtProducts(TorchDispatchMode):
    def __init__(self, read):
        super().__init__()
        self.read, self.seen = read, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.bmm, aten.baddbmm):
            self.seen.add(self.read())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["Muon", "ROBN"])
def test_products_ignore_the_users_reduced_precision_and_leave_it_set(name):
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul

    def settings():
        return cpu.fp32_precision, cuda.allow_fp16_accumulation

    weight = nn.Parameter(torch.ones(16, 8))
    weight.grad = gaussian((16, 8), seed=0).float()
    original = settings()
    cpu.fp32_precision, cuda.allow_fp16_accumulation = "bf16", True
    try:
        with SettingsAtProducts(settings) as watcher:
            getattr(rankone, name)([weight], fused=False).step()
        assert watcher.seen == {("ieee", False)}
        assert settings() == ("bf16", True)
    finally:
        cpu.fp32_precision, cuda.allow_fp16_accumulation = original


@pytest.mark.parametrize("ns_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_accelerators_partial_sums_are_not_narrowed_though_torch_allows_it(ns_dtype):
    def settings():
        cuda = torch.backends.cuda.matmul
        return (
            cuda.allow_fp16_reduced_precision_reduction,
            cuda.allow_bf16_reduced_precision_reduction,
        )

    with SettingsAtProducts(settings) as watcher:
        rankone.orthogonalize(torch.empty(16, 8, device="meta"), ns_dtype=ns_dtype)
    assert watcher.seen == {(False, False)}
    assert settings() == (True, True)


def test_tf32_does_not_reach_float32_products(device):
    m = gaussian((256, 512), seed=0).to(device, torch.float32)
    expected = rankone.orthogonalize(m, ns_dtype=torch.float32, fused=False)
    torch.set_float32_matmul_precision("medium")
    try:
        assert rankone.orthogonalize(m, ns_dtype=torch.float32, fused=False).equal(expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
