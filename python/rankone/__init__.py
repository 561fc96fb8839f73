"""Normalized optimizers for PyTorch."""

# The command line starts here too, and must not wait for torch or a compiler. So the first use
# of a name is what loads them.

import importlib as _importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rankone import optimizers, potentials
    from rankone._distributed.ranks import StepCounts
    from rankone._functions import build_info, orthogonalize
    from rankone._optimizer.base import Optimizer
    from rankone.monitor import Monitor
    from rankone.optimizers import (
        OAM,
        ROBN,
        SNSU,
        Lion,
        LionK,
        Muon,
        MuonAdamW,
        NormalizedSGD,
        NorMuon,
        NorMuonAdamW,
        ROBNAdamW,
        SNSUAdamW,
    )

    __version__: str

__all__ = [
    "OAM",
    "ROBN",
    "SNSU",
    "Lion",
    "LionK",
    "Monitor",
    "Muon",
    "MuonAdamW",
    "NorMuon",
    "NorMuonAdamW",
    "NormalizedSGD",
    "Optimizer",
    "ROBNAdamW",
    "SNSUAdamW",
    "StepCounts",
    "__version__",
    "build_info",
    "optimizers",
    "orthogonalize",
    "potentials",
]

_SUBMODULES = ("monitor", "optimizers", "potentials")
# The other names are in `optimizers`.
_HOMES = {
    "Monitor": "monitor",
    "Optimizer": "_optimizer.base",
    "StepCounts": "_distributed.ranks",
    "_C": "_binary",
    "build_info": "_functions",
    "orthogonalize": "_functions",
}

# Old pickles name modules that are gone.
__path__.append(f"{__path__[0]}/_checkpoint/version_1/modules")


def _find(name: str) -> object:
    if name == "__version__":
        return _importlib.import_module("rankone._builder.places").version()
    if name not in {*__all__, *_SUBMODULES, *_HOMES}:
        raise AttributeError(f"module 'rankone' has no attribute {name!r}")
    _importlib.import_module("rankone._binary")  # before torch, so a build reports at once
    if name in _SUBMODULES:
        return _importlib.import_module(f"rankone.{name}")
    home = _importlib.import_module(f"rankone.{_HOMES.get(name, 'optimizers')}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a misspelt name would pass
    __getattr__ = _find
