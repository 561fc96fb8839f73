"""Runs the CMake project, and reports its progress."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from .fit import BINARY
from .jobs import job_count
from .toolchain import BuildError, check_compiler, find_program, first_error

# Ninja's "[3/12]", or make's "[ 25%] Built target".
_PROGRESS = re.compile(r"\[([1-9]\d*/\d+)\]|\[ *(\d+%)\] Built")
_OUT_OF_MEMORY = re.compile(r"Killed|out of memory|Cannot allocate memory")


def say(message: str) -> None:
    print(f"rankone: {message}", file=sys.stderr, flush=True)


def compile_binary(sources: Path, work: Path, log: Path) -> Path:
    """Build the project in `sources` inside the empty folder `work`, and return the binary."""
    environment = os.environ | {"CXX": check_compiler(), "NINJA_STATUS": "[%f/%t] "}
    cmake, ninja, jobs = find_program("cmake"), find_program("ninja"), job_count()
    if cmake is None:
        raise BuildError("rankone needs CMake, and found none. Run `pip install cmake ninja`.")
    configure = [
        *(cmake, "-S", str(sources), "-B", str(work), "-DRANKONE_PACKAGE=ON"),
        *(["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else ["-GUnix Makefiles"]),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DRANKONE_TORCH_ROOT={Path(torch.__file__).parent}",
    ]
    say(
        f"compiling for torch {torch.__version__} with {jobs} job{'s' * (jobs > 1)}. "
        f"This happens once, and takes a few minutes. The log is {log}"
    )
    log.unlink(missing_ok=True)
    started = time.monotonic()
    _run(configure, environment, log, started)
    _run([cmake, "--build", str(work), "--parallel", str(jobs)], environment, log, started)
    return work / BINARY


def _run(command: list[str], environment: dict[str, str], log: Path, started: float) -> None:
    output = ""
    with (
        log.open("a", encoding="utf-8", buffering=1) as record,
        subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        for line in process.stdout or ():
            record.write(line)
            output += line
            if progress := _PROGRESS.match(line):
                say(f"{progress[1] or progress[2]} done after {time.monotonic() - started:.0f} s")
            elif remark := re.match(r"(?:-- )?rankone: (.*)", line):
                say(remark[1])
                if "failed to compile" in line:
                    output = ""  # those errors have been dealt with
    if process.returncode == -signal.SIGKILL or (
        process.returncode != 0 and _OUT_OF_MEMORY.search(output)
    ):
        raise BuildError(
            "rankone's build was killed, most likely for lack of memory. Try again with "
            f"MAX_JOBS=1 and 2 GB free. The log is {log}"
        )
    if process.returncode != 0:
        raise BuildError(f"rankone's build failed: {first_error(output)}\nThe log is {log}")
