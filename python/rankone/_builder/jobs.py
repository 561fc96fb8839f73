"""How many compilers to run at once."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from .toolchain import BuildError

_BYTES_A_JOB = 2 << 30


def job_count(root: Path = Path("/")) -> int:
    """MAX_JOBS, or else one a core, but never more than the free memory holds."""
    limit = os.environ.get("MAX_JOBS", "").strip()
    if limit and not (limit.isdecimal() and int(limit) > 0):
        raise BuildError(f"MAX_JOBS must be a positive whole number, but is '{limit}'.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = min([_free_on_machine(root), *_free_in_cgroups(root)])
    return max(1, min(int(limit or cores or 1), memory // _BYTES_A_JOB))


def _free_on_machine(root: Path) -> int:
    kilobytes = _number(root / "proc/meminfo", r"MemAvailable: +")
    if kilobytes is None:  # macOS does not tell
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return kilobytes << 10


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """A container or a Slurm job is killed at its own limit, or at that of a group above it."""
    versions = (
        ("", "memory.max", "anon "),
        ("memory", "memory.limit_in_bytes", "total_rss "),
    )
    memberships = _text(root / "proc/self/cgroup")
    for controller, limit_file, used in versions:
        for path in re.findall(rf"^\d+:{controller}:/(.*)$", memberships, re.MULTILINE):
            for group in (PurePosixPath(path), *PurePosixPath(path).parents):
                folder = root / "sys/fs/cgroup" / controller / group
                if (limit := _number(folder / limit_file)) is not None:
                    yield limit - (_number(folder / "memory.stat", used) or 0)


def _number(path: Path, label: str = "") -> int | None:
    match = re.search(rf"^{label}(\d+)", _text(path), re.MULTILINE)
    return int(match[1]) if match else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
