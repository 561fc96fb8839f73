from collections.abc import Mapping, Sequence
from typing import Any

import torch

# (name, index, weight, step, momentum, second moment); state that does not exist yet is None.
_Slot = tuple[str, int, torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
# (group settings, each rule's settings, slots), with the keys of src/optim/settings.h.
_Group = tuple[Mapping[str, Any], Sequence[Mapping[str, Any]], Sequence[_Slot]]

def check_group(group: _Group) -> None: ...
def step(
    groups: Sequence[_Group], grad_scale: torch.Tensor | None, found_inf: torch.Tensor | None
) -> list[tuple[int, torch.Tensor, torch.Tensor, torch.Tensor | None]]: ...
def role_of_name(name: str) -> str: ...
def orthogonalize(m: torch.Tensor, settings: Mapping[str, Any]) -> torch.Tensor: ...
def draw_basis(
    basis: str,
    size: int,
    seed: int,
    step: int,
    index: int,
    block: int,
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor: ...
def hadamard(
    x: torch.Tensor, seed: int, step: int, index: int, block: int, inverse: bool
) -> torch.Tensor: ...
def build_info() -> dict[str, Any]: ...
