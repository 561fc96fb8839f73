"""Norms on matrices. `rankone.LionK` turns any of them, or your own, into an optimizer.

The built-in potentials are immutable, compare by their settings and can be pickled. Their results
carry no gradient. A zero matrix has a zero subgradient, and a NaN gives NaN and not an error.
"""

from rankone.potentials._base import Decomposition, Potential
from rankone.potentials._built_in import L1, Frobenius, Nuclear, RotatedL1, RowNorm, SplitNuclear

__all__ = [
    "L1",
    "Decomposition",
    "Frobenius",
    "Nuclear",
    "Potential",
    "RotatedL1",
    "RowNorm",
    "SplitNuclear",
]
