"""The optimizers' rows in src/presets/table.cpp."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rankone._binary import _C


class Row(NamedTuple):
    defaults: Mapping[str, Any]  # of its arguments
    keys: set[str]  # that it knows in a group
    of_process: set[str]  # those that say how this process runs, which no checkpoint changes
    own_rule: str
    adam_rule: str

    @property
    def needs_shapes(self) -> bool:
        """Lion means the same on any flat vector that a trainer puts in the weights' place."""
        return self.own_rule != "lion"


TABLE = {name: Row(**row) for name, row in _C.table().items()}


def plain(value: Any) -> Any:
    """Python's own numbers and tuples for NumPy's and Hydra's, so that `weights_only` loads."""
    if hasattr(value, "tolist") and not isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(plain, value)) if is_sequence else value
