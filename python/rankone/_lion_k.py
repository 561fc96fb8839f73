"""The optimizer for any potential."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from rankone._groups import preset
from rankone._optimizer import Options, Params, WithAdamW
from rankone._presets import _arguments
from rankone.potentials import Potential

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LionK(WithAdamW):
    """Steps against the direction that any potential gives at the look-ahead.

        D = potential.direction(N)

    Parameters that are not hidden matrices get AdamW, which `adamw` sets. A group may have its
    own "potential". A checkpoint holds each potential's `name`, not the potential.

    Example:
        >>> optimizer = rankone.LionK(model, rankone.potentials.RotatedL1(seed=0), lr=1e-4)

    Reference: Chen et al., "Lion Secretly Solves Constrained Optimization", 2023.
    """

    _name = "LionK"
    _default = preset(_name).defaults

    def __init__(
        self,
        params: Params,
        potential: Potential,
        lr: float | torch.Tensor = _default["lr"],
        betas: tuple[float, float] = _default["betas"],
        weight_decay: float = _default["weight_decay"],
        *,
        adjust_lr_fn: str | None = _default["adjust_lr_fn"],
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))

    def state_dict(self) -> dict[str, Any]:
        """Plain data and tensors only: each potential is replaced by its name."""
        state_dict = super().state_dict()
        for group in state_dict["param_groups"]:
            if isinstance(group.get("potential"), Potential):
                group["potential"] = group["potential"].name
        return state_dict
