"""Today's state dict: torch's, with an origin in each group and a route in each weight's state."""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from rankone._checkpoint import flat_shards
from rankone._checkpoint.names import unwrapped
from rankone._distributed import shards
from rankone._optimizer.engine import ROUTE, State, Weights
from rankone._optimizer.groups import FORMAT_VERSION, ORIGIN, Group, live
from rankone._optimizer.table import TABLE

_SCALES = ("momentum_buffer_scale", "exp_avg_scale")


def fill_in_state(weights: Weights, state: State, wanted: Callable[[torch.Tensor], bool]) -> None:
    """Zeros for the weights that have had no gradient yet, which step as no state does."""
    lacking = {
        param: route
        for param, route in zip(weights.params(), weights.all_routes(), strict=True)
        if route and wanted(param) and not state.get(param)
    }
    engine = weights.read({}, lacking.__contains__)
    made = engine.new_state()
    for param, route in lacking.items():  # Of a weight that only other ranks hold, this is enough.
        state[param] = {"step": torch.tensor(0), ROUTE: weights.saved_route(route, {})}
    weights.keep(made, engine, state)


def write(
    state_dict: dict[str, Any], weights: Weights, state: State, *, names_dtypes: bool
) -> None:
    """Completes what torch has packed. It changes nothing that is the optimizer's own."""
    narrow: State = {}
    if any(group["state_dtype"] == torch.int8 for group in weights.groups):
        engine = weights.read(state)
        weights.keep(engine.scales_to_save(), engine, narrow)
    entries = state_dict["state"]
    for index, (param, route) in enumerate(
        zip(weights.params(), weights.all_routes(), strict=True)
    ):
        if route and entries.get(index):
            route_entry = {ROUTE: weights.saved_route(route, entries[index])}
            entries[index] = entries[index] | narrow.get(param, {}) | route_entry
    flat_shards.complete(entries, weights)
    known = TABLE[weights.optimizer].keys
    for group in state_dict["param_groups"]:
        peak = group[ORIGIN]["peak_lr"]
        group[ORIGIN] = group[ORIGIN] | {"peak_lr": 0.0 if _is_meta(peak) else float(peak)}
        if "potential" in known:
            group["potential"] = getattr(group["potential"], "name", None)
        for key in known & group.keys() if names_dtypes else ():
            if isinstance(group[key], torch.dtype):
                group[key] = str(group[key]).removeprefix("torch.")


def is_ours(state_dict: Mapping[str, Any]) -> bool:
    return any("format_version" in group for group in state_dict["param_groups"])


def check_stamps(state_dict: Any, optimizer: str) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, but got {type(state_dict).__name__}")
    if not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "state_dict must have the keys 'state' and 'param_groups', but its first keys are "
            f"{list(state_dict)[:5]}"
        )
    for saved in (group for group in state_dict["param_groups"] if "format_version" in group):
        version = saved["format_version"]
        if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version!r}, but this rankone reads up to "
                f"{FORMAT_VERSION}; upgrade rankone"
            )
        if saved.get("optimizer") != optimizer:
            raise ValueError(
                f"the checkpoint was saved by rankone.{saved.get('optimizer')}, and cannot be "
                f"loaded into rankone.{optimizer}"
            )


def other_groups(saved: Sequence[Group], sizes: Sequence[int]) -> ValueError:
    return ValueError(
        f"the checkpoint's groups hold {[len(group['params']) for group in saved]} parameters, but "
        f"this optimizer's hold {list(sizes)}; build it from the same module, parameters or groups "
        "as the saved one"
    )


