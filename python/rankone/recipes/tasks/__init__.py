"""What differs between `lm`, `vit`, `mlp` and a user's own task: data, model and loss."""

from pathlib import Path

from rankone.recipes.common import settings as kinds
from rankone.recipes.tasks.base import Task

__all__ = ["Task", "load_task"]


def load_task(settings: kinds.Settings, cache: Path, given: object | None = None) -> Task:
    """Reads the data. Each task is imported on demand, since its libraries take seconds to load.

    `given` is a task of the user's own that is already a Python object.
    """
    if isinstance(settings, kinds.OwnSettings):
        from rankone.recipes.tasks.own import OwnTask

        return OwnTask(settings, given)
    if isinstance(settings, kinds.LanguageSettings):
        from rankone.recipes.tasks.lm import LanguageTask

        return LanguageTask(settings, cache)
    if isinstance(settings, kinds.VisionSettings):
        from rankone.recipes.tasks.vit import VisionTask

        return VisionTask(settings)
    assert isinstance(settings, kinds.PerceptronSettings)
    from rankone.recipes.tasks.mlp import PerceptronTask

    return PerceptronTask(settings)
