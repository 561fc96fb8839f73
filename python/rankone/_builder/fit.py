"""What a binary must have been built for, to be loaded here.

CMake runs this file to write the note that lies beside a checkout's binary.
"""

import hashlib
import json
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

BINARY = f"_C{EXTENSION_SUFFIXES[0]}"
NOTE = "_C.json"
# The folder of an installed package that holds the CMake project.
SOURCES = "_source"

Fit = dict[str, str]


def needed(sources: Path | None) -> Fit:
    """The fit for the running torch and Python, and for the CMake project in `sources`."""
    import torch

    accelerators = {"CUDA": "cuda", "ROCm": "hip", "XPU": "xpu"}
    variants = [
        f"{name} {version}"
        for name, key in accelerators.items()
        if (version := getattr(torch.version, key))
    ]
    fit = {
        "torch": str(torch.__version__),
        "variant": " ".join(variants) or "CPU",
        "torch commit": torch.version.git_version,
        "C++ ABI": str(int(torch._C._GLIBCXX_USE_CXX11_ABI)),
        "Python": EXTENSION_SUFFIXES[0].split(".")[1],
    }
    if sources is not None:
        digest = hashlib.sha256()
        for name in source_files(sources):
            with open(f"{sources}/{name}", "rb", buffering=0) as file:  # noqa: PTH123, for speed
                digest.update(b"%b\0%b\0" % (name.encode(), file.read()))
        fit["sources"] = digest.hexdigest()[:16]
    return fit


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


def misfit(folder: Path, fit: Fit) -> str | None:
    """Why `folder` holds no binary for `fit`, or None if it does."""
    try:
        note = dict(json.loads((folder / NOTE).read_bytes()))
        size = str((folder / BINARY).stat().st_size)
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
    write_note(Path(sys.argv[1]), needed(None))
