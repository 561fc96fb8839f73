"""Has src/presets/ turn the user's groups into complete ones, and keeps what it does not know."""

import functools
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from rankone import _facts
from rankone._binary import _C
from rankone._routing import Rule

Group = dict[str, Any]


class Preset(NamedTuple):
    """An optimizer's row in src/presets/table.cpp."""

    defaults: Mapping[str, Any]  # of its arguments
    keys: set[str]  # that it knows in a group
    of_process: set[str]  # those that say how this process runs, which no checkpoint changes


@functools.cache
def preset(optimizer: str) -> Preset:
    return Preset(**_C.preset(optimizer))


class Given(NamedTuple):
    """One of the user's groups."""

    settings: Group
    weights: list[tuple[torch.Tensor, _C.Facts]]


class Placement(NamedTuple):
    """How routing placed one parameter."""

    rule: Rule
    reason: str
    order: tuple[int, int]  # the user's group that listed it, and where


class CapturableGroup(Group):
    """A group whose `lr` is a tensor on its parameters' device, for a captured graph to read.

    Replaying a graph runs no Python, so a number assigned to "lr" goes into that tensor at once.
    """

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr" and isinstance(value, Real) and isinstance(self.get(key), torch.Tensor):
            self[key].fill_(value)
        else:
            super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def place_lr(self) -> None:
        device = self["params"][0].device if self["params"] else None
        self["lr"] = torch.as_tensor(self["lr"], dtype=torch.float32, device=device)


def plain(value: Any) -> Any:
    """Python's own numbers and tuples for NumPy's and Hydra's, so that `weights_only` loads."""
    if hasattr(value, "tolist") and not isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(plain, value)) if is_sequence else value


def read_given(group: Any, optimizer: str) -> Given:
    """A checked copy, which leaves the user's dict as it was."""
    if not isinstance(group, Mapping):
        raise TypeError(f"a parameter group must be a dict, but got {type(group).__name__}")
    if "params" not in group:
        raise ValueError(f"a parameter group needs 'params', but got only {list(group)}")
    known = preset(optimizer).keys
    settings = {key: plain(value) if key in known else value for key, value in group.items()}
    params = settings.pop("params")
    if "param_names" in settings:
        names, params = list(settings.pop("param_names")), list(params)
        if len(names) != len(params):
            raise ValueError(f"param_names has {len(names)} names for {len(params)} params")
        params = zip(names, params, strict=True)
    return Given(settings, _facts.read_weights(params))


def complete(
    given: Sequence[Given], optimizer: str, defaults: Group, earlier: int
) -> tuple[list[Group], list[Placement], list[str]]:
    """Complete groups, a placement for each of their parameters, and warnings.

    `earlier` counts the groups that the user has given before.
    """
    described = [([facts for _, facts in weights], settings) for settings, weights in given]
    made, doubts = _C.complete_groups(optimizer, defaults, described, earlier == 0)
    groups, placements, known = [], [], preset(optimizer).keys
    for source, values, members in made:
        settings, weights = given[source]
        group: Group = {"params": [weights[position][0] for position, _ in members]}
        group |= {key: value for key, value in settings.items() if key not in known}
        # The user's own objects stay, since a tensor is read anew at each step.
        meant = defaults | settings
        group |= {k: meant[k] if k in meant and meant[k] == v else v for k, v in values.items()}
        names = [weights[position][1].name for position, _ in members]
        if names and all(names):
            group["param_names"] = names
        groups.append(CapturableGroup(group) if values["capturable"] else group)
        placements += [
            Placement(values["rule"], why, (earlier + source, at)) for at, why in members
        ]
    return groups, placements, doubts
