"""Everything that defines a run, with the values that each setting takes."""

import ast
import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import rankone
from rankone.recipes.common.errors import RecipeError

# LionK needs a potential, which a command line cannot give.
CLASS_NAMES = {name.lower(): name for name in ("AdamW", *rankone.optimizers.ALL) if name != "LionK"}
OPTIMIZERS = tuple(CLASS_NAMES)
OWN_TASK = "own"
PRESET_NAMES = ("small", "medium", "long", "paper", "finetune")
OPTIMIZER_PREFIX = "optimizer."
# These say where and how fast a run computes, not what, so a resumed run may change them.
MACHINE_SETTINGS = frozenset({"device", "threads", "workers", "checkpoint_seconds"})
_ADDED_SINCE_FIRST_RELEASE = {"score_apart": False}
# Far past any real run, so that a slip cannot slowly fill the memory or the process table.
MAX_WORKERS = 1024
_MAX_LAYERS = 10_000
_MAX_SIZE = 2**24


@dataclass(frozen=True)
class _Kind:
    wanted: str
    parse: Callable[[str], Any]
    accepts: Callable[[Any], bool]


def _one_of(*names: str) -> _Kind:
    return _Kind(f"one of {', '.join(names)}", str.lower, names.__contains__)


_COUNT = _Kind("a whole number above 0", int, lambda value: 0 < value < 2**53)
_WHOLE = _Kind("a whole number, 0 or more", int, lambda value: 0 <= value < 2**53)
_POSITIVE = _Kind("a number above 0", float, lambda value: 0 < value < math.inf)
_AMOUNT = _Kind("a number, 0 or more", float, lambda value: 0 <= value < math.inf)
_SHARE = _Kind("at least 0 and below 1", float, lambda value: 0 <= value < 1)
_PROPER_SHARE = _Kind("above 0 and below 1", float, lambda value: 0 < value < 1)
_TEXT = _Kind("some text", str, bool)
_PATH = _Kind("a path", lambda text: text and str(Path(text).expanduser().resolve()), bool)
_FLAG = _Kind(
    "true or false",
    lambda text: {"true": True, "false": False}.get(text.lower()),
    lambda value: value is not None,
)


def _setting(kind: _Kind, default: Any = dataclasses.MISSING, *, most: int | None = None) -> Any:
    metadata = {"kind": kind, "optional": default is None, "most": most}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the tasks share. docs/recipes.md describes each setting."""

    task: str
    preset: str
    optimizer: str
    optimizer_options: dict[str, Any]
    lr: float = _setting(_POSITIVE)
    seed: int = _setting(_WHOLE, 0)
    steps: int | None = _setting(_COUNT, None)
    epochs: float | None = _setting(_POSITIVE, None, most=_MAX_SIZE)
    schedule: str = _setting(_one_of("cosine", "linear", "constant"), "cosine")
    warmup: float = _setting(_SHARE, 0.1)
    clip_grad_norm: float | None = _setting(_POSITIVE, None)
    precision: str = _setting(_one_of("auto", "fp32", "bf16", "fp16"), "fp32")
    deterministic: bool = _setting(_FLAG, False)
    evaluations: int = _setting(_COUNT, 8)
    score_apart: bool = _setting(_FLAG, False)
    monitor_every: int = _setting(_WHOLE, 0)
    device: str = _setting(_TEXT, "auto")
    threads: int | None = _setting(_COUNT, None, most=MAX_WORKERS)
    checkpoint_seconds: float = _setting(_AMOUNT, 10.0)

    @property
    def task_name(self) -> str:
        return self.task

    @property
    def step_size(self) -> int:
        """How much of the training data a step takes, in the unit that the task counts it in."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class OwnSettings(Settings):
    task_file: str | None = _setting(_PATH, None)
    batches_per_step: int = _setting(_COUNT, 1, most=_MAX_SIZE)
    eval_batches: int | None = _setting(_COUNT, None)

    @property
    def task_name(self) -> str:
        return Path(self.task_file).stem if self.task_file else "task"

    @property
    def step_size(self) -> int:
        return self.batches_per_step


