"""Works out what each parameter is, from its layer, its name or its shape.

Model libraries are recognized by their attributes and class names, and never imported.
"""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from rankone._binary import _C

_NOT_HIDDEN = {"embedding": "embedding", "head": "output head", "norm_or_bias": "norm or bias"}
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # transformers, timm
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BLOCKS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module)\b")


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter and what is known about it."""

    param: torch.Tensor
    name: str | None = None
    reason: str = ""
    hidden: bool = False  # a hidden layer's matrix, or a stack of them
    layout: str | None = None
    transposed: bool = False
    layer: nn.Module | None = None  # for an adapter's weight, the layer that it adapts
    block: nn.Module | None = None  # the module that holds `layer`

    @property
    def role(self) -> str:
        return _C.role_of_name(self.name or "")

    @property
    def base_layer(self) -> Any:
        return getattr(self.layer, "base_layer", self.layer)


def read_weights(params: Any, has_layout: bool) -> list[Weight]:
    """Describe a module's parameters, named parameters or bare tensors, each once and in order."""
    if isinstance(params, nn.Module):
        weights = _from_module(params, has_layout)
    else:
        weights = (_from_name_and_shape(weight) for weight in _unpack(params))
    unique: dict[torch.Tensor, Weight] = {}
    for weight in weights:
        first = unique.setdefault(weight.param, weight)
        if first.hidden and not weight.hidden:
            reason = f"tied to {weight.name} ({weight.reason})"
            unique[weight.param] = replace(first, hidden=False, reason=reason)
    return list(unique.values())


def _unpack(params: Any) -> Iterator[Weight]:
    if isinstance(params, set | frozenset):
        raise TypeError("params must be in a fixed order, but got a set; pass a list")
    if isinstance(params, Mapping) or not isinstance(params, Iterable):
        raise TypeError(
            "a group's params must be a module, a tensor, or a list of tensors or named tensors, "
            f"but got {type(params).__name__}"
        )
    for item in [params] if isinstance(params, torch.Tensor) else params:
        is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
        name, param = item if is_named else (None, item)
        label = name or "one of the params"
        if not isinstance(param, torch.Tensor):
            raise TypeError(f"{label} must be a tensor, but got {type(param).__name__}")
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{label} has no shape yet; run the lazy module on one batch first")
        if not (param.is_leaf or param.retains_grad):
            raise ValueError(f"can't optimize a non-leaf tensor, and {label} is one")
        yield Weight(param, name)


def _hidden(weight: Weight, reason: str, **reading: Any) -> Weight:
    return replace(weight, hidden=True, reason=reason, **reading)


def _from_name_and_shape(weight: Weight) -> Weight:
    ndim, role = weight.param.ndim, weight.role
    if role in _NOT_HIDDEN:
        return replace(weight, reason=f"{_NOT_HIDDEN[role]}, by its name")
    if ndim < 2:
        return replace(weight, reason="fewer than two dimensions")
    if ndim == 2:
        return _hidden(weight, "matrix")
    if role == "experts":
        return _hidden(weight, "stacked experts, by its name", layout="stack")
    if ndim == 3 and "conv" in (weight.name or "").lower():
        return _hidden(weight, "convolution, by its name", layout="flatten")
    return _hidden(weight, f"{ndim} dimensions")


def _from_module(model: nn.Module, has_layout: bool) -> Iterator[Weight]:
    modules = dict(model.named_modules(remove_duplicate=False))
    weights = []
    # A checkpoint wrapper's own method leaves the wrapper out of names, which are paths here.
    for weight in _unpack(nn.Module.named_parameters(model, remove_duplicate=False)):
        owner_path = re.sub(r"(^|\.)parametrizations\.\w+$", "", _parent(weight.name or ""))
        path = _layer_path(owner_path, modules)
        placed = replace(weight, layer=modules[path], block=modules[_parent(path)])
        weights.append(_from_owner(placed, modules[owner_path], has_layout))
    heads = {param for head in _heads(weights, modules) for param in head.parameters()}
    for weight in weights:
        is_head = weight.hidden and weight.param in heads
        yield replace(weight, hidden=False, reason="output head") if is_head else weight


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _layer_path(path: str, modules: Mapping[str, nn.Module]) -> str:
    """PEFT puts a layer and its adapters inside a wrapper that stands where the layer stood."""
    ancestor = path
    while ancestor := _parent(ancestor):
        if f"{ancestor}.base_layer" in modules:
            return ancestor
    return path


