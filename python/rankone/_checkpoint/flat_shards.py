"""The state of weights that DeepSpeed or FSDP1 has flattened, as their checkpoints need it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from rankone._distributed import fsdp1
from rankone._distributed.flat import FlatShard
from rankone._optimizer.engine import Weights
from rankone._optimizer.table import plain

RANGE = "_range"  # which of the weight's entries a rank's state is for: (first, count)


def complete(entries: dict[int, dict[str, Any]], weights: Weights) -> None:
    """`entries` are copies of the weights' state, by index."""
    params = weights.params()
    declared = weights.read({}).declared() if any(map(fsdp1.has_flattened, params)) else {}
    sharded = {key for keys in declared.values() for key, is_sharded in keys.items() if is_sharded}
    for index, param in enumerate(params):
        if entries.get(index) and fsdp1.has_flattened(param):
            entries[index] = _for_fsdp1(entries[index], param, sharded)
        elif entries.get(index) and param in weights.ranks.flat:
            entries[index][RANGE] = weights.ranks.flat[param].held


def _for_fsdp1(entry: Mapping[str, Any], param: torch.Tensor, sharded: set[str]) -> dict[str, Any]:
    """FSDP1 gathers each key over a whole flat parameter, in one dtype, and cuts every vector."""
    if param.numel() == 0:  # It loads no state there either.
        return {}
    if any(getattr(value, "dtype", None) == torch.int8 for value in entry.values()):
        return dict(entry)  # Its scales cannot be gathered, so each rank has to save its own.
    dtype = torch.promote_types(param.dtype, torch.float32)
    zeros = functools.partial(torch.zeros_like, param, dtype=dtype)
    whole = {
        k: plain(v.tolist()) if getattr(v, "ndim", 0) else v
        for k, v in entry.items()
        if k not in sharded
    }
    return whole | {
        key: entry[key].to(dtype) if key in entry else zeros() for key in sorted(sharded)
    }


def held_of(name: str, shard: FlatShard, saved: Any, saved_range: Any) -> Any:
    """This rank's range of a saved tensor, which is that range or the whole."""
    if saved_range is not None and tuple(saved_range) != shard.held:
        raise ValueError(
            f"the checkpoint's state of {name} is for the entries (first, count) = "
            f"{tuple(saved_range)}, but this rank holds {shard.held}; load it with the number of "
            "ranks and the ZeRO settings that it was saved with"
        )
    is_whole = torch.is_tensor(saved) and saved.shape == shard.shape
    return saved.flatten().narrow(0, *shard.held) if is_whole else saved
