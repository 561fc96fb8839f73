"""The programs that a build needs, and what to tell a user who lacks one."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# The newest parts of C++20 that the sources use. GCC 10 accepts -std=c++20, but lacks the last.
_TRIAL = """
#include <atomic>
#include <concepts>
#include <span>
bool trial(const std::atomic_flag& flag) { return flag.test(); }
"""


class BuildError(ImportError):
    """There is no binary to load. The message is short, and ends with the remedy."""


def check_system() -> None:
    if sys.platform == "win32":
        raise BuildError("rankone cannot be built on Windows. Use it under WSL.")


def check_compiler() -> str:
    """Return the C++ compiler's command, if it knows C++20."""
    check_system()
    install = "xcode-select --install" if sys.platform == "darwin" else "apt install g++"
    remedy = f"Install GCC 11, Clang 14 or newer (such as with `{install}`), or set CXX to one."
    chosen = os.environ.get("CXX", "").strip()
    compiler = chosen or next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    if compiler is None:
        raise BuildError(f"rankone needs a C++ compiler, and found none. {remedy}")
    try:
        flags = shlex.split(f"{os.environ.get('CXXFLAGS', '')} -std=c++20 -fsyntax-only -x c++ -")
        command = shlex.split(compiler) if chosen else [compiler]
        trial = subprocess.run([*command, *flags], input=_TRIAL.encode(), capture_output=True)
    except (OSError, ValueError):
        raise BuildError(f"rankone cannot run the C++ compiler '{compiler}'. {remedy}") from None
    if trial.returncode != 0:
        complaint = first_error(trial.stderr.decode(errors="replace"))
        raise BuildError(f"rankone needs C++20, which '{compiler}' lacks ({complaint}). {remedy}")
    return compiler


def check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        raise BuildError(
            "rankone needs Python's C headers, which are missing. Install them, such as with "
            f"`apt install python{version}-dev`."
        )


def find_program(name: str) -> str | None:
    """Prefer the copy that pip installed with rankone, whether or not it is on PATH."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    folders.append(sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")))
    package = importlib.util.find_spec(name)
    if package is not None and package.origin is not None:
        folders.insert(0, str(Path(package.origin).parent / "data" / "bin"))
    return shutil.which(name, path=os.pathsep.join(folders))


def first_error(output: str) -> str:
    """The line of a compiler's or CMake's output that best tells what went wrong."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no message"]
    for index, line in enumerate(lines):
        if line.startswith("CMake Error"):
            text = " ".join(lines[index + 1 :])
            return text.partition(" Call Stack")[0].partition(" -- ")[0][:300] or line
        if "error:" in line or "error :" in line:
            return line[-300:]
    return lines[-1][-300:]
