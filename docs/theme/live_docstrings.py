"""A Griffe extension that shows defaults and docstrings as `help()` does.

The source alone does not have them: defaults come from the C++ table, and classes borrow each
other's descriptions.
"""

import inspect
from typing import Any

import griffe

import rankone
from rankone._docstrings import section


class LiveDocstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for module, parsed in ((rankone, pkg), (rankone.potentials, pkg["potentials"])):
            for name in module.__all__:
                if callable(live := getattr(module, name)):
                    update(parsed[name], live)
        update(pkg["_optimizer.adamw.WithAdamW.from_adamw"], rankone.Muon.from_adamw)


def update(parsed: Any, live: Any) -> None:
    text = inspect.getdoc(live) or ""
    if "**options" in text:  # The page lists these once, under Optimizer.
        text = text.replace(section(live, "Keyword Args"), "")
    parsed.docstring.value = text
    for name, parameter in inspect.signature(live).parameters.items():
        if parameter.default is not parameter.empty and name in parsed.parameters:
            parsed.parameters[name].default = repr(parameter.default)
