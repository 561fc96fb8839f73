"""Optimizers that take `torch.optim.AdamW`'s arguments."""

import inspect
from typing import Any, TypeVar

import torch

from rankone._binary import _C
from rankone._optimizer.base import Optimizer, Params

_Self = TypeVar("_Self", bound="WithAdamW")
ADAMW = {key: each.default for key, each in inspect.signature(torch.optim.AdamW).parameters.items()}


def in_adamws_terms(**arguments: Any) -> dict[str, Any]:
    """The defaults that AdamW's groups would have, with ours. `matrix_lr` marks them as such."""
    for key in ("amsgrad", "differentiable"):
        if arguments[key]:
            raise ValueError(f"rankone's AdamW has no {key}, but got {key}=True")
    return arguments | {"decoupled_weight_decay": True}


def _with_defaults(optimizer: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """Adds those that differ from the plain constructor's. None leaves these two to them."""
    unset = {key for key in ("polar", "ns_steps") if keywords.get(key, 0) is None}
    keywords = {key: value for key, value in keywords.items() if key not in unset}
    given = [key for key, value in keywords.items() if value is not None]
    return keywords | _C.defaults_in_adamw_terms(optimizer, given)


class WithAdamW(Optimizer):
    """An optimizer that leaves to AdamW whatever is not a hidden matrix."""

    @classmethod
    def from_adamw(
        cls: type[_Self],
        params: Params,
        lr: float | torch.Tensor = ADAMW["lr"],
        betas: tuple[float, float] = ADAMW["betas"],
        eps: float = ADAMW["eps"],
        weight_decay: float = ADAMW["weight_decay"],
        amsgrad: bool = False,
        *,
        matrix_lr: float | None = None,
        foreach: bool | None = None,
        differentiable: bool = False,
        **keywords: Any,
    ) -> _Self:
        """Build this optimizer from the arguments that you tuned for `torch.optim.AdamW`.

        The groups hold what AdamW's would, so your loop and schedule stay as they are.
        `Muon.from_adamw` builds the same thing as `MuonAdamW`, and each loads the other's
        checkpoints. `NormalizedSGD` and `LionK` have no such class, but have this method.

        Args:
            params: A module, parameters, named parameters or groups.
            lr: The rate of the weights that stay on AdamW.
            betas: AdamW's decay rates for its two moments.
            eps: What AdamW adds to its denominator.
            weight_decay: A step shrinks all weights but vectors by `lr * weight_decay`.
            amsgrad: Refused if true.
            matrix_lr: The matrices' rate when the schedule is at `lr`. Left out, it follows from
                the highest `lr` so far. `LionK` requires it.
            foreach: Accepted as in AdamW, and changes nothing.
            differentiable: Refused if true.
            **keywords: The optimizer's own, such as `momentum`, or `LionK`'s `potential`. `polar`
                and `fused` are as in `MuonAdamW`.

        Examples:
            >>> rankone.Muon.from_adamw(model, lr=2e-3, betas=(0.9, 0.95), matrix_lr=0.02).rates()
            {'muon': 0.02, 'adamw': 0.002}
        """
        adamws = in_adamws_terms(
            betas=betas,
            eps=eps,
            amsgrad=amsgrad,
            foreach=foreach,
            differentiable=differentiable,
            matrix_lr=matrix_lr,
        )
        keywords |= {"lr": lr, "weight_decay": weight_decay, "_adamws": adamws}
        return cls(params, **_with_defaults(cls._name, keywords))


class InAdamWsPlace(WithAdamW):
    """A class whose constructor is `from_adamw`."""

    def _start(self, params: Params, options: dict[str, Any], arguments: dict[str, Any]) -> None:
        settings = _with_defaults(self._name, options | arguments)
        options = {key: settings.pop(key) for key in options.keys() & settings.keys()}
        Optimizer.__init__(self, params, options, **in_adamws_terms(**settings))
