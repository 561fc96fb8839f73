"""`--predict`: a model of a step's time on an H100, from its counts. Nothing is timed."""

import math
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

import torch

import rankone
from rankone._tools.output import Record

from .contenders import FUSED_ADAMW, PORTABLE, contenders
from .counting import Count, Product, Work, bytes_of, count_step, meta_weights
from .options import Options
from .report import duration, grid, three_digits
from .workloads import Shape, as_matrix

_META = torch.device("meta")
_TORCH_MUON = "torch"
_LEGEND = """\
copies: of a product's addend, hidden in its operator. The launches and bytes include them.
host: queueing the launches. products, passes: the GPU's matrix products, and its other kernels.
modelled: the whole step, in which host and GPU overlap. No GPU reaches its peak rates, so compare
the rows with each other, and not with a clock."""


@dataclass(frozen=True)
class Gpu:
    """The rates are published peaks; the rest is assumed."""

    name: str = "H100 SXM"
    bytes_per_second: float = 3.35e12
    flops_per_second: dict[str, float] = field(
        default_factory=lambda: {"float16": 989e12, "bfloat16": 989e12, "float32": 67e12}
    )
    multiprocessors: int = 132
    tile: int = 128  # The side of the square of a product that a multiprocessor takes at once.
    launch_seconds: float = 5e-6  # These two are the host's.
    view_seconds: float = 1e-6
    least_kernel_seconds: float = 2e-6


H100 = Gpu()


def run(options: Options) -> Record:
    ns_dtype = options.ns_dtype or "float16"  # The meta device would get float32, unlike a GPU.
    entrants = [(step, PORTABLE) for step in options.steps]
    if "muon" in options.steps:
        entrants.insert(entrants.index(("muon", PORTABLE)) + 1, ("muon", _TORCH_MUON))
    rows = []
    for name, model in options.models.items():
        for step, contender in [*entrants, ("adamw", FUSED_ADAMW)]:
            counted = _count(step, contender, model.shapes, options.dtype, ns_dtype)
            figures = _figures(counted, sum(map(math.prod, model.shapes)))
            rows.append({"model": name, "step": step, "contender": contender, **figures})
    return {
        "modelled_gpu": asdict(H100),
        "build": dict(rankone.build_info()),
        "dtype": options.dtype,
        "ns_dtype": ns_dtype,
        "rows": rows,
    }


def _count(step: str, name: str, shapes: list[Shape], dtype: str, ns_dtype: str) -> Count:
    contender = next(c for c in contenders(step, _META, ns_dtype) if c.name == name)
    if name == _TORCH_MUON:  # It takes only matrices.
        shapes = [as_matrix(shape) for shape in shapes]
    weights = meta_weights(shapes, getattr(torch, dtype))
    optimizer = contender.make(weights)
    for weight in weights if name == FUSED_ADAMW else ():
        # It refuses the meta device only when it makes its state.
        moments = {key: torch.empty_like(weight) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.empty((), device=_META), **moments}
    return count_step(optimizer)


class Times(NamedTuple):
    """In seconds. The device's time is that of its products and of its other kernels."""

    host: float
    products: float
    passes: float
    step: float


def times_of(counted: Count, gpu: Gpu) -> Times:
    """The host queues kernels, and the device runs each once it is queued and the last is done."""
    per_launch = gpu.launch_seconds + gpu.view_seconds * counted.views / max(1, counted.launches)
    host = done = products = passes = 0.0
    for work in counted.work:
        seconds = _device_seconds(work, gpu)
        start = max(done, host + per_launch)
        host += work.launches * per_launch
        done = max(start + seconds, host + seconds / work.launches)
        if work.product:
            products += seconds
        else:
            passes += seconds
    return Times(host, products, passes, done)


def _device_seconds(work: Work, gpu: Gpu) -> float:
    return max(
        work.launches * gpu.least_kernel_seconds,
        work.bytes / gpu.bytes_per_second,
        _product_seconds(work.product, gpu) if work.product else 0,
    )


def _product_seconds(product: Product, gpu: Gpu) -> float:
    """Each multiprocessor takes one tile of the result at a time, so a last wave is partly idle."""
    tiles = product.count * math.ceil(product.rows / gpu.tile)
    tiles *= math.ceil(product.columns / gpu.tile)
    slots = math.ceil(tiles / gpu.multiprocessors) * gpu.multiprocessors
    rate = gpu.flops_per_second[str(product.dtype).removeprefix("torch.")]
    return product.flops / rate * slots / tiles


def _figures(counted: Count, weights: int) -> Record:
    times = times_of(counted, H100)
    return {
        "operators": len(counted.operators),
        "hidden_copies": len(counted.hidden_copies),
        "launches": counted.launches,
        "bytes_per_weight": bytes_of(counted.work) / weights,
        "flops": counted.flops,
        "host_seconds": times.host,
        "product_seconds": times.products,
        "pass_seconds": times.passes,
        "modelled_seconds": times.step,
    }


def as_table(prediction: Record) -> str:
    gpu = Gpu(**prediction["modelled_gpu"])
    rates = ", ".join(f"{r / 1e12:.0f} TFLOP/s in {key}" for key, r in gpu.flops_per_second.items())
    lines = [
        f"A MODEL of an {gpu.name}, from counts. Nothing here was timed.",
        f"Published peaks: {gpu.bytes_per_second / 1e9:,.0f} GB/s; {rates}",
        f"Assumed: the host takes {gpu.launch_seconds * 1e6:g} us a launch and "
        f"{gpu.view_seconds * 1e6:g} us a view; a kernel takes at least "
        f"{gpu.least_kernel_seconds * 1e6:g} us; products run in waves of {gpu.multiprocessors} "
        f"tiles of {gpu.tile} x {gpu.tile}",
        "rankone {build[version]}, torch {build[torch]}, {dtype} weights, "
        "rankone's Newton-Schulz in {ns_dtype}".format(**prediction),
    ]
    for model in dict.fromkeys(row["model"] for row in prediction["rows"]):
        rows = [row for row in prediction["rows"] if row["model"] == model]
        seconds = {(row["step"], row["contender"]): row["modelled_seconds"] for row in rows}
        lines += ["", grid([_cells(row, seconds["adamw", FUSED_ADAMW]) for row in rows])]
        if theirs := seconds.get(("muon", _TORCH_MUON)):
            speed = three_digits(theirs / seconds["muon", PORTABLE])
            lines += ["", f"In this model, Muon is {speed}x as fast as torch.optim.Muon."]
    return "\n".join([*lines, "", _LEGEND])


def _cells(row: Record, adamw_seconds: float) -> dict[str, str]:
    return {
        row["model"]: f"{row['step']}, {row['contender']}",
        "operators": f"{row['operators']:,}",
        "copies": f"{row['hidden_copies']:,}",
        "launches": f"{row['launches']:,}",
        "B a weight": f"{row['bytes_per_weight']:.0f}",
        "TFLOP": three_digits(row["flops"] / 1e12) if row["flops"] else "-",
        "host": duration(row["host_seconds"]),
        "products": duration(row["product_seconds"]) if row["flops"] else "-",
        "passes": duration(row["pass_seconds"]),
        "modelled": duration(row["modelled_seconds"]),
        "/ AdamW": f"{three_digits(row['modelled_seconds'] / adamw_seconds)}x",
    }
