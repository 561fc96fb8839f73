"""The classes that take `torch.optim.AdamW`'s arguments."""

from __future__ import annotations

from typing import Any

import torch

from rankone._docstrings import arguments_from
from rankone._optimizer.adamw import ADAMW, InAdamWsPlace
from rankone._optimizer.base import Params
from rankone.optimizers._muon import SNSU, Muon, NorMuon
from rankone.optimizers._others import ROBN
from rankone.optimizers._settings import settings_in


@arguments_from(Muon)
class MuonAdamW(InAdamWsPlace, Muon):
    """`torch.optim.AdamW`, with `Muon` on the hidden matrices. Change the name and nothing else.

    Embeddings, output layers, norms and biases step as they did under AdamW, except that vectors
    do not decay. The hidden matrices follow the same schedule at a rate of their own. `routing()`
    shows which weight got which rule, and `rates()` shows both rates.

    Args:
        params: A module, parameters, named parameters or groups. Tensors are routed as they are
            in the model that owns them.
        lr: The rate of the weights that stay on AdamW. It is the one that schedulers see.
        betas: AdamW's decay rates for its two moments.
        eps: What AdamW adds to its denominator.
        weight_decay: A step shrinks a weight by `lr * weight_decay`, whatever the matrices' rate.
            Vectors, such as biases and norms, are spared unless their group gives another value.
        amsgrad: Refused if true.
        maximize: If true, climb the gradient instead of descending it.
        foreach: Accepted as in AdamW, and changes nothing.
        capturable: If true, keep a copy of each group's `lr` on the device, for CUDA graphs.
        differentiable: Refused if true.
        fused: False keeps to torch's operators. True is only a hint here, and takes the default
            path. To require rankone's CUDA kernels, put `"fused": True` in the groups.
        matrix_lr: The matrices' rate when the schedule is at `lr`, and the one new setting to
            tune. `None` takes a measured default that follows from the highest `lr` so far.
        momentum: The share of the running mean of a matrix's gradients that a step keeps.
        polar: How the matrices' direction is approximated: `"newton_schulz"`, `"rational"` or
            `"auto"`, which is the quicker rational form on a CPU. `None` is `"auto"`, or
            `"newton_schulz"` if you give any `ns_*` argument.
        ns_steps: How many Newton–Schulz steps to take. `None` is `Muon`'s default.
        **options: The other keywords of the matrices' optimizer, such as `adamw`, and those of
            every `Optimizer`, such as `state_dtype`.

    Examples:
        >>> optimizer = rankone.MuonAdamW(model.parameters(), lr=2e-3, weight_decay=0.1)
        >>> optimizer.rates()
        {'muon': 0.01, 'adamw': 0.002}

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = ADAMW["lr"],
        betas: tuple[float, float] = ADAMW["betas"],
        eps: float = ADAMW["eps"],
        weight_decay: float = ADAMW["weight_decay"],
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        matrix_lr: float | None = None,
        momentum: float = Muon._default["momentum"],
        nesterov: bool = Muon._default["nesterov"],
        polar: str | None = None,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = Muon._default["adjust_lr_fn"],
        **options: Any,
    ) -> None:
        self._start(params, options, settings_in(locals()))


@arguments_from(MuonAdamW, NorMuon)
class NorMuonAdamW(InAdamWsPlace, NorMuon):
    """Like `MuonAdamW`, with `NorMuon` on the hidden matrices.

    NorMuon evens out Muon's step between a matrix's rows, and takes the same `matrix_lr`.

    Examples:
        >>> optimizer = rankone.NorMuonAdamW(model.parameters(), lr=2e-3, beta2=0.9)

    References:
        Li et al., "NorMuon: Making Muon more efficient and scalable", 2025.
    """

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = ADAMW["lr"],
        betas: tuple[float, float] = ADAMW["betas"],
        eps: float = ADAMW["eps"],
        weight_decay: float = ADAMW["weight_decay"],
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        matrix_lr: float | None = None,
        momentum: float = NorMuon._default["momentum"],
        nesterov: bool = NorMuon._default["nesterov"],
        polar: str | None = None,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = NorMuon._default["adjust_lr_fn"],
        beta2: float = NorMuon._default["beta2"],
        **options: Any,
    ) -> None:
        self._start(params, options, settings_in(locals()))


@arguments_from(MuonAdamW, SNSU)
class SNSUAdamW(InAdamWsPlace, SNSU):
    """Like `MuonAdamW`, with `SNSU` on the hidden matrices.

    SNSU runs Muon on each block of a matrix's rows, which suits weights that are sharded by rows.

    Examples:
        >>> optimizer = rankone.SNSUAdamW(model.parameters(), lr=2e-3, blocks=4)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix G.
    """

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = ADAMW["lr"],
        betas: tuple[float, float] = ADAMW["betas"],
        eps: float = ADAMW["eps"],
        weight_decay: float = ADAMW["weight_decay"],
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        matrix_lr: float | None = None,
        momentum: float = SNSU._default["momentum"],
        nesterov: bool = SNSU._default["nesterov"],
        polar: str | None = None,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = SNSU._default["adjust_lr_fn"],
        blocks: int = SNSU._default["blocks"],
        **options: Any,
    ) -> None:
        self._start(params, options, settings_in(locals()))


@arguments_from(MuonAdamW, ROBN)
class ROBNAdamW(InAdamWsPlace, ROBN):
    """Like `MuonAdamW`, with `ROBN` on the hidden matrices.

    ROBN normalizes rows in a random basis. Its step is far cheaper than Muon's, and its default
    `matrix_lr` is lower.

    Examples:
        >>> optimizer = rankone.ROBNAdamW(model.parameters(), lr=2e-3, seed=1)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", algorithm 1.
    """

    def __init__(
        self,
        params: Params,
        lr: float | torch.Tensor = ADAMW["lr"],
        betas: tuple[float, float] = ADAMW["betas"],
        eps: float = ADAMW["eps"],
        weight_decay: float = ADAMW["weight_decay"],
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        matrix_lr: float | None = None,
        momentum: float = ROBN._default["momentum"],
        nesterov: bool = ROBN._default["nesterov"],
        basis: str = ROBN._default["basis"],
        **options: Any,
    ) -> None:
        self._start(params, options, settings_in(locals()))
