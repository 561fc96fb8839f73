"""`make wheel`: a wheel for this Python, with a binary for each torch and the sources for others.

    python cmake/binary_wheel.py DESTINATION TORCH_FOLDER...

Only torch's files are read, so its dependencies need not be installed.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from backend import ROOT, compiling, fit, scikit_build, stage_package, toolchain

# Python has loaded these before it loads a binary.
_TORCH_LIBRARIES = ("libtorch*.so", "libc10.so")


def add_binary(package: Path, torch: Path, work: Path, logs: Path) -> None:
    needed = fit.needed(torch, ROOT)
    folder = package / fit.BINARIES / f"torch-{needed['torch']}"
    folder.mkdir(parents=True)
    binary = compiling.compile_binary(fit.BINARY, ROOT, torch, work, logs / f"{folder.name}.log")
    binary.rename(folder / fit.BINARY)
    fit.write_note(folder / fit.NOTE, needed | fit.across_variants(needed, torch))


def main(destination: Path, torches: list[Path]) -> None:
    logs = ROOT / "build" / "wheel"
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as staging:
        package = stage_package(Path(staging))
        for index, torch in enumerate(torches):
            add_binary(package, torch, Path(staging, f"work-{index}"), logs)
        settings = {
            "wheel.cmake": "false",
            "wheel.platlib": "true",
            "wheel.packages": str(package),
            "sdist.include": "*.so",  # or .gitignore would leave the binaries out
        }
        wheel = Path(staging, scikit_build.build_wheel(staging, settings))
        excluded = [f"--exclude={name}" for name in _TORCH_LIBRARIES]
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])  # for patchelf
        subprocess.run(
            [sys.executable, "-m", "auditwheel", "repair", *excluded, "-w", destination, wheel],
            env=os.environ | {"PATH": path},
            check=True,
        )


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), [Path(name).absolute() for name in sys.argv[2:]])
    except toolchain.BuildError as error:
        sys.exit(str(error))
