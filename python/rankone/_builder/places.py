"""Where binaries lie, and how one is loaded."""

import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from .fit import BINARY, SOURCES, Fit, needed
from .toolchain import BuildError

PACKAGE = Path(__file__).resolve().parents[1]
IS_CHECKOUT = not (PACKAGE / SOURCES).is_dir()
PROJECT = PACKAGE.parents[1] if IS_CHECKOUT else PACKAGE / SOURCES


def running_fit() -> Fit:
    # A checkout's sources change all day, and its build system knows when they matter.
    return needed(None if IS_CHECKOUT else PROJECT)


def cache_folder(fit: Fit) -> Path:
    """The folder of the user's cache that holds, or would hold, the binary for `fit`."""
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        root = Path(os.environ.get("RANKONE_CACHE") or Path(caches, "rankone")).expanduser()
    except RuntimeError:
        raise BuildError(
            "rankone found no home folder for its cache. Set RANKONE_CACHE to a folder that you "
            "can write to."
        ) from None
    digest = hashlib.sha256(repr(fit).encode()).hexdigest()[:16]
    return root.absolute() / f"torch-{fit['torch']}-{fit['Python']}-{digest}"


def load_from(folder: Path) -> ModuleType:
    """Load the binary in `folder` as rankone._C, or raise ImportError."""
    spec = importlib.util.spec_from_file_location("rankone._C", folder / BINARY)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    return module
