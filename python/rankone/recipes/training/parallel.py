"""The ranks of a run under torchrun. A run in one process is a team of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rankone.recipes.common.errors import RecipeError

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Rank 0 leads: it alone prints, and reads and writes the run's folder."""

    parallel: str | None = None  # "ddp" or "fsdp"
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def optimizer_options(self) -> dict[str, Any]:
        return {"process_group": dist.group.WORLD} if self.parallel == "ddp" else {}

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_leader(self, function: Callable[[], T]) -> T:
        """Only the leader calls it. Every rank gets its result, or its complaint."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = function()
            except (RecipeError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0)
        result: T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result

    def leader_first(self, function: Callable[[], T]) -> T:
        """Every rank calls it, the others once the leader has filled any cache."""
        results: list[T] = []
        self.from_leader(lambda: results.append(function()))
        return results[0] if results else function()

    def spread(self, model: nn.Module, device: torch.device) -> nn.Module:
        """What to call in the model's place. FSDP also turns its parameters into shards."""
        if self.parallel == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.parallel == "fsdp":
            from torch.distributed.fsdp import fully_shard

            mesh = dist.device_mesh.init_device_mesh(device.type, (self.size,))
            lists = [m for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
            blocks = [block for each in reversed(lists) for block in each if _has_weights(block)]
            for module in (*blocks, model):
                fully_shard(module, mesh=mesh)
        return model

    def whole(self, state: Any) -> Any:
        """A state dict with whole tensors in place of shards. Only the leader keeps them."""
        if self.parallel != "fsdp":
            return state
        if isinstance(state, dict):
            return {key: self.whole(value) for key, value in state.items()}
        if not hasattr(state, "full_tensor"):
            return state
        gathered = state.full_tensor()
        return gathered.cpu() if self.leads else None

    def placed_like(self, weight: Any, saved: Any) -> Any:
        """This rank's shard of a whole tensor, if `weight` is sharded and has its shape."""
        if self.parallel != "fsdp":
            return saved
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not isinstance(weight, DTensor) or getattr(saved, "shape", None) != weight.shape:
            return saved
        return distribute_tensor(saved, weight.device_mesh, weight.placements, src_data_rank=None)


ALONE = Team()


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def accumulating(model: nn.Module, is_last_pass: bool) -> AbstractContextManager[None]:
    """DDP need average the gradients only once a step."""
    waits = isinstance(model, nn.parallel.DistributedDataParallel) and not is_last_pass
    return model.no_sync() if waits else nullcontext()  # type: ignore[operator]


@contextmanager
def joined(parallel: str | None) -> Iterator[Team]:
    """Joins the ranks that torchrun started, or a process group that the caller has set up."""
    if parallel is None:
        yield ALONE
    elif dist.is_initialized():
        yield Team(parallel, dist.get_rank(), dist.get_world_size())
    elif "LOCAL_RANK" not in os.environ:
        raise RecipeError(
            f"--parallel {parallel} needs ranks: start it as torchrun --standalone "
            "--nproc-per-node N -m rankone.recipes train ..."
        )
    else:
        if has_gpus := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
        try:
            yield Team(parallel, dist.get_rank(), dist.get_world_size())
        finally:
            dist.destroy_process_group()
