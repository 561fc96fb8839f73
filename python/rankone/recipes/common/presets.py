"""The preset settings of each task. docs/recipes.md says which are our own choices."""

from collections.abc import Mapping
from typing import NamedTuple

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import (
    ONE_WORD,
    OPTIMIZER_PREFIX,
    OPTIMIZERS,
    OWN_TASK,
    Settings,
    override,
    parse_optimizer,
    split_assignment,
)

# For each optimizer's name, its rate and options, as the command line would give them.
Starts = dict[str, dict[str, str]]

# The paper that defines SNSU runs it at Muon's rate, and NorMuon's step is as long as Muon's.
_FAMILIES = {
    "muons": ("muon", "normuon", "snsu"),
    "matrix": ("normalizedsgd", "muon", "normuon", "snsu", "robn"),
}


class _Preset(NamedTuple):
    """In the command line's notation. An option goes to an optimizer or a family, and later wins.

    Retune in `tuned` only: comparisons that saved no starts began at the fields before it.
    """

    settings: str
    rates: str
    options: str = ""
    tuned: str = ""


_MEDIUM_VIT = "width=48 layers=2 heads=4 ffn_width=96 eval_samples=4000"
# Appendix F of "Rank-One Potential Geometry for Normalized Optimizers".
_PROTOCOL = f"epochs=150 warmup={7 / 150} mixup=0.8 cutmix=1 label_smoothing=0.1 drop_path=0.1"
_PRESETS = {
    ("lm", "small"): _Preset(
        "width=96 layers=2 heads=4 ffn_width=256 context=64 batch_size=16 steps=400 "
        "eval_samples=512",
        rates="adamw=3e-3 normalizedsgd=2e-3 lion=8e-4 muons=2e-2 robn=2e-3 oam=4e-4",
        options="matrix:adamw.lr=3e-3",
        tuned="adamw:lr=4e-3:betas=0.8,0.995:weight_decay=0.025 muons:lr=1.4e-2:adamw.lr=1.4e-2 "
        "robn:lr=8e-3:adamw.lr=4e-2 oam:lr=8e-4:attention_lr=0.48",
    ),
    ("lm", "medium"): _Preset(
        "width=256 layers=2 heads=4 ffn_width=1024 context=32 batch_size=8 steps=2000 "
        "eval_samples=1024",
        rates="adamw=1e-3 normalizedsgd=1e-3 lion=2e-4 muons=4e-3 robn=1e-3 oam=2.5e-4",
        options="adamw:betas=0.9,0.995 oam:attention_lr=0.06 matrix:adamw.lr=4e-3",
        tuned="adamw:lr=5e-4:betas=0.9,0.999:weight_decay=0.025 muon:lr=2.8e-3 snsu:lr=2e-3 "
        "robn:adamw.lr=8e-3",
    ),
    ("lm", "paper"): _Preset(
        "width=768 layers=10 heads=12 ffn_width=3072 context=2048 learned_positions=true "
        "tokenizer=openai-community/gpt2 min_vocabulary=50257 batch_size=512 micro_batch_size=8 "
        "steps=2560 precision=auto eval_samples=512 evaluations=40 checkpoint_seconds=600",
        rates="adamw=3e-4 normalizedsgd=1e-3 lion=1e-4 muons=2e-2 robn=1.5e-3 oam=1e-3",
        options="oam:warmup_steps=1000 matrix:adamw.lr=1e-3",
    ),
    ("vit", "small"): _Preset(
        "width=64 layers=3 heads=4 ffn_width=128 batch_size=64 steps=400 eval_samples=2000",
        rates="adamw=2e-3 normalizedsgd=4e-3 lion=5e-4 muons=1e-2 robn=4e-3 oam=1e-3",
        options="matrix:adamw.lr=2e-3",
        tuned="adamw:lr=8e-3:betas=0.9,0.995 muons:lr=2.8e-2:adamw.lr=4e-3",
    ),
    ("vit", "medium"): _Preset(
        f"{_MEDIUM_VIT} batch_size=128 epochs=3",
        rates="adamw=8e-3 normalizedsgd=4e-3 lion=1e-3 muons=2e-2 robn=6e-3 oam=2e-3",
        options="adamw:betas=0.9,0.995 oam:attention_lr=0.06 matrix:adamw.lr=6e-3",
        tuned="adamw:lr=1.6e-2:betas=0.9,0.999 muon:lr=5e-3 normuon:lr=1e-2 "
        "snsu:lr=1e-2:adamw.lr=1.2e-2 robn:lr=4.2e-3 oam:lr=5.7e-3",
    ),
    ("vit", "long"): _Preset(
        f"{_MEDIUM_VIT} {_PROTOCOL} train_samples=512 batch_size=64 evaluations=10",
        rates="adamw=8e-3 matrix=8e-3 lion=5e-4 oam=2e-3",
        options="adamw:eps=1e-9 matrix:weight_decay=0.1:adamw.lr=8e-3:adamw.eps=1e-9"
        ":adamw.betas=0.9,0.999:adamw.weight_decay=0.1",
    ),
    ("vit", "paper"): _Preset(
        f"{_PROTOCOL} width=768 layers=12 heads=12 ffn_width=3072 image_size=224 patch_size=16 "
        "rgb=true augment=true batch_size=1024 micro_batch_size=128 precision=auto "
        "evaluations=150 workers=8 checkpoint_seconds=600",
        rates="adamw=3e-4 normalizedsgd=1e-3 lion=1e-4 muons=3e-3 robn=1.5e-3 oam=1e-3",
        options="adamw:eps=1e-9 muon:weight_decay=0.07 robn:basis=gaussian "
        "matrix:adamw.lr=3e-4:adamw.eps=1e-9",
    ),
    ("mlp", "small"): _Preset(
        "samples=60000 features=64 informative=32 width=128 layers=4 batch_size=512 steps=1000 "
        "schedule=constant warmup=0 monitor_every=1",
        rates="adamw=2e-3 normalizedsgd=4e-3 lion=5e-4 muons=1e-2 robn=4e-3 oam=1e-3",
    ),
    ("mlp", "paper"): _Preset(
        "samples=600000 features=512 informative=256 width=1024 layers=10 batch_size=4096 "
        "steps=19954 schedule=constant warmup=0 monitor_every=1 evaluations=50 "
        "checkpoint_seconds=120",
        rates="adamw=3e-4 matrix=1e-3 lion=1e-4 oam=1e-3",
        options="robn:basis=gaussian",
    ),
    (OWN_TASK, "small"): _Preset(
        "steps=400 evaluations=16 checkpoint_seconds=60",
        rates="adamw=2e-3 normalizedsgd=2e-3 lion=4e-4 muons=1e-2 robn=2e-3 oam=5e-4",
        options="matrix:adamw.lr=2e-3",
    ),
    (OWN_TASK, "finetune"): _Preset(
        "steps=400 evaluations=16 checkpoint_seconds=60",
        rates="adamw=1e-4 normalizedsgd=2e-4 lion=2e-5 muons=5e-4 robn=2e-4 oam=2.5e-5",
        options="oam:attention_lr=1e-3 matrix:adamw.lr=1e-4",
        tuned="adamw:lr=2e-4 muons:lr=1.6e-2:adamw.lr=2e-4",
    ),
}


