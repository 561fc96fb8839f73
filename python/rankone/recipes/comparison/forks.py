"""What a fork would share with its parent, or could not take along. Linux only."""

import ctypes
import gc
import mmap
import multiprocessing
import os
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path

_MAP_FIXED = 0x10


def left_behind() -> set[object]:
    """The threads, processes and SQLite connections that are alive. A fork cannot use them."""
    found: set[object] = {t for t in threading.enumerate() if _origin(t) != "tqdm._monitor"}
    found.update(multiprocessing.active_children())
    if library := sys.modules.get("sqlite3"):
        found.update(x for x in gc.get_objects() if issubclass(type(x), library.Connection))
    return found


def may_have_helpers(task: object) -> bool:
    """An object was loaded before we could watch, so any process, pool or own thread counts."""
    module = getattr(task, "__module__", getattr(task, "__name__", ""))
    suspects = {"concurrent.futures.thread", "multiprocessing.pool", "__main__", module}
    has_thread = any(_origin(thread) in suspects for thread in threading.enumerate())
    return has_thread or bool(multiprocessing.active_children())


def _origin(thread: threading.Thread) -> str:
    return getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")


def unshare() -> None:
    """Called first in a fork."""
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
    """Writes to a `numpy.memmap` or a tensor in shared memory would reach the other forks."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_long
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)

    def replace(start: int, size: int, flags: int, file: int = -1, offset: int = 0) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if libc.mmap(start, size, access, flags | _MAP_FIXED, file, offset) == -1:
            raise OSError(ctypes.get_errno(), "could not copy the task's shared memory")

    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, access, offset, _, _, name = [*line.split(maxsplit=5), ""][:6]
        if access != "rw-s" or name.startswith("/dev/shm/sem."):  # A copied lock could stay held.
            continue
        start, end = (int(address, 16) for address in addresses.split("-"))
        if name.endswith("(deleted)"):  # The run's own loader workers must still share the copy.
            content = (ctypes.c_char * (end - start)).from_address(start).raw
            replace(start, end - start, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
            ctypes.memmove(start, content, end - start)
        elif Path(name).is_file():
            with Path(name).open("rb") as file:
                replace(start, end - start, mmap.MAP_PRIVATE, file.fileno(), int(offset, 16))
