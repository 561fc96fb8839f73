"""Finding and opening the files under a `--data` path."""

import gzip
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


def existing(path: str) -> Path:
    if not Path(path).exists():
        raise RecipeError(f"{path}: no such file or folder")
    return Path(path)


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder`, sorted, apart from hidden ones and rankone's own output."""

    def refuse(error: OSError) -> None:
        raise RecipeError(f"{error.filename}: {error.strerror}")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        left_out = {name for name in folders + names if name.startswith(".")}
        for marks, rest in _OUTPUTS:
            if marks.issubset(names):
                left_out |= marks | rest
        folders[:] = sorted(
            name for name in {*folders} - left_out if not _leads_back(Path(parent, name))
        )
        files += (Path(parent, name) for name in sorted({*names} - left_out))
    return files


def _leads_back(folder: Path) -> bool:
    """Following a link to a folder above it would read the same files again and again."""
    return folder.is_symlink() and any(map(folder.samefile, folder.parents))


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
