"""Normalized optimizers for PyTorch."""

from rankone import potentials
from rankone._functions import build_info, orthogonalize
from rankone._lion_k import LionK
from rankone._monitor import Monitor
from rankone._presets import OAM, ROBN, SNSU, Lion, Muon, NormalizedSGD, NorMuon
from rankone._ranks import StepCounts

__version__: str = build_info()["version"]

__all__ = [
    "OAM",
    "ROBN",
    "SNSU",
    "Lion",
    "LionK",
    "Monitor",
    "Muon",
    "NorMuon",
    "NormalizedSGD",
    "StepCounts",
    "__version__",
    "build_info",
    "orthogonalize",
    "potentials",
]
