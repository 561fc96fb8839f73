"""Process groups of rankone's own, which only their members take part in making."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

# By default group, so that they go when it is destroyed.
_MADE: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def of_ranks(ranks: Sequence[int], like: dist.ProcessGroup, backend: str | None = None) -> Any:
    """A collective of these ranks the first time. It has `like`'s timeout, and else its backend.

    `dist.new_group` will not do. It names groups by a count, so ranks that make more than others
    later hang. And it splits a NCCL world that has a `device_id`, which every rank must join.
    """
    c10d: Any = dist.distributed_c10d
    world = c10d._get_default_group()
    backend = backend or dist.get_backend(like)
    name = "rankone_" + hashlib.sha256(f"{backend} {list(ranks)}".encode()).hexdigest()[:16]
    made = _MADE.setdefault(world, {})
    if name not in made:
        options = like._get_backend(like._device_types[0]).options
        device, world.bound_device_id = world.bound_device_id, None
        try:
            made[name], _ = c10d._new_process_group_helper(
                len(ranks),
                list(ranks).index(world.rank()),
                list(ranks),
                c10d.Backend(backend),
                c10d._get_default_store(),
                name,
                timeout=getattr(options, "_timeout", dist.default_pg_timeout),
            )
        finally:
            world.bound_device_id = device
        c10d._world.pg_group_ranks[made[name]] = {rank: at for at, rank in enumerate(ranks)}
    return made[name]


def on_host(group: dist.ProcessGroup) -> Any:
    """`group` if it takes CPU tensors, or else a Gloo group of the same ranks if torch has Gloo."""
    if any(device.type == "cpu" for device in group._device_types) or not dist.is_gloo_available():
        return group
    return of_ranks(dist.get_process_group_ranks(group), group, "gloo")
