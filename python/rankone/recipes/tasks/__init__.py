"""What differs between `lm`, `vit`, `mlp` and a user's own task: data, model and loss."""

from collections.abc import Callable
from pathlib import Path

from rankone.recipes.common import settings as kinds
from rankone.recipes.tasks.base import Task

__all__ = ["Task", "load_source", "load_task"]

# Gives the task at once. It is the first to call a function of the user's.
Source = Callable[[], Task]


def load_source(settings: kinds.Settings, cache: Path, given: object | None = None) -> Source:
    """Does the slow part: reads the data, or runs the top of a task file.

    `given` is a task of the user's own that is already a Python object.
    """
    if isinstance(settings, kinds.OwnSettings):
        from rankone.recipes.tasks.own import OwnTask
        from rankone.recipes.tasks.own_code import OwnCode

        code = OwnCode(settings.task_file, given)
        return lambda: OwnTask(settings, code)
    task = _built_in(settings, cache)
    return lambda: task


def load_task(settings: kinds.Settings, cache: Path) -> Task:
    return load_source(settings, cache)()


def _built_in(settings: kinds.Settings, cache: Path) -> Task:
    """Each is imported on demand, since its libraries take seconds to load or may be missing."""
    if isinstance(settings, kinds.LanguageSettings):
        from rankone.recipes.tasks.lm import LanguageTask

        return LanguageTask(settings, cache)
    if isinstance(settings, kinds.VisionSettings):
        from rankone.recipes.tasks.vit import VisionTask

        return VisionTask(settings)
    assert isinstance(settings, kinds.PerceptronSettings)
    from rankone.recipes.tasks.mlp import PerceptronTask

    return PerceptronTask(settings)
