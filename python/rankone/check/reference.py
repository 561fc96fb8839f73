"""The papers' equations in float64, one matrix at a time, sharing no code with rankone.

[R] is *Rank-One Potential Geometry for Normalized Optimizers* and [O] is *Ortho-Adaptive Momentum*.
Each rule keeps its momentum as its source does, not as the engine does. `rule.step(x, g, t)` takes
an (out, in) matrix, its gradient and the step's number from 1, and returns the new matrix.

`rankone check` and the tests both compare with this file. It reads nothing from the library, not
even a default, so a default that changes there by mistake is found too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A name, one triple for every step, or a triple a step, of which the last repeats.
Coefficients = str | Sequence[float] | Sequence[Sequence[float]]

JORDAN = [(3.4445, -4.7750, 2.0315)]
POLAR_EXPRESS = [
    (7.892583, -20.383014, 13.555306),
    (3.911485, -2.546464, 0.426899),
    (3.760658, -2.512819, 0.432365),
    (3.160400, -2.149650, 0.399637),
    (2.191097, -1.441662, 0.328146),
    (1.875, -1.25, 0.375),
]
_ZERO = torch.zeros((), dtype=torch.float64)


def newton_schulz(
    g: Tensor, ns_steps: int = 5, ns_coefficients: Coefficients = "jordan", eps: float = 1e-15
) -> Tensor:
    """[O] equations 4 and 5."""
    if g.shape[0] > g.shape[1]:
        return newton_schulz(g.T, ns_steps, ns_coefficients, eps).T
    if isinstance(ns_coefficients, str):
        ns_coefficients = {"jordan": JORDAN, "polar_express": POLAR_EXPRESS}[ns_coefficients]
    triples = torch.tensor(ns_coefficients, dtype=torch.float64).reshape(-1, 3).tolist()
    x = g.to("cpu", torch.float64)
    x = x / max(x.norm().item(), eps)
    for k in range(ns_steps):
        a, b, c = triples[min(k, len(triples) - 1)]
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def rational(g: Tensor, eps: float = 1e-15) -> Tensor:
    """Zolotarev's function with one pole, from 4e-3 on, of each singular value."""
    x = g.to("cpu", torch.float64)
    u, s, vh = torch.linalg.svd(x / max(x.norm().item(), eps), full_matrices=False)
    return torch.mm(u * s * (1.38843 + 0.056109 / (s**2 + 3.9212e-4)), vh)


def shape_factor(adjust_lr_fn: str | None, rows: int, columns: int) -> float:
    return {
        "original": math.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "spectral_unclamped": math.sqrt(rows / columns),
        "none": 1,
    }[adjust_lr_fn or "original"]


@dataclass(kw_only=True)
class Rule(ABC):
    lr: float
    weight_decay: float = 0
    maximize: bool = False
    cautious_decay: bool = False
    m = _ZERO

    def step(self, x: Tensor, g: Tensor, t: int) -> Tensor:
        return x + self.change(x, self.direction(-g if self.maximize else g, t), t)

    @abstractmethod
    def direction(self, g: Tensor, t: int) -> Tensor:
        """Also advances the rule's state."""

    def change(self, x: Tensor, d: Tensor, t: int) -> Tensor:
        decayed = x * (d * x >= 0) if self.cautious_decay else x  # Chen et al. 2025
        return -self.lr_at(t) * (d + self.weight_decay * decayed)

    def lr_at(self, t: int) -> float:
        return self.lr


@dataclass(kw_only=True)
class AveragedMomentum(Rule):
    momentum: float = 0.95
    nesterov: bool = True
    eps: float = 1e-15

    def look_ahead(self, g: Tensor) -> Tensor:
        self.m = self.momentum * self.m + (1 - self.momentum) * g
        return self.momentum * self.m + (1 - self.momentum) * g if self.nesterov else self.m


class NormalizedSGD(AveragedMomentum):
    """[R] appendix A.1, with n the shorter side."""

    def direction(self, g: Tensor, t: int) -> Tensor:
        n = self.look_ahead(g)
        return math.sqrt(min(n.shape)) * n / max(float(n.norm()), self.eps)


@dataclass(kw_only=True)
class LionK(Rule):
    """Lion, with any potential's subgradient in place of the sign."""

    subgradient: Callable[[Tensor], Tensor]
    betas: tuple[float, float] = (0.9, 0.99)

    def direction(self, g: Tensor, t: int) -> Tensor:
        beta1, beta2 = self.betas
        self.look_ahead = beta1 * self.m + (1 - beta1) * g
        self.m = beta2 * self.m + (1 - beta2) * g
        return self.subgradient(self.look_ahead)


