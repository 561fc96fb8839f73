"""What an import does: load the binary that fits, after building it if there is none."""

from contextlib import suppress
from pathlib import Path
from types import ModuleType

from .fit import BINARY, Fit, misfit
from .places import (
    IS_CHECKOUT,
    PACKAGE,
    PROJECT,
    cache_folder,
    load_from,
    own_folder,
    running_fit,
)
from .toolchain import BuildError


def load() -> ModuleType:
    fit = running_fit()
    if IS_CHECKOUT:
        return _load_in_checkout(fit)
    if own := own_folder(fit):
        with suppress(ImportError):  # damaged, or built on a newer system
            return load_from(own)
    return _try(cache_folder(fit), fit) or _build(cache_folder(fit), fit)


def _load_in_checkout(fit: Fit) -> ModuleType:
    reason = misfit(PACKAGE, fit)
    if reason is None:
        try:
            return load_from(PACKAGE)
        except ImportError as error:
            reason = str(error)
    raise BuildError(
        f"rankone cannot load the binary of its checkout {PROJECT}: {reason}. Run `make build` "
        "there, or `python -m rankone build`."
    )


def _try(folder: Path, fit: Fit) -> ModuleType | None:
    try:
        return None if misfit(folder, fit) else load_from(folder)
    except ImportError:
        return None


def _build(folder: Path, fit: Fit) -> ModuleType:
    from .locks import build_into, lock_at, unloadable

    with lock_at(folder):
        if module := _try(folder, fit):
            return module
        build_into(folder, fit)
        try:
            return load_from(folder)
        except ImportError as error:
            raise unloadable(folder / BINARY, error) from None
