"""`rankone bench --ranks`: the same step in one process, and on several ranks of this machine."""

import datetime
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.multiprocessing.spawn import spawn

import rankone
from rankone._tools.devices import seconds_for
from rankone._tools.errors import UserError
from rankone._tools.output import Record, progress

from .contenders import ours
from .options import Options
from .report import error_cell, grid, three_digits, time_cells
from .workloads import STEPS, Shape

_REPEATS = 7
_LEGEND = """\
median: of the slowest rank's times. speedup: one process's median, timed in turns, over it.
sent, work: the most bytes that a rank sent in a step, and its largest share of the matrix work.
error: the worst matrix's update against one process's, relative."""


def run(options: Options, ranks: int) -> Record:
    if options.dtype != "float32":
        raise UserError(f"--ranks times float32 weights, so it takes no --dtype {options.dtype}")
    if options.device.type not in ("cpu", "cuda"):
        raise UserError(f"--ranks needs --device cpu or cuda, but got {options.device}")
    if options.device.type == "cuda" and ranks > (gpus := torch.cuda.device_count()):
        raise UserError(f"--ranks {ranks} needs a GPU for each, but there are {gpus}")
    with tempfile.TemporaryDirectory() as folder:
        spawn(_run_rank, (ranks, options, Path(folder)), ranks)
        return dict(json.loads(Path(folder, "results").read_bytes()))


def _run_rank(rank: int, ranks: int, options: Options, folder: Path) -> None:
    torch.set_num_threads(options.threads or 1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    backend = "gloo"
    if options.device.type == "cuda":
        torch.cuda.set_device(rank)
        backend = "nccl"
    store = (folder / "store").as_uri()
    dist.init_process_group(backend, store, datetime.timedelta(hours=1), ranks, rank)
    rows = []
    for name, model in options.models.items():
        for step in options.steps:
            if rank == 0:
                progress(f"timing {step} on {name}")
            rows += [{"model": name, **row} for row in _time_in_turns(model.shapes, step, options)]
    if rank == 0:
        where = {"device": options.device.type, "ranks": ranks, "backend": backend}
        found = {**where, "build": dict(rankone.build_info()), "rows": rows}
        (folder / "results").write_text(json.dumps(found))
    dist.destroy_process_group()


class _Entrant:
    """Weights that start at zero, so that they are the sum of their updates."""

    def __init__(
        self, parallel: str | None, shapes: Sequence[Shape], step: str, options: Options
    ) -> None:
        self.parallel = parallel
        self.samples: list[float] = []
        generator = torch.Generator().manual_seed(0)
        grads = [torch.randn(s, generator=generator).to(options.device.type) for s in shapes]
        if parallel == "fsdp":
            from torch.distributed.tensor import Shard, distribute_tensor

            mesh = init_device_mesh(options.device.type, (dist.get_world_size(),))
            grads = [distribute_tensor(g, mesh, [Shard(0)], src_data_rank=None) for g in grads]
        self._params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
        for param, grad in zip(self._params, grads, strict=True):
            param.grad = grad
        shared: dict[str, Any] = {"process_group": dist.group.WORLD} if parallel == "ddp" else {}
        self.optimizer: Any = ours(step, options.ns_dtype, **shared)([*self._params])

    def time_step(self) -> float:
        """The slowest rank's time. One process has the machine to itself while the others wait."""
        dist.barrier()
        is_stepping = self.parallel or dist.get_rank() == 0
        seconds = seconds_for(self.optimizer.step, self._params[0].device) if is_stepping else 0
        return float(max(_gather(seconds)))

    def weights(self) -> list[torch.Tensor]:
        detached: list[Any] = [param.detach() for param in self._params]
        return [w.full_tensor() for w in detached] if self.parallel == "fsdp" else detached


def _gather(value: Any) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _time_in_turns(shapes: Sequence[Shape], step: str, options: Options) -> Iterator[Record]:
    entrants = [_Entrant(parallel, shapes, step, options) for parallel in (None, "ddp", "fsdp")]
    for entrant in entrants:
        entrant.time_step()
    for _ in range(options.repeats or _REPEATS):
        for entrant in entrants:
            entrant.samples.append(entrant.time_step())

    alone = entrants[0]
    # Half-precision products round differently in batches of another size.
    is_narrow = STEPS[step].half_precision and options.device.type != "cpu"
    tolerance = 0.15 if is_narrow and options.ns_dtype != "float32" else 1e-3
    for entrant in entrants:
        pairs = zip(entrant.weights(), alone.weights(), strict=True)
        errors = torch.stack([(mine - theirs).norm() / theirs.norm() for mine, theirs in pairs])
        error, median = errors.max().item(), statistics.median(entrant.samples)
        counts = _gather(entrant.optimizer.step_counts())
        yield {
            "step": step,
            "matrices": len(shapes),
            "parallel": entrant.parallel,
            "median_seconds": median,
            "samples_seconds": entrant.samples,
            "speedup": statistics.median(alone.samples) / median,
            # These three have one entry a rank, for one step.
            "bytes_sent": [each.bytes_sent for each in counts],
            "collectives": [each.collectives for each in counts],
            "flops": [each.flops for each in counts],
            "error": error,
            "agrees": error <= tolerance,
        }


def as_table(scaling: Record) -> str:
    title = (
        "{ranks} ranks on {device}, {build[threads]} thread(s) each, {backend} on this machine; "
        "rankone {build[version]}, torch {build[torch]}"
    )
    return "\n\n".join([title.format(**scaling), grid([*map(_cells, scaling["rows"])]), _LEGEND])


def _cells(row: Record) -> dict[str, str]:
    flops, layout = row["flops"], row["parallel"] or "one process"
    return {
        "step": "{step} on {model} ({matrices} matrices), ".format(**row) + layout,
        **time_cells(row),
        "speedup": f"{three_digits(row['speedup'])}x",
        "sent": f"{max(row['bytes_sent']):,} B",
        "collectives": str(max(row["collectives"])),
        "work": f"{max(flops) / sum(flops):.0%}" if any(flops) else "-",
        "error": error_cell(row),
    }
