"""Provides the compiled extension `_C`, in a build that fits the running torch."""

import sys
from typing import TYPE_CHECKING

from rankone._builder.loading import load

__all__ = ["_C"]

if TYPE_CHECKING:
    from rankone import _C
else:
    _C = sys.modules["rankone"]._C = load()
