"""`rankone.recipes.compare`: the command's arguments, as Python gives them."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rankone.recipes.common.settings import OWN_TASK, parse_task
from rankone.recipes.comparison.command import run_comparison
from rankone.recipes.comparison.plan import CHOICES, DEPTHS
from rankone.recipes.training.run_folder import Record


def compare_task(
    task: object,
    optimizers: Sequence[str] | None,
    out: str | os.PathLike[str] | None,
    resume: bool,
    jobs: int,
    options: dict[str, Any],
) -> Record:
    given = None
    if isinstance(task, str | os.PathLike):
        name, overrides = parse_task(os.fspath(task))
    else:
        given, name, overrides = task, OWN_TASK, {}
        if isinstance(task, ModuleType) and (file := getattr(task, "__file__", None)):
            overrides = {"task_file": file}
    choices: dict[str, Any] = {}
    for depth, fields in DEPTHS.items():
        choices |= fields if options.pop(depth, False) else {}
    if optimizers is not None:
        choices["optimizers"] = [optimizers] if isinstance(optimizers, str) else list(optimizers)
    choices |= {key: options.pop(key) for key in CHOICES if key in options}
    overrides |= {key: str(value) for key, value in options.items()}
    folder = None if out is None else Path(out)
    return run_comparison(name, overrides, choices, folder, resume, jobs, given)
