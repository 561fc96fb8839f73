"""pip's build backend: scikit-build-core's, with a wheel that carries its C++ sources.

The wheel also holds a binary if the build can see torch, as it can with --no-build-isolation.
Otherwise it is pure Python, and compiles those sources when it is first used.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from packaging.version import Version
from scikit_build_core import build as scikit_build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "python" / "rankone"
OLDEST_TORCH = Version("2.11")
Settings = dict[str, Any] | None

# Not as rankone._builder, which might be that of an installed rankone.
sys.path.append(str(PACKAGE))
from _builder import compiling, fit, jobs, toolchain  # noqa: E402, F401

sys.path.pop()


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    _refuse_to_replace_torch()
    return scikit_build.get_requires_for_build_wheel(_settings(config_settings))


def prepare_metadata_for_build_wheel(directory: str, config_settings: Settings = None) -> str:
    _refuse_to_replace_torch()
    return scikit_build.prepare_metadata_for_build_wheel(directory, _settings(config_settings))


def build_wheel(
    directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as staging:
        package = stage_package(Path(staging))
        if _sees_torch():
            try:
                toolchain.check_compiler()
                toolchain.check_python_headers()
                os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(jobs.job_count()))
            except toolchain.BuildError as error:
                sys.exit(str(error))
            fit.write_note(package / fit.NOTE, fit.needed(fit.torch_folder(), ROOT))
        settings = _settings(config_settings) | {"wheel.packages": str(package)}
        return scikit_build.build_wheel(directory, settings, metadata_directory)


def stage_package(folder: Path) -> Path:
    """Copy the package into `folder` with its C++ sources, and nothing that was built."""
    package = folder / "rankone"
    built = shutil.ignore_patterns(".*", "__pycache__", "*.so", fit.NOTE)
    shutil.copytree(PACKAGE, package, ignore=built)
    for name in fit.source_files(ROOT):
        copy = package / fit.SOURCES / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, copy)
    return package


def _sees_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _settings(given: Settings) -> dict[str, Any]:
    return (given or {}) | ({} if _sees_torch() else {"wheel.cmake": "false"})


def _refuse_to_replace_torch() -> None:
    """pip would meet our requirement by upgrading an older torch, without asking."""
    # An isolated build has hidden the environment's packages from sys.path.
    folders = [*sys.path, sysconfig.get_path("platlib")]
    torch = next(iter(importlib.metadata.distributions(name="torch", path=folders)), None)
    if torch is not None and Version(torch.version) < OLDEST_TORCH:
        sys.exit(
            f"rankone needs torch {OLDEST_TORCH} or newer, and will not replace your torch "
            f"{torch.version}. Upgrade torch first, to a build that suits your driver."
        )
