"""Streams a corpus through a tokenizer into one memory-mapped file.

Reading ahead of the run finds a bad record before the first step, and gives the random access
that shuffling, resuming and sharding need.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import LanguageSettings
from rankone.recipes.common.storage import replacing
from rankone.recipes.data.files import existing
from rankone.recipes.data.text import Piece, read_text, reference_text, text_files

_BATCH_CHARACTERS = 1 << 20


class Tokenizer(Protocol):
    size: int
    separator: int | None

    def encode(self, texts: list[str]) -> Iterable[Any]: ...


class _Bytes:
    size = 256
    separator: int | None = 0

    def encode(self, texts: list[str]) -> Iterable[Any]:
        return (np.frombuffer(text.encode(), dtype=np.uint8) for text in texts)


class _Pretrained:
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        if Path(name).is_file():
            raise RecipeError(f"{name}: is a file; give the folder that holds the tokenizer")
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain `Exception`s.
            raise RecipeError(f"cannot load the tokenizer {name!r}: {first_line(error)}") from error
        self.size = max(self._tokenizer.get_vocab().values()) + 1
        end = self._tokenizer.eos_token_id
        self.separator: int | None = self._tokenizer.sep_token_id if end is None else end

    def encode(self, texts: list[str]) -> Iterable[Any]:
        return list(self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: NDArray[np.unsignedinteger[Any]]
    vocabulary: int
    notes: list[str]


def load_corpus(settings: LanguageSettings, limit: int | None, cache: Path) -> Corpus:
    """The first `limit` tokens of the run's text, from `cache` if they were read before."""
    files, notes = text_files(existing(settings.data)) if settings.data else ([], [])
    tokenizer: Tokenizer
    tokenizer = _Bytes() if settings.tokenizer == "bytes" else _Pretrained(settings.tokenizer)
    dtype = np.min_scalar_type(tokenizer.size - 1)
    name = settings.data or "Python's language reference"
    built_in = "" if files else reference_text()

    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    source = [stamps, built_in, settings.text_column, settings.encoding, settings.tokenizer, limit]
    path = cache / f"tokens-{hashlib.sha256(json.dumps(source).encode()).hexdigest()[:16]}.bin"
    if not path.exists():
        pieces: Iterable[Piece] = [Piece(built_in, ends_document=True)]
        if files:
            pieces = (
                piece
                for file in files
                for piece in read_text(file, settings.text_column, settings.encoding)
            )
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(path) as output:
            count = 0
            for tokens in _tokenize(pieces, tokenizer, dtype):
                kept = tokens if limit is None else tokens[: limit - count]
                output.write(kept.tobytes())
                count += len(kept)
                if count == limit:
                    break
            if count == 0:
                raise RecipeError(f"{name}: holds no text")

    tokens = np.memmap(path, dtype=dtype, mode="r")
    if len(tokens) == limit:
        notes.append(f"Read the first {limit:,} tokens of {name}; corpus_tokens sets how many.")
    return Corpus(name, tokens, tokenizer.size, notes)


def _tokenize(
    pieces: Iterable[Piece], tokenizer: Tokenizer, dtype: np.dtype[Any]
) -> Iterator[NDArray[Any]]:
    for batch in _batches(pieces):
        encoded = tokenizer.encode([piece.text for piece in batch])
        for piece, tokens in zip(batch, encoded, strict=True):
            yield np.asarray(tokens, dtype=dtype)
            if piece.ends_document and tokenizer.separator is not None:
                yield np.array([tokenizer.separator], dtype=dtype)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Hugging Face's tokenizers spread a batch over all cores."""
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
