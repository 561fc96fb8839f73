"""What the commands print: progress, tables and JSON."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

# Plain data, as `--json` prints it. The tables are written from the same.
Record = dict[str, Any]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Markdown that also reads well in a terminal. Figures, after the text, align to the right."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (headings, *rows)]
    columns = []
    for index, column in enumerate(zip(*cells, strict=True)):
        width = max(2, *map(len, column))
        pad, edge = (str.ljust, "-") if index < text_columns else (str.rjust, ":")
        heading, *body = (pad(cell, width) for cell in column)
        columns.append([heading, edge.rjust(width, "-"), *body])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
