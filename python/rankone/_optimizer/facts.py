"""Writes down what can be seen of a model, for src/routing/ to decide on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rankone._binary import _C
from rankone._distributed import deepspeed
from rankone._distributed.shards import whole_shape

_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # transformers, timm


class Description:
    """A model as routing sees it. It keeps no weight alive."""

    def __init__(self, model: nn.Module) -> None:
        self.names: dict[int, list[str]] = {}  # by the weight's id; a tied one has several
        self.places: dict[int, int] = {}  # how many trained weights come before it
        self.trained: set[int] = set()
        for name, param in named_parameters(model):
            self.names.setdefault(id(param), []).append(name)
            self.places.setdefault(id(param), len(self.trained))
            if param.requires_grad:
                self.trained.add(id(param))
        self.model = _C.Model(list(_describe(model)), len(self.trained))


def named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    # A checkpoint wrapper's own method leaves the wrapper out of names, which are paths here.
    return nn.Module.named_parameters(model, remove_duplicate=False)


def names_its_head(module: nn.Module) -> bool:
    """Whether it is a whole model of a library whose models say where they end."""
    has_getter = any(hasattr(type(module), getter) for getter in _HEAD_GETTERS)
    return has_getter or deepspeed.is_earlier_stage(module)


def facts_of(
    param: torch.Tensor, names: list[str], owner: Description | None, *, may_be_picked: bool
) -> _C.Facts:
    """`names` are those that it came with. Routing may go by them if it `may_be_picked` by hand."""
    return _C.Facts(
        owner.names[id(param)] if owner else names,
        whole_shape(param),
        param.requires_grad,
        owner.model if owner else None,
        bool(getattr(param, "_no_weight_decay", False)),  # Mamba's convention
        param.is_complex(),
        names[0] if owner and may_be_picked else None,
    )


def _describe(model: nn.Module) -> Iterator[tuple[Any, ...]]:
    heads: set[int] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        classes = [
            f"nn.{cls.__name__}" if cls.__module__.startswith("torch.nn.") else cls.__name__
            for cls in type(module).__mro__
        ]
        integers = _integers(module) | _integers(vars(module).get("config"), "config.")
        if names_its_head(module):
            integers["names_heads"] = 1
        if deepspeed.is_earlier_stage(module):
            integers["is_earlier_stage"] = 1
        for getter in filter(lambda name: hasattr(type(module), name), _HEAD_GETTERS):
            # Some models inherit a getter that their own layers do not support.
            with contextlib.suppress(AttributeError, NotImplementedError):
                head = getattr(module, getter)()
                heads.update(map(id, head if isinstance(head, tuple | list) else [head]))
        if id(module) in heads:
            integers["is_named_head"] = 1
        parameters = [
            (name, whole_shape(p), p.requires_grad)
            for name, p in module._parameters.items()
            if p is not None and not is_lazy(p)
        ]
        yield path, classes, integers, parameters


def _integers(holder: Any, prefix: str = "") -> dict[str, int]:
    values = getattr(holder, "__dict__", {})
    aliases = getattr(type(holder), "attribute_map", {})  # of a transformers configuration
    items = (*values.items(), *((alias, values.get(name)) for alias, name in aliases.items()))
    return {f"{prefix}{key}": int(n) for key, n in items if isinstance(n, int) and abs(n) < 2**31}
