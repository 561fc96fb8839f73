"""What a binary must have been built for, to be loaded here.

CMake runs this file to write the note that lies beside a checkout's binary.
"""

import hashlib
import importlib.util
import json
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

BINARY = f"_C{EXTENSION_SUFFIXES[0]}"
CUDA_KERNELS = "librankone_cuda.so"
NOTE = "_C.json"
# The folders of an installed package that hold the CMake project, and a wheel's binaries.
SOURCES = "_source"
BINARIES = "_binaries"

# Of the headers that the extension includes, these depend on how torch's commit was configured.
_CONFIGURED_HEADERS = (
    "ATen/Config.h",
    "torch/headeronly/macros/cmake_macros.h",
    "torch/headeronly/version.h",
)

Fit = dict[str, str]


def torch_folder() -> Path:
    """Where the running Python's torch lies. Importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'torch'", name="torch")
    return Path(spec.origin).parent


def needed(torch: Path, sources: Path | None) -> Fit:
    """The fit for the running Python, the torch in `torch` and the CMake project in `sources`."""
    build: dict[str, Any] = {}
    exec((torch / "version.py").read_bytes(), build)
    accelerators = {"CUDA": "cuda", "ROCm": "hip", "XPU": "xpu"}
    variants = [f"{name} {build[key]}" for name, key in accelerators.items() if build.get(key)]
    fit = {
        "torch": build["__version__"],
        "variant": " ".join(variants) or "CPU",
        "torch commit": build["git_version"],
        "Python": EXTENSION_SUFFIXES[0].split(".")[1],
    }
    if sources is not None:
        digest = hashlib.sha256()
        for name in source_files(sources):
            with open(f"{sources}/{name}", "rb", buffering=0) as file:  # noqa: PTH123, for speed
                digest.update(b"%b\0%b\0" % (name.encode(), file.read()))
        fit["sources"] = digest.hexdigest()[:16]
    return fit


def across_variants(fit: Fit, torch: Path) -> Fit:
    """`fit`, less what tells torch's CPU and CUDA builds apart.

    The extension neither includes nor links torch's CUDA parts. So two builds of one commit get the
    same extension if their configured headers agree, and both or neither have c10d.
    """
    if not fit["variant"].startswith(("CPU", "CUDA")):  # ROCm rewrites other headers too
        return fit
    try:
        headers = [(torch / "include" / name).read_bytes() for name in _CONFIGURED_HEADERS]
        targets = (torch / "share/cmake/Caffe2/Caffe2Targets.cmake").read_bytes()
    except OSError:  # as in an image that was cut down
        return fit
    digest = hashlib.sha256(repr((headers, b"USE_DISTRIBUTED" in targets)).encode())
    common = {key: value for key, value in fit.items() if key not in ("torch", "variant")}
    return common | {"torch configuration": digest.hexdigest()[:16]}


def source_files(root: Path) -> list[str]:
    """The files that a build reads, relative to the CMake project's `root`."""
    names = ["CMakeLists.txt", "pyproject.toml"]
    for top in ("cmake", "include", "src"):
        for folder, _, files in os.walk(f"{root}/{top}"):
            relative = folder.removeprefix(f"{root}/")
            names += [
                f"{relative}/{name}"
                for name in files
                if name.endswith((".cmake", ".cpp", ".cu", ".h", ".sh", ".txt")) and name[0] != "."
            ]
    return sorted(names)


def misfit(folder: Path, fit: Fit, name: str = BINARY) -> str | None:
    """Why `folder` holds no binary for `fit`, or None if it does."""
    try:
        note = dict(json.loads((folder / NOTE).read_bytes()))
        size = str((folder / name).stat().st_size)
    except (OSError, ValueError, TypeError):
        return "it has not been built"
    for key, value in fit.items():
        if note.get(key) != value:
            return f"it was built for {key} {note.get(key)}, but this is {key} {value}"
    # A file that was cut short would crash the loader.
    return None if note.get("bytes", size) == size else "it is damaged"


def write_note(path: Path, fit: Fit) -> None:
    path.write_text(json.dumps(fit, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_note(Path(sys.argv[1]), needed(Path(sys.argv[2]), None))
