"""The command line. Each command imports its libraries only once it is chosen."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import rankone
from rankone import bench as benchmark
from rankone._builder.toolchain import BuildError
from rankone._tools.errors import UserError, first_line

# The extra that brings each module.
_EXTRAS = {
    **dict.fromkeys(("cloudpickle", "jinja2", "matplotlib", "numpy", "PIL", "pyarrow"), "recipes"),
    **dict.fromkeys(("pydantic", "rich", "sklearn", "tensorboard", "transformers"), "recipes"),
    **dict.fromkeys(("timm", "torchvision"), "vision"),
}
# For the help, which must not wait for the binary. A test holds them to the recipes' own lists.
OPTIMIZERS = (
    *("adamw", "normalizedsgd", "lion", "muon", "normuon", "snsu", "robn", "oam"),
    *("muonadamw", "normuonadamw", "snsuadamw", "robnadamw"),
)
PRESET_NAMES = ("small", "medium", "long", "paper", "finetune")
# Settings with a flag of their own: the flag's placeholder and its help.
_SETTING_FLAGS = {
    "data": ("PATH", "your own text (lm) or images (vit)"),
    "steps": ("N", "how many optimizer steps"),
    "lr": ("X", "the peak learning rate; in a comparison, the middle of every search"),
    "seed": ("S", "decides the initial weights and the data order (default: 0)"),
    "batch_size": ("N", "samples a step"),
    "micro_batch_size": ("N", "samples a pass; gradients accumulate to the batch size"),
    "tokenizer": ("NAME", "lm: bytes, or a Hugging Face tokenizer's name or folder"),
    "device": ("NAME", "cpu, cuda, cuda:1, mps... (default: an accelerator if there is one)"),
    "precision": ("NAME", "fp32, bf16, fp16 or auto"),
    "threads": ("N", "CPU threads (default: torch's choice)"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that the terminal's encoding cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser().parse_args(argv)
        _check_launch(args)
        if args.run is not _build:
            rankone.build_info()  # A binary that cannot be had ends the command here.
        return int(args.run(args))
    except BuildError as error:
        print(error, file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRAS:
            raise
        return _fail(f"this command needs {module}: {_install_command(_EXTRAS[module])}")
    except UserError as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch has no class of its own for this.
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        return _fail(
            f"out of memory; choose a smaller model, batch or data set: {first_line(error)}"
        )
    except KeyboardInterrupt:
        hint = "; add --resume to continue" if {"train", "compare"} & {*argv[:1]} else ""
        return _fail(f"interrupted{hint}", status=130)


def _install_command(extra: str) -> str:
    import torch

    # Unless torch is named, pip upgrades it to suit the newest torchvision.
    return f"pip install 'rankone[{extra}]' torch=={torch.__version__.partition('+')[0]}"


def _check_launch(args: argparse.Namespace) -> None:
    ranks = os.environ.get("WORLD_SIZE", "1")
    if "TORCHELASTIC_RUN_ID" in os.environ and ranks != "1" and not getattr(args, "parallel", None):
        raise UserError(
            f"torchrun started {ranks} ranks, which would all do the same work; only train runs "
            "on several, with --parallel ddp or --parallel fsdp"
        )


def _fail(message: str, status: int = 2) -> int:
    print("rankone:", *message.splitlines(), file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankone", description="Check, train with, compare and time rankone's optimizers."
    )
    parser.add_argument("--version", action="version", version=f"rankone {rankone.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=f"{about[0].upper()}{about[1:]}.")

    train = command("train", "train one model with one optimizer")
    train.add_argument(
        "--optimizer",
        required=True,
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)}; options follow colons, as in robn:basis=haar",
    )
    _add_run_arguments(train)
    train.add_argument(
        "--parallel",
        choices=("ddp", "fsdp"),
        help="under torchrun: give each rank a copy of the model, or a shard of it",
    )
    train.add_argument("--show-settings", action="store_true", help="list the settings and stop")
    train.set_defaults(run=_train)

    compare = command("compare", "train with every optimizer on equal terms and write a report")
    _add_run_arguments(compare)
    _add_search_arguments(compare)
    compare.set_defaults(run=_compare)

    check = command("check", "test every optimizer on this machine, and say which path to use")
    check.add_argument("--device", default="auto", metavar="NAME", help=_SETTING_FLAGS["device"][1])
    check.add_argument("--json", action="store_true", help="print JSON in place of the table")
    check.set_defaults(run=_check)

    build = command("build", "compile rankone for this torch now, unless a binary fits")
    build.add_argument("--cuda", action="store_true", help="the CUDA kernels too; this needs nvcc")
    build.add_argument(
        "--force",
        action="store_true",
        help="compile even if a binary fits; with --cuda, only the kernels",
    )
    build.epilog = "RANKONE_CACHE, MAX_JOBS, CXX and TORCH_CUDA_ARCH_LIST apply."
    build.set_defaults(run=_build)

    bench = command("bench", "time optimizer steps against other libraries")
    benchmark.add_arguments(bench)
    bench.set_defaults(run=benchmark.run)
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", help="lm, vit, mlp, or a .py file that defines your own")
    parser.add_argument("--preset", choices=PRESET_NAMES, help="default: small")
    for name, (placeholder, about) in _SETTING_FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=placeholder, help=about)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change any setting, such as layers=4 or optimizer.weight_decay=0.05; repeatable",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder in runs/")
    parser.add_argument(
        "--resume", action="store_true", help="continue in --out, or in the latest default folder"
    )


def _add_search_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the comparison")
    group.add_argument(
        "--optimizers",
        nargs="+",
        metavar="NAME",
        help="default: one form of each; options follow colons, as in robn:basis=haar",
    )
    depth = group.add_mutually_exclusive_group()
    for flag, about in (
        ("quick", "one rate and one seed; the default for lm's small preset on its built-in text"),
        ("full", "five rates and nothing else, then three seeds"),
    ):
        depth.add_argument(f"--{flag}", dest="depth", action="store_const", const=flag, help=about)
    group.add_argument(
        "--budget",
        type=int,
        metavar="N",
        help="runs that tune each optimizer's rates, betas and decay "
        "(default: 12, unless --quick, --full or --rates is given)",
    )
    group.add_argument(
        "--rates", type=int, metavar="N", help="learning rates to start a search with"
    )
    group.add_argument(
        "--rate-factor", type=float, metavar="X", help="between neighbouring rates (default: 2)"
    )
    group.add_argument(
        "--seeds", type=int, metavar="N", help="seeds at each optimizer's best settings"
    )
    group.add_argument(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="runs at once, one thread each; they contend, so their timings are rougher",
    )


def _task_and_overrides(args: argparse.Namespace) -> tuple[str, dict[str, str]]:
    from rankone.recipes.common.settings import parse_task, split_assignment

    task, overrides = parse_task(args.task)
    flags = {name: value for name in _SETTING_FLAGS if (value := getattr(args, name)) is not None}
    return task, dict(map(split_assignment, args.set)) | flags | overrides


def _train(args: argparse.Namespace) -> int:
    task, overrides = _task_and_overrides(args)
    if args.show_settings:
        from rankone.recipes.common.presets import resolve
        from rankone.recipes.common.settings import flatten

        settings = resolve(task, args.preset or "small", args.optimizer, overrides)
        print(*(f"{key}={value}" for key, value in flatten(settings).items()), sep="\n")
        return 0
    from rankone.recipes.training.command import run_training
    from rankone.recipes.training.parallel import joined

    with joined(args.parallel) as team:
        return run_training(
            task, args.preset, args.optimizer, overrides, args.out, args.resume, team
        )


def _build(args: argparse.Namespace) -> int:
    from rankone._builder.command import run_build

    return run_build(args.cuda, args.force)


def _check(args: argparse.Namespace) -> int:
    from rankone.check.command import run_check

    return run_check(args.device, args.json)


def _compare(args: argparse.Namespace) -> int:
    from rankone.recipes.comparison.command import run_comparison
    from rankone.recipes.comparison.plan import CHOICES, DEPTHS

    chosen = {name: value for name in CHOICES if (value := getattr(args, name)) is not None}
    choices = DEPTHS.get(args.depth, {}) | chosen
    run_comparison(*_task_and_overrides(args), choices, args.out, args.resume, args.jobs)
    return 0
