"""Everything that defines a run, with the values that each setting takes."""

import ast
import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

import rankone
from rankone.recipes.common import version_1
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.validation import (
    Amount,
    Count,
    Positive,
    Share,
    Text,
    Whole,
    explaining,
)

# The optimizers that also have a class to take AdamW's place, with that class's name here.
ONE_WORD = {name: f"{name}adamw" for name in ("muon", "normuon", "snsu", "robn")}
# LionK needs a potential, which a command line cannot give.
CLASS_NAMES = {name.lower(): name for name in ("AdamW", *rankone.optimizers.ALL) if name != "LionK"}
CLASS_NAMES |= {word: f"{CLASS_NAMES[name]}AdamW" for name, word in ONE_WORD.items()}
OPTIMIZERS = tuple(CLASS_NAMES)
OWN_TASK = "own"
PresetName = Literal["small", "medium", "long", "paper", "finetune"]
PRESET_NAMES = get_args(PresetName)
OPTIMIZER_PREFIX = "optimizer."
# These say where and how fast a run computes, not what, so a resumed run may change them.
MACHINE_SETTINGS = frozenset({"device", "threads", "workers", "checkpoint_seconds"})
# Far past any real run, so that a slip cannot slowly fill the memory or the process table.
MAX_WORKERS = 1024
Size = Annotated[Count, Field(le=2**24)]


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


_Path = Annotated[Text, AfterValidator(_absolute)]
_ANY_CASE = BeforeValidator(lambda value: str(value).lower())


class Settings(BaseModel, frozen=True, extra="forbid"):
    """What the tasks share. docs/recipes.md describes each setting."""

    has_no_adamw_part: ClassVar[bool] = False  # The matrix rule takes even the last layer.

    task: str
    preset: PresetName
    optimizer: Literal[OPTIMIZERS]  # type: ignore[valid-type]
    optimizer_options: dict[str, Any]
    lr: Positive
    seed: Whole = 0
    steps: Count | None = None
    epochs: Annotated[Positive, Field(le=2**24)] | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], _ANY_CASE] = "cosine"
    warmup: Share = 0.1
    clip_grad_norm: Positive | None = None
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], _ANY_CASE] = "fp32"
    deterministic: bool = False
    evaluations: Count = 8
    score_apart: bool = False
    monitor_every: Whole = 0
    device: Text = "auto"
    threads: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    checkpoint_seconds: Amount = 10.0

    def check(self) -> None:
        """Refuses values that do not fit together."""
        if not (self.steps or self.epochs):
            raise RecipeError("steps and epochs cannot both be none")

    @property
    def task_name(self) -> str:
        return Path(getattr(self, "task_file", self.task) or "task").stem


class OwnSettings(Settings, frozen=True):
    task_file: _Path | None = None
    batches_per_step: Size = 1
    eval_batches: Count | None = None


class BuiltInSettings(Settings, frozen=True):
    data: _Path | None = None
    batch_size: Size
    micro_batch_size: Count | None = None
    val_fraction: Annotated[Share, Field(gt=0)] = 0.1
    eval_samples: Count | None = None
    width: Size
    layers: Annotated[Count, Field(le=10_000)]
    workers: Annotated[Whole, Field(le=MAX_WORKERS)] = 0

    @property
    def samples_per_pass(self) -> int:
        """How many samples go through the model at once."""
        return min(self.batch_size, self.micro_batch_size or self.batch_size)


class TransformerSettings(BuiltInSettings, frozen=True):
    heads: Count
    ffn_width: Size

    def check(self) -> None:
        super().check()
        if self.width % self.heads:
            raise RecipeError(f"width ({self.width}) must be a multiple of heads ({self.heads})")


class LanguageSettings(TransformerSettings, frozen=True):
    context: Size
    learned_positions: bool = False
    tokenizer: Text = "bytes"
    min_vocabulary: Annotated[Whole, Field(le=2**24)] = 0
    text_column: Text = "text"
    encoding: Text = "utf-8-sig"
    corpus_tokens: Count | None = None

    def check(self) -> None:
        super().check()
        if self.width // self.heads % 2:
            raise RecipeError(
                f"rotary positions need an even width / heads, got {self.width} / {self.heads}"
            )