@dataclass(kw_only=True)
class Lion(LionK):
    subgradient: Callable[[Tensor], Tensor] = torch.sign


@dataclass(kw_only=True)
class Muon(AveragedMomentum):
    weight_decay: float = 0.1
    ns_steps: int = 5
    ns_coefficients: Coefficients = "jordan"
    adjust_lr_fn: str | None = None
    polar: str = "newton_schulz"

    def direction(self, g: Tensor, t: int) -> Tensor:
        return shape_factor(self.adjust_lr_fn, *g.shape) * self.orthogonalize(self.look_ahead(g))

    def orthogonalize(self, n: Tensor) -> Tensor:
        if self.polar == "rational":
            return rational(n, self.eps)
        return newton_schulz(n, self.ns_steps, self.ns_coefficients, self.eps)


@dataclass(kw_only=True)
class NorMuon(Muon):
    """Li et al. 2025, along the longer side."""

    beta2: float = 0.95
    v = _ZERO

    def orthogonalize(self, n: Tensor) -> Tensor:
        if n.shape[0] < n.shape[1]:
            return self.orthogonalize(n.T).T
        o = super().orthogonalize(n)
        self.v = self.beta2 * self.v + (1 - self.beta2) * (o**2).mean(dim=1, keepdim=True)
        u = o / self.v.clamp(min=1e-10).sqrt()
        return u * o.norm() / u.norm() if u.any() else u


@dataclass(kw_only=True)
class SNSU(Muon):
    """[R] equations 280 and 281."""

    weight_decay: float = 0.07
    blocks: int = 2

    def orthogonalize(self, n: Tensor) -> Tensor:
        blocks = [n] if len(n) % self.blocks else n.chunk(self.blocks)
        return torch.cat([Muon.orthogonalize(self, block) for block in blocks])


@dataclass(kw_only=True)
class ROBN(Rule):
    """[R] algorithm 1. `draw(size, t)` returns the basis, with its vectors as columns."""

    draw: Callable[[int, int], Tensor]
    weight_decay: float = 0.07
    momentum: float = 0.95
    nesterov: bool = True
    eps: float = 1e-8

    def direction(self, g: Tensor, t: int) -> Tensor:
        self.m = self.momentum * self.m + g
        delta = g + self.momentum * self.m if self.nesterov else self.m
        rows, columns = delta.shape
        if rows >= columns:
            a = self.draw(rows, t)
            rotated = a.T @ delta
            return torch.mm(a, rotated / (rotated.norm(dim=1, keepdim=True) + self.eps))
        a = self.draw(columns, t).T  # For wide matrices the paper keeps the vectors as rows.
        rotated = delta @ a.T
        return torch.mm(rotated / (rotated.norm(dim=0, keepdim=True) + self.eps), a)


@dataclass(kw_only=True)
class AdamW(Rule):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    bias_correction: bool = True
    v = _ZERO

    def direction(self, g: Tensor, t: int) -> Tensor:
        beta1, beta2 = self.betas
        m = self.m = beta1 * self.m + (1 - beta1) * g
        v = self.v = beta2 * self.v + (1 - beta2) * g**2
        if self.bias_correction:
            m, v = m / (1 - beta1**t), v / (1 - beta2**t)
        return m / (v.sqrt() + self.eps)


@dataclass(kw_only=True)
class OAM(AdamW):
    """[O] section 4. `attention` marks a query or key weight."""

    attention: bool
    weight_decay: float = 0.1
    bias_correction: bool = False
    attention_lr: float = 0.015
    attention_momentum: float = 0
    ns_steps: int = 3
    ns_coefficients: Coefficients = "jordan"
    warmup_steps: int = 1000
    max_grad_norm: float | None = 2.0

    def __post_init__(self) -> None:
        if self.attention:
            self.lr, self.weight_decay = self.attention_lr, 0

    def lr_at(self, t: int) -> float:
        return self.lr * (min(1, t / self.warmup_steps) if self.warmup_steps else 1)

    def direction(self, g: Tensor, t: int) -> Tensor:
        if self.max_grad_norm is not None and g.norm() > self.max_grad_norm:
            g = g * self.max_grad_norm / g.norm()
        if not self.attention:
            return super().direction(g, t)
        self.m = self.attention_momentum * self.m + (1 - self.attention_momentum) * g
        return newton_schulz(self.m, self.ns_steps, self.ns_coefficients)
