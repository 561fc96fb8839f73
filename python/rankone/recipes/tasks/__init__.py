"""What differs between `lm`, `vit` and `mlp`: the data, the model and the loss."""

from pathlib import Path

from rankone.recipes.common import settings as kinds
from rankone.recipes.tasks.base import Task

__all__ = ["Task", "load_task"]


def load_task(settings: kinds.Settings, cache: Path) -> Task:
    """Reads the data. Each task is imported on demand, since its libraries take seconds to load."""
    if isinstance(settings, kinds.LanguageSettings):
        from rankone.recipes.tasks.lm import LanguageTask

        return LanguageTask(settings, cache)
    if isinstance(settings, kinds.VisionSettings):
        from rankone.recipes.tasks.vit import VisionTask

        return VisionTask(settings)
    assert isinstance(settings, kinds.PerceptronSettings)
    from rankone.recipes.tasks.mlp import PerceptronTask

    return PerceptronTask(settings)
