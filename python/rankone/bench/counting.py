"""What a step asks of an accelerator: its operators, and the kernels that CUDA runs for them.

On the `meta` device a step takes the branches that a GPU takes, computes nothing, and raises if the
host reads a tensor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_OVERWRITES = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_"}
_MOVES_NOTHING = {"_unsafe_view", "unsafe_split", "lift_fresh", "resize_"}
# The argument that has each product's inner size as its last.
_PRODUCTS = {"mm": "self", "bmm": "self", "addmm": "mat1", "baddbmm": "batch1"}
_PRODUCTS |= {"addmm_": "mat1", "baddbmm_": "batch1"}
# What one launch of a list operator holds, before CUDA 13: by the number of lists, and in all.
_TENSORS_A_LAUNCH = (110, 64, 48, 36, 30)
_ELEMENTS_A_LAUNCH = 320 * 65536


@dataclass(frozen=True)
class Product:
    count: int
    rows: int
    columns: int
    inner: int
    dtype: torch.dtype

    @property
    def flops(self) -> int:
        return 2 * self.count * self.rows * self.columns * self.inner


@dataclass(frozen=True)
class Work:
    """An operator, or a copy that is hidden in one."""

    name: str
    bytes: int  # Each tensor that it reads, and each that it writes.
    launches: int = 1
    product: Product | None = None
    is_hidden: bool = False


@dataclass
class Count:
    work: list[Work] = field(default_factory=list)  # In order.
    views: int = 0  # These and allocations cost only the host.

    @property
    def operators(self) -> list[Work]:
        return [each for each in self.work if not each.is_hidden]

    @property
    def hidden_copies(self) -> list[Work]:
        return [each for each in self.work if each.is_hidden]

    @property
    def launches(self) -> int:
        return sum(each.launches for each in self.work)

    @property
    def flops(self) -> int:
        return sum(each.product.flops for each in self.work if each.product)


def bytes_of(work: Sequence[Work]) -> int:
    return sum(each.bytes for each in work)


def count(call: Callable[[], object]) -> Count:
    counter = _Counter()
    with counter:
        call()
    return counter.count


def count_step(optimizer: torch.optim.Optimizer) -> Count:
    """Of a second step, since the first makes the state."""
    optimizer.step()
    return count(optimizer.step)


def meta_weights(shapes: Sequence[Sequence[int]], dtype: torch.dtype) -> list[Tensor]:
    weights = [torch.empty(each, dtype=dtype, device="meta", requires_grad=True) for each in shapes]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    return weights


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = Count()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if op.namespace == "profiler":
            return result
        if op.is_view or "empty" in name or name in _MOVES_NOTHING:
            self.count.views += max(1, len(tensors_in(result)))
            return result
        names = (argument.name for argument in op._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        # A product accumulates into its result, so ATen first copies the addend there.
        if name in ("addmm", "baddbmm") and given.get("beta") != 0 and given["self"] is not result:
            self.count.work.append(Work("copy_", _bytes([given["self"], result]), is_hidden=True))
        moved = _bytes_moved(name, op._schema.arguments, given, result)
        product = _product(given[_PRODUCTS[name]], result) if name in _PRODUCTS else None
        self.count.work.append(Work(name, moved, _launches(name, given), product))
        return result


def tensors_in(values: object) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _bytes(values: object) -> int:
    """A broadcast dimension is read once."""

    def distinct(x: Tensor) -> int:
        return math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)

    return sum(distinct(x) * x.itemsize for x in tensors_in(values))


def _bytes_moved(name: str, arguments: Any, given: Mapping[str, Any], result: object) -> int:
    # Fused AdamW writes to the gradients only if it is given a scale.
    written = [each for each in arguments if each.is_write and each.name != "grads"]
    if not written:
        return _bytes([given, result])
    updated = [given[each.name] for each in written if not (each.is_out or name in _OVERWRITES)]
    return _bytes([given, updated])


def _product(left: Tensor, result: Tensor) -> Product:
    *batch, rows, columns = result.shape
    return Product(math.prod(batch), rows, columns, left.shape[-1], left.dtype)


def _launches(name: str, given: Mapping[str, Any]) -> int:
    if not name.startswith(("_foreach_", "_fused_")):
        return 1
    lists = [
        tensors
        for key, value in given.items()
        if isinstance(value, list | tuple)
        and key != "state_steps"
        and (tensors := tensors_in(value))
    ]
    # ATen takes a list apart if a tensor has gaps, or if its dtypes differ.
    dtypes = [{x.dtype for x in each} for each in lists]
    mixes = max(map(len, dtypes)) > 1 or (name != "_foreach_copy_" and len(set.union(*dtypes)) > 1)
    if mixes or not all(x.is_contiguous() for each in lists for x in each):
        return len(lists[0])
    by_tensors = len(lists[0]) / _TENSORS_A_LAUNCH[len(lists) - 1]
    return math.ceil(max(by_tensors, sum(x.numel() for x in lists[0]) / _ELEMENTS_A_LAUNCH))
