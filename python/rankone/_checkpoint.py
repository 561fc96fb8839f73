"""Reads a state dict into new groups and state, without touching the optimizer."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rankone import _engine, _shards
from rankone._groups import Defaults, Group, check_rule, checked_rate
from rankone._ranks import Ranks

FORMAT_VERSION = 1

# These say how and on what this process runs, so a checkpoint does not change them.
_KEPT = ("params", "param_names", "fused", "capturable", "potential")


def stamp(optimizer: str) -> Group:
    """It goes into every group: tools that repack a state dict keep only groups and state."""
    return {"optimizer": optimizer, "format_version": FORMAT_VERSION}


def check_is_state_dict(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, but got {type(state_dict).__name__}")
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "state_dict must have the keys 'state' and 'param_groups', but its first keys are "
            f"{list(state_dict)[:5]}"
        )


def is_ours(state_dict: Mapping[str, Any]) -> bool:
    return any("format_version" in group for group in state_dict["param_groups"])


def read(
    state_dict: Mapping[str, Any],
    groups: Sequence[Group],
    optimizer: str,
    defaults: Defaults,
    ranks: Ranks,
) -> tuple[list[Group], _engine.State]:
    """Checked copies of the saved groups and state, for the parameters of `groups`."""
    saved_groups, saved_state = state_dict["param_groups"], dict(state_dict["state"])
    for saved in saved_groups:
        _check_stamp(saved, optimizer)
    sizes, saved_sizes = ([len(g["params"]) for g in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint's groups hold {saved_sizes} parameters, but this optimizer's hold "
            f"{sizes}; build it from the same module, parameters or groups as the saved one"
        )

    new_groups, new_state, start = [], {}, 0
    for group, saved in zip(groups, saved_groups, strict=True):
        new_groups.append(_read_group(saved, group, defaults))
        members = zip(_engine.names(group, start), group["params"], saved["params"], strict=True)
        for name, param, key in members:
            if entry := saved_state.pop(key, None):
                new_state[param] = _read_state(entry, name, param, saved["rule"])
        start += len(group["params"])
    _engine.check(new_groups, new_state, ranks)
    # Like torch, keep what a wrapper stored beside the parameters' state.
    return new_groups, new_state | copy.deepcopy(saved_state)


def fill_in_state(groups: Sequence[Group], state: _engine.State) -> None:
    """Zeros for trainable parameters that have had no gradient yet, which step as no state does."""
    for group in groups:
        for param in group["params"]:
            if param.requires_grad and not state.get(param):
                keys, dtype = _engine.state_keys(group["rule"]), _state_dtype(param)
                state[param] = {key: torch.zeros_like(param, dtype=dtype) for key in keys}
                state[param]["step"] = torch.zeros((), dtype=torch.int64, device=param.device)


def with_dtype_names(state_dict: dict[str, Any]) -> dict[str, Any]:
    for group in state_dict["param_groups"]:
        if isinstance(group.get("ns_dtype"), torch.dtype):
            group["ns_dtype"] = str(group["ns_dtype"]).removeprefix("torch.")
    return state_dict


def _state_dtype(param: torch.Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


def _check_stamp(saved: Group, optimizer: str) -> None:
    version = saved.get("format_version")
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this rankone reads up to "
            f"{FORMAT_VERSION}; upgrade rankone"
        )
    if saved.get("optimizer") != optimizer:
        raise ValueError(
            f"the checkpoint was saved by rankone.{saved.get('optimizer')}, and cannot be loaded "
            f"into rankone.{optimizer}"
        )


def _read_group(saved: Group, current: Group, defaults: Defaults) -> Group:
    rule = saved.get("rule")
    check_rule(rule, defaults)
    parts = {rule} if isinstance(rule, str) else set(saved["rule"])
    nested = {key for part in parts for key in saved.get(part, ())}
    required = {"lr_ratio", *defaults.shared}.union(*(defaults.rules[part] for part in parts))
    if missing := sorted(required - saved.keys() - nested - set(_KEPT)):
        raise ValueError(f"the checkpoint's {rule} group lacks the settings {missing}")
    name = getattr(current.get("potential"), "name", None)
    if "lionk" in parts and saved.get("potential") != name:
        raise ValueError(
            f"the checkpoint's potential is {saved.get('potential')}, but this optimizer's is "
            f"{name}"
        )
    group = copy.deepcopy({key: value for key, value in saved.items() if key not in _KEPT})
    if isinstance(dtype := group.get("ns_dtype"), str):
        group["ns_dtype"] = getattr(torch, dtype, dtype)
    group["lr"] = checked_rate("the checkpoint's lr", saved["lr"])
    return group | {key: current[key] for key in _KEPT if key in current}


def _read_state(entry: Mapping[str, Any], name: str, param: torch.Tensor, rule: Any) -> Group:
    keys = _engine.state_keys(rule)
    if missing := [key for key in ("step", *keys) if entry.get(key) is None]:
        raise ValueError(f"the checkpoint's state of {name} lacks {missing}; it has {list(entry)}")
    state = copy.deepcopy({key: entry[key] for key in entry.keys() - {"step", *keys}})
    steps = torch.as_tensor(entry["step"])
    if steps.numel() != 1 or not steps >= 0:
        raise ValueError(f"the checkpoint's step of {name} must be a count, but is {entry['step']}")
    state["step"] = steps.reshape(()).to(param.device, torch.int64, copy=True)
    dtype = _state_dtype(param)
    for key in keys:
        value = entry[key]
        if not isinstance(value, torch.Tensor) or value.shape != param.shape:
            found = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise ValueError(
                f"{name} has shape {tuple(param.shape)}, but the checkpoint's {key} is {found}"
            )
        state[key] = _shards.copy_state(name, param, value.detach(), dtype)
    return state
