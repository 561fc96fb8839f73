"""The models' weight shapes, and how much work each step needs on a matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]


def as_matrix(shape: Shape) -> tuple[int, int]:
    """A convolution's weight is a matrix with a row for each filter."""
    return shape[0], math.prod(shape[1:])


def attention_parts(shape: Sequence[int], split: str) -> list[int]:
    """The rows of each part under `split_attention`. Empty unless the shape is a fused qkv's."""
    if len(shape) != 2 or shape[0] != 3 * shape[1]:
        return []
    rows = math.gcd(shape[1], 64) if split == "heads" else shape[1]
    return [rows] * (shape[0] // rows)


@dataclass(frozen=True)
class Model:
    layer: tuple[Shape, ...]
    layers: int
    channels_last: bool = False

    @property
    def shapes(self) -> list[Shape]:
        return list(self.layer) * self.layers


def _resnet_18() -> tuple[Shape, ...]:
    shapes = [(64, 3, 7, 7), *[(64, 64, 3, 3)] * 4]
    for width in (128, 256, 512):
        shapes += [(width, width // 2, side, side) for side in (3, 1)]
        shapes += [(width, width, 3, 3)] * 3
    return tuple(shapes)


def _llama(width: int, hidden: int) -> tuple[Shape, ...]:
    return (*[(width, width)] * 4, (hidden, width), (hidden, width), (width, hidden))


MODELS = {
    "vit-b": Model(((2304, 768), (768, 768), (3072, 768), (768, 3072)), layers=12),
    "qwen3": Model((*[(768, 768)] * 4, (3072, 768), (3072, 768), (768, 3072)), layers=10),
    "llama-1b": Model(_llama(2048, 8192), layers=16),
    "llama-7b": Model(_llama(4096, 11008), layers=32),
    "small": Model(((64, 64),), layers=200),
    "lora": Model(((16, 4096), (4096, 16)), layers=48),
    "resnet-18": Model(_resnet_18(), layers=1, channels_last=True),
}


@dataclass(frozen=True)
class Flops:
    """A matrix's products: as the equations are written, and in the cheapest form known."""

    plain: float = 0
    least: float = 0


def _newton_schulz(rows: int, columns: int) -> Flops:
    n, m = sorted((rows, columns))
    # One triangle of each symmetric product, in the plain form or in the Gram form.
    return Flops((20 * m + 10 * n) * n**2, min(15 * m + 5 * n, 6 * m + 14 * n) * n**2)


def _split_newton_schulz(rows: int, columns: int) -> Flops:
    half = _newton_schulz(rows // 2, columns)
    return Flops(2 * half.plain, 2 * half.least)


def _gaussian_basis(rows: int, columns: int) -> Flops:
    side = max(rows, columns)
    basis, rotations = _newton_schulz(side, side), 4 * side * rows * columns
    return Flops(basis.plain + rotations, basis.least + rotations)


@dataclass(frozen=True)
class Step:
    flops: Callable[[int, int], Flops] = lambda rows, columns: Flops()
    # The weight and each state buffer are read and written, and the gradient is read.
    bytes_per_element: int = 20
    half_precision: bool = False  # Whether its products may run in half precision.
    random: bool = False  # Whether each implementation draws its own bases.

    def cost(self, shape: Shape) -> float:
        """Proportional to the time that the plain equations take."""
        return self.flops(*as_matrix(shape)).plain or math.prod(shape)


STEPS = {
    "muon": Step(_newton_schulz, half_precision=True),
    "snsu": Step(_split_newton_schulz, half_precision=True),
    "normuon": Step(_newton_schulz, half_precision=True),
    "robn": Step(random=True),
    "robn-gaussian": Step(_gaussian_basis, random=True),
    "lion": Step(),
    "normalizedsgd": Step(),
    "adamw": Step(bytes_per_element=28),
}
