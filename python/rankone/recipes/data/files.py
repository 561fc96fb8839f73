"""Finding and opening the files under a `--data` path."""

import gzip
import heapq
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from rankone.recipes.common.errors import RecipeError, first_line

# What marks the folder of a run and of a comparison, and the rest of what each writes there.
_OUTPUTS = (
    ({"settings.json", "metrics.jsonl"}, {"summary.json", "checkpoint.pt", "tensorboard"}),
    ({"comparison.json"}, {"results.json", "report.html", "loss.png"}),
)
# Thumbnails, snapshots and bins of Synology, QNAP, Windows, macOS archives and Linux.
_SYSTEM_FOLDERS = frozenset(
    {"@eadir", "@tmp", "@sharesnap", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}
    | {"@__thumb", "$recycle.bin", "system volume information", "__macosx", "lost+found"}
)


def existing(path: str) -> Path:
    if not Path(path).exists():
        raise RecipeError(f"{path}: no such file or folder")
    return Path(path)


def visible_files(folder: Path, preferred: Sequence[str] = ()) -> list[Path]:
    """Every file below `folder`, sorted, but for hidden ones, a system's and rankone's own output.

    A folder that links make reachable by several paths is read once: under a top folder that
    `preferred` names in lower case, if any, and then by the path with the fewest links.
    """
    # A link to a folder above would lead back here, and to whatever lies beside.
    seen = {above.resolve() for path in (folder, folder.resolve()) for above in path.parents}
    seen.discard(folder.resolve())
    listed: dict[tuple[str, ...], list[str]] = {}
    waiting: list[tuple[bool, int, tuple[str, ...]]] = [(False, 0, ())]
    while waiting:
        _, links, parts = heapq.heappop(waiting)
        parent = folder.joinpath(*parts)
        if (place := parent.resolve()) in seen:
            continue
        seen.add(place)
        subfolders, listed[parts] = _contents(parent)
        for name in subfolders:
            is_other = (*parts, name)[0].lower() not in preferred
            heapq.heappush(
                waiting, (is_other, links + (parent / name).is_symlink(), (*parts, name))
            )
    return [folder.joinpath(*parts, name) for parts in sorted(listed) for name in listed[parts]]


def _contents(folder: Path) -> tuple[list[str], list[str]]:
    """The names of its visible folders and files."""

    def refuse(error: OSError) -> None:
        raise RecipeError(f"{error.filename}: {error.strerror}")

    _, folders, files = next(os.walk(folder, onerror=refuse))
    left_out = {name for name in folders + files if name.startswith(".")}
    left_out |= {name for name in folders if name.lower() in _SYSTEM_FOLDERS}
    for marks, rest in _OUTPUTS:
        if marks.issubset(files):
            left_out |= marks | rest
    return sorted({*folders} - left_out), sorted({*files} - left_out)


def extension(path: Path) -> str:
    """The extension in lower case, looking through a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that may be gzipped. A failure to open or read it names the file."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (OSError, EOFError, zlib.error) as error:
        raise RecipeError(f"{path}: cannot be read: {first_line(error)}") from error


def skipped_note(skipped: Sequence[Path], folder: Path, why: str) -> list[str]:
    if not skipped:
        return []
    others = f" and {len(skipped) - 1:,} more" if len(skipped) > 1 else ""
    return [f"Skipped {skipped[0].relative_to(folder)}{others}: {why}."]
