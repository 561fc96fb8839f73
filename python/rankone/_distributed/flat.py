"""Weights that a trainer has flattened, so that each rank holds one range of their entries."""

import gc
import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


class FlatShard(NamedTuple):
    shape: torch.Size  # of the whole weight
    ranges: list[tuple[int, int]]  # (first entry, count), for each rank of the group
    group: dist.ProcessGroup
    holder: torch.Tensor  # the vector that has this rank's range, and its gradient
    offset: int | None  # where the range starts in the holder, unless it is all of it

    @property
    def held(self) -> tuple[int, int]:
        return self.ranges[self.group.rank()]

    def within(self, vector: torch.Tensor) -> torch.Tensor:
        """This weight's entries of the holder, or of its gradient."""
        vector = vector.detach()
        return vector if self.offset is None else vector.narrow(0, self.offset, self.held[1])


def cut(
    shape: torch.Size, start: int, length: int, group: dist.ProcessGroup
) -> list[tuple[int, int]]:
    """The ranges of a weight at `start` of a vector of which each rank has `length` entries."""
    ends = [min(max(rank * length - start, 0), shape.numel()) for rank in range(group.size() + 1)]
    return [(first, end - first) for first, end in itertools.pairwise(ends)]


def instances_of(kind: Any) -> list[Any]:
    """Trainers tell an optimizer nothing of how they cut its weights, so we go and find them."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # gc.freeze() hides from the collector all that existed then.
    try:
        return [each for each in gc.get_objects() if issubclass(type(each), kind)]
    finally:
        if was_frozen:
            gc.freeze()
