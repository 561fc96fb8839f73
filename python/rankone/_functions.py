"""The public functions."""

from collections.abc import Sequence
from typing import Any

import torch

from rankone._binary import _C
from rankone._optimizer.table import TABLE

Coefficients = str | Sequence[float] | Sequence[Sequence[float]]
_MUON = TABLE["Muon"].defaults


def check_tensor(function: str, given: Any) -> None:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{function} needs a tensor, but got {type(given).__name__}")


def orthogonalize(
    m: torch.Tensor,
    ns_steps: int = _MUON["ns_steps"],
    ns_coefficients: Coefficients = _MUON["ns_coefficients"],
    eps: float = _MUON["eps"],
    *,
    polar: str = _MUON["polar"],
    ns_dtype: torch.dtype | None = None,
    fused: bool | None = None,
) -> torch.Tensor:
    """Push the singular values of each matrix towards 1, and keep its singular vectors.

    This is the direction that `Muon` steps against. For m = U Σ Vᵀ it approximates U Vᵀ, at a
    small part of the cost of an SVD.

    Args:
        m: Matrices, shaped (..., rows, columns).
        ns_steps: How many Newton–Schulz steps to take. More of them lift smaller singular values.
        ns_coefficients: The polynomial of a Newton–Schulz step: `"jordan"`, `"polar_express"`,
            one triple, or a triple for each step, of which the last repeats.
        eps: The least norm that a matrix is divided by.
        polar: `"newton_schulz"`, `"rational"` or `"auto"`, as in `Muon`.
        ns_dtype: The precision of the matrix products. `None` is the fastest safe one.
        fused: False keeps to torch's operators, where a CPU would take rankone's kernels.

    Returns:
        A tensor with the shape and dtype of `m`. It carries no gradient.

    Examples:
        >>> values = torch.linalg.svdvals(rankone.orthogonalize(torch.randn(64, 256)))
        >>> bool(0.6 < values.min() and values.max() < 1.25)
        True

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024.
    """
    check_tensor("orthogonalize", m)
    settings = {
        "ns_steps": ns_steps,
        "ns_coefficients": ns_coefficients,
        "eps": eps,
        "polar": polar,
        "ns_dtype": ns_dtype,
        "fused": fused,
    }
    result: torch.Tensor = _orthogonalize_untraced(m, settings)
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _orthogonalize_untraced(m: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    return _C.orthogonalize(m, settings)


def build_info() -> dict[str, Any]:
    """Describe the compiled library, for a log or a bug report. It never builds the CUDA kernels.

    Returns:
        A dict of rankone's `version`, the `torch` that it was built for, the CPU kernels' `isa`
            and `threads`, and the `cuda` toolkit that built the CUDA kernels. Until those
            are built, `cuda` is `None` and `why_no_cuda` gives the reason.

    Examples:
        >>> rankone.build_info()["version"] == rankone.__version__
        True
    """
    return _C.build_info()
