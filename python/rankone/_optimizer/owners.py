"""Chooses the model that each of an optimizer's tensors is a part of."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from rankone._optimizer import live_modules
from rankone._optimizer.facts import Description, named_parameters, names_its_head

# Under these names, a wrapper holds the model.
_WRAPPED = {"module", "model", "net", "network", "base_model", "_orig_mod", "_fsdp_wrapped_module"}
# Models that stand side by side in one module, though one takes what another gives.
_APART = {"generator", "discriminator", "netg", "netd", "student", "teacher"}
_LOSSES = {"loss", "criterion", "perceptual", "lpips", "vgg"}


class _Whole:
    """What is known of a module that is part of no other. It keeps none of it alive."""

    def __init__(self, root: nn.Module) -> None:
        self.paths: dict[int, str] = {}  # by the weight's id
        self.trained: set[int] = set()
        self.counts: Counter[str] = Counter()  # of the weights under each path
        self.has_lazy_weights = False
        self.asked: set[int] = set()
        self.descriptions: dict[str, Description] = {}  # by path
        for name, param in named_parameters(root):
            self.paths.setdefault(id(param), name)
            self.has_lazy_weights |= is_lazy(param)
            if param.requires_grad:
                self.trained.add(id(param))
            while name:
                name = name.rpartition(".")[0]
                self.counts[name] += 1
        # A tie must fall the same way on every rank. The deeper tree says more.
        self.size = len(self.paths), len(self.counts), tuple(self.paths.values())


def find(params: Sequence[torch.Tensor], given: Sequence[nn.Module]) -> dict[int, Description]:
    """By each tensor's id, its model if it has one. `given` are the modules that the user gave."""
    wanted, given_ids = {id(p): p.requires_grad for p in params}, set(map(id, given))
    roots, held = _roots(params, given, without_garbage=False)
    wholes = {key: _whole(root, wanted) for key, root in roots.items()}
    is_one_model = (
        len(roots) == 1 < len(wanted) and next(iter(wholes.values())).trained <= wanted.keys()
    )
    if not (is_one_model or roots.keys() <= given_ids):
        roots.clear()  # Some may be dead, and one rank may have collected them already.
        roots, held = _roots(params, given, without_garbage=True)
        wholes = {key: wholes.get(key) or _whole(root, wanted) for key, root in roots.items()}

    # Where modules share a tensor, it is a part of the one that holds most of these.
    def rank(key: int) -> tuple[object, ...]:
        return held[key], len(wholes[key].paths), key in given_ids, wholes[key].size

    owners: dict[int, Description] = {}
    for key in sorted(roots, key=rank, reverse=True):
        whole = wholes[key]
        members = (wanted.keys() & whole.paths.keys()) - owners.keys()
        if members:
            path, model = _model_within(
                roots[key], whole.counts, map(whole.paths.__getitem__, members)
            )
            if path not in whole.descriptions:
                whole.descriptions[path] = Description(model)
            whole.asked |= members
            owners |= dict.fromkeys(members, whole.descriptions[path])
    return owners


def _roots(
    params: Sequence[torch.Tensor], given: Sequence[nn.Module], *, without_garbage: bool
) -> tuple[dict[int, nn.Module], Counter[int]]:
    """By their ids, the outermost modules, and how many of these tensors each holds."""
    found = live_modules.outermost(params, given, without_garbage=without_garbage)
    return {id(root): root for root in found}, Counter(map(id, found))


def _whole(root: nn.Module, wanted: Mapping[int, bool]) -> _Whole:
    """One optimizer a weight would otherwise describe the whole model each time."""
    notes = live_modules.notes()
    whole: _Whole | None = notes.get(id(root))
    # Whoever asks for a weight again, or has thawed it, may have changed the model in between.
    if (
        whole is None
        or whole.has_lazy_weights
        or any(
            key in whole.asked or (key in whole.paths and (key in whole.trained) != is_trained)
            for key, is_trained in wanted.items()
        )
    ):
        whole = notes[id(root)] = _Whole(root)
    return whole


def _model_within(
    root: nn.Module, counts: Mapping[str, int], names: Iterable[str]
) -> tuple[str, nn.Module]:
    """The model that holds these weights, without what wraps it or merely lists it."""
    common = os.path.commonprefix([name.split(".")[:-1] for name in names])  # noqa: RUF071
    chain = [("", root)]
    for depth, step in enumerate(common, 1):
        chain.append((".".join(common[:depth]), vars(chain[-1][1])["_modules"][step]))
    for path, module in chain:
        if names_its_head(module):
            return path, module
    for step, (path, module), (inner_path, inner) in zip(common, chain, chain[1:], strict=False):
        is_wrapped = counts[path] == counts[inner_path] and (step.isdigit() or step in _WRAPPED)
        is_listed = type(module) is nn.ModuleList and counts[inner_path] > 2
        if (
            not (is_wrapped or is_listed or _stands_apart(module, step))
            or next(inner.children(), None) is None
        ):
            return path, module
    return chain[-1]


def _stands_apart(holder: nn.Module, child: str) -> bool:
    def is_named(name: str, words: set[str]) -> bool:
        return not words.isdisjoint(name.lower().split("_"))

    others = (
        is_named(name, _APART | _LOSSES)
        for name, module in holder.named_children()
        if name != child and next(module.parameters(), None) is not None
    )
    return is_named(child, _APART) or (next(others, False) and all(others))