def _is_conv1d_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D is a linear layer that stores its weight as (in, out)."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _from_owner(weight: Weight, owner: nn.Module, has_layout: bool) -> Weight:
    kind, leaf = type(owner).__name__, (weight.name or "").rpartition(".")[2]
    if weight.param.ndim < 2:
        return replace(weight, reason="fewer than two dimensions")
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) or kind.endswith("Embedding"):
        return replace(weight, reason="embedding")
    if re.search(r"Norm(\dd)?$", kind) or _C.role_of_name(leaf) == "norm_or_bias":
        return replace(weight, reason="norm or bias")
    if weight.role == "head":
        return replace(weight, reason="output head")
    if isinstance(owner, nn.Linear):
        return _hidden(weight, "linear")
    if _is_conv1d_linear(owner):
        return _hidden(weight, "linear, stored as (in, out)", transposed=True)
    if isinstance(owner, _CONVOLUTIONS + _TRANSPOSED_CONVOLUTIONS):
        if 1 < owner.groups == owner.in_channels:
            return replace(weight, reason="depthwise convolution, which mixes no channels")
        return _hidden(
            weight,
            "convolution",
            layout="flatten" if weight.param.ndim == 3 else None,
            transposed=isinstance(owner, _TRANSPOSED_CONVOLUTIONS),
        )
    return _from_custom_owner(weight, owner, has_layout)


def _from_custom_owner(weight: Weight, owner: nn.Module, has_layout: bool) -> Weight:
    shape = weight.param.shape
    named = _from_name_and_shape(weight)
    if not named.hidden:
        return named
    if sum(size > 1 for size in shape) < 2:
        return replace(weight, reason="a vector with unit dimensions")
    is_stack = named.layout == "stack" or shape[0] == getattr(owner, "num_experts", None)
    if len(shape) == 3 and is_stack:
        transposed = _experts_are_transposed(owner)
        return _hidden(weight, "stacked experts", layout="stack", transposed=transposed)
    is_kernel = len(shape) > 3 and (weight.name or "").endswith("weight")
    if len(shape) == 2 or is_kernel or has_layout:
        return named
    return replace(weight, reason=f"{len(shape)} dimensions, in no known layer")


def _experts_are_transposed(owner: nn.Module) -> bool:
    if hasattr(owner, "is_transposed"):
        return bool(owner.is_transposed)
    # The fused gate and up projection has twice as many outputs as `down_proj` has inputs.
    up, down = getattr(owner, "gate_up_proj", None), getattr(owner, "down_proj", None)
    if not (isinstance(up, torch.Tensor) and isinstance(down, torch.Tensor)):
        return False
    return up.shape[-2:] == (down.shape[-1], 2 * down.shape[-2])


def _heads(weights: list[Weight], modules: Mapping[str, nn.Module]) -> Iterable[nn.Module]:
    found: list[Any] = []
    declared: set[nn.Module] = set()  # the layers of models that can name their own head
    for module, getter in itertools.product(modules.values(), _HEAD_GETTERS):
        if hasattr(type(module), getter):
            declared.update(module.modules())
            # Some models inherit a getter that their own layers do not support.
            with contextlib.suppress(AttributeError, NotImplementedError):
                head = getattr(module, getter)()
                found += head if isinstance(head, tuple | list) else [head]
    if (last := _last_linear(weights, modules)) not in declared:
        found.append(last)
    return [head for head in found if isinstance(head, nn.Module)]


def _last_linear(weights: list[Weight], modules: Mapping[str, nn.Module]) -> nn.Module | None:
    """A plain network that names no head ends in one, unless it ends in a block of layers."""
    layers = [weight for weight in weights if weight.hidden]
    if not layers or any(weight.role == "head" for weight in weights):
        return None
    last = layers[-1]
    path = next(path for path, module in modules.items() if module is last.layer)
    path = _WRAPPERS.sub("", path)
    in_block = isinstance(last.block, _BLOCKS) or re.search(r"(^|\.)\d+\.\D", path)
    is_alone = all(weight.layer is last.layer for weight in layers)
    is_plain_linear = isinstance(last.base_layer, nn.Linear) and last.role == "other"
    return last.layer if is_plain_linear and not in_block and not is_alone else None
