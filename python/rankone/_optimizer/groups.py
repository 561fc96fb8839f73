"""Takes the user's groups in. They stay as given, with the defaults filled in as torch does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rankone._binary import _C
from rankone._optimizer import facts, owners
from rankone._optimizer.table import TABLE, plain

Group = dict[str, Any]

FORMAT_VERSION = 2
# The key under which a group holds what it remembers beside its settings: `Origin` in
# include/rankone/detail/option_values.h. Tools that repack a checkpoint keep only groups and state.
ORIGIN = "rankone"


class CapturableGroup(Group):
    """Copies a number written to "lr" to the device at once: a graph's replay runs no Python."""

    _on_device: torch.Tensor | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "lr" and self._on_device is not None and isinstance(value, Real):
            self._on_device.fill_(float(value))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def lr_on_device(self) -> torch.Tensor | None:
        """None where the step reads "lr" itself."""
        device = self["params"][0].device if self["params"] else None
        if device is None or device.type == "cpu" or not isinstance(self["lr"], Real):
            return None
        if self._on_device is None or self._on_device.device != device:
            with torch.inference_mode(False):  # or a scheduler could not write to it
                lr = float(self["lr"])
                self._on_device = torch.full((), lr, dtype=torch.float32, device=device)
        return self._on_device


def live(group: Group) -> Group:
    is_missing = group.get("capturable") and not isinstance(group, CapturableGroup)
    return CapturableGroup(group) if is_missing else group


class Given(NamedTuple):
    """One of the user's groups."""

    settings: Group
    names: dict[torch.Tensor, list[str]]  # of each weight, in order; "" for a bare one
    module: nn.Module | None = None
    has_duplicates: bool = False


def as_groups(params: Any) -> list[Any]:
    groups: list[Any]
    if isinstance(params, nn.Module):
        items, groups = list(params.parameters()), [{"params": params}]
    elif isinstance(params, Iterable) and not isinstance(params, torch.Tensor | Mapping | set):
        items = list(params)
        groups = items if items and isinstance(items[0], Mapping) else [{"params": items}]
    else:
        raise TypeError(
            "params must be a module, or a list of tensors, named tensors or groups, but got "
            f"{type(params).__name__}"
        )
    if not items:
        raise ValueError("optimizer got an empty parameter list")
    return groups


def read_given(group: Any, optimizer: str) -> Given:
    """A checked copy, which leaves the user's dict as it was."""
    if not isinstance(group, Mapping):
        raise TypeError(f"a parameter group must be a dict, but got {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"a parameter group needs 'params', but got only {list(group)}")
    known = TABLE[optimizer].keys
    settings = {key: plain(value) if key in known else value for key, value in group.items()}
    if settings.get("optimizer") != optimizer:
        settings.pop(ORIGIN, None)
    params = settings.pop("params")
    module = params if isinstance(params, nn.Module) else None
    items = list(_unpack(params if module is None else facts.named_parameters(module)))
    if len(given_names := settings.get("param_names", ())) == len(items):
        items = [(name, param) for name, (_, param) in zip(given_names, items, strict=True)]
    names: dict[torch.Tensor, list[str]] = {}
    for name, param in items:
        names.setdefault(param, []).append(name)
    return Given(settings, names, module, module is None and len(items) > len(names))


def _unpack(params: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(params, set | frozenset):
        raise TypeError("params must be in a fixed order, but got a set; pass a list")
    if isinstance(params, Mapping) or not isinstance(params, Iterable):
        raise TypeError(
            "a group's params must be a module, a tensor, or a list of tensors or named tensors, "
            f"but got {type(params).__name__}"
        )
    for item in [params] if isinstance(params, torch.Tensor) else params:
        is_named = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
        name, param = item if is_named else ("", item)
        label = name or "one of the params"
        if not isinstance(param, torch.Tensor):
            raise TypeError(f"{label} must be a tensor, but got {type(param).__name__}")
        if not (is_lazy(param) or param.is_leaf or param.retains_grad):
            raise ValueError(f"can't optimize a non-leaf tensor, and {label} is one")
        yield name, param


class Routed(NamedTuple):
    groups: list[Group]
    routes: list[list[_C.Route | None]]  # None for a lazy weight that has no shape yet
    first_stream: int
    warnings: list[str]


def route(
    given: Sequence[Given],
    optimizer: str,
    defaults: Group,
    earlier: Sequence[Group],
    first_stream: int | None,
) -> Routed:
    """Complete groups and their weights' routes. A new optimizer has no `first_stream` yet."""
    params = [param for each in given for param in each.names]
    shaped = [param for param in params if not is_lazy(param)]
    models = owners.find(shaped, [each.module for each in given if each.module is not None])
    is_whole = first_stream is None and len(shaped) == len(params)
    if first_stream is None:
        # Optimizers that share out one model draw as one optimizer would, and not all alike.
        places = (models[id(p)].places[id(p)] if id(p) in models else 0 for p in shaped)
        first_stream = min(places, default=0)
    described = [
        (
            [
                facts.facts_of(
                    param,
                    names,
                    models.get(id(param)),
                    may_be_picked=each.module is None,
                )
                for param, names in each.names.items()
                if not is_lazy(param)
            ],
            each.settings,
        )
        for each in given
    ]
    leading = [group for group in earlier if ORIGIN in group and not group[ORIGIN]["is_apart"]]
    leading_rates = [group[ORIGIN]["group_lr"] for group in leading]
    leading_rates += [float(group["lr"]) for group in leading if isinstance(group["lr"], Real)]
    additions, made, warnings = _C.add_groups(
        optimizer, defaults, described, is_whole, first_stream, leading_rates
    )
    routed = Routed([], [], first_stream, warnings)
    for each, added, routes in zip(given, additions, map(iter, made), strict=True):
        routed.groups.append(_filled(each, added, defaults, optimizer))
        routed.routes.append([None if is_lazy(param) else next(routes) for param in each.names])
    if any(each.has_duplicates for each in given):
        warnings.append(
            "got a parameter group with duplicate parameters, and steps each of them once"
        )
    return routed


def _filled(given: Given, additions: Group, defaults: Group, optimizer: str) -> Group:
    group: Group = {"params": list(given.names), **given.settings}
    names = [names[0] for names in given.names.values()]
    if names and all(names):
        group["param_names"] = names
    # The optimizer's `adamw` is in the origin, since it ranks below a group's own keys.
    for key, value in (*additions.items(), *defaults.items()):
        if key != "adamw":
            group.setdefault(key, value)
    group[ORIGIN] = additions[ORIGIN] | {"parts": None}
    return group | {"optimizer": optimizer, "format_version": FORMAT_VERSION}