class VisionSettings(TransformerSettings, frozen=True):
    image_size: Annotated[Count, Field(le=2**14)] | None = None
    patch_size: Annotated[Count, Field(le=2**14)] | None = None
    train_samples: Count | None = None
    rgb: bool = False
    augment: bool = False
    mixup: Amount = 0.0
    cutmix: Amount = 0.0
    label_smoothing: Share = 0.0
    drop_path: Share = 0.0


class PerceptronSettings(BuiltInSettings, frozen=True):
    # The paper gives every matrix its rule. Routing would give the last one AdamW.
    has_no_adamw_part: ClassVar[bool] = True

    samples: Annotated[Count, Field(ge=2)]
    features: Size
    informative: Count
    classes: Count = 15

    def check(self) -> None:
        super().check()
        if self.data is not None:
            raise RecipeError(f"mlp generates its own data, so it cannot read {self.data}")


SETTINGS_OF_TASK: dict[str, type[Settings]] = {
    "lm": LanguageSettings,
    "vit": VisionSettings,
    "mlp": PerceptronSettings,
    OWN_TASK: OwnSettings,
}


def split_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise RecipeError(f"expected KEY=VALUE, got {text!r}")
    return key.strip().replace("-", "_"), value.strip()


def parse_task(text: str) -> tuple[str, dict[str, str]]:
    """A built-in task's name or a task file's path, as a task and overrides."""
    if text.lower().endswith(".py"):
        return OWN_TASK, {"task_file": _absolute(text)}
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


def override(values: Mapping[str, Any], overrides: Mapping[str, str]) -> Settings:
    """Settings from `values`, under the command line's `KEY=VALUE` pairs. Later ones win."""
    kind, options = SETTINGS_OF_TASK[values["task"]], dict(values.get("optimizer_options", {}))
    known = kind.model_fields.keys() - {"task", "preset", "optimizer", "optimizer_options"}
    changes: dict[str, Any] = {}
    for key, text in overrides.items():
        name = key.removeprefix(OPTIMIZER_PREFIX)
        if name != key and name != "lr":
            options[name] = _parse_option(key, text)
        elif name in known:
            is_cleared = text.lower() == "none" and kind.model_fields[name].default is None
            changes[name] = None if is_cleared else text
        else:
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
            hint = f"--show-settings lists them, and the optimizer's go as {OPTIMIZER_PREFIX}{name}"
            hint = f"did you mean {close[0]}?" if close else hint
            whose = "a task of your own" if kind is OwnSettings else values["task"]
            raise RecipeError(f"{whose} has no setting {name!r}; {hint}")
    if changes.get("steps") and changes.get("epochs"):
        raise RecipeError(f"give steps ({changes['steps']}) or epochs ({changes['epochs']})")
    if changes.get("steps") or changes.get("epochs"):
        changes = {"steps": None, "epochs": None} | changes
    with explaining():
        settings = kind.model_validate({**values, **changes, "optimizer_options": options})
    settings.check()
    return settings


def restore(values: Mapping[str, Any], version: int) -> Settings:
    """Settings from a file, which must hold every one and pass the checks of the command line."""
    if not (kind := SETTINGS_OF_TASK.get(str(task := values.get("task")))):
        raise RecipeError(f"task should be one of {', '.join(SETTINGS_OF_TASK)}, got {task!r:.40}")
    later = {"score_apart", "train_samples"} if version == 1 else set()
    if missing := kind.model_fields.keys() - values.keys() - later:
        raise RecipeError(f"{min(missing)} is missing")
    saved = kind.model_validate(values, strict=True)
    options = saved.optimizer_options
    if version == 1:
        options = version_1.full_options(saved.optimizer, saved.lr, options)
    return override(values, {OPTIMIZER_PREFIX + key: str(value) for key, value in options.items()})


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
    values = settings.model_dump(exclude={"optimizer_options"})
    return values | {OPTIMIZER_PREFIX + key: x for key, x in settings.optimizer_options.items()}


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
