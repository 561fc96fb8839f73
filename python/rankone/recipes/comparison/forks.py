"""What a fork would share with its parent, or could not take along. Linux only."""

import atexit
import ctypes
import gc
import io
import mmap
import multiprocessing
import multiprocessing.util
import os
import stat
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

_MAP_FIXED = 0x10


def left_behind() -> set[object]:
    """The threads, processes and SQLite connections that are alive. A fork cannot use them."""
    found: set[object] = {t for t in threading.enumerate() if _origin(t) != "tqdm._monitor"}
    if library := sys.modules.get("sqlite3"):
        found.update(_alive(library.Connection))
    return found.union(_processes())


def may_have_helpers(task: object) -> bool:
    """An object was loaded before we could watch, so any process, pool or own thread counts."""
    module = getattr(task, "__module__", getattr(task, "__name__", ""))
    suspects = {"concurrent.futures.thread", "multiprocessing.pool", "__main__", module}
    has_thread = any(_origin(thread) in suspects for thread in threading.enumerate())
    return has_thread or bool(_processes())


def _alive(*kinds: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _processes() -> list[object]:
    """Workers, and programs whose output each fork would read only a part of."""
    pipes = (getattr(program, "stdout", None) for program in _alive(subprocess.Popen))
    return [*multiprocessing.active_children(), *(x for x in pipes if x and not x.closed)]


def _origin(thread: threading.Thread) -> str:
    return getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")


def flush_files() -> None:
    """A fork inherits what waits in a file's buffer, and ends without closing its files."""
    for file in _alive(io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        with suppress(OSError, ValueError):  # It may be closed.
            file.flush()


def finish() -> None:
    """Called last in a fork, which would otherwise wait for a pool's idle workers."""
    atexit._run_exitfuncs()
    flush_files()
    # A Pool must end its own workers, or it waits for a lock that one of them died with.
    multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
    for worker in multiprocessing.active_children():
        worker.terminate()


def unshare() -> None:
    """Called first in a fork."""
    atexit._clear()  # What the parent registered is the parent's to clean up.
    _reopen_files()
    _copy_shared_memory()


def _reopen_files() -> None:
    """A fork shares its place in each open file with the other forks. Readers get their own."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            number, access = int(link.name), link.lstat().st_mode
            if link.is_file() and not access & stat.S_IWUSR:
                with link.open("rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number, os.get_inheritable(number))


def _copy_shared_memory() -> None:
    """Writes to a tensor in shared memory would reach the other forks. Named files stay shared."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    # The run's own loader workers must still share the copy.
    flags = mmap.MAP_SHARED | mmap.MAP_ANONYMOUS | _MAP_FIXED
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, access, *_ = line.split()
        is_lock = " /dev/shm/sem." in line  # A copied lock could stay held.
        if access == "rw-s" and line.endswith("(deleted)") and not is_lock:
            start, end = (int(address, 16) for address in addresses.split("-"))
            content = (ctypes.c_char * (end - start)).from_address(start).raw
            if libc.mmap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == -1:
                raise OSError(ctypes.get_errno(), "could not copy the task's shared memory")
            ctypes.memmove(start, content, end - start)
