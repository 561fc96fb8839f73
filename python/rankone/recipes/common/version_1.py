"""What the settings in a version 1 run folder or comparison left to defaults that have changed."""

from collections.abc import Mapping
from typing import Any

_ORTHOGONAL = ("muon", "normuon", "snsu")


def full_options(optimizer: str, lr: float, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that give the optimizer's steps of that version today."""
    full = dict(options)
    if full.get("from_adamw") is not True:
        return full
    if optimizer in _ORTHOGONAL:
        full.setdefault("polar", "newton_schulz")
    if full.get("matrix_lr") is None:
        multiple, cap = (20, 0.03) if optimizer in _ORTHOGONAL else (2, 0.004)
        matches_adamw = full.get("adjust_lr_fn") == "match_rms_adamw"
        full["matrix_lr"] = lr if matches_adamw else min(multiple * lr, cap)
    return full
