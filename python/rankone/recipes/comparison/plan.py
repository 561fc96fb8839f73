"""Which runs a comparison consists of."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import pydantic
from pydantic import Field

from rankone.recipes.common import version_1
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.presets import Starts, resolve
from rankone.recipes.common.settings import (
    CLASS_NAMES,
    ONE_WORD,
    OPTIMIZER_PREFIX,
    OPTIMIZERS,
    PresetName,
    Settings,
    parse_optimizer,
)
from rankone.recipes.common.validation import Count, Number, Whole
from rankone.recipes.comparison import search
from rankone.recipes.training.run_folder import Record

# The plan's fields that have a flag.
CHOICES = ("preset", "optimizers", "rates", "rate_factor", "seeds", "budget")
DEPTHS: dict[str, dict[str, Any]] = {
    "quick": {"rates": 1, "seeds": 1},
    "full": {"rates": 5, "seeds": 3},
}
_TUNING = {"rates": 3, "budget": 12, "seeds": 3}


@dataclass(frozen=True)
class Trial:
    """One run. `optimizer` is as the user wrote it, options included."""

    optimizer: str
    lr: float
    seed: int
    options: tuple[tuple[str, Any], ...] = ()  # What the search has changed, besides `lr`.

    @property
    def changes(self) -> list[str]:
        return [f"{key}={str(value).strip('()').replace(' ', '')}" for key, value in self.options]

    @property
    def folder(self) -> Path:
        name = quote(self.optimizer.replace(":", "+"), safe="+=,")
        return Path("runs", name, "-".join([f"lr{self.lr:g}", *self.changes, f"seed{self.seed}"]))


Summaries = Mapping[Trial, Record]


@pydantic.dataclasses.dataclass(
    frozen=True, kw_only=True, config={"strict": True, "extra": "forbid"}
)
class Plan:
    task: Literal["lm", "vit", "mlp", "own"]
    preset: PresetName = "small"
    overrides: dict[str, str] = field(default_factory=dict)
    optimizers: Annotated[list[str], Field(min_length=1)]
    rates: Annotated[Count, Field(le=25)]
    rate_factor: Annotated[Number, Field(ge=1.1, le=1e4)] = 2.0
    seeds: Annotated[Count, Field(le=100)]
    # Runs in each search. With no more than `rates`, only those are tried.
    budget: Annotated[Whole, Field(le=100)] = 0
    # The preset's rates when the comparison began, so that it outlasts their retuning.
    starts: Starts = field(default_factory=dict)
    jobs: Count = 1  # The most runs that have shared the machine.
    # Further runs keep the defaults of the version that it began in.
    first_version: Literal[1, 2] = 2

    def __post_init__(self) -> None:
        if len({name.lower() for name in self.optimizers}) < len(self.optimizers):
            raise RecipeError(f"--optimizers names one twice: {' '.join(self.optimizers)}")

    @functools.cached_property
    def centres(self) -> dict[str, Settings]:
        """Each optimizer's settings at the middle of its search."""
        return {
            name: resolve(self.task, self.preset, name, self.overrides, self.starts)
            for name in self.optimizers
        }

    @property
    def shared(self) -> Settings:
        """Settings whose model, data and schedule are those of every run."""
        return self.centres[self.optimizers[0]]

    @functools.cached_property
    def axes(self) -> dict[str, list[search.Axis]]:
        def of(optimizer: str) -> list[search.Axis]:
            given = self.overrides | parse_optimizer(optimizer)[1]
            fixed = [key.removeprefix(OPTIMIZER_PREFIX) for key in given]
            return search.axes_of(self.centres[optimizer], fixed, self.rate_factor)

        return {optimizer: of(optimizer) for optimizer in self.optimizers}

    @property
    def search_runs(self) -> int:
        return max(self.rates, self.budget)

    @property
    def run_count(self) -> int:
        return len(self.optimizers) * (self.search_runs + self.seeds - 1)

    def settings_of(self, trial: Trial) -> Settings:
        centre = self.centres[trial.optimizer]
        # A list, as it will come back from JSON.
        changes = {key: list(x) if isinstance(x, tuple) else x for key, x in trial.options}
        options = centre.optimizer_options | changes
        if self.first_version == 1:
            options = version_1.full_options(centre.optimizer, trial.lr, options)
        return centre.model_copy(
            update={"lr": trial.lr, "seed": trial.seed, "optimizer_options": options}
        )

    def search(self, optimizer: str, summaries: Summaries) -> dict[Trial, search.Point]:
        """The first seed's runs, as far as the results so far decide them."""
        axes, seed = self.axes[optimizer], self.centres[optimizer].seed

        @functools.cache
        def trial_at(point: search.Point) -> Trial:
            options = tuple(search.options_at(axes, point).items())
            return Trial(optimizer, search.values_at(axes, point)["lr"], seed, options)

        points = search.grid(axes, self.rates)
        trials = {trial_at(point): point for point in points}
        further = search.further(axes, points, lambda at: search_loss(summaries[trial_at(at)]))
        while len(trials) < self.budget and all(trial in summaries for trial in trials):
            if (point := next(further, None)) is None:
                break
            trials[trial_at(point)] = point
        return trials

    def repeats(self, optimizer: str, summaries: Summaries) -> list[Trial]:
        """Every seed of the best run. Empty while the search is open, or if it all diverged."""
        trials = self.search(optimizer, summaries)
        if any(trial not in summaries for trial in trials) or not (
            best := _best(trials, summaries)
        ):
            return []
        return [dataclasses.replace(best, seed=best.seed + offset) for offset in range(self.seeds)]

    def rival_of(self, trial: Trial, summaries: Summaries) -> Trial | None:
        """The best run before it, if it may be dropped. The first rates all run to their end."""
        trials = list(self.search(trial.optimizer, summaries))
        if trial not in trials[self.rates :]:
            return None
        return _best(trials[: trials.index(trial)], summaries)

    def pending(self, summaries: Summaries) -> list[Trial]:
        """The runs that can start now. Searches go first, since the other seeds wait for them."""
        searches = [trial for name in self.optimizers for trial in self.search(name, summaries)]
        repeats = [trial for name in self.optimizers for trial in self.repeats(name, summaries)]
        return [trial for trial in searches + repeats if trial not in summaries]


