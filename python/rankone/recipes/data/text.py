"""Streams text from plain files, JSON Lines and Parquet, a bounded piece at a time."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.data.files import extension, open_bytes, skipped_note, visible_files

_JSON_LINES = (".jsonl", ".ndjson")
_EXTENSIONS = (".txt", ".text", ".md", ".rst", *_JSON_LINES, ".parquet")
_PIECE_CHARACTERS = 1 << 16


class Piece(NamedTuple):
    text: str
    ends_document: bool


def reference_text() -> str:
    """Python's language reference, with each paragraph once.

    Topics repeat and contain one another, which would leak training text into validation.
    """
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in topics[name].split("\n\n"):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return "\n\n".join(paragraphs.values())


def text_files(path: Path) -> tuple[list[Path], list[str]]:
    """The files to read at `path`, and a note about any that are left out."""
    if not path.is_dir():
        return [path], []
    files = visible_files(path)
    chosen = [file for file in files if _belongs_to_corpus(file)]
    kinds = ", ".join(_EXTENSIONS)
    if not chosen:
        raise RecipeError(f"{path}: holds no text files ({kinds})")
    skipped = [file for file in files if not _belongs_to_corpus(file)]
    return chosen, skipped_note(skipped, path, f"a README, or none of {kinds}")


def read_text(path: Path, column: str, encoding: str) -> Iterator[Piece]:
    """A plain file is one document. A table has one in each row's `column`."""
    if extension(path) == ".parquet":
        return _documents(_parquet_rows(path, column), path, column)
    if extension(path) in (*_JSON_LINES, ".json"):
        return _documents(_json_rows(path, column, encoding), path, column)
    return _plain_pieces(path, encoding)


def _belongs_to_corpus(file: Path) -> bool:
    # In a data set's folder a `.json` file is metadata, but C4's shards are `.json.gz`.
    known = extension(file) in _EXTENSIONS or file.name.lower().endswith(".json.gz")
    return known and file.stem.lower() != "readme"


@contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    with open_bytes(path) as file:
        try:
            text = io.TextIOWrapper(file, encoding=encoding)
        except LookupError:
            raise RecipeError(f"encoding must name a text encoding, got {encoding!r}") from None
        try:
            with text:
                yield text
        except UnicodeError as error:
            raise _wrong_encoding(path, encoding) from error


def _wrong_encoding(path: Path, encoding: str) -> RecipeError:
    return RecipeError(
        f"{path}: is not {encoding.removesuffix('-sig')} text; save it as UTF-8, or name its "
        "encoding, as in --set encoding=utf-16 or --set encoding=cp1252"
    )


def _plain_pieces(path: Path, encoding: str) -> Iterator[Piece]:
    has_text = False
    with _open_text(path, encoding) as file:
        # Ending on a line break keeps a tokenizer from seeing half a word.
        while text := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
            if "\0" in text:
                raise _wrong_encoding(path, encoding)
            has_text = has_text or not text.isspace()
            if has_text:
                yield Piece(text, ends_document=False)
    if has_text:
        yield Piece("", ends_document=True)


def _json_rows(path: Path, column: str, encoding: str) -> Iterator[tuple[str, Any]]:
    with _open_text(path, encoding) as file:
        for number, line in enumerate(file, start=1):
            # Joining files with `cat` leaves their byte-order marks at the starts of lines.
            line = line.lstrip("\ufeff").strip()
            if not line:
                continue
            where = f"line {number}"
            try:
                row = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", first_line(error))
                raise RecipeError(
                    f"{path}: {where} is not JSON ({reason}); JSON Lines has one object a line"
                ) from None
            if not isinstance(row, dict):
                raise RecipeError(f"{path}: {where} is not an object; JSON Lines has one a line")
            if column not in row:
                raise _no_column(f"{path}: {where}", column, list(row))
            yield where, row[column]


def _parquet_rows(path: Path, column: str) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if column not in file.schema_arrow.names:
                raise _no_column(f"{path}:", column, file.schema_arrow.names)
            batches = file.iter_batches(batch_size=256, columns=[column])
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, start=1):
                yield f"row {number}", value
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise RecipeError(f"{path}: cannot be read as Parquet: {first_line(error)}") from error


def _no_column(where: str, column: str, present: list[str]) -> RecipeError:
    return RecipeError(
        f"{where} has no column {column!r}, only {present[:12]}; "
        "choose one with --set text_column=NAME"
    )


def _documents(rows: Iterator[tuple[str, Any]], path: Path, column: str) -> Iterator[Piece]:
    for where, value in rows:
        if value is not None and not isinstance(value, str):
            raise RecipeError(
                f"{path}: {where} holds {type(value).__name__}, not text, in column {column!r}; "
                "choose another with --set text_column=NAME"
            )
        if value and not value.isspace():
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            yield Piece(value.encode(errors="replace").decode(), ends_document=True)
