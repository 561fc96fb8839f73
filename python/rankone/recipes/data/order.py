"""The data order, as a pure function of the seed and a sample's position in the run.

Nothing here has state, so a run can resume at any step and any process can load any micro-batch.
"""

import functools
import hashlib
import random

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def derive_seed(seed: int, purpose: str, position: int = 0) -> int:
    digest = hashlib.sha256(f"{seed} {purpose} {position}".encode()).digest()
    return int.from_bytes(digest[:7], "little")


def seed_generators(seed: int) -> None:
    """Every global generator that a user's code may draw from."""
    # Seeding devices that are not there takes as long as a small model's step.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def has_drawn_since(seed: int) -> bool:
    """Whether a global generator has moved since `seed_generators(seed)`. It seeds them again."""

    def draws() -> tuple[float, ...]:
        numbers = (torch.rand(()).item(), random.random(), np.random.random())
        seed_generators(seed)
        return numbers

    return draws() != draws()


def samples_at(positions: range, size: int, seed: int) -> Indices:
    """Which of `size` samples come at these positions. Each epoch is a fresh shuffle of all."""
    epochs, offsets = np.divmod(np.arange(positions.start, positions.stop), size)
    return np.concatenate(
        [_shuffle(size, seed, int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
    )


def chunks(positions: range, size: int) -> list[range]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]


def hold_out(size: int, fraction: float) -> tuple[Indices, Indices]:
    """Training and validation indices, one or more of each. Every seed gets the same split."""
    count = min(max(1, round(size * fraction)), size - 1)
    shuffled = np.random.default_rng(0).permutation(size)
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])


def subset(size: int, count: int) -> Indices:
    """At most `count` indices, picked at random. Every seed gets the same."""
    return np.sort(np.random.default_rng(0).permutation(size)[:count])


@functools.lru_cache(maxsize=2)
def _shuffle(size: int, seed: int, epoch: int) -> Indices:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)
