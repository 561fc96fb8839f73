"""The optimizers. Each is a potential and its defaults, over one shared step:

    N = β₁ M + (1 − β₁) G        the look-ahead
    M = β₂ M + (1 − β₂) G
    X = (1 − η λ) X − η s D      D is the potential's subgradient at N

Momentum μ is (β₁, β₂) = (μ², μ) with Nesterov, and (μ, μ) without.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from rankone import _routing
from rankone._functions import Coefficients
from rankone._groups import Defaults, checked_rate
from rankone._optimizer import GROUP_OPTIONS, Optimizer, Options, Params

if TYPE_CHECKING:
    from typing_extensions import Unpack


class NormalizedSGD(Optimizer):
    """Momentum SGD whose step has a fixed length for each matrix, the length of Muon's.

        D = √min(rows, columns) N / max(‖N‖_F, eps)

    Parameters that are not hidden matrices get AdamW, which `adamw` sets.

    Example:
        >>> optimizer = rankone.NormalizedSGD(model, lr=2e-3)

    Reference: "Rank-One Potential Geometry for Normalized Optimizers".
    """

    _name = "NormalizedSGD"

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        eps: float = 1e-15,
        *,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))


class Lion(Optimizer):
    """Moves every entry by the same amount, against the sign of the look-ahead.

        D = sign(N)

    Lion takes every parameter; `adamw` sets only the groups that ask for rule="adamw".

    Example:
        >>> optimizer = rankone.Lion(model, lr=1e-4, weight_decay=0.5)

    Reference: Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
    """

    _name = "Lion"
    _router = staticmethod(_routing.route_all)

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))


class Muon(Optimizer):
    """Steps along the look-ahead with its singular values pushed to 1.

        D = NewtonSchulz(N) ≈ U Vᵀ,  where N = U Σ Vᵀ

    `adjust_lr_fn` picks the shape factor s. Parameters that are not hidden matrices get AdamW,
    which `adamw` sets. The positional arguments are those of `torch.optim.Muon`.

    Example:
        >>> optimizer = rankone.Muon(model, lr=0.02, adamw={"lr": 3e-4})

    Reference: Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    _name = "Muon"

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = "jordan",
        eps: float = 1e-15,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))


class SNSU(Optimizer):
    """Muon on each of `blocks` equal blocks of a matrix's rows.

        D = [NewtonSchulz(N₁); ...; NewtonSchulz(N_blocks)]

    Where the rows do not divide, it is Muon. The shape factor is the whole matrix's.

    Example:
        >>> optimizer = rankone.SNSU(model, lr=0.02, blocks=2)

    Reference: "Rank-One Potential Geometry for Normalized Optimizers", appendix G.
    """

    _name = "SNSU"

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 3e-3,
        weight_decay: float = 0.07,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = "jordan",
        eps: float = 1e-15,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        blocks: int = 2,
        ns_dtype: torch.dtype | None = None,
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))


class ROBN(Optimizer):
    """Normalizes the look-ahead's rows in a random orthogonal basis A, drawn anew at each step.

        Y = Aᵀ N,  D = A [Yᵢ / (‖Yᵢ‖ + ε)]      with N turned so that it is tall

    `basis` is "hadamard" (fast, and our own addition), "gaussian" (the paper's) or "haar". A
    depends only on `seed`, the parameter's position and its step count.

    Example:
        >>> optimizer = rankone.ROBN(model, basis="gaussian", seed=1)

    Reference: "Rank-One Potential Geometry for Normalized Optimizers", algorithm 1.
    """

    _name = "ROBN"

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1.5e-3,
        weight_decay: float = 0.07,
        momentum: float = 0.95,
        nesterov: bool = True,
        eps: float = 1e-8,
        *,
        basis: str = "hadamard",
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))


class OAM(Optimizer):
    """Orthogonalized gradients for attention's query and key weights, and Adam for all else.

        query and key:  X = X − attention_lr NewtonSchulz(G)
        all else:       X = (1 − lr λ) X − lr m / (√v + eps)

    Each gradient is first scaled to a norm of at most `max_grad_norm`, and both rates rise
    linearly over `warmup_steps`. In a fused projection only the query and key parts are
    orthogonalized.

    Example:
        >>> optimizer = rankone.OAM(model, warmup_steps=100)

    Reference: "Ortho-Adaptive Momentum", section 4.
    """

    _name = "OAM"
    _router = staticmethod(_routing.route_attention)

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        attention_lr: float = 0.015,
        attention_momentum: float = 0.0,
        ns_steps: int = 3,
        ns_coefficients: Coefficients = "jordan",
        ns_dtype: torch.dtype | None = None,
        warmup_steps: int = 1000,
        max_grad_norm: float | None = 2.0,
        bias_correction: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **_arguments(locals()))

    def _rule_defaults(self) -> Defaults:
        def pick(*keys: str) -> dict[str, Any]:
            return {key: self.defaults[key] for key in keys}

        attention = pick("attention_momentum", "ns_steps", "ns_coefficients", "ns_dtype")
        attention["lr"] = checked_rate("attention_lr", self.defaults["attention_lr"])
        attention["weight_decay"] = 0.0
        adam = pick("eps", "weight_decay", "bias_correction")
        adam["lr"] = checked_rate("lr", self.defaults["lr"])
        # torch's cyclic schedulers expect betas in every group.
        shared = pick(*GROUP_OPTIONS, "betas", "warmup_steps", "max_grad_norm")
        return Defaults(self.defaults["lr"], shared, {"attention": attention, "adam": adam})


def _arguments(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's settings, from its `locals()`."""
    others = ("self", "params", "options", "__class__")
    return {name: value for name, value in scope.items() if name not in others}
