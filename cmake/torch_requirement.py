"""Makes the wheel require the minor version of torch that it is compiled against."""

from collections.abc import Mapping
from importlib.metadata import version


def dynamic_metadata(field: str, settings: Mapping[str, object]) -> list[str]:
    major, minor = version("torch").split(".")[:2]
    return [f"torch=={major}.{minor}.*"]
