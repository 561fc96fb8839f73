"""Lets `help()` describe every argument of a class, while each description is written once."""

import inspect
import re
from collections.abc import Callable
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def section(documented: object, title: str) -> str:
    """A section of a docstring in Google's style, with its title. Empty if there is none."""
    found = re.search(rf"^{title}:(\n    .+)+", inspect.getdoc(documented) or "", re.MULTILINE)
    return found[0] if found else ""


def entries(documented: object, title: str = "Args") -> dict[str, str]:
    """The lines of each entry in a section, by the argument's name."""
    found = re.finditer(r"^    \**(\w+).+(\n        .+)*", section(documented, title), re.MULTILINE)
    return {entry[1]: entry[0] for entry in found}


def arguments_from(*sources: object) -> Callable[[_Class], _Class]:
    """Completes a class's "Args" from the first of `sources` that describes each missing one.

    It also gets those of their "Keyword Args" that its signature does not name.
    """

    def complete(cls: _Class) -> _Class:
        if cls.__doc__ is None:  # as under `python -OO`
            return cls
        names = inspect.signature(cls).parameters
        known: dict[str, str] = {}
        keywords: dict[str, str] = {}
        for each in (*reversed(sources), cls):
            known |= entries(each)
            keywords |= entries(each, "Keyword Args")
        lines = ["Args:", *(known[name] for name in names if name in known)]
        if unnamed := [text for name, text in keywords.items() if name not in names]:
            lines += ["", "Keyword Args:", *unnamed]
        doc, own, whole = inspect.cleandoc(cls.__doc__), section(cls, "Args"), "\n".join(lines)
        old, new = (own, whole) if own else ("Examples:", f"{whole}\n\nExamples:")
        cls.__doc__ = doc.replace(old, new)
        return cls

    return complete
