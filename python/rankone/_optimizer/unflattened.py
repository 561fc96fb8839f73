"""An optimizer's groups as they were before DeepSpeed put flat slices in the weights' place."""

from collections.abc import Sequence

import torch

from rankone._distributed import deepspeed
from rankone._distributed.ranks import Ranks
from rankone._optimizer.groups import Group


class Unflattened:
    """Routes and state stay with the model's own weights. `Ranks` finds their entries."""

    def __init__(self, groups: Sequence[Group], layout: deepspeed.Layout) -> None:
        self._groups = groups
        self._weights = layout.weights
        self._slices = {shard.holder for shard in layout.shards.values()}

    def groups(self, optimizer: torch.optim.Optimizer, ranks: Ranks) -> list[Group]:
        """All of them, since one's rate can follow another's. Only the slices now in them step."""
        present = {param for group in optimizer.param_groups for param in group["params"]}
        if not present <= self._slices or len(self._groups) != len(self._weights):
            raise deepspeed.refusal("groups, which have changed since it cut them")
        for flat in self._slices & optimizer.state.keys():
            if optimizer.state[flat]:
                raise deepspeed.refusal("universal and elastic checkpoints")
            del optimizer.state[flat]  # DeepSpeed has only looked.
        ranks.resting = self._slices - present
        return [
            {key: value for key, value in group.items() if key != "param_names"} | {"params": own}
            for group, own in zip(self._groups, self._weights, strict=True)
        ]
