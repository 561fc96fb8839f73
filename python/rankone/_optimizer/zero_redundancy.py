"""torch's ZeroRedundancyOptimizer, which deals the weights out and builds an optimizer a rank."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

from rankone._binary import _C
from rankone._optimizer import groups
from rankone._optimizer.groups import Given, Group, Routed, read_given


def route(
    given: Sequence[Given], name: str, optimizer: torch.optim.Optimizer, first_stream: int
) -> tuple[Routed, list[list[_C.Route]]]:
    """`groups.route` for groups that are being added, which may be a rank's share of larger ones.

    A share is routed as a part of the whole, and comes with routes of what it leaves to others.
    """
    present, dealer = optimizer.param_groups, _dealer()
    wholes = dealer and _wholes_of(given, dealer.param_groups[len(present) :], name)
    earlier = dealer.param_groups[: len(present)] if wholes else present
    stream = first_stream + sum(len(group["params"]) for group in earlier) if present else None
    routed = groups.route(wholes or given, name, optimizer.defaults, present, stream)
    if wholes and not present:
        dealer.register_load_state_dict_post_hook(_load_what_was_written)
    return _share_of(routed, given) if wholes else (routed, [])


def _dealer() -> Any:
    """The one that is now building an optimizer or adding a group to it, if any."""
    library = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if library else None
    while frame is not None and frame.f_globals is not vars(library):
        frame = frame.f_back
    is_dealing = frame and frame.f_code.co_name in ("_init_local_optimizer", "add_param_group")
    return frame.f_locals["self"] if frame and is_dealing else None


def _wholes_of(shares: Sequence[Given], groups: Sequence[Group], optimizer: str) -> list[Given]:
    """The groups of which these are parts, under the parts' settings. Empty if they are not."""
    wholes = [
        read_given(share.settings | {"params": group["params"]}, optimizer)
        for share, group in zip(shares, groups, strict=False)
    ]
    pairs = zip(shares, wholes, strict=False)
    are_parts = all(share.names.keys() <= whole.names.keys() for share, whole in pairs)
    return wholes if are_parts and len(shares) == len(groups) else []


def _share_of(routed: Routed, shares: Sequence[Given]) -> tuple[Routed, list[list[_C.Route]]]:
    """Whole groups cut down to these parts of them, and a route for each rule that is left out."""
    cut, elsewhere = routed._replace(groups=[], routes=[]), []
    for group, routes, share in zip(routed.groups, routed.routes, shares, strict=True):
        of_weight = dict(zip(group["params"], routes, strict=True))
        cut.groups.append(group | {"params": list(share.names)})
        cut.routes.append([of_weight.pop(param) for param in share.names])
        elsewhere.append(list({tuple(r.rules): r for r in of_weight.values() if r}.values()))
    return cut, elsewhere


def _load_what_was_written(dealer: Any) -> None:
    """It loads by writing to its optimizer's `state`, unchecked and with the counts on the host."""
    written = torch.optim.Optimizer.state_dict(dealer.optim)
    for group in written["param_groups"]:
        group.pop("potential", None)  # A checkpoint has its name, and this is the thing itself.
    dealer.optim.load_state_dict(written)