def search_loss(summary: Record) -> float:
    """What the search ranks a run by."""
    if summary["status"] != "finished":
        return math.inf
    return float(summary["tuning_loss" if "tuning_loss" in summary else "val_loss"])


def _best(trials: Iterable[Trial], summaries: Summaries) -> Trial | None:
    finished = (trial for trial in trials if summaries[trial]["status"] == "finished")
    return min(finished, key=lambda trial: search_loss(summaries[trial]), default=None)


def new_choices(
    task: str, overrides: Mapping[str, str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The plan's fields, with a default for each that was not given."""
    is_demo = task == "lm" and given.get("preset", "small") == "small" and "data" not in overrides
    defaults: dict[str, Any] = dict(DEPTHS["quick"] if is_demo else _TUNING)
    if isinstance(budget := given.get("budget"), int):
        defaults = _TUNING | {"rates": max(1, min(_TUNING["rates"], budget))}
    elif "rates" in given:
        defaults.pop("budget", None)
    optimizers = [ONE_WORD.get(name, name) for name in OPTIMIZERS if name not in ONE_WORD.values()]
    if task == "mlp":
        # As in the paper, AdamW gets none of its weights. With no attention weights, OAM is Adam.
        optimizers = [name for name in OPTIMIZERS if name not in ("oam", *ONE_WORD.values())]
    return {"optimizers": optimizers, **defaults, **given}


def label_of(optimizer: str) -> str:
    name, *options = optimizer.split(":")
    return CLASS_NAMES[name.lower()] + (f" ({', '.join(options)})" if options else "")
