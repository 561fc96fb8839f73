"""One process at a time builds into a folder, and nobody sees half a binary."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .compiling import compile_binary, say
from .fit import BINARY, NOTE, Fit, torch_folder, write_note
from .places import PACKAGE, PROJECT
from .toolchain import BuildError, check_system

# Holds the lock, the log and the work in progress.
_STATE = ".build"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def lock_at(folder: Path) -> Iterator[None]:
    """Wait until no other process builds into `folder`. If that build failed, fail as it did."""
    check_system()
    state = folder / _STATE
    failure = state / "failure.txt"
    try:
        state.mkdir(parents=True, exist_ok=True)
        with (state / "lock").open("a") as lock:
            waited = _acquire(lock.fileno(), folder)
            if waited and failure.exists():
                raise BuildError(failure.read_text(encoding="utf-8", errors="replace"))
            failure.unlink(missing_ok=True)
            try:
                yield
            except BuildError as error:
                failure.write_text(str(error), encoding="utf-8", errors="replace")
                raise
    except OSError as error:
        reason = "its file system has no locks" if error.errno in _NO_LOCKS else error
        remedy = (
            "Run this as the folder's owner."
            if folder.is_relative_to(PACKAGE)
            else "Set RANKONE_CACHE to a folder that you can write to."
        )
        raise BuildError(f"rankone cannot build in {folder}: {reason}. {remedy}") from None


def _acquire(lock: int, folder: Path) -> bool:
    """Return whether this had to wait. The system frees the lock when its holder dies."""
    import fcntl  # Windows has none

    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    except BlockingIOError:
        say(f"waiting for another process that is compiling into {folder}")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return True


def build_into(folder: Path, fit: Fit, name: str = BINARY) -> None:
    """Compile, and replace the binary in `folder`. The caller holds its lock."""
    state = folder / _STATE
    # A killed build leaves its folder, and perhaps compilers that still write there.
    for abandoned in state.glob("work-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    work = Path(tempfile.mkdtemp(prefix="work-", dir=state))
    try:
        binary = compile_binary(name, PROJECT, torch_folder(), work, state / "log.txt")
        write_note(work / NOTE, fit | {"bytes": str(binary.stat().st_size)})
        for path in (binary, work / NOTE):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        # The old note must never describe the new binary.
        (folder / NOTE).unlink(missing_ok=True)
        binary.replace(folder / name)
        (work / NOTE).replace(folder / NOTE)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def unloadable(binary: Path, reason: object) -> BuildError:
    return BuildError(
        f"rankone built {binary}, but cannot load it: {reason}. Set CXX to a compiler "
        "that suits this Python (under conda, `conda install cxx-compiler`), and try again."
    )