def read(state_dict: Mapping[str, Any], present: Weights) -> tuple[Weights, State, list[str]]:
    """Checked copies of the saved groups, routes and state for these weights, and warnings."""
    saved_groups, saved_state = state_dict["param_groups"], dict(state_dict["state"])
    sizes = [len(group["params"]) for group in present.groups]
    if [len(group["params"]) for group in saved_groups] != sizes:
        raise other_groups(saved_groups, sizes)
    memo: dict[int, Any] = {}  # Groups that shared a tensor `lr` still do.
    groups, entries, routes, rerouted = [], [], [], []
    names = iter(present.names())
    for saved, current, own in zip(
        saved_groups, present.groups, present.routes.of_groups, strict=True
    ):
        group = _settings(saved, current, present.optimizer, memo)
        keys = _keys_in_order(saved, current, group)
        groups.append(group)
        entries += [saved_state.pop(key, None) for key in keys]
        routes.append(list(own))
        for at, (route, entry) in enumerate(
            zip(own, entries[len(entries) - len(own) :], strict=True)
        ):
            name = next(names)
            if entry and not route:
                raise ValueError(f"{name} has no shape yet; load the model before its optimizer")
            if route and entry and _is_readable(code := _as_tensor(entry.get(ROUTE))):
                routes[-1][at] = loaded = route.decode(present.optimizer, code.long().tolist())
                rerouted += [] if loaded.reads_like(route) else [name]
    weights = present._replace(groups=groups, routes=present.routes.extended(groups, routes, 0))
    state = _read_state(entries, weights)
    weights.check()
    warnings = [
        f"goes on under the checkpoint's routing, which differs from its own for {name} "
        f"({len(rerouted)} such weights). See routing()."
        for name in rerouted[:1]
    ]
    # Like torch, keep what a wrapper stored beside the parameters' state.
    return weights, state | copy.deepcopy(saved_state), warnings


def overwrite(groups: list[Group], loaded: Sequence[Group], sources: Sequence[int]) -> None:
    """In place, and into tensors, because captured graphs and users hold on to those."""
    kept: dict[int, torch.Tensor] = {}  # by the id of the saved rate
    for settings, source in zip(loaded, sources, strict=True):
        own, saved = groups[source]["lr"], settings["lr"]
        is_tensor, is_captured = isinstance(saved, torch.Tensor), settings.get("capturable")
        if isinstance(own, torch.Tensor) and (is_tensor or is_captured) and not _is_meta(saved):
            if id(saved) not in kept:
                is_taken = any(own is other for other in kept.values())
                kept[id(saved)] = (own.clone() if is_taken else own).fill_(float(saved))
            settings["lr"] = kept[id(saved)]
        elif is_tensor and not _is_meta(saved) and (is_captured or not saved.is_cpu):
            settings["lr"] = float(saved)
        peak = groups[source][ORIGIN]["peak_lr"]
        if isinstance(peak, torch.Tensor) and len(groups) == len(loaded):
            settings[ORIGIN]["peak_lr"] = peak.fill_(settings[ORIGIN]["peak_lr"])
    groups[len(loaded) :] = []
    groups += [live({"capturable": each.get("capturable")}) for each in loaded[len(groups) :]]
    for group, settings in zip(groups, loaded, strict=True):
        group.clear()
        group.update(settings)


def _settings(saved: Group, current: Group, optimizer: str, memo: dict[int, Any]) -> Group:
    row = TABLE[optimizer]
    # The plain constructor's default is what ran before there was a choice.
    saved = {key: row.defaults[key] for key in row.defaults.keys() & {"polar"}} | saved
    if missing := sorted({*row.defaults, ORIGIN} - row.of_process - saved.keys()):
        raise ValueError(f"the checkpoint's group lacks the settings {', '.join(missing)}")
    kept = {*row.of_process, *row.keys & {"potential"}, "params"}
    group = {key: copy.deepcopy(value, memo) for key, value in saved.items() if key not in kept}
    for key in row.keys & group.keys():
        if key.endswith("_dtype") and isinstance(group[key], str):
            group[key] = getattr(torch, group[key], group[key])
    if not isinstance(group.get("initial_lr", 0), Real | torch.Tensor):
        raise TypeError(
            f"the checkpoint's initial_lr must be a number, but is {group['initial_lr']!r}"
        )
    name = getattr(current.get("potential"), "name", None)
    if "potential" in kept and saved.get("potential", name) != name:
        raise ValueError(
            f"the checkpoint's potential is {saved['potential']}, but this optimizer's is {name}"
        )
    return {key: current[key] for key in kept if key in current} | group


