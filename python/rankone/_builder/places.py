"""Where binaries lie, and how one is loaded."""

import hashlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from .fit import BINARIES, BINARY, SOURCES, Fit, across_variants, misfit, needed, torch_folder
from .toolchain import BuildError

PACKAGE = Path(__file__).resolve().parents[1]
IS_CHECKOUT = not (PACKAGE / SOURCES).is_dir()
PROJECT = PACKAGE.parents[1] if IS_CHECKOUT else PACKAGE / SOURCES


def version() -> str:
    project = (PROJECT / "pyproject.toml").read_text(encoding="utf-8")
    return str(re.findall(r'^version = "(.+)"', project, re.MULTILINE)[0])


def running_fit() -> Fit:
    # A checkout's sources change all day, and its build system knows when they matter.
    return needed(torch_folder(), None if IS_CHECKOUT else PROJECT)


def own_folder(fit: Fit) -> Path | None:
    """The folder in which pip installed a binary for `fit`, if it did."""
    folders = [PACKAGE, *sorted((PACKAGE / BINARIES).glob("*"))]
    fits = (fit, across_variants(fit, torch_folder()))
    return next((folder for each in fits for folder in folders if not misfit(folder, each)), None)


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
    import torch  # noqa: F401, the binary needs its libraries loaded

    spec = importlib.util.spec_from_file_location("rankone._C", folder / BINARY)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    return module
