"""The potentials that are written in C++. Each class here holds only its settings."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import ClassVar

import torch

from rankone._binary import _C
from rankone._docstrings import arguments_from
from rankone._functions import Coefficients, check_tensor, orthogonalize
from rankone._optimizer.table import TABLE, plain
from rankone.potentials._base import Decomposition, Potential, State, draws_for

_MUON, _ROBN = TABLE["Muon"].defaults, TABLE["ROBN"].defaults


def _checked(
    method: str, m: torch.Tensor, step: int, index: int, block: int
) -> tuple[torch.Tensor, tuple[int, int, int]]:
    check_tensor(method, m)
    for name, given in (("step", step), ("index", index), ("block", block)):
        if not hasattr(given, "__index__"):
            raise TypeError(f"{name} must be an integer, but got {given!r}")
        if not 0 <= operator.index(given) < 2**62:
            raise ValueError(f"{name} must be at least 0 and below 2**62, but got {given}")
    return m, (int(step), int(index), int(block))


@dataclasses.dataclass(frozen=True)
class _BuiltIn(Potential):
    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        self._native()

    def _native(self) -> _C.Potential:
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return _C.Potential(self._kind, settings)

    def _for_engine(self) -> _C.Potential:
        # The engine fuses the C++ classes, which would bypass a subclass's methods.
        return self._native() if type(self).__module__ == __name__ else super()._for_engine()

    @property
    def name(self) -> str:
        return type(self).__name__ + self._native().name().removeprefix(self._kind)

    def value(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        return self._native().value(*_checked("value", m, step, index, block))

    def subgradient(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        return self._native().subgradient(*_checked("subgradient", m, step, index, block))

    def dual_norm(
        self, y: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        return self._native().dual_norm(*_checked("dual_norm", y, step, index, block))

    def decompose(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> Decomposition:
        return Decomposition(
            *self._native().decompose(*_checked("decompose", m, step, index, block))
        )

    def direction(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        return self._native().direction(*_checked("direction", m, step, index, block))

    def directions(
        self,
        batch: torch.Tensor,
        *,
        step: torch.Tensor | int = 0,
        index: Sequence[int] | int = 0,
        block: Sequence[int] | int = 0,
        state: State | None = None,
    ) -> torch.Tensor:
        check_tensor("directions", batch)
        return self._native().directions(batch, *draws_for(batch, step, index, block))


@dataclasses.dataclass(frozen=True)
class Frobenius(_BuiltIn):
    """K(m) = √n ‖m‖_F with n = min(rows, columns): the potential of `NormalizedSGD`.

    Its dual norm is ‖y‖_F / √n. Its rank-one system has n terms with equal coefficients.

    Args:
        eps: `direction` divides by the larger of this and ‖m‖_F.

    Examples:
        >>> rankone.potentials.Frobenius().value(torch.tensor([[3.0, 4.0]]))
        tensor(5.)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix A.1.
    """

    _kind = "Frobenius"
    eps: float = TABLE["NormalizedSGD"].defaults["eps"]


@dataclasses.dataclass(frozen=True)
class L1(_BuiltIn):
    """K(m) = Σ |mᵢⱼ|: the potential of `Lion`.

    Its dual norm is the largest magnitude of an entry. Its rank-one system has a term for each
    entry, in row-major order, so `decompose` needs rows × columns × (rows + columns) ≤ 2²⁶.

    Examples:
        >>> rankone.potentials.L1().subgradient(torch.tensor([[0.5, -3.0, 0.0]]))
        tensor([[ 1., -1.,  0.]])

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", section 2.
    """

    _kind = "L1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _NewtonSchulz(_BuiltIn):
    ns_steps: int = _MUON["ns_steps"]
    ns_coefficients: Coefficients = _MUON["ns_coefficients"]
    eps: float = _MUON["eps"]
    ns_dtype: torch.dtype | None = None
    fused: bool | None = None
    polar: str = _MUON["polar"]

    def __post_init__(self) -> None:
        # A list would leave the potential open to change, and without a hash.
        object.__setattr__(self, "ns_coefficients", plain(self.ns_coefficients))
        super().__post_init__()


@arguments_from(orthogonalize)
@dataclasses.dataclass(frozen=True)
class Nuclear(_NewtonSchulz):
    """K(m) = the sum of the singular values: the potential of `Muon`.

    Its dual norm is the largest singular value. `subgradient` takes an SVD, and leaves out
    singular values that are only rounding error. `direction` is `rankone.orthogonalize`, and the
    arguments affect nothing else.

    Examples:
        >>> rankone.potentials.Nuclear().value(torch.tensor([[3.0, 0.0], [0.0, -4.5]]))
        tensor(7.5000)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix A.2.
    """

    _kind = "Nuclear"


@arguments_from(orthogonalize)
@dataclasses.dataclass(frozen=True)
class SplitNuclear(_NewtonSchulz):
    """K(m) = the sum of the nuclear norms of equal blocks of rows: the potential of `SNSU`.

    Its dual norm is the largest singular value of any block. `direction` is
    `rankone.orthogonalize` of each block.

    Args:
        blocks: How many equal blocks the rows are cut into. Rows that do not divide stay in one.

    Examples:
        >>> rankone.potentials.SplitNuclear(blocks=2).value(torch.tensor([[3.0], [4.5]]))
        tensor(7.5000)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix G.
    """

    _kind = "SplitNuclear"
    blocks: int = TABLE["SNSU"].defaults["blocks"]


@dataclasses.dataclass(frozen=True)
class RowNorm(_BuiltIn):
    """K(m) = Σᵢ ‖(Aᵀm)ᵢ‖₂ for a random basis A of the longer side: the potential of `ROBN`.

    Its dual norm is the largest row norm of Aᵀy. Its rank-one system pairs the columns of A with
    the rows of Aᵀm. A wide matrix is transposed first.

    Args:
        basis: `"hadamard"`, `"gaussian"` or `"haar"`, as in `ROBN`. A Gaussian basis is only
            roughly orthogonal, so with it `dual_norm` and `decompose` are only rough too.
        seed: Picks the basis, together with each call's `step`, `index` and `block`.
        eps: `direction` divides each row by its norm plus this.

    Examples:
        >>> potential, m = rankone.potentials.RowNorm(seed=1), torch.randn(8, 4)
        >>> a = potential.draw_basis(m, step=3)
        >>> torch.allclose(potential.value(m, step=3), (a.T @ m).norm(dim=1).sum())
        True

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix E.
    """

    _kind = "RowNorm"
    basis: str = _ROBN["basis"]
    seed: int = _ROBN["seed"]
    eps: float = 0.0

    def draw_basis(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        """Return A, whose side is at most 16,384. `ROBN` draws the same one from the same `seed`.

        Args:
            m: A matrix whose shape, dtype and device A is to fit.
        """
        (a,) = self._native().bases(*_checked("draw_basis", m, step, index, block))
        return a


@arguments_from(RowNorm)
@dataclasses.dataclass(frozen=True)
class RotatedL1(_BuiltIn):
    """K(m) = Σ |(UᵀmV)ᵢⱼ| for two random bases U and V: Lion, turned anew at each step.

    Its dual norm is the largest magnitude in UᵀyV. Its rank-one system pairs each column of U
    with each of V, so `decompose` has the size limit of `L1`'s.

    Examples:
        >>> optimizer = rankone.LionK(model, rankone.potentials.RotatedL1(seed=1))

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", appendix B.
    """

    _kind = "RotatedL1"
    basis: str = _ROBN["basis"]
    seed: int = _ROBN["seed"]

    def draw_basis(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return U and V, whose sides are at most 16,384.

        Args:
            m: A matrix whose shape, dtype and device they are to fit.
        """
        u, v = self._native().bases(*_checked("draw_basis", m, step, index, block))
        return u, v
