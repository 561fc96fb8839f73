"""The command's arguments, checked against each other and against this machine."""

import argparse
import dataclasses

import torch

from rankone._tools.devices import choose_device
from rankone._tools.errors import UserError

from .contenders import Contender, contenders
from .workloads import MODELS, STEPS, Model

_UNUSED_BY = {
    "predict": ("contenders", "threads", "repeats", "budget", "denormal", "ranks", "chart"),
    "ranks": ("chart", "contenders", "denormal", "budget"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    models: dict[str, Model]
    steps: list[str]
    contenders: list[str] | None
    device: torch.device
    threads: int | None
    repeats: int | None
    budget: float
    dtype: str
    ns_dtype: str | None
    denormal: float | None

    def candidates(self, step: str) -> list[Contender]:
        return contenders(step, self.device, self.ns_dtype)


def options_from(args: argparse.Namespace) -> Options:
    for mode, flags in _UNUSED_BY.items():
        for flag in flags:
            if getattr(args, mode) and getattr(args, flag):
                raise UserError(f"--{mode} takes no --{flag}")
    if args.predict and args.device != "cpu":
        raise UserError(f"--predict runs on no device, but got --device {args.device}")
    device = choose_device(args.device)
    if args.ns_dtype == "int16" and (args.predict or device.type != "cpu"):
        target = "--predict models a GPU" if args.predict else f"got --device {args.device}"
        raise UserError(f"--ns-dtype int16 runs only on a CPU, but {target}")
    options = Options(
        models={
            name: dataclasses.replace(MODELS[name], layers=args.layers or MODELS[name].layers)
            for name in args.models
        },
        steps=[step for step in STEPS if step in args.steps],
        contenders=args.contenders,
        device=device,
        threads=args.threads,
        repeats=args.repeats,
        budget=args.budget or (20 if device.type == "cpu" else 2),
        dtype=args.dtype,
        ns_dtype=args.ns_dtype,
        denormal=args.denormal,
    )
    for name in args.contenders or []:
        known = sorted({c.name for step in STEPS for c in options.candidates(step)})
        if name not in (*known, "all"):
            raise UserError(f"--contenders has no {name!r}; choose from all, {', '.join(known)}")
    return options
