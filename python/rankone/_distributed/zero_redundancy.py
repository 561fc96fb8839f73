"""torch's ZeroRedundancyOptimizer, which deals the weights out and builds an optimizer a rank."""

import inspect
import sys
from typing import Any


def dealer() -> Any:
    """The one that is now building an optimizer or adding a group to it, if any."""
    library = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if library else None
    while frame is not None and frame.f_globals is not vars(library):
        frame = frame.f_back
    is_dealing = frame and frame.f_code.co_name in ("_init_local_optimizer", "add_param_group")
    return frame.f_locals["self"] if frame and is_dealing else None
