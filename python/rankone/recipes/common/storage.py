"""Writing files so that a kill at any moment leaves the old one or the new one."""

import glob
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from rankone._tools.output import to_json
from rankone.recipes.common.errors import RecipeError, first_line

FORMAT_VERSION = 1
# A killed run's data loaders hold its lock until they notice, which takes up to five seconds.
LOCK_PATIENCE_SECONDS = 6.0


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a failed write, as on a full disk, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.strerror and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    with replacing(path) as file:
        file.write(to_json({"format_version": version, **content}, indent=1).encode())
        file.write(b"\n")


def read_json(path: Path, newest: int = FORMAT_VERSION) -> tuple[dict[str, Any], int]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"{path}: is not JSON: {first_line(error)}") from error
    return content, take_version(content, path, newest)


def take_version(content: Any, path: Path, newest: int = FORMAT_VERSION) -> int:
    """Checks and removes the version of one of our files."""
    if not isinstance(content, dict) or "format_version" not in content:
        raise RecipeError(f"{path}: was not written by rankone")
    if (version := content.pop("format_version")) not in range(1, newest + 1):
        raise RecipeError(
            f"{path}: has format version {version!r}, but this rankone reads up to {newest}"
        )
    return int(version)


def numbered_folder(first: Path, *, latest: bool) -> Path:
    """Among `first`, `first-2`, `first-3` and so on, the latest in use or the one after it."""
    pattern = f"{glob.escape(first.name)}-*"
    suffixes = (path.name[len(first.name) + 1 :] for path in first.parent.glob(pattern))
    last = max((int(text) for text in suffixes if text.isdecimal()), default=int(first.exists()))
    number = last if latest else last + 1
    return first.with_name(f"{first.name}-{number}") if number > 1 else first


@contextmanager
def claim(folder: Path) -> Iterator[Path]:
    """Keeps other commands out of `folder`, and gives the place for its cached data.

    The cache stays after an interruption, for the resumed run. A folder left empty is removed.
    """
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    cache, lock = folder / ".rankone-cache", FileLock(folder / ".rankone-lock")
    try:
        lock.acquire(timeout=LOCK_PATIENCE_SECONDS)
    except Timeout:
        raise RecipeError(f"{folder}: another rankone command is using it") from None
    try:
        yield cache
        shutil.rmtree(cache, ignore_errors=True)
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        if {*folder.iterdir()} <= {cache}:
            shutil.rmtree(cache, ignore_errors=True)
            if not existed:
                with suppress(OSError):
                    folder.rmdir()
