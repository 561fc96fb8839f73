"""Runs the CMake project, and reports its progress."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from .fit import BINARY, needed
from .jobs import job_count
from .toolchain import BuildError, check_compiler, check_python_headers, find_program, first_error

# Ninja's "[3/12]", or make's "[ 25%] Built target".
_PROGRESS = re.compile(r"\[([1-9]\d*/\d+)\]|\[ *(\d+%)\] Built")
_OUT_OF_MEMORY = re.compile(r"Killed|out of memory|Cannot allocate memory")
_SECONDS_BETWEEN_REPORTS = 10


def say(message: str) -> None:
    print(f"rankone: {message}", file=sys.stderr, flush=True)


class _Progress:
    """Speaks at a steady pace, since one file can keep the build silent for a minute."""

    def __init__(self) -> None:
        self.done = "0%"
        self._started = time.monotonic()
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def __enter__(self) -> "_Progress":
        self._thread.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._over.set()
        self._thread.join()
        if failure is None:
            self.done = "all"
            self._say()

    def _report(self) -> None:
        while not self._over.wait(_SECONDS_BETWEEN_REPORTS):
            self._say()

    def _say(self) -> None:
        say(f"{self.done} done after {time.monotonic() - self._started:.0f} s")


def compile_binary(name: str, sources: Path, torch: Path, work: Path, log: Path) -> Path:
    """Build the file `name` of the project in `sources` inside the empty folder `work`."""
    is_extension = name == BINARY
    environment = os.environ | {"CXX": check_compiler(), "NINJA_STATUS": "[%f/%t] "}
    if is_extension:
        check_python_headers()
    cmake, ninja, jobs = find_program("cmake"), find_program("ninja"), job_count()
    if cmake is None:
        raise BuildError("rankone needs CMake, and found none. Run `pip install cmake ninja`.")
    configure = [
        *(cmake, "-S", str(sources), "-B", str(work)),
        "-DRANKONE_PACKAGE=ON" if is_extension else "-DRANKONE_CUDA_MODULE=ON",
        *(["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else ["-GUnix Makefiles"]),
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DRANKONE_TORCH_ROOT={torch}",
    ]
    say(
        f"compiling{'' if is_extension else ' the CUDA kernels'} for torch "
        f"{needed(torch, None)['torch']} with {jobs} job{'s' * (jobs > 1)}. "
        f"This happens once, and takes a minute or two. The log is {log}"
    )
    log.unlink(missing_ok=True)
    with _Progress() as progress:
        _run(configure, environment, log, progress)
        _run([cmake, "--build", str(work), "--parallel", str(jobs)], environment, log, progress)
    return work / name


def _run(command: list[str], environment: dict[str, str], log: Path, progress: _Progress) -> None:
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
            if count := _PROGRESS.match(line):
                progress.done = count[1] or count[2]
            elif remark := re.match(r"(?:-- )?rankone: (.*)", line):
                say(remark[1])
    if process.returncode == -signal.SIGKILL or (
        process.returncode != 0 and _OUT_OF_MEMORY.search(output)
    ):
        raise BuildError(
            "rankone's build was killed, most likely for lack of memory. Try again with "
            f"MAX_JOBS=1 and 3 GB free. The log is {log}"
        )
    if process.returncode != 0:
        raise BuildError(f"rankone's build failed: {first_error(output)}\nThe log is {log}")
