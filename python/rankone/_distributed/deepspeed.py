"""All that rankone assumes of DeepSpeed, as read in the source of 0.20.4.

DeepSpeed wraps an optimizer, and replaces each group's trainable weights by this rank's slice of a
flat master copy. It then calls `step` once for each slice, with the others taken out of the groups.
tests/deepspeed/ runs every layout that is read here.
"""

import functools
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankone._distributed import flat

_Shards = Iterator[
    tuple[int, torch.Tensor, flat.FlatShard | None]
]  # each with its group's position


class Layout(NamedTuple):
    weights: list[list[torch.Tensor]]  # the model's own, of each group
    shards: dict[torch.Tensor, flat.FlatShard]  # none if the groups hold a whole copy of each


def whole_shape(param: torch.Tensor) -> torch.Size | None:
    """Stage 3 and `zero.Init` leave a weight empty between its uses."""
    return vars(param).get("ds_shape")


def is_earlier_stage(module: torch.nn.Module) -> bool:
    """A pipeline builds only this rank's layers, so its last one here need not be the head."""
    own = vars(module)
    is_pipeline = any(kind.__name__ == "PipelineModule" for kind in type(module).__mro__)
    return is_pipeline and bool(own.get("stage_id", 0) + 1 < own.get("num_stages", 0))


def layout_of(optimizer: torch.optim.Optimizer, group_count: int) -> Layout | None:
    """None unless DeepSpeed has wrapped this optimizer."""
    library = sys.modules.get("deepspeed.runtime.base_optimizer")
    wrappers = flat.instances_of(library.DeepSpeedOptimizer) if library else []
    wrapper = next((each for each in wrappers if vars(each).get("optimizer") is optimizer), None)
    if wrapper is None:
        return None
    kind = type(wrapper).__name__
    for attribute, feature in _UNSUPPORTED.items():
        if getattr(wrapper, attribute, None):
            raise refusal(feature)
    if kind not in _READERS:
        raise refusal(kind)
    layout = Layout([[] for _ in range(group_count)], {})
    try:
        for position, weight, shard in _READERS[kind](wrapper):
            if getattr(weight, "tensor_model_parallel", False):
                raise refusal("tensor parallelism")
            layout.weights[position].append(weight)
            layout.shards.update({weight: shard} if shard else {})
    except (AttributeError, IndexError) as error:
        raise refusal(f"{kind}, which is laid out in an unknown way ({error})") from error
    return layout


def refusal(what: str) -> ValueError:
    return ValueError(
        f"rankone does not support DeepSpeed {sys.modules['deepspeed'].__version__}'s {what}. It "
        "knows ZeRO stages 0 to 3 of DeepSpeed 0.20, with or without offload to the CPU."
    )


@functools.cache
def refuse_stand_ins(stamp: str) -> None:
    """Under offload, Accelerate gives our groups, which have `stamp`, to DeepSpeed's Adam."""

    def refuse(optimizer: torch.optim.Optimizer, *_: object) -> None:
        is_deepspeeds = type(optimizer).__module__.startswith("deepspeed.ops.")
        if is_deepspeeds and any(stamp in group for group in optimizer.param_groups):
            raise ValueError(
                f"{type(optimizer).__name__} has been put in the place of a rankone optimizer, as "
                'Accelerate does under offload. Set "zero_force_ds_cpu_optimizer": false in '
                "DeepSpeed's configuration."
            )

    if importlib.util.find_spec("deepspeed"):  # It may be imported only later.
        register_optimizer_step_pre_hook(refuse)


def _joined(
    wrapper: Any, groups: Sequence[Any], wholes: Sequence[Any], slices: Sequence[Any]
) -> _Shards:
    """A group's weights are views of one vector, in any order. Each rank has a slice of it."""
    for position, (weights, whole, own) in enumerate(zip(groups, wholes, slices, strict=True)):
        ranks = wrapper.real_dp_process_group[position]
        for weight in weights:
            start = weight.storage_offset() - whole.storage_offset()
            is_view = weight.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
            if not (is_view and weight.is_contiguous() and len(own) * ranks.size() == len(whole)):
                raise refusal(f"{type(wrapper).__name__}, whose weights do not lie in one vector")
            offset = min(max(start - ranks.rank() * len(own), 0), len(own))
            ranges = flat.cut(weight.shape, start, len(own), ranks)
            yield position, weight, flat.FlatShard(weight.shape, ranges, ranks, own, offset)


def _stages_1_and_2(wrapper: Any) -> _Shards:
    slices = wrapper.single_partition_of_fp32_groups
    return _joined(wrapper, wrapper.bit16_groups, wrapper.bit16_groups_flat, slices)


def _stage_1_with_wide_gradients(wrapper: Any) -> _Shards:
    slices = wrapper.fp32_groups_flat_partition
    return _joined(wrapper, wrapper.bf16_groups, wrapper.bf16_groups_flat, slices)


def _stage_3(wrapper: Any) -> _Shards:
    """Each weight is padded and cut alone, and a rank's parts of several are joined."""
    slices = wrapper.fp32_partitioned_groups_flat
    for number, (weights, own) in enumerate(zip(wrapper.fp16_groups, slices, strict=True)):
        ranks, offset = wrapper.sub_group_process_groups[number], 0
        for weight in weights:
            length = -(-weight.ds_shape.numel() // ranks.size())
            ranges = flat.cut(weight.ds_shape, 0, length, ranks)
            shard = flat.FlatShard(weight.ds_shape, ranges, ranks, own, offset)
            yield wrapper.sub_group_to_group_id[number], weight, shard
            offset += length
        if offset != len(own):
            raise refusal(f"{type(wrapper).__name__}, whose weights are not cut evenly")


def _stage_0_in_half_precision(wrapper: Any) -> _Shards:
    for position, weights in enumerate(wrapper.fp16_groups):
        yield from ((position, weight, None) for weight in weights)


# By the exact class, since a subclass may cut otherwise.
_READERS = {
    "DeepSpeedZeroOptimizer": _stages_1_and_2,
    "BF16_Optimizer": _stage_1_with_wide_gradients,
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "FP16_UnfusedOptimizer": _stage_0_in_half_precision,
}
# These read and write an optimizer's state behind its back, as vectors like Adam's.
_UNSUPPORTED = {"elastic_checkpoint": "elastic_checkpoint", "swap_optimizer": "offload to NVMe"}
