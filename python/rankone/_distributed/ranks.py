"""The other ranks that an optimizer steps with: a process group, meshes, or a trainer's groups."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from rankone._binary import _C
from rankone._distributed import fsdp1, process_groups, shards
from rankone._distributed.flat import FlatShard

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class StepCounts(NamedTuple):
    """This rank's part in the last step, as `step_counts` returns it.

    Examples:
        >>> optimizer.step_counts()  # in a single process
        StepCounts(bytes_sent=0, collectives=0, matrices=0, flops=0.0)
    """

    bytes_sent: int = 0  # to other ranks
    collectives: int = 0
    matrices: int = 0  # the directions that it computed under a matrix rule
    flops: float = 0.0  # the estimated cost of those, by which ranks are balanced


class _Link(NamedTuple):
    group: dist.ProcessGroup
    ranks: _C.Ranks


class Ranks:
    """Tells the engine how each parameter lies on the ranks."""

    def __init__(
        self, process_group: dist.ProcessGroup | None = None, shares: bool = False
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed.ProcessGroup that this rank is in, but "
                f"got {process_group!r}"
            )
        self.shares = shares or process_group is not None
        self._process_group = process_group
        self.flat: dict[torch.Tensor, FlatShard] = {}
        self.resting: set[torch.Tensor] = set()  # holders of flat shards that this step leaves out
        self._stepped_elsewhere: set[torch.Tensor] = set()
        self._links: dict[str, _Link] = {}
        self._without_hosts: list[_Link] = []
        self._mesh_groups: dict[DeviceMesh, dist.ProcessGroup] = {}
        self._shardings: dict[torch.Tensor, _C.Sharding | None] = {}
        self._device = torch.device("cpu")  # for groups that take no CPU tensors
        if process_group is not None:
            self._link_to(process_group)

    def __deepcopy__(self, memo: object) -> Ranks:
        copy = Ranks(self._process_group, self.shares)
        copy._device = self._device
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group means nothing in another process, and the updates do not depend on it.
        return Ranks, (None, self.shares)

    def add_flat(self, found: Mapping[torch.Tensor, FlatShard]) -> None:
        self.flat |= found
        self.shares |= bool(found)
        self._shardings = {}

    def meet(self, params: Sequence[torch.Tensor], *, needs_shapes: bool) -> None:
        """Find the ranks that hold these parameters, in an order that routing has no say in."""
        if needs_shapes:
            flattened = filter(fsdp1.has_flattened, params)
            self.add_flat({p: shard for p in flattened if (shard := fsdp1.shard_of(p))})
        self.shares |= any(map(shards.is_dtensor, params))
        for param in params if self.shares else ():
            self._link_of(param)
            kind = param.device_mesh.device_type if shards.is_dtensor(param) else param.device.type
            if kind not in ("cpu", "meta"):
                self._device = param.device if param.device.type == kind else torch.device(kind)

    def check_agreement(
        self, members: Sequence[tuple[torch.Tensor, str, str, str]], error: Exception | None = None
    ) -> None:
        """A collective: all ranks raise unless they have the same parameters and settings.

        Each member is a parameter, its label, its route, and its group's settings as lines. A rank
        with an `error` tells the others of it.
        """
        facts: dict[_Link, list[str]] = {}
        described = set()
        for param, label, route, settings in members:
            if link := self._link_of(param):
                found = facts.setdefault(link, [])
                found.append(f"{label}, {_describe_parameter(param)}")
                if (link, settings) not in described:
                    found += settings.splitlines()
                    described.add((link, settings))
                found.append(f"{label} with {route}")
        self._connect_hosts()
        for link in self._links.values():
            try:
                link.ranks.check_agreement(
                    self._device, facts.get(link, []), None if error is None else str(error)
                )
            except ValueError as disagreement:
                error = error or disagreement
        if error is not None:
            raise error

    def localize(
        self, names: Sequence[str], params: Sequence[Any], states: Sequence[Any]
    ) -> tuple[list[Any], ...]:
        """This rank's shards of the parameters, gradients and states, and their shardings."""
        columns: tuple[list[Any], ...] = ([], [], [], [])
        for name, param, state in zip(names, params, states, strict=True):
            row: tuple[Any, ...] = (None,) * 4
            if param is not None and not _is_elsewhere(param):
                if param not in self._shardings:
                    self._shardings[param] = self._sharding_of(name, param)
                local = state and {key: shards.local(value) for key, value in state.items()}
                row = *self._values_and_grad(param), local, self._shardings[param]
            for column, value in zip(columns, row, strict=True):
                column.append(value)
        return columns

    def begin_step(self, params: Iterable[torch.Tensor]) -> None:
        """A collective. FSDP1 gives no gradient to a rank that holds none of a weight."""
        by_group: dict[dist.ProcessGroup, list[torch.Tensor]] = {}
        for param in params:
            self._link_of(param)
            if (shard := self.flat.get(param)) and shard.holder is param:
                by_group.setdefault(shard.group, []).append(param)
        self._connect_hosts()
        self._stepped_elsewhere = set()
        for group, own in by_group.items():
            flags = _any_of(group, [param.grad is not None for param in own])
            self._stepped_elsewhere.update(itertools.compress(own, flags))

    def anywhere(self, is_true_here: bool) -> bool:
        """A collective: whether it is true on any rank that holds other shards."""
        groups = (*self._mesh_groups.values(), *(shard.group for shard in self.flat.values()))
        for group in dict.fromkeys(groups):
            (is_true_here,) = _any_of(group, [is_true_here])
        return is_true_here

    def counts(self) -> StepCounts:
        each = (link.ranks.counts() for link in self._links.values())
        return StepCounts(*map(sum, zip(*each, strict=True)))

    def _connect_hosts(self) -> None:
        """A collective the first time. On the host, ranks compare at no wait for their devices."""
        for link in self._without_hosts:
            if (host := process_groups.on_host(link.group)) is not link.group:
                link.ranks.on_host = _C.Ranks(host.group_name)
        self._without_hosts.clear()

    def _values_and_grad(self, param: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        shard = self.flat.get(param)
        if shard is None:
            return shards.local(param), shards.local_grad(param)
        values, grad = shard.within(shard.holder), shard.holder.grad
        if grad is None or shard.holder in self.resting:
            takes_part = values.numel() == 0 and param in self._stepped_elsewhere
            return values, torch.empty_like(values) if takes_part else None
        return values, shard.within(grad)

    def _sharding_of(self, name: str, param: torch.Tensor) -> _C.Sharding | None:
        link = self._link_of(param)
        if link is None:
            return None
        if shard := self.flat.get(param):
            return _C.Sharding(link.ranks, shard.shape, [[each] for each in shard.ranges], True)
        boxes = []
        if shards.is_dtensor(param):
            by_rank = shards.boxes(name, param)
            boxes = [by_rank[rank] for rank in dist.get_process_group_ranks(link.group)]
        return _C.Sharding(link.ranks, param.shape, boxes if len(set(boxes)) > 1 else [], False)

    def _link_of(self, param: torch.Tensor) -> _Link | None:
        group = self.flat[param].group if param in self.flat else self._process_group
        if shards.is_dtensor(param):
            group = None if _is_elsewhere(param) else self._group_of(param.device_mesh)
        return None if group is None else self._link_to(group)

    def _link_to(self, group: dist.ProcessGroup) -> _Link:
        if group.group_name not in self._links:
            self._links[group.group_name] = _Link(group, _C.Ranks(group.group_name))
            self._without_hosts.append(self._links[group.group_name])
        return self._links[group.group_name]

    def _group_of(self, mesh: DeviceMesh) -> dist.ProcessGroup:
        """One group of all the mesh's ranks, so that one collective reaches every shard."""
        if mesh not in self._mesh_groups:
            ranks = shards.ranks_of(mesh)
            group: Any
            if mesh.ndim == 1:
                group = mesh.get_group()
            elif len(ranks) == dist.get_world_size():
                group = dist.group.WORLD
            else:
                group = process_groups.of_ranks(sorted(ranks), like=mesh.get_group(0))
            self._mesh_groups[mesh] = group
        return self._mesh_groups[mesh]


def _any_of(group: dist.ProcessGroup, flags: list[bool]) -> list[bool]:
    group = process_groups.on_host(group)
    device = dist.distributed_c10d._get_object_coll_device(group)
    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    dist.all_reduce(counts, group=group)
    return [count > 0 for count in counts.tolist()]


def _is_elsewhere(param: torch.Tensor) -> bool:
    return shards.is_dtensor(param) and param.device_mesh.get_coordinate() is None


def _describe_parameter(param: torch.Tensor) -> str:
    text = f"{param.dtype} of shape {tuple(shards.whole_shape(param))} on {param.device.type}"
    if not param.requires_grad:
        text += ", frozen"
    if shards.is_dtensor(param):
        text += f", placed {param.placements} on ranks {param.device_mesh.mesh.tolist()}"
    return text
