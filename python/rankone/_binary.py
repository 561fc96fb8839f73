"""Provides the compiled extension `_C`, in a build that fits the running torch."""

import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from rankone._builder.loading import load
from rankone._builder.toolchain import BuildError

__all__ = ["_C"]


def _is_our_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still importing the package of the module to run
        module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return module in ("rankone", "rankone.recipes")
    return bool(sys.argv) and Path(sys.argv[0]).name == "rankone"


def _load_for_command() -> ModuleType:
    """The command imports this package before it reads its arguments, so `build` starts here."""
    try:
        if sys.argv[1:2] == ["build"]:
            from rankone._builder.command import main

            sys.exit(main(sys.argv[2:]))
        return load()
    except BuildError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("rankone: interrupted", file=sys.stderr)
        sys.exit(130)


if TYPE_CHECKING:
    from rankone import _C
else:
    _C = sys.modules["rankone"]._C = _load_for_command() if _is_our_command() else load()
