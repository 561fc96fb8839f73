"""Reads DTensors: which ranks hold them, and what part each holds."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from rankone._distributed import deepspeed, fsdp1

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

Box = tuple[tuple[int, int], ...]  # (first index, count) in each dimension


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    # Importing the module takes a second, and without it there are no DTensors.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def whole_shape(param: torch.Tensor) -> torch.Size:
    """The shape that the model gave a weight, whatever a trainer has left of it on this rank."""
    if fsdp1.has_flattened(param):
        return fsdp1.whole_shape(param)
    shape = deepspeed.whole_shape(param)
    return param.shape if shape is None else shape


def local(tensor: Any) -> Any:
    """This rank's own elements of a DTensor, ready to be read. Anything else is left as it is."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def local_grad(param: torch.Tensor) -> Any:
    grad = param.grad
    if is_dtensor(param) and is_dtensor(grad) and grad.placements != param.placements:
        # Sequence parallelism, for one, leaves a replicated weight's gradient a partial sum.
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def mark_changed(params: Iterable[torch.Tensor]) -> None:
    """Autograd watches a DTensor's own version, and the engine writes only to its shard."""
    stepped = [param for param in params if is_dtensor(param) and param.grad is not None]
    torch.autograd.graph.increment_version(stepped)


def like(param: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """State for `param` that is placed as it is, from this rank's elements."""
    if not is_dtensor(param):
        return shard
    # int8's scales have a few numbers a row.
    shape = param.shape if shard.shape == local(param).shape else (len(param), *shard.shape[1:])
    whole = torch.empty(shape, dtype=shard.dtype, device="meta")
    meta: Any = type(param._spec.tensor_meta)
    spec = dataclasses.replace(
        param._spec, tensor_meta=meta(whole.shape, whole.stride(), whole.dtype)
    )
    # DTensor.from_local would move the state of an offloaded parameter to the accelerator.
    return sys.modules["torch.distributed.tensor"].DTensor(shard, spec, requires_grad=False)  # type: ignore[no-any-return]


def cuts_only_rows(name: str, param: torch.Tensor) -> bool:
    return is_dtensor(param) and not any(_cuts(name, param)[1:])


def part_of(name: str, param: torch.Tensor, key: str, saved: Any, is_sharded: bool) -> Any:
    """What this rank needs of a checkpoint's tensor. Either it or `param` may be a DTensor."""
    if not (is_sharded and is_dtensor(param) and isinstance(saved, torch.Tensor)):
        return saved.full_tensor() if is_dtensor(saved) else saved
    cut = [dim for dim, ways in enumerate(_cuts(name, param)[: saved.ndim]) if ways]
    if any(saved.shape[dim] != param.shape[dim] for dim in cut):
        raise ValueError(
            f"{name} has shape {tuple(param.shape)}, but the checkpoint's {key} has shape "
            f"{tuple(saved.shape)}"
        )
    if is_dtensor(saved):
        if (saved.device_mesh, saved.placements) == (param.device_mesh, param.placements):
            return local(saved)
        saved = saved.full_tensor()
    box = boxes(name, param)[torch.distributed.get_rank()]
    for dim in cut:
        saved = saved.narrow(dim, *box[dim])
    return saved


def ranks_of(mesh: DeviceMesh) -> list[int]:
    ranks: list[int] = mesh.mesh.flatten().tolist()
    return ranks


def boxes(name: str, param: DTensor) -> dict[int, Box]:
    """What each rank of the mesh holds, by its global rank."""
    mesh = param.device_mesh
    cuts = _cuts(name, param)
    return dict(zip(ranks_of(mesh), _boxes(tuple(param.shape), mesh.shape, cuts), strict=True))


def _cuts(name: str, param: DTensor) -> tuple[tuple[int, ...], ...]:
    """For each dimension of the tensor, the mesh dimensions that cut it, coarsest first."""
    cuts: list[list[int]] = [[] for _ in param.shape]
    placements: Sequence[Any] = param.placements
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if placement.is_replicate():
            continue
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            # FSDP2 over tensor parallelism cuts what `split_factor` ways of the latter have left.
            order, factor = cuts[placement.dim], getattr(placement, "split_factor", 1)
            sizes = (param.device_mesh.shape[dim] for dim in order)
            ways = list(itertools.accumulate(sizes, int.__mul__, initial=1))
            if factor in ways:
                order.insert(ways.index(factor), mesh_dim)
                continue
        raise ValueError(
            f"{name} has the placement {placement!r} on dimension {mesh_dim} of its "
            "mesh, but rankone needs each rank to hold a copy of it, or one contiguous shard"
        )
    return tuple(map(tuple, cuts))


@functools.cache
def _boxes(
    shape: tuple[int, ...], mesh_shape: tuple[int, ...], cuts: tuple[tuple[int, ...], ...]
) -> list[Box]:
    def held(count: int, mesh_dims: Sequence[int], coordinate: Sequence[int]) -> tuple[int, int]:
        first = 0
        for dim in mesh_dims:
            chunk = -(-count // mesh_shape[dim])  # as torch.chunk cuts: the last may be empty
            skipped = min(count, chunk * coordinate[dim])
            first, count = first + skipped, min(chunk, count - skipped)
        return first, count

    return [
        tuple(held(size, dims, coordinate) for size, dims in zip(shape, cuts, strict=True))
        for coordinate in itertools.product(*map(range, mesh_shape))
    ]
