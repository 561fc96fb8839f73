"""Finds the query, key and value parts of a fused attention projection."""

import re
from typing import Any

from torch import nn

from rankone._weights import Weight

_KEY_VALUE_NAMES = {"kv", "to_kv", "kv_proj"}
# Layers of these names are known to interleave their parts, and models differ in how.
_INTERLEAVED_NAMES = {"query_key_value", "linear_qkv"}
_OUTPUT_NAMES = ("o_proj", "out_proj", "c_proj", "proj", "projection", "dense", "Wo", "wo")
# These attention classes repeat (queries, key, value) once for each key head.
_INTERLEAVED_BY_HEAD = re.compile("GPTNeoX|GPTBigCode|Bloom|Persimmon|Falcon|MiniMaxLightning")

Parts = list[tuple[int, bool]]  # (output size, whether it is query or key)


def _name_has(weight: Weight, names: set[str]) -> bool:
    components = (weight.name or "").split(".")
    # An adapter's first factor feeds all the parts alike.
    return not names.isdisjoint(components) and "lora_A" not in components


def _is_torchs(weight: Weight) -> bool:
    return isinstance(weight.base_layer, nn.MultiheadAttention)


def is_fused(weight: Weight) -> bool:
    return (
        weight.role == "query_key_value"
        or _name_has(weight, _KEY_VALUE_NAMES | _INTERLEAVED_NAMES)
        or (_is_torchs(weight) and _name_has(weight, {"lora_B"}))
    )


def is_stored_transposed(weight: Weight) -> bool:
    """With only a name to go by, the shape tells: a fused projection has more outputs."""
    if weight.layer is not None or weight.param.ndim != 2:
        return weight.transposed
    rows, columns = weight.param.shape
    return (weight.name or "").endswith("c_attn.weight") and columns in (2 * rows, 3 * rows)


def fused_parts(weight: Weight, transposed: bool) -> Parts | None:
    """The parts in storage order, or None where that order is not certain."""
    outputs, inputs = weight.param.shape[:2]
    if transposed:
        outputs, inputs = inputs, outputs
    if _is_torchs(weight):
        return [(outputs // 3, True), (outputs // 3, True), (outputs // 3, False)]
    inputs = _input_size(weight.layer) or inputs
    # The output projection takes what the queries attend to, so it has the queries' width.
    widths = (_input_size(getattr(weight.block, name, None)) for name in _OUTPUT_NAMES)
    known_width = next(filter(None, widths), None)
    query = known_width or inputs

    if _name_has(weight, _KEY_VALUE_NAMES) or _is_cross_attention(weight, outputs, query):
        return [(query, True), (query, False)] if outputs == 2 * query else None

    key, remainder = divmod(outputs - query, 2)
    if remainder or key <= 0 or query % key or (key != query and not known_width):
        return None
    if key != query and outputs == 3 * inputs and not hasattr(weight.block, "num_key_value_groups"):
        return None  # equal thirds fit as well, and that width may be some other layer's
    repeats = _repeats(weight, query, key)
    if not repeats:
        return None
    return [(query // repeats, True), (key // repeats, True), (key // repeats, False)] * repeats


def _input_size(layer: nn.Module | None) -> int | None:
    return _first_int([layer], ("in_features", "nx", "in_channels"))


def _first_int(holders: list[Any], names: tuple[str, ...]) -> int | None:
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def _is_cross_attention(weight: Weight, outputs: int, query: int) -> bool:
    """GPT-2's cross-attention keeps only the key and the value in `c_attn`."""
    if weight.block is None:
        return _name_has(weight, {"c_attn"}) and outputs == 2 * query
    return hasattr(weight.block, "q_attn")


def _repeats(weight: Weight, query: int, key: int) -> int | None:
    """How many times (query, key, value) repeats along the outputs."""
    block = weight.block
    kind = type(block).__name__.removeprefix("FSDP")  # fully_shard renames the class
    # CodeGen shuffles its parts, and timm's layers with a `key_dim` have values of another width.
    if kind.startswith("CodeGen") or hasattr(block, "key_dim"):
        return None
    if not (_INTERLEAVED_BY_HEAD.match(kind) or getattr(block, "head_first", False)):
        return None if _name_has(weight, _INTERLEAVED_NAMES) else 1
    holders = [block, getattr(block, "config", None)]
    heads = _first_int(holders, ("num_heads", "num_attention_heads"))
    return key * heads // query if heads else None
