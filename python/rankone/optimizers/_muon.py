"""The optimizers that orthogonalize every hidden matrix."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from rankone._docstrings import arguments_from
from rankone._functions import Coefficients
from rankone._optimizer.adamw import WithAdamW
from rankone._optimizer.base import Optimizer, Options, Params
from rankone._optimizer.table import TABLE
from rankone.optimizers._settings import settings_in

if TYPE_CHECKING:
    from typing_extensions import Unpack


@arguments_from(Optimizer)
class Muon(WithAdamW):
    """Steps about equally far along each of a matrix's singular directions.

    A layer's gradient is usually dominated by a few directions. Muon keeps the directions of the
    look-ahead N, which is the momentum mixed with the gradient, and discards their sizes:

        D = orthogonalize(N) ≈ U Vᵀ,  where N = U Σ Vᵀ

    Hidden matrices get this rule, and the other parameters get AdamW. Here `lr` is the matrices'
    rate; to keep settings that you tuned for AdamW, use `MuonAdamW`. The positional arguments are
    those of `torch.optim.Muon`.

    Args:
        params: A module, parameters, named parameters or groups. Tensors are routed as they are
            in the model that owns them.
        lr: The matrices' learning rate: a number, or a one-element tensor that each step reads.
        weight_decay: A step shrinks a weight by its rate times this. Vectors, such as biases and
            norms, are spared.
        momentum: The share of the gradients' running mean that a step keeps.
        nesterov: If true, the look-ahead mixes the new momentum with the gradient once more.
            If false, it is the new momentum.
        ns_coefficients: The polynomial of a Newton–Schulz step: `"jordan"`, `"polar_express"`,
            one triple, or a triple for each step, of which the last repeats.
        eps: The least norm that a matrix is divided by. A smaller look-ahead takes a shorter step.
        ns_steps: How many Newton–Schulz steps to take. More of them lift smaller singular values.
        adjust_lr_fn: Scales the step of a matrix with r outputs and c inputs. `None` or
            `"original"` is √max(1, r/c), `"match_rms_adamw"` is 0.2 √max(r, c),
            `"spectral_unclamped"` is √(r/c), and `"none"` is 1.
        polar: How U Vᵀ is approximated. `"newton_schulz"` iterates, as in the paper. `"rational"`
            takes one Cholesky inverse, which is quicker on a CPU; it refuses other `ns_steps` or
            `ns_coefficients`, and half-precision products. `"auto"` is `"rational"` on a CPU,
            unless an `ns_*` argument differs from its default.
        ns_dtype: The precision of the matrix products. `None` is the fastest safe one on the
            device, and `torch.int16` is for CPUs alone. float64 is never narrowed.
        adamw: A dict of `lr`, `betas`, `eps` or `weight_decay` for the parameters that get AdamW.
            It may hold such a dict for each of the roles `"embedding"`, `"head"` and `"vector"`.
            What is left out is the optimizer's `lr` up to 1e-3, its `weight_decay`, and torch's
            `betas` and `eps`. A `weight_decay` given here reaches vectors too.
        **options: The keywords of every `Optimizer`, such as `state_dtype`.

    Examples:
        >>> optimizer = rankone.Muon(model, lr=0.02, adamw={"lr": 3e-3})
        >>> optimizer.rates()
        {'muon': 0.02, 'adamw': 0.003}

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    _name = "Muon"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        weight_decay: float = _default["weight_decay"],
        momentum: float = _default["momentum"],
        nesterov: bool = _default["nesterov"],
        ns_coefficients: Coefficients = _default["ns_coefficients"],
        eps: float = _default["eps"],
        ns_steps: int = _default["ns_steps"],
        adjust_lr_fn: str | None = _default["adjust_lr_fn"],
        *,
        polar: str = _default["polar"],
        ns_dtype: torch.dtype | None = _default["ns_dtype"],
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))


@arguments_from(Muon)
class NorMuon(WithAdamW):
    """`Muon`, with its step evened out between a matrix's rows.

    Muon can still move some neurons much farther than others. NorMuon divides each row by its
    running size, then restores the length of Muon's step, so Muon's rates carry over:

        O = orthogonalize(N)                   turned so that it is tall
        v = beta2 v + (1 − beta2) mean(O²)     one number for each row
        U = O / √v,  D = U ‖O‖_F / ‖U‖_F

    Args:
        beta2: The share of each row's running mean square that a step keeps.

    Examples:
        >>> optimizer = rankone.NorMuon(model, lr=0.02, beta2=0.9)

    References:
        Li et al., "NorMuon: Making Muon more efficient and scalable", 2025.
    """

    _name = "NorMuon"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        weight_decay: float = _default["weight_decay"],
        momentum: float = _default["momentum"],
        nesterov: bool = _default["nesterov"],
        ns_coefficients: Coefficients = _default["ns_coefficients"],
        eps: float = _default["eps"],
        ns_steps: int = _default["ns_steps"],
        adjust_lr_fn: str | None = _default["adjust_lr_fn"],
        *,
        beta2: float = _default["beta2"],
        polar: str = _default["polar"],
        ns_dtype: torch.dtype | None = _default["ns_dtype"],
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))


@arguments_from(Muon)
class SNSU(WithAdamW):
    """`Muon` on each of a few equal blocks of a matrix's rows.

    The blocks do not depend on each other, so a rank that holds a whole block of a sharded weight
    needs nothing from the other ranks. The shape factor is the whole matrix's.

        D = [orthogonalize(N₁); orthogonalize(N₂); ...]

    Args:
        blocks: How many equal blocks the rows are cut into. Rows that do not divide stay in one.

    Examples:
        >>> optimizer = rankone.SNSU(model, lr=0.02, blocks=4)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix G.
    """

    _name = "SNSU"
    _default = TABLE[_name].defaults

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = _default["lr"],
        weight_decay: float = _default["weight_decay"],
        momentum: float = _default["momentum"],
        nesterov: bool = _default["nesterov"],
        ns_coefficients: Coefficients = _default["ns_coefficients"],
        eps: float = _default["eps"],
        ns_steps: int = _default["ns_steps"],
        adjust_lr_fn: str | None = _default["adjust_lr_fn"],
        *,
        blocks: int = _default["blocks"],
        polar: str = _default["polar"],
        ns_dtype: torch.dtype | None = _default["ns_dtype"],
        adamw: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, **settings_in(locals()))