def _keys_in_order(saved: Group, current: Group, group: Group) -> list[Any]:
    """The state's keys for the present weights: by name if the names are the same, else in order.

    As in torch, `group` gets the saved names, if they are for these weights.
    """
    keys, own = list(saved["params"]), current.get("param_names")
    names = [unwrapped(name) for name in group.get("param_names", ())]
    if own and len(set(names)) == len(keys) and sorted(names) == sorted(map(unwrapped, own)):
        positions = dict(zip(names, range(len(keys)), strict=True))
        order = [positions[unwrapped(name)] for name in own]
        group["param_names"] = [group["param_names"][at] for at in order]
        return [keys[at] for at in order]
    # torch.distributed.checkpoint goes by name, and its group may be another pipeline stage's.
    if len(names) != len(keys) or any(isinstance(key, str) for key in keys):
        group.pop("param_names", None)
        group.update({"param_names": own} if own else {})
    return keys


def _read_state(entries: Sequence[Any], weights: Weights) -> State:
    declared = weights.read({}).declared()
    # FSDP1 saves every key for every weight.
    dropped = {flat_shards.RANGE, *(key for keys in declared.values() for key in keys)}
    ours, state = {}, {}
    for index, (name, param, entry) in enumerate(
        zip(weights.names(), weights.params(), entries, strict=True)
    ):
        if not entry or entry.keys() == {ROUTE}:
            continue
        # Whether the momentum has scales follows from the dtype that it was saved in.
        keys = {
            k: is_sharded for k, is_sharded in declared.get(index, {}).items() if k not in _SCALES
        }
        for key in (key for key in _SCALES if torch.is_tensor(entry.get(key))):
            keys[key] = entry[key].ndim == 2 and shards.cuts_only_rows(name, param)
        if missing := [key for key in keys if entry.get(key) is None]:
            raise ValueError(
                f"the checkpoint's state of {name} lacks {missing}; it has {list(entry)}"
            )
        state[param] = copy.deepcopy(
            {k: entry[k] for k in entry if k not in keys and k not in dropped}
        )
        ours[param] = {
            key: shards.part_of(name, param, key, _as_tensor(entry[key]), keys[key]) for key in keys
        }
        if shard := weights.ranks.flat.get(param):
            saved_range = entry.get(flat_shards.RANGE)
            for key in filter(keys.get, keys):
                ours[param][key] = flat_shards.held_of(name, shard, ours[param][key], saved_range)
        for key in (scales.removesuffix("_scale") for scales in _SCALES if scales not in keys):
            if _is_unscaled_int8(ours[param].get(key)):
                raise ValueError(
                    f"the checkpoint's {key} of {name} holds int8 values without their scales. "
                    "torch.distributed.checkpoint cannot change state_dtype: load into an "
                    "optimizer with state_dtype=torch.int8, and pass its state_dict() to this one"
                )
        ours[param]["step"] = _as_count(entry["step"])
    engine = weights.read(ours)
    weights.keep(engine.load_state(), engine, state)
    return state


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _is_readable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta


def _as_tensor(value: Any) -> Any:
    if isinstance(value, tuple | list):  # as saved under FSDP1
        return torch.tensor(value, dtype=torch.float64)
    return torch.view_as_real(value) if torch.is_tensor(value) and value.is_complex() else value


def _as_count(step: Any) -> torch.Tensor:
    """The engine checks its range, so even an integer past 64 bits has to reach it."""
    return step if torch.is_tensor(step) else torch.tensor(float(step), dtype=torch.float64)


def _is_unscaled_int8(momentum: Any) -> bool:
    """torch.distributed.checkpoint casts what it reads, and skips keys that it does not expect."""
    if not _is_readable(momentum) or not momentum.is_floating_point():
        return False
    sample = momentum.flatten()[:4096]
    return len(sample) > 0 and bool(sample.abs().max() == 127) and sample.equal(sample.round())
