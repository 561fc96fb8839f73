"""Spares each constructor from listing its arguments a second time."""

from collections.abc import Mapping
from typing import Any


def settings_in(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's settings, from its `locals()`."""
    others = ("self", "params", "options", "__class__")
    return {name: value for name, value in scope.items() if name not in others}
