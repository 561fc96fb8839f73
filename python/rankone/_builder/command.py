"""`rankone build`."""

import os
import subprocess
import sys
from pathlib import Path

from .cuda_kernels import kernels_fit
from .fit import BINARY, CUDA_KERNELS, Fit, misfit
from .locks import build_into, lock_at, unloadable
from .places import IS_CHECKOUT, PACKAGE, cache_folder, own_folder, running_fit

# In a process of its own, since a damaged binary can crash its loader.
_TRIAL = "import ctypes, sys, torch; ctypes.CDLL(sys.argv[1])"


def run_build(cuda: bool, force: bool) -> int:
    """With `cuda`, `force` applies to the kernels alone."""
    fit = running_fit()
    binary = _extension(fit, force and not cuda)
    print(f"rankone is built for torch {fit['torch']}:\n{binary}", flush=True)
    if cuda:
        kernels = _provide(cache_folder(kernels_fit()) / CUDA_KERNELS, kernels_fit(), force)
        print(f"Its CUDA kernels are built:\n{kernels}")
    return 0


def _extension(fit: Fit, force: bool) -> Path:
    if IS_CHECKOUT:
        return _provide(PACKAGE / BINARY, fit, force)
    # An import prefers the package's own binary, so that is the one to replace.
    if own := own_folder(fit):
        loads = not _complaint(own / BINARY)
        if loads and not force:
            return own / BINARY
        if loads or os.access(own, os.W_OK):
            return _provide(own / BINARY, fit, force=True)
    return _provide(cache_folder(fit) / BINARY, fit, force)


def _provide(binary: Path, fit: Fit, force: bool) -> Path:
    """Compile `binary`, unless it fits and loads."""

    def is_wanted() -> bool:
        return bool(force or misfit(binary.parent, fit, binary.name) or _complaint(binary))

    if is_wanted():
        with lock_at(binary.parent):
            if is_wanted():
                build_into(binary.parent, fit, binary.name)
                if complaint := _complaint(binary):
                    raise unloadable(binary, complaint)
    return binary


def _complaint(binary: Path) -> str | None:
    command = [sys.executable, "-c", _TRIAL, str(binary)]
    trial = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    return (trial.stderr.splitlines() or ["it crashes"])[-1] if trial.returncode else None