def _preset(task: str, preset: str) -> _Preset:
    if (task, preset) not in _PRESETS:
        known = " or ".join(name for owner, name in _PRESETS if owner == task)
        raise RecipeError(f"this task has no preset {preset!r}, only {known}")
    return _PRESETS[task, preset]


def starts_of(task: str, preset: str, *, tuned: bool = True) -> Starts:
    chosen = _preset(task, preset)
    starts: Starts = {name: {} for name in OPTIMIZERS if name not in ONE_WORD.values()}
    entries = f"{chosen.rates.replace('=', ':lr=')} {chosen.options} {chosen.tuned * tuned}"
    for owner, *options in (entry.split(":") for entry in entries.split()):
        for name in _FAMILIES.get(owner, [owner]):
            starts[name].update(map(split_assignment, options))
    return starts


def resolve(
    task: str,
    preset: str,
    optimizer: str,
    overrides: Mapping[str, str],
    starts: Starts | None = None,
) -> Settings:
    """The preset's settings for `optimizer`, a name with any options, under `overrides`."""
    name, own_overrides = parse_optimizer(optimizer)
    overrides = {**overrides, **own_overrides}
    from_adamw = overrides.get(f"{OPTIMIZER_PREFIX}from_adamw", "").lower() == "true"
    like_adamw = from_adamw or name in ONE_WORD.values()
    start = (starts_of(task, preset) | (starts or {}))["adamw" if like_adamw else name]
    given = dict(map(split_assignment, _preset(task, preset).settings.split()))
    given |= {OPTIMIZER_PREFIX + key: text for key, text in start.items()}
    settings = override({"task": task, "preset": preset, "optimizer": name}, given)
    return override(settings.model_dump(), overrides)
