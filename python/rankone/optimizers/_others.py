"""The optimizers that are not variants of Muon."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from rankone._docstrings import arguments_from
from rankone._functions import Coefficients
from rankone._optimizer.adamw import WithAdamW
from rankone._optimizer.base import Optimizer, Options, Params
from rankone._optimizer.table import TABLE
from rankone.optimizers._muon import Muon
from rankone.optimizers._settings import settings_in
from rankone.potentials import Potential

if TYPE_CHECKING:
    from typing_extensions import Unpack


@arguments_from(Muon)
class NormalizedSGD(WithAdamW):
    """Momentum SGD whose step has a fixed length for each matrix, the length of Muon's.

    It discards the size of the look-ahead N and changes nothing else, which makes it the baseline
    for the other rules. Parameters that are not hidden matrices get AdamW.

        D = √min(rows, columns) N / max(‖N‖_F, eps)

    Examples:
        >>> optimizer = rankone.NormalizedSGD(model, lr=2e-3)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", section 2.
    """

    _name = "NormalizedSGD"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        weight_decay: float = _default["weight_decay"],
        momentum: float = _default["momentum"],
        nesterov: bool = _default["nesterov"],
        eps: float = _default["eps"],
        *,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))


@arguments_from(Muon)
class Lion(Optimizer):
    """Moves every entry by the same amount, against the sign of the look-ahead N.

        D = sign(N)

    Lion takes every parameter, and keeps half as much state as AdamW. Coming from AdamW, start
    with a fifth of its `lr` and five times its `weight_decay`.

    Args:
        lr: How far each entry moves: a number, or a one-element tensor that each step reads.
        betas: The old momentum's share in the look-ahead, and its share in the new momentum.
        weight_decay: A step shrinks every weight by `lr * weight_decay`.
        adamw: A dict of `lr`, `betas`, `eps` or `weight_decay`, for the groups that ask for
            `"rule": "adamw"`.

    Examples:
        >>> optimizer = rankone.Lion(model, lr=2e-4, weight_decay=0.5)

    References:
        Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    """

    _name = "Lion"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        betas: tuple[float, float] = _default["betas"],
        weight_decay: float = _default["weight_decay"],
        *,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))


@arguments_from(Muon)
class ROBN(WithAdamW):
    """Normalizes the look-ahead's rows in a random orthogonal basis, drawn anew at each step.

    Muon has to compute a basis from the look-ahead N. ROBN draws one, A, which costs far less.
    Parameters that are not hidden matrices get AdamW.

        Y = Aᵀ N,  D = A [Yᵢ / (‖Yᵢ‖ + ε)]      with N turned so that it is tall

    A depends only on `seed`, the matrix's place in the optimizer and its step count, so a resumed
    run draws the same bases.

    Args:
        eps: Keeps a row's divisor above zero. It is in the paper's units: ε = eps (1 − momentum).
        basis: `"hadamard"` is fast, never stored, and our own addition. `"gaussian"` is the
            paper's, and only roughly orthogonal. `"haar"` is uniform over all orthogonal
            matrices. The last two are slow, and refuse a side above 16,384.

    Examples:
        >>> optimizer = rankone.ROBN(model, lr=2e-3, seed=1)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", algorithm 1.
    """

    _name = "ROBN"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        weight_decay: float = _default["weight_decay"],
        momentum: float = _default["momentum"],
        nesterov: bool = _default["nesterov"],
        eps: float = _default["eps"],
        *,
        basis: str = _default["basis"],
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))


@arguments_from(Muon)
class OAM(Optimizer):
    """Orthogonalized gradients for attention's query and key weights, and Adam for all else.

        query and key:  X = X − attention_lr orthogonalize(G)
        all else:       X = (1 − lr weight_decay) X − lr m / (√v + eps)

    In a fused projection, only the query and key parts are orthogonalized. OAM clips gradients
    and warms up by itself.

    Args:
        lr: Adam's learning rate: a number, or a one-element tensor that each step reads.
        betas: Adam's decay rates for its two moments, m and v.
        eps: What Adam adds to its denominator.
        weight_decay: A step shrinks Adam's weights, vectors included, by `lr * weight_decay`.
        attention_lr: The rate of queries and keys when the schedule is at `lr`.
        attention_momentum: Above 0, queries and keys orthogonalize a running mean that keeps this
            share, in place of the gradient.
        warmup_steps: Both rates rise linearly over this many steps, or not at all if it is 0.
            Scale it to the length of your run.
        max_grad_norm: Each weight's gradient is first scaled to at most this norm, without
            changing `.grad`. `None` is no clipping.
        bias_correction: If true, Adam corrects its moments for starting at zero. The paper's
            equations do not.

    Examples:
        >>> optimizer = rankone.OAM(model, warmup_steps=100)

    References:
        "Ortho-Adaptive Momentum: A Novel Optimizer for Transformer Training", section 4.
    """

    _name = "OAM"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        betas: tuple[float, float] = _default["betas"],
        eps: float = _default["eps"],
        weight_decay: float = _default["weight_decay"],
        *,
        attention_lr: float = _default["attention_lr"],
        attention_momentum: float = _default["attention_momentum"],
        ns_steps: int = _default["ns_steps"],
        ns_coefficients: Coefficients = _default["ns_coefficients"],
        ns_dtype: torch.dtype | None = _default["ns_dtype"],
        warmup_steps: int = _default["warmup_steps"],
        max_grad_norm: float | None = _default["max_grad_norm"],
        bias_correction: bool = _default["bias_correction"],
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))


@arguments_from(Muon)
class LionK(WithAdamW):
    """Makes an optimizer of any potential, built in or your own.

    A potential is a norm on matrices, and gives the direction for the look-ahead N. `LionK` adds
    momentum, weight decay, checkpoints, and AdamW for whatever is not a hidden matrix.

        D = potential.direction(N)

    A checkpoint holds the potential's `name` and state, but not its code or the settings that
    affect only `direction`. It is refused by an optimizer whose potential has another name.

    Args:
        potential: A `rankone.potentials.Potential`. A group may have its own `"potential"`. A
            random one keeps its own `seed`, whatever the optimizer's.
        betas: The old momentum's share in the look-ahead, and its share in the new momentum.

    Examples:
        >>> optimizer = rankone.LionK(model, rankone.potentials.RotatedL1(seed=0), lr=1e-4)

    References:
        Chen et al., "Lion Secretly Solves Constrained Optimization", 2023.
    """

    _name = "LionK"
    _default = TABLE[_name].defaults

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
        super().__init__(params, options, **settings_in(locals()))
