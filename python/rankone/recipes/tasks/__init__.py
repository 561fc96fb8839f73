"""What differs between `lm`, `vit` and `mlp`: the data, the model and the loss."""

from pathlib import Path

from rankone.recipes.settings import LanguageSettings, PerceptronSettings, Settings, VisionSettings
from rankone.recipes.tasks.base import Task

__all__ = ["Task", "load_task"]


def load_task(settings: Settings, cache: Path) -> Task:
    """Reads the data. Each task is imported on demand, since its libraries take seconds to load."""
    if isinstance(settings, LanguageSettings):
        from rankone.recipes.tasks.lm import LanguageTask

        return LanguageTask(settings, cache)
    if isinstance(settings, VisionSettings):
        from rankone.recipes.tasks.vit import VisionTask

        return VisionTask(settings)
    assert isinstance(settings, PerceptronSettings)
    from rankone.recipes.tasks.mlp import PerceptronTask

    return PerceptronTask(settings)
