"""Loads the compiled extension, once it is known to fit the installed torch."""

from pathlib import Path

import torch


def check_torch_version(built_for: str, installed: str) -> None:
    """Raise ImportError unless `installed` is a release of the minor version `built_for`."""
    if installed.split(".")[:2] != built_for.split("."):
        raise ImportError(
            f"rankone was built for torch {built_for}, but torch {installed} is installed. "
            "Rebuild it in its checkout with: pip install scikit-build-core cmake ninja && "
            "pip install --no-build-isolation --no-deps --force-reinstall --no-cache-dir ."
        )


check_torch_version(
    Path(__file__).with_name("_torch_version.txt").read_text().strip(), torch.__version__
)

from rankone import _C  # noqa: E402

__all__ = ["_C"]
