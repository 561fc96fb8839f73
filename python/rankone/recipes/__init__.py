"""The `rankone` command: training runs, comparisons, benchmarks and the check of a machine.

The command line, the files that it writes and the names here are public. The modules are not.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from rankone.recipes.common.errors import RecipeError

__all__ = ["RecipeError", "compare"]


def compare(
    task: object,
    *,
    optimizers: Sequence[str] | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    jobs: int = 1,
    **options: Any,
) -> dict[str, Any]:
    """Run `rankone compare`, and return what it writes to `results.json`.

    `task` is any object with `model`, `train_data`, `val_data` and `loss`, the path of a file
    that defines them, or a built-in task's name. `options` are the command's other flags, such
    as `seeds=2` or `quick=True`, and any setting, such as `steps=500`. A mistake in them or in
    the task raises `RecipeError`.
    """
    from rankone.recipes.comparison.call import compare_task

    return compare_task(task, optimizers, out, resume, jobs, options)
