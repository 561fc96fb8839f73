"""The class that a potential written in Python derives from, and how the engine calls it."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from rankone._binary import _C

State = Mapping[str, torch.Tensor]

_DRAW = ("step", "index", "block")
# Each stands in for those before it, and is what an optimizer prefers.
_SHORTCUTS = ("subgradient", "direction", "directions")


class Decomposition(NamedTuple):
    """A matrix as a sum of orthonormal terms of rank one: `left @ diag(coefficients) @ right.T`.

    Attributes:
        coefficients: One for each term, zeros included. Their magnitudes add up to K(m).
        left: Unit columns, shaped (rows, terms).
        right: Unit columns, shaped (columns, terms).

    Examples:
        >>> m = torch.randn(4, 6)
        >>> coefficients, left, right = rankone.potentials.Nuclear().decompose(m)
        >>> torch.allclose(left @ coefficients.diag() @ right.T, m, atol=1e-5)
        True
    """

    coefficients: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor


class Potential:
    """A norm K on matrices, whose subgradient is the direction that an optimizer steps against.

    To write an optimizer of your own, subclass this, define `subgradient`, and pass an instance
    to `rankone.LionK`. The other methods are optional.

    Matrices are float32 or float64, shaped (out, in), on any device. An optimizer hands your
    methods a contiguous copy, and only those of the keywords below that they declare. Take any
    randomness from these keywords, so that a run can be resumed.

    Keyword Args:
        step (int): The weight's step count, from 1. On an accelerator, declaring it makes the
            host wait for the device, except in `directions`.
        index (int): The weight's position in the optimizer.
        block (int): The matrix's number within the weight: expert × parts + part.

    Examples:
        >>> class RowSum(rankone.potentials.Potential):
        ...     def subgradient(self, m):
        ...         return torch.nn.functional.normalize(m, dim=1)
        >>> RowSum().value(torch.tensor([[3.0, 4.0], [0.0, 2.0]]))
        tensor(7.)
        >>> optimizer = rankone.LionK(model, RowSum(), lr=0.02)

    References:
        "Rank-One Potential Geometry for Normalized Optimizers", section 2.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A parent's shortcut knows nothing of a method that its child has replaced.
        nearest = len(cls.__mro__)
        for method in _SHORTCUTS:
            depth = next(i for i, owner in enumerate(cls.__mro__) if method in vars(owner))
            if nearest < depth and cls.__mro__[depth] is not Potential:
                setattr(cls, method, getattr(Potential, method))
            nearest = min(nearest, depth)

    @property
    def name(self) -> str:
        """Which norm this is: by default, the class's name. Add any setting that changes the norm.

        A checkpoint loads only under the name that it was saved with.
        """
        return type(self).__name__

    def subgradient(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        """Return an exact subgradient of K, shaped like `m`. Every subclass must define it.

        Args:
            m: One matrix.
        """
        raise NotImplementedError(f"{self.name} must define subgradient")

    def value(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        """Return K(m) as a scalar. By default it is ⟨subgradient(m), m⟩, which holds for any norm.

        Args:
            m: One matrix.
        """
        return (_ask(self, "subgradient", m.clone(), step, index, block) * m).sum()

    def dual_norm(
        self, y: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        """Return the largest ⟨y, m⟩ with K(m) ≤ 1. `Monitor` needs it for its `constraint`.

        Args:
            y: One matrix.
        """
        raise NotImplementedError(f"{self.name} does not define dual_norm")

    def decompose(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> Decomposition:
        """Write `m` in the potential's rank-one system. No optimizer calls this.

        Args:
            m: One matrix.
        """
        raise NotImplementedError(f"{self.name} does not define decompose")

    def state_shapes(self, rows: int, columns: int) -> Mapping[str, Sequence[int]]:
        """Declare the tensors that the optimizer is to keep for each matrix between steps.

        They start as zeros, in the matrix's dtype, and are saved in checkpoints. A step, and
        nothing else, passes them to `direction` as the keyword `state`. Update them in place, or
        assign to `state[name]`. The change counts only if the step is taken.

        Args:
            rows: The matrix's number of outputs.
            columns: Its number of inputs.

        Returns:
            A shape for each name. By default there are none.
        """
        return {}

    def direction(
        self, m: torch.Tensor, *, step: int = 0, index: int = 0, block: int = 0
    ) -> torch.Tensor:
        """Return what an optimizer steps against: the subgradient, or a faster approximation.

        Args:
            m: One matrix.
        """
        return _ask(self, "subgradient", m, step, index, block)

    def directions(
        self,
        batch: torch.Tensor,
        *,
        step: torch.Tensor | int = 0,
        index: Sequence[int] | int = 0,
        block: Sequence[int] | int = 0,
        state: State | None = None,
    ) -> torch.Tensor:
        """Return `direction` for each matrix of a batch. Override it to do them all at once.

        Args:
            batch: Matrices of one shape, stacked as (count, out, in).
            step: From an optimizer, an int64 tensor on the batch's device, with an entry for each
                matrix. A single number stands for all of them.
            index: A list with an entry for each matrix, or a single number.
            block: A list with an entry for each matrix, or a single number.
            state: The tensors of `state_shapes`, each stacked with an entry for each matrix.
        """
        steps, indices, blocks = draws_for(batch, step, index, block)
        asked = "direction" if _defines(self, "direction") else "subgradient"
        # Reading the steps waits for the device.
        counts = steps.tolist() if "step" in _declared(_function(self, asked)) else [0] * len(steps)
        draws = zip(batch, counts, indices, blocks, strict=True)
        result = torch.empty_like(batch)
        for position, (m, *draw) in enumerate(draws):
            own = {name: values[position] for name, values in (state or {}).items()}
            result[position] = _ask(self, "direction", m, *draw, state=own)
        return result

    def _for_engine(self) -> _C.Potential:
        if not _defines(self, "subgradient"):
            raise TypeError(f"the potential {self.name} must define subgradient")
        answer = functools.partial(_answer_engine, self)
        if not _defines(self, "state_shapes"):
            return _C.python_potential(self.name, answer, None)
        method = "directions" if _defines(self, "directions") else "direction"
        if "state" not in _declared(_function(self, method)):
            raise TypeError(f"{self.name} defines state_shapes, so its {method} must take `state`")
        return _C.python_potential(self.name, answer, functools.partial(_checked_shapes, self))


def draws_for(
    batch: torch.Tensor,
    step: torch.Tensor | int,
    index: Sequence[int] | int,
    block: Sequence[int] | int,
) -> tuple[torch.Tensor, Sequence[int], Sequence[int]]:
    """An entry for each matrix. A single number stands for all of them."""

    def each(given: Sequence[int] | int) -> Sequence[int]:
        return [given] * len(batch) if isinstance(given, int) else given

    steps = step if isinstance(step, torch.Tensor) else torch.tensor(each(step))
    return steps, each(index), each(block)


def _function(potential: Potential, method: str) -> Any:
    bound = getattr(potential, method)
    return getattr(bound, "__func__", bound)


def _defines(potential: Potential, method: str) -> bool:
    return _function(potential, method) is not getattr(Potential, method)


def _checked_shapes(potential: Potential, rows: int, columns: int) -> dict[str, list[int]]:
    shapes = potential.state_shapes(rows, columns)
    try:
        return {name + "": [*map(operator.index, shape)] for name, shape in shapes.items()}
    except (AttributeError, TypeError):
        raise TypeError(
            f"{potential.name}.state_shapes must return a dict from names to tuples of sizes, but "
            f"returned {shapes!r}"
        ) from None


def _answer_engine(
    potential: Potential, method: str, m: torch.Tensor, *draw_and_state: Any
) -> torch.Tensor | None:
    *draw, state = draw_and_state
    if method == "directions":
        return _ask(potential, method, m.contiguous(), *draw, state=state)
    try:
        # The monitor goes on using its matrix, whatever the method does to it.
        return _ask(potential, method, m.clone(memory_format=torch.contiguous_format), *draw)
    except NotImplementedError:
        if method != "dual_norm":
            raise
        return None


def _ask(
    potential: Potential, method: str, m: torch.Tensor, *draw: Any, state: State | None = None
) -> torch.Tensor:
    """Call a method that may be the user's, and check what it returns."""
    declared = _declared(_function(potential, method))
    keywords = {key: given for key, given in zip(_DRAW, draw, strict=True) if key in declared}
    if state is not None and "state" in declared and _defines(potential, "state_shapes"):
        keywords["state"] = dict(state)
    result = getattr(potential, method)(m, **keywords)
    if state is not None and "state" in keywords:
        _keep_assigned(potential, state, keywords["state"])
    is_scalar = method in ("value", "dual_norm")
    if is_scalar and isinstance(result, Real):
        result = m.new_tensor(result)
    if not isinstance(result, torch.Tensor):
        raise TypeError(
            f"{potential.name}.{method} must return a tensor, but returned {type(result).__name__}"
        )
    if result.is_complex():
        raise TypeError(f"{potential.name}.{method} must be real, but returned {result.dtype}")
    shape = () if is_scalar else tuple(m.shape)
    if result.shape != shape:
        raise ValueError(
            f"{potential.name}.{method} must return a tensor of shape {shape}, but returned shape "
            f"{tuple(result.shape)}"
        )
    return result.to(m)


def _keep_assigned(potential: Potential, state: State, after: State) -> None:
    """`state[name] = new` counts as much as an update in place."""
    for name in state.keys() | after.keys():
        kept, new = state.get(name), after.get(name)
        if kept is None or not isinstance(new, torch.Tensor) or new.shape != kept.shape:
            raise ValueError(
                f"{potential.name} must leave state[{name!r}] as state_shapes declares it"
            )
    # All are copied first, since one may be another's old tensor.
    assigned = {name: new.clone() for name, new in after.items() if new is not state[name]}
    for name, new in assigned.items():
        state[name].copy_(new)


@functools.lru_cache(maxsize=256)
def _declared(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # one of torch's own functions, such as torch.sign
        return ()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return (*parameters, *_DRAW) if takes_any else tuple(parameters)
