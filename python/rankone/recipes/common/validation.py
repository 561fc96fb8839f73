"""The types of the values in settings and run files, and pydantic's complaints as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field, ValidationError

from rankone.recipes.common.errors import RecipeError

Whole = Annotated[int, Field(ge=0, lt=2**53)]
Count = Annotated[int, Field(gt=0, lt=2**53)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Amount = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]


@contextmanager
def explaining(opening: str = "") -> Iterator[None]:
    """Names the first wrong value, after `opening`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        problem = f"{first['msg'].removeprefix('Input ')}, got {first['input']!r:.40}"
        problem = "is missing" if first["type"] == "missing" else problem
        joint = " " if problem[0].islower() else ": "
        raise RecipeError(f"{opening}{name}{joint}{problem}") from error
    except RecipeError as error:
        raise RecipeError(f"{opening}{error}") from error
