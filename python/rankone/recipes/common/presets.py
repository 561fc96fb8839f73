"""The preset settings of each task. docs/recipes.md says which are our own choices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.settings import (
    OPTIMIZER_PREFIX,
    OPTIMIZERS,
    OWN_TASK,
    SETTINGS_OF_TASK,
    Settings,
    override,
    parse_optimizer,
)

# For each optimizer's name, its rate and options, as the command line would give them.
Starts = dict[str, dict[str, str]]

_LIKE_MUON = ("muon", "normuon", "snsu")
_WITH_ADAMW_GROUP = ("normalizedsgd", *_LIKE_MUON, "robn")


@dataclass(frozen=True)
class _Preset:
    """Retune in `tuned` only: comparisons that saved no starts began at the fields before it."""

    settings: dict[str, Any]
    rates: dict[str, float]
    adamw_group: dict[str, Any] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    tuned: dict[str, dict[str, Any]] = field(default_factory=dict)


def _rates(
    adamw: float, normalizedsgd: float, lion: float, muon: float, robn: float, oam: float
) -> dict[str, float]:
    # The paper that defines SNSU runs it at Muon's rate, and NorMuon's step is as long as Muon's.
    rates = {"adamw": adamw, "normalizedsgd": normalizedsgd, "lion": lion, "muon": muon}
    return rates | {"normuon": muon, "snsu": muon, "robn": robn, "oam": oam}


_PRESETS = {
    ("lm", "small"): _Preset(
        settings={
            "width": 96,
            "layers": 2,
            "heads": 4,
            "ffn_width": 256,
            "context": 64,
            "batch_size": 16,
            "steps": 400,
            "eval_samples": 512,
        },
        rates=_rates(adamw=3e-3, normalizedsgd=2e-3, lion=8e-4, muon=2e-2, robn=2e-3, oam=4e-4),
        adamw_group={"lr": 3e-3},
        tuned={
            "adamw": {"lr": 4e-3, "betas": (0.8, 0.995), "weight_decay": 0.025},
            **{name: {"lr": 1.4e-2, "adamw.lr": 1.4e-2} for name in _LIKE_MUON},
            "robn": {"lr": 8e-3, "adamw.lr": 4e-2},
            "oam": {"lr": 8e-4, "attention_lr": 0.48},
        },
    ),
    ("lm", "medium"): _Preset(
        settings={
            "width": 256,
            "layers": 2,
            "heads": 4,
            "ffn_width": 1024,
            "context": 32,
            "batch_size": 8,
            "steps": 2000,
            "eval_samples": 1024,
            "evaluations": 8,
        },
        rates=_rates(adamw=1e-3, normalizedsgd=1e-3, lion=2e-4, muon=4e-3, robn=1e-3, oam=2.5e-4),
        adamw_group={"lr": 4e-3},
        options={"adamw": {"betas": (0.9, 0.995)}, "oam": {"attention_lr": 0.06}},
        tuned={
            "adamw": {"lr": 5e-4, "betas": (0.9, 0.999), "weight_decay": 0.025},
            "muon": {"lr": 2.8e-3},
            "snsu": {"lr": 2e-3},
            "robn": {"adamw.lr": 8e-3},
        },
    ),
    ("lm", "paper"): _Preset(
        settings={
            "width": 768,
            "layers": 10,
            "heads": 12,
            "ffn_width": 3072,
            "context": 2048,
            "learned_positions": True,
            "tokenizer": "openai-community/gpt2",
            "min_vocabulary": 50257,
            "batch_size": 512,
            "micro_batch_size": 8,
            "steps": 2560,
            "precision": "auto",
            "eval_samples": 512,
            "evaluations": 40,
            "checkpoint_seconds": 600.0,
        },
        rates=_rates(adamw=3e-4, normalizedsgd=1e-3, lion=1e-4, muon=2e-2, robn=1.5e-3, oam=1e-3),
        adamw_group={"lr": 1e-3},
        options={"oam": {"warmup_steps": 1000}},
    ),
    ("vit", "small"): _Preset(
        settings={
            "width": 64,
            "layers": 3,
            "heads": 4,
            "ffn_width": 128,
            "batch_size": 64,
            "steps": 400,
            "eval_samples": 2000,
        },
        rates=_rates(adamw=2e-3, normalizedsgd=4e-3, lion=5e-4, muon=1e-2, robn=4e-3, oam=1e-3),
        adamw_group={"lr": 2e-3},
        tuned={
            "adamw": {"lr": 8e-3, "betas": (0.9, 0.995)},
            **{name: {"lr": 2.8e-2, "adamw.lr": 4e-3} for name in _LIKE_MUON},
        },
    ),
    ("vit", "medium"): _Preset(
        settings={
            "width": 48,
            "layers": 2,
            "heads": 4,
            "ffn_width": 96,
            "batch_size": 128,
            "epochs": 3.0,
            "eval_samples": 4000,
            "evaluations": 8,
        },
        rates=_rates(adamw=8e-3, normalizedsgd=4e-3, lion=1e-3, muon=2e-2, robn=6e-3, oam=2e-3),
        adamw_group={"lr": 6e-3},
        options={"adamw": {"betas": (0.9, 0.995)}, "oam": {"attention_lr": 0.06}},
        tuned={
            "adamw": {"lr": 1.6e-2, "betas": (0.9, 0.999)},
            "muon": {"lr": 5e-3},
            "normuon": {"lr": 1e-2},
            "snsu": {"lr": 1e-2, "adamw.lr": 1.2e-2},
            "robn": {"lr": 4.2e-3},
            "oam": {"lr": 5.7e-3},
        },
    ),
    ("vit", "long"): _Preset(
        settings={
            "width": 48,
            "layers": 2,
            "heads": 4,
            "ffn_width": 96,
            "train_samples": 1280,
            "mixup": 0.8,
            "cutmix": 1.0,
            "label_smoothing": 0.1,
            "drop_path": 0.1,
            "batch_size": 64,
            "epochs": 150.0,
            "warmup": 7 / 150,
            "eval_samples": 4000,
            "evaluations": 15,
        },
        rates=_rates(adamw=4e-3, normalizedsgd=4e-3, lion=5e-4, muon=4e-3, robn=4e-3, oam=2e-3),
        adamw_group={"lr": 4e-3, "eps": 1e-9, "betas": (0.9, 0.999), "weight_decay": 0.1},
        options={
            "adamw": {"eps": 1e-9},
            **{name: {"weight_decay": 0.1} for name in _WITH_ADAMW_GROUP},
        },
    ),
    ("vit", "paper"): _Preset(
        settings={
            "width": 768,
            "layers": 12,
            "heads": 12,
            "ffn_width": 3072,
            "image_size": 224,
            "patch_size": 16,
            "rgb": True,
            "augment": True,
            "mixup": 0.8,
            "cutmix": 1.0,
            "label_smoothing": 0.1,
            "drop_path": 0.1,
            "batch_size": 1024,
            "micro_batch_size": 128,
            "epochs": 150.0,
            "warmup": 7 / 150,
            "precision": "auto",
            "evaluations": 150,
            "workers": 8,
            "checkpoint_seconds": 600.0,
        },
        rates=_rates(adamw=3e-4, normalizedsgd=1e-3, lion=1e-4, muon=3e-3, robn=1.5e-3, oam=1e-3),
        adamw_group={"lr": 3e-4, "eps": 1e-9},
        options={
            "adamw": {"eps": 1e-9},
            "muon": {"weight_decay": 0.07},
            "robn": {"basis": "gaussian"},
        },
    ),
    ("mlp", "small"): _Preset(
        settings={
            "samples": 60_000,
            "features": 64,
            "informative": 32,
            "width": 128,
            "layers": 4,
            "batch_size": 512,
            "steps": 1000,
            "schedule": "constant",
            "warmup": 0.0,
            "monitor_every": 1,
        },
        rates=_rates(adamw=2e-3, normalizedsgd=4e-3, lion=5e-4, muon=1e-2, robn=4e-3, oam=1e-3),
    ),
    ("mlp", "paper"): _Preset(
        settings={
            "samples": 600_000,
            "features": 512,
            "informative": 256,
            "width": 1024,
            "layers": 10,
            "batch_size": 4096,
            "steps": 19_954,
            "schedule": "constant",
            "warmup": 0.0,
            "monitor_every": 1,
            "evaluations": 50,
            "checkpoint_seconds": 120.0,
        },
        rates=_rates(adamw=3e-4, normalizedsgd=1e-3, lion=1e-4, muon=1e-3, robn=1e-3, oam=1e-3),
        options={"robn": {"basis": "gaussian"}},
    ),
    (OWN_TASK, "small"): _Preset(
        settings={"steps": 400, "evaluations": 16, "checkpoint_seconds": 60.0},
        rates=_rates(adamw=2e-3, normalizedsgd=2e-3, lion=4e-4, muon=1e-2, robn=2e-3, oam=5e-4),
        adamw_group={"lr": 2e-3},
    ),
    (OWN_TASK, "finetune"): _Preset(
        settings={"steps": 400, "evaluations": 16, "checkpoint_seconds": 60.0},
        rates=_rates(adamw=1e-4, normalizedsgd=2e-4, lion=2e-5, muon=5e-4, robn=2e-4, oam=2.5e-5),
        adamw_group={"lr": 1e-4},
        options={"oam": {"attention_lr": 1e-3}},
        tuned={
            "adamw": {"lr": 2e-4},
            **{name: {"lr": 1.6e-2, "adamw.lr": 2e-4} for name in _LIKE_MUON},
        },
    ),
}


def _preset(task: str, preset: str) -> _Preset:
    if (task, preset) not in _PRESETS:
        known = " or ".join(name for owner, name in _PRESETS if owner == task)
        raise RecipeError(f"this task has no preset {preset!r}, only {known}")
    return _PRESETS[task, preset]


def starts_of(task: str, preset: str, *, tuned: bool = True) -> Starts:
    chosen = _preset(task, preset)

    def start(name: str) -> dict[str, str]:
        values = {"lr": chosen.rates[name], **chosen.options.get(name, {})}
        if name in _WITH_ADAMW_GROUP:
            values |= {f"adamw.{key}": value for key, value in chosen.adamw_group.items()}
        values |= chosen.tuned.get(name, {}) if tuned else {}
        return {key: str(value) for key, value in values.items()}

    return {name: start(name) for name in OPTIMIZERS}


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
    like_adamw = overrides.get(f"{OPTIMIZER_PREFIX}from_adamw", "").lower() == "true"
    start = (starts_of(task, preset) | (starts or {}))["adamw" if like_adamw else name]
    chosen = _preset(task, preset)
    settings = SETTINGS_OF_TASK[task](
        task=task,
        preset=preset,
        optimizer=name,
        optimizer_options={},
        lr=chosen.rates[name],
        **chosen.settings,
    )
    settings = override(settings, {OPTIMIZER_PREFIX + key: text for key, text in start.items()})
    return override(settings, overrides)