@dataclass(frozen=True, kw_only=True)
class BuiltInSettings(Settings):
    data: str | None = _setting(_PATH, None)
    batch_size: int = _setting(_COUNT, most=_MAX_SIZE)
    micro_batch_size: int | None = _setting(_COUNT, None)
    val_fraction: float = _setting(_PROPER_SHARE, 0.1)
    eval_samples: int | None = _setting(_COUNT, None)
    width: int = _setting(_COUNT, most=_MAX_SIZE)
    layers: int = _setting(_COUNT, most=_MAX_LAYERS)
    workers: int = _setting(_WHOLE, 0, most=MAX_WORKERS)

    @property
    def step_size(self) -> int:
        return self.batch_size

    @property
    def samples_per_pass(self) -> int:
        """How many samples go through the model at once."""
        return min(self.batch_size, self.micro_batch_size or self.batch_size)


@dataclass(frozen=True, kw_only=True)
class TransformerSettings(BuiltInSettings):
    heads: int = _setting(_COUNT)
    ffn_width: int = _setting(_COUNT, most=_MAX_SIZE)

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise RecipeError(f"width ({self.width}) must be a multiple of heads ({self.heads})")


@dataclass(frozen=True, kw_only=True)
class LanguageSettings(TransformerSettings):
    context: int = _setting(_COUNT, most=_MAX_SIZE)
    learned_positions: bool = _setting(_FLAG, False)
    tokenizer: str = _setting(_TEXT, "bytes")
    min_vocabulary: int = _setting(_WHOLE, 0, most=_MAX_SIZE)
    text_column: str = _setting(_TEXT, "text")
    encoding: str = _setting(_TEXT, "utf-8-sig")
    corpus_tokens: int | None = _setting(_COUNT, None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width // self.heads % 2:
            raise RecipeError(
                f"rotary positions need an even width / heads, got {self.width} / {self.heads}"
            )


@dataclass(frozen=True, kw_only=True)
class VisionSettings(TransformerSettings):
    image_size: int | None = _setting(_COUNT, None, most=2**14)
    patch_size: int | None = _setting(_COUNT, None, most=2**14)
    train_samples: int | None = _setting(_COUNT, None)
    rgb: bool = _setting(_FLAG, False)
    augment: bool = _setting(_FLAG, False)
    mixup: float = _setting(_AMOUNT, 0.0)
    cutmix: float = _setting(_AMOUNT, 0.0)
    label_smoothing: float = _setting(_SHARE, 0.0)
    drop_path: float = _setting(_SHARE, 0.0)


@dataclass(frozen=True, kw_only=True)
class PerceptronSettings(BuiltInSettings):
    samples: int = _setting(_COUNT)
    features: int = _setting(_COUNT, most=_MAX_SIZE)
    informative: int = _setting(_COUNT)
    classes: int = _setting(_COUNT, 15)

    def __post_init__(self) -> None:
        if self.data is not None:
            raise RecipeError(f"mlp generates its own data, so it cannot read {self.data}")


SETTINGS_OF_TASK: dict[str, type[Settings]] = {
    "lm": LanguageSettings,
    "vit": VisionSettings,
    "mlp": PerceptronSettings,
    OWN_TASK: OwnSettings,
}

S = TypeVar("S", bound=Settings)


def split_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise RecipeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip().replace("-", "_"), value.strip()


def parse_task(text: str) -> tuple[str, dict[str, str]]:
    """A built-in task's name or a task file's path, as a task and overrides."""
    if text.lower().endswith(".py"):
        return OWN_TASK, {"task_file": _PATH.parse(text)}
    built_in = [name for name in SETTINGS_OF_TASK if name != OWN_TASK]
    if text not in built_in:
        raise RecipeError(f"unknown task {text!r}; give {', '.join(built_in)} or a .py file")
    return text, {}


def parse_optimizer(text: str) -> tuple[str, dict[str, str]]:
    """Splits `oam:ns_steps=2:warmup_steps=500` into a name and overrides."""
    name, *assignments = text.split(":")
    if name.lower() not in OPTIMIZERS:
        raise RecipeError(f"unknown optimizer {name!r}; choose from {', '.join(OPTIMIZERS)}")
    options = map(split_assignment, assignments)
    return name.lower(), {OPTIMIZER_PREFIX + key: value for key, value in options}


def override(settings: S, overrides: Mapping[str, str]) -> S:
    """Applies the command line's `KEY=VALUE` pairs. Later ones win."""
    changes: dict[str, Any] = {}
    options = dict(settings.optimizer_options)
    for key, text in overrides.items():
        name = key.removeprefix(OPTIMIZER_PREFIX)
        if name != key and name != "lr":
            options[name] = _parse_option(key, text)
        else:
            changes[name] = _parse_setting(settings.task, name, text)
    if changes.get("steps") and changes.get("epochs"):
        raise RecipeError(f"give steps ({changes['steps']}) or epochs ({changes['epochs']})")
    for given, other in (("steps", "epochs"), ("epochs", "steps")):
        if changes.get(given):
            changes[other] = None
    settings = dataclasses.replace(settings, optimizer_options=options, **changes)
    if not (settings.steps or settings.epochs):
        raise RecipeError("steps and epochs cannot both be none")
    return settings


def restore(values: Mapping[str, Any]) -> Settings:
    """Settings from a file, which must pass the checks of the command line."""
    task = values.get("task")
    if task not in SETTINGS_OF_TASK:
        raise RecipeError(f"task must be one of {', '.join(SETTINGS_OF_TASK)}, got {task!r}")
    values = {**_ADDED_SINCE_FIRST_RELEASE, **values}
    for field in dataclasses.fields(SETTINGS_OF_TASK[task]):
        if field.name not in values:
            raise RecipeError(f"{field.name} is missing")
    checked = {name: _restore_setting(task, name, values[name]) for name in _settable(task)}
    for name, allowed in (("optimizer", OPTIMIZERS), ("preset", PRESET_NAMES)):
        if values[name] not in allowed:
            raise RecipeError(f"{name} must be one of {', '.join(allowed)}, got {values[name]!r}")
    if not isinstance(values["optimizer_options"], dict):
        raise RecipeError("optimizer_options must be an object")
    settings = SETTINGS_OF_TASK[task](**{**values, **checked})
    options = settings.optimizer_options.items()
    return override(settings, {OPTIMIZER_PREFIX + key: str(value) for key, value in options})


def _restore_setting(task: str, name: str, stored: Any) -> Any:
    value = _parse_setting(task, name, str(stored))
    if isinstance(value, str) != isinstance(stored, str):
        raise RecipeError(f"{name} cannot be {stored!r:.40}")
    return value


def differences(saved: Settings, wanted: Settings) -> list[str]:
    """Describes each setting that makes `wanted` another run than `saved`."""
    before, after = flatten(saved), flatten(wanted)
    return [
        f"{key} was {before.get(key, 'unset')}, now {after.get(key, 'unset')}"
        for key in before | after
        if key not in MACHINE_SETTINGS and before.get(key, ...) != after.get(key, ...)
    ]


def flatten(settings: Settings) -> dict[str, Any]:
    """The settings under the keys that `--set` takes."""
    values = dataclasses.asdict(settings)
    options = values.pop("optimizer_options")
    return values | {OPTIMIZER_PREFIX + key: value for key, value in options.items()}


def _settable(task: str) -> dict[str, Mapping[str, Any]]:
    fields = dataclasses.fields(SETTINGS_OF_TASK[task])
    return {field.name: field.metadata for field in fields if field.metadata}


def _parse_setting(task: str, name: str, text: str) -> Any:
    known = _settable(task)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = (
            f"did you mean {close[0]}?"
            if close
            else f"--show-settings lists them, and the optimizer's go as {OPTIMIZER_PREFIX}{name}"
        )
        whose = "a task of your own" if task == OWN_TASK else task
        raise RecipeError(f"{whose} has no setting {name!r}; {hint}")
    if known[name]["optional"] and text.lower() == "none":
        return None
    kind: _Kind = known[name]["kind"]
    try:
        value = kind.parse(text)
        if (most := known[name]["most"]) and value > most:
            raise RecipeError(f"{name} must be at most {most:,}, got {text!r}")
        if kind.accepts(value):
            return value
    except ValueError:
        pass
    raise RecipeError(f"{name} must be {kind.wanted}, got {text!r}")


def _parse_option(key: str, text: str) -> Any:
    """A number, flag, name or list of numbers, as it will come back from JSON."""
    words = {"true": True, "false": False, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    if text.isidentifier():
        return text

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise ValueError(value)
        return value

    try:
        return plain(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError):
        raise RecipeError(
            f"{key} must be a number, a name or a list of numbers, got {text!r}"
        ) from None
