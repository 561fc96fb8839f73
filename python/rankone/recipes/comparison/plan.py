"""Which runs a comparison consists of."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rankone.recipes.common.errors import RecipeError
from rankone.recipes.common.presets import resolve
from rankone.recipes.common.settings import OPTIMIZERS, Settings
from rankone.recipes.training.optimizers import CLASS_NAMES
from rankone.recipes.training.run_folder import Record

# The plan's fields that have a flag.
CHOICES = ("preset", "optimizers", "rates", "rate_factor", "seeds")
DEPTHS: dict[str, dict[str, Any]] = {
    "quick": {"rates": 1, "seeds": 1},
    "full": {"rates": 5, "seeds": 3},
}
_MAX_RATES = 25
_MAX_SEEDS = 100
_MIN_RATE_FACTOR, _MAX_RATE_FACTOR = 1.1, 1e4


@dataclass(frozen=True)
class Trial:
    """One run. `optimizer` is as the user wrote it, options included."""

    optimizer: str
    lr: float
    seed: int

    @property
    def folder(self) -> Path:
        name = quote(self.optimizer.replace(":", "+"), safe="+=,")
        return Path("runs", name, f"lr{self.lr:g}-seed{self.seed}")


Summaries = Mapping[Trial, Record]


@dataclass(frozen=True, kw_only=True)
class Plan:
    task: str
    preset: str = "small"
    overrides: dict[str, str] = field(default_factory=dict)
    optimizers: list[str]
    rates: int
    rate_factor: float = 2.0
    seeds: int

    def __post_init__(self) -> None:
        for flag, value, low, high in (
            ("--rates", self.rates, 1, _MAX_RATES),
            ("--seeds", self.seeds, 1, _MAX_SEEDS),
            ("--rate-factor", self.rate_factor, _MIN_RATE_FACTOR, _MAX_RATE_FACTOR),
        ):
            if not (isinstance(value, int | type(low)) and low <= value <= high):
                raise RecipeError(f"{flag} must be from {low:g} to {high:g}, got {value!r}")
        if not self.optimizers:
            raise RecipeError("--optimizers names none")
        if len({name.lower() for name in self.optimizers}) < len(self.optimizers):
            raise RecipeError(f"--optimizers names one twice: {' '.join(self.optimizers)}")

    @functools.cached_property
    def centres(self) -> dict[str, Settings]:
        """Each optimizer's settings at the middle of its search."""
        return {
            name: resolve(self.task, self.preset, name, self.overrides) for name in self.optimizers
        }

    @property
    def shared(self) -> Settings:
        """Settings whose model, data and schedule are those of every run."""
        return self.centres[self.optimizers[0]]

    @property
    def run_count(self) -> int:
        return len(self.optimizers) * (self.rates + self.seeds - 1)

    def settings_of(self, trial: Trial) -> Settings:
        return dataclasses.replace(self.centres[trial.optimizer], lr=trial.lr, seed=trial.seed)

    def search(self, optimizer: str) -> list[Trial]:
        """The same multiples of each optimizer's own rate, rising, on the first seed."""
        centre = self.centres[optimizer]
        powers = range(-((self.rates - 1) // 2), self.rates // 2 + 1)
        rates = (float(f"{centre.lr * self.rate_factor**power:.6g}") for power in powers)
        return [Trial(optimizer, rate, centre.seed) for rate in rates]

    def repeats(self, optimizer: str, summaries: Summaries) -> list[Trial]:
        """Every seed at the best rate. Empty while the search is open, or if it all diverged."""
        search = self.search(optimizer)
        if any(trial not in summaries for trial in search):
            return []
        finished = [trial for trial in search if summaries[trial]["status"] == "finished"]
        if not finished:
            return []
        best = min(finished, key=lambda trial: summaries[trial]["val_loss"])
        return [dataclasses.replace(best, seed=best.seed + offset) for offset in range(self.seeds)]

    def pending(self, summaries: Summaries) -> list[Trial]:
        """The runs that can start now. Searches go first, since the other seeds wait for them."""
        searches = [trial for name in self.optimizers for trial in self.search(name)]
        repeats = [trial for name in self.optimizers for trial in self.repeats(name, summaries)]
        return [trial for trial in searches + repeats if trial not in summaries]


def default_choices(task: str, preset: str, overrides: Mapping[str, str]) -> dict[str, Any]:
    is_demo = task == "lm" and preset == "small" and "data" not in overrides
    # With no attention weights, OAM is Adam.
    optimizers = [name for name in OPTIMIZERS if (task, name) != ("mlp", "oam")]
    return {"optimizers": optimizers, **DEPTHS["quick" if is_demo else "full"]}


def label_of(optimizer: str) -> str:
    name, *options = optimizer.split(":")
    return CLASS_NAMES[name.lower()] + (f" ({', '.join(options)})" if options else "")
