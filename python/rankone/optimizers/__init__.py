"""The optimizers. For a matrix X with gradient G and momentum M, all take the same step:

    N = β₁ M + (1 − β₁) G                       the look-ahead
    M = β₂ M + (1 − β₂) G
    X = (1 − lr weight_decay) X − lr s D        s depends on the matrix's shape

They differ in the direction D that they make of N. A `momentum` of μ stands for
(β₁, β₂) = (μ², μ) with `nesterov`, and for (μ, μ) without.

`ALL` maps the name of each optimizer to its class, and leaves out the `...AdamW` classes.
"""

from rankone._optimizer.base import Optimizer
from rankone._optimizer.table import TABLE
from rankone.optimizers._in_adamws_place import MuonAdamW, NorMuonAdamW, ROBNAdamW, SNSUAdamW
from rankone.optimizers._muon import SNSU, Muon, NorMuon
from rankone.optimizers._others import OAM, ROBN, Lion, LionK, NormalizedSGD

__all__ = [
    "ALL",
    "OAM",
    "ROBN",
    "SNSU",
    "Lion",
    "LionK",
    "Muon",
    "MuonAdamW",
    "NorMuon",
    "NorMuonAdamW",
    "NormalizedSGD",
    "ROBNAdamW",
    "SNSUAdamW",
]

# One class a row of the table, in its order. Tests and tools take their lists from here.
ALL: dict[str, type[Optimizer]] = {name: globals()[name] for name in TABLE}

# A pickle names its class's module, so that must not depend on which file holds the class.
for _class in (*ALL.values(), MuonAdamW, NorMuonAdamW, ROBNAdamW, SNSUAdamW):
    _class.__module__ = __name__
