"""The CUDA kernels, a library of their own. src/bindings/cuda_kernels.cpp asks for them."""

import ctypes
import functools
from pathlib import Path

from .compiling import say
from .fit import CUDA_KERNELS, Fit, misfit, needed, torch_folder
from .locks import build_into, lock_at, unloadable
from .places import PROJECT, cache_folder
from .toolchain import BuildError

_NOT_YET = "they are compiled by the first step that asks for them, or by `rankone build --cuda`"

# The loaded library, or why this process's one try to compile it failed.
_outcome: ctypes.CDLL | BuildError | None = None


@functools.cache
def kernels_fit() -> Fit:
    fit = needed(torch_folder(), PROJECT)
    if not fit["variant"].startswith("CUDA"):
        raise BuildError("this torch was built without CUDA")
    return fit | {"Python": "cuda"}  # no Python is in them, and this names their folder


def describe() -> tuple[str, str]:
    """The toolkit that built the kernels, or else why there are none. This never compiles."""
    try:
        found = _outcome or _try(cache_folder(kernels_fit()))
    except BuildError as error:
        found = error
    if not isinstance(found, ctypes.CDLL):
        return "", str(found or _NOT_YET)
    found.rankone_cuda_toolkit.restype = ctypes.c_char_p
    return found.rankone_cuda_toolkit().decode(), ""


def entry_point() -> int | None:
    """The address of the function that gives the kernels, after compiling them if need be."""
    global _outcome
    if _outcome is None:
        try:
            _outcome = _load()
        except BuildError as error:
            _outcome = error
            say(f"no CUDA kernels, because {error}")
    if isinstance(_outcome, BuildError):
        return None
    return ctypes.cast(_outcome.rankone_cuda_backend, ctypes.c_void_p).value


def _load() -> ctypes.CDLL:
    folder = cache_folder(kernels_fit())
    if library := _try(folder):
        return library
    with lock_at(folder):
        if library := _try(folder):
            return library
        build_into(folder, kernels_fit(), CUDA_KERNELS)
        try:
            return ctypes.CDLL(str(folder / CUDA_KERNELS))
        except OSError as error:
            raise unloadable(folder / CUDA_KERNELS, error) from None


def _try(folder: Path) -> ctypes.CDLL | None:
    if misfit(folder, kernels_fit(), CUDA_KERNELS):
        return None
    try:
        return ctypes.CDLL(str(folder / CUDA_KERNELS))
    except OSError:  # damaged, or built on a newer system
        return None
