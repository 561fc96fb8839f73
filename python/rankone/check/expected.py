"""Seeded gradients for a case's model, and the steps that the equations take with them."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

import rankone
from rankone.check import reference
from rankone.check.cases import ATTENTION_HEADS, Case, Model, Shape, role_of

# The gradients' norms, a step each: OAM clips only the last.
_NORMS = (1.0, 0.5, 4.0)
STEPS = len(_NORMS)
_PARTS_OF_ATTENTION = {None: 1, "qkv": 3, "heads": 3 * ATTENTION_HEADS}


@dataclass(frozen=True)
class Move:
    """One step of some rows of a weight, which is read as a matrix."""

    rows: slice
    rule: reference.Rule
    step: int
    direction: Tensor
    # False where the step depends on the sign of a number that rounding could tip.
    is_certain: Tensor

    def change(self, before: Tensor) -> Tensor:
        return self.rule.change(before, self.direction, self.step)


def as_matrix(weight: Tensor) -> Tensor:
    return weight.detach().cpu().double().reshape(len(weight) if weight.ndim > 1 else 1, -1)


class Expected:
    """Every path and dtype answers to the same moves, since bfloat16 holds the gradients whole."""

    def __init__(self, case: Case, large: tuple[Shape, ...]) -> None:
        self.case = case
        self.model = Model(large)
        generator = torch.Generator().manual_seed(0)
        self.noise: dict[str, Tensor] = {}
        self.gradients: dict[str, list[Tensor]] = {}
        for name, weight in self.model.named_parameters():
            self.noise[name], *draws = torch.randn(1 + STEPS, *weight.shape, generator=generator)
            self.gradients[name] = [
                (norm * draw / draw.norm()).bfloat16()
                for norm, draw in zip(_NORMS, draws, strict=True)
            ]

    @functools.cached_property
    def moves(self) -> dict[str, list[list[Move]]]:
        """For each weight and each of its parts, a move a step."""
        return {
            name: list(self._moves_of_parts(name, index))
            for index, name in enumerate(self.gradients)
        }

    def start(self, name: str, size: float) -> Tensor:
        """A weight whose entries are about `size` times those of its first direction."""
        values = as_matrix(self.noise[name])
        for first, *_ in self.moves[name]:
            values[first.rows] *= size * first.direction.square().mean().sqrt()
        return values.view_as(self.noise[name])

    def _moves_of_parts(self, name: str, index: int) -> Iterator[list[Move]]:
        gradients = [as_matrix(gradient) for gradient in self.gradients[name]]
        rules = self._rules(name, index)
        height = len(gradients[0]) // len(rules)
        for block, rule in enumerate(rules):
            rows = slice(block * height, (block + 1) * height)
            moves = []
            for step, gradient in enumerate(gradients, start=1):
                direction = rule.direction(gradient[rows], step)
                moves.append(Move(rows, rule, step, direction, _certain_entries(rule, direction)))
            yield moves

    def _rules(self, name: str, index: int) -> list[reference.Rule]:
        """A rule for each of the weight's equal parts, as docs/routing.md assigns them."""
        optimizer, settings = self.case.optimizer, self.case.settings
        weight, is_qkv = self.noise[name], name == "attention.in_proj_weight"
        if optimizer == "OAM":
            parts = (True, True, False) if is_qkv else (False,)
            return [_rule("OAM", {**settings, "attention": each}) for each in parts]
        if optimizer != "Lion" and (role := role_of(name, weight)):
            decay = 0 if role == "vector" else settings["weight_decay"]
            own = {"weight_decay": decay, **settings["adamw"], **settings["adamw"].get(role, {})}
            return [_rule("AdamW", {**settings, **own})]
        if optimizer == "ROBN":
            draw = functools.partial(_basis, settings, as_matrix(weight), index)
            return [_rule("ROBN", {**settings, "draw": draw})]
        if optimizer == "LionK":
            return [_rule("LionK", {**settings, "subgradient": _unit_rows})]
        split = settings.get("split_attention") if is_qkv else None
        return [_rule(optimizer, settings) for _ in range(_PARTS_OF_ATTENTION[split])]


def _rule(name: str, settings: Mapping[str, Any]) -> reference.Rule:
    """The reference's rule of that name, with the settings that are terms of its equations."""
    kind: type[reference.Rule] = getattr(reference, name)
    terms = {field.name for field in fields(kind)}
    return kind(**{key: value for key, value in settings.items() if key in terms})


def _unit_rows(n: Tensor) -> Tensor:
    return torch.div(n, n.norm(dim=1, keepdim=True))


def _basis(settings: Mapping[str, Any], like: Tensor, index: int, size: int, step: int) -> Tensor:
    """All that is taken from the library: ROBN's random basis, as the CPU draws it."""
    potential = rankone.potentials.RowNorm(settings["basis"], settings["seed"])
    basis = potential.draw_basis(like, step=step, index=index)
    # Five Newton–Schulz steps leave a Gaussian matrix only roughly orthogonal.
    identity = torch.eye(size, dtype=basis.dtype)
    if settings["basis"] != "gaussian" and not torch.allclose(basis.T @ basis, identity):
        raise ArithmeticError(f"the {settings['basis']} basis of {size} is not orthogonal")
    return basis


def _certain_entries(rule: reference.Rule, direction: Tensor) -> Tensor:
    def above(share: float, values: Tensor) -> Tensor:
        return values.abs() > share * values.square().mean().sqrt()

    if isinstance(rule, reference.Lion):
        return above(1e-5, rule.look_ahead)
    if rule.cautious_decay:
        return above(0.1, direction)
    return torch.ones_like(direction, dtype=torch.bool)
