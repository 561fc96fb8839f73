"""Reads how torch's FullyShardedDataParallel (FSDP1) has cut a weight."""

import sys
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from rankone._distributed import flat

_MODULE = "torch.distributed.fsdp._flat_param"
# For each weight, the handle of its flat parameter and its position there.
_PLACES = WeakTensorKeyDictionary()


def has_flattened(param: torch.Tensor) -> bool:
    return "_fsdp_flattened" in vars(param)


def whole_shape(param: torch.Tensor) -> torch.Size:
    place = _place_of(param)
    return place[0].flat_param._shapes[place[1]] if place else param.shape


def shard_of(param: torch.Tensor) -> flat.FlatShard | None:
    """None if every rank holds the weight whole."""
    place = _place_of(param)
    if place is None:
        raise ValueError(
            "FSDP1 has joined the weights into flat parameters, which have no matrices. Pass "
            "use_orig_params=True to FullyShardedDataParallel, or use FSDP2."
        )
    handle, position = place
    if not handle.uses_sharded_strategy:
        return None
    joined, group = handle.flat_param, handle.process_group
    spans = zip(handle._get_flat_param_offsets(), joined._is_padding_mask, strict=True)
    start = [first for (first, _), is_padding in spans if not is_padding][position]
    shape = joined._shapes[position]
    ranges = flat.cut(shape, start, joined._sharded_size.numel(), group)
    return flat.FlatShard(shape, ranges, group, param, None)


def _place_of(param: torch.Tensor) -> tuple[Any, int] | None:
    library = sys.modules[_MODULE]
    if isinstance(param, library.FlatParameter):
        return None
    if param not in _PLACES or _PLACES[param][0]() is None:
        for handle in flat.instances_of(library.FlatParamHandle):
            weights = getattr(getattr(handle, "flat_param", None), "_params", None) or ()
            for position, weight in enumerate(weights):
                _PLACES[weight] = weakref.ref(handle), position
    handle, position = _PLACES.get(param, (lambda: None, 0))
    return (found, position) if (found := handle()) else None
