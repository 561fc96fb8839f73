"""Writing files so that a kill at any moment leaves the old one or the new one."""

import glob
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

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


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(member) for key, member in item.items()}
        if isinstance(item, list | tuple):
            return [finite(member) for member in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(to_json({"format_version": FORMAT_VERSION, **content}, indent=1).encode())
        file.write(b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"{path}: is not JSON: {first_line(error)}") from error
    return check_format(content, path)


def check_format(content: Any, path: Path) -> dict[str, Any]:
    """The content of one of our files, less its version."""
    if not isinstance(content, dict) or "format_version" not in content:
        raise RecipeError(f"{path}: was not written by rankone")
    if (version := content.pop("format_version")) != FORMAT_VERSION:
        raise RecipeError(
            f"{path}: has format version {version!r}, but this rankone reads {FORMAT_VERSION}"
        )
    return content


def check_fields(content: Any, fields: Mapping[str, Any], where: object) -> None:
    """Refuses a file that an edit has spoilt.

    A field is a type, a set of the texts allowed, or the fields of an object. A key that ends in
    "?" may be absent.
    """
    if not isinstance(content, dict):
        raise RecipeError(f"{where}: must be an object, not {content!r:.40}")
    for key, wanted in fields.items():
        name = key.removesuffix("?")
        if name not in content:
            if name == key:
                raise RecipeError(f"{where}: {name} is missing")
        elif isinstance(wanted, dict):
            check_fields(content[name], wanted, f"{where}: {name}")
        elif not _is_a(content[name], wanted):
            raise RecipeError(f"{where}: {name} cannot be {content[name]!r:.40}")


def _is_a(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, set):
        return isinstance(value, str) and value in wanted
    if isinstance(value, int | float) and not abs(value) <= sys.float_info.max:
        return False
    return isinstance(value, wanted) and not isinstance(value, bool)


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
