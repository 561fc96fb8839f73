"""The layers of docs/architecture.md, held against every include and import."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What each folder may use. A folder with no row of its own belongs to the one above it.
KERNELS = {"kernels", "kernels/cpu", "kernels/cuda"}
BELOW_THE_ENGINE = {"potentials", "bases", "linalg", "kernels"}
CORE = {"routing", "presets", "engine", "engine/distributed", *BELOW_THE_ENGINE}
CPP_LAYERS = {
    "bindings": {*CORE, "kernels/cuda"},  # It loads the CUDA kernels.
    "frontend": CORE,
    "routing": set(),
    "presets": {"routing", "engine", *BELOW_THE_ENGINE},
    "engine/distributed": {"engine", "linalg", "kernels"},
    "engine": {"bases", "linalg", "kernels"},
    "potentials": {"bases", "linalg", "kernels"},
    "bases": {"linalg", "kernels"},
    "linalg": KERNELS,
    "kernels/cpu": {"kernels"},
    "kernels/cuda": {"kernels"},
    "kernels": set(),
    ".": KERNELS,
}
# A public header belongs to the layer that implements it. These hold plain data, or an interface.
SHARED_HEADERS = {"basis.h", "build_info.h", "orthogonalize.h", "potential.h", "step_counts.h"}
SHARED_HEADERS |= {"option_values.h"}
HEADER_LAYERS = {"potentials.h": "potentials"}
TOOL_LAYERS = {
    "cli": {"recipes/comparison", "recipes/training", "check", "bench", "recipes/common"},
    "check": set(),
    "bench": {"check"},
    "recipes": {"recipes/comparison", "recipes/common", "cli"},
    "recipes/comparison": {"recipes/training", "recipes/tasks", "recipes/data", "recipes/common"},
    "recipes/training": {"recipes/tasks", "recipes/data", "recipes/common"},
    "recipes/tasks": {"recipes/data", "recipes/common"},
    "recipes/data": {"recipes/common"},
    "recipes/common": set(),
}
TOOL_LAYERS = {layer: {*used, "_tools"} for layer, used in TOOL_LAYERS.items()} | {"_tools": set()}
TOOLS = ("cli", "check", "bench", "recipes", "_tools")
# What a folder knows nothing of, among other projects' headers.
TENSORS = r"ATen/(ATen|Tensor|core/|ops/)|torch/(?!csrc/stable/c/shim)"
UNKNOWN_HEADERS = {"routing": "ATen/|torch/|pybind11/|Python", "kernels": TENSORS}


def cpp_files(root):
    files = [*root.glob("src/**/*"), *root.glob("include/**/*")]
    return sorted(file for file in files if file.suffix in (".h", ".cpp", ".cu"))


def code_of(file):
    return re.sub(r"//.*|/\*[\s\S]*?\*/", "", file.read_text(encoding="utf-8"))


def cpp_layer(file, root):
    """None for a header that any layer may use."""
    if file.is_relative_to(root / "include"):
        return None if file.name in SHARED_HEADERS else HEADER_LAYERS.get(file.name, "frontend")
    folders = [folder.as_posix() for folder in file.relative_to(root / "src").parents]
    # A new top folder stands for itself, and fails until it has a row.
    return next((name for name in folders[:-1] if name in CPP_LAYERS), folders[-2:][0])


def includes(file, root):
    """Each included name, with the file if it is one of ours."""
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', code_of(file), re.MULTILINE):
        places = (folder / name for folder in (root / "src", root / "include", file.parent))
        yield name, next((place.resolve() for place in places if place.is_file()), None)


def cpp_arrows(root):
    for file in cpp_files(root):
        for name, target in includes(file, root):
            if target and (used := cpp_layer(target, root)):
                yield cpp_layer(file, root), used, f"{file.relative_to(root)} includes {name}"


def imports(file, root):
    """The dotted names that a file imports, anywhere in it, or reads from `rankone`."""
    package = file.relative_to(root / "python").parent.parts
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*above, *filter(None, [node.module])])
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "rankone":
            yield f"rankone.{node.attr}"


def python_files(root, *, of_tools):
    package = root / "python/rankone"
    files = sorted(package.rglob("*.py"))
    return [file for file in files if (file.relative_to(package).parts[0] in TOOLS) == of_tools]


def tool_arrows(root):
    package = root / "python/rankone"
    for file in python_files(root, of_tools=True):
        layer = "/".join(file.relative_to(package).parent.parts[:2])
        for name in imports(file, root):
            top, *parts = name.split(".")
            if top == "rankone" and parts and parts[0] in TOOLS:
                used = "/".join(parts[:2])
                used = used if (package / used).is_dir() else parts[0]
                yield layer, used, f"{file.relative_to(root)} imports {name}"


def against(layers, arrows):
    return [
        where for user, used, where in arrows if user != used and used not in layers.get(user, ())
    ]


def casts_of_potentials(root):
    headers = "".join(map(code_of, cpp_files(root)))
    types = {"Potential"}
    derived = re.findall(
        r"(?:class|struct)\s+(?:\w+\s+)??(\w+)(?:\s+final)?\s*:([^{;]+)\{", headers
    )
    while new := {name for name, bases in derived if types & {*re.findall(r"\w+", bases)}} - types:
        types |= new
    for file in cpp_files(root):
        if cpp_layer(file, root) not in ("potentials", "bindings"):
            asked = r"dynamic_(?:pointer_)?cast\s*<([^(]+)>\s*\(|typeid\s*\(([^)]+)\)"
            for cast in re.finditer(asked, code_of(file)):
                if types & {*re.findall(r"\w+", cast[0])}:
                    yield f"{file.relative_to(root)}: {cast[0]}"


@pytest.mark.parametrize("layers", [CPP_LAYERS, TOOL_LAYERS], ids=["cpp", "tools"])
def test_the_layers_allow_no_cycle(layers):
    assert set(graphlib.TopologicalSorter(layers).static_order()) == set(layers)


def test_no_include_goes_against_the_layers():
    arrows = list(cpp_arrows(ROOT))
    assert {"engine", "frontend", "bindings", "linalg"} <= {user for user, _, _ in arrows}
    assert against(CPP_LAYERS, arrows) == []


def test_routing_and_the_kernels_know_no_tensors():
    assert [
        f"{file.relative_to(ROOT)} includes {name}"
        for folder, unknown in UNKNOWN_HEADERS.items()
        for file in cpp_files(ROOT)
        if file.is_relative_to(ROOT / "src" / folder)
        for name, _ in includes(file, ROOT)
        if re.match(unknown, name)
    ] == []


def test_only_potentials_and_bindings_ask_for_a_potentials_type():
    assert list(casts_of_potentials(ROOT)) == []


def test_no_import_goes_against_the_tools_layers():
    arrows = list(tool_arrows(ROOT))
    assert {user for user, _, _ in arrows} == set(TOOL_LAYERS)
    assert against(TOOL_LAYERS, arrows) == []


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        (
            [file for file in python_files(ROOT, of_tools=True) if file.parent.name != "cli"],
            r"rankone(\.\w+)?\._(?!_|tools\.)",
        ),
        (list(ROOT.glob("python/rankone/cli/*.py")), r"rankone(\.\w+)?\._(?!_|tools\.|builder\b)"),
        (
            [file for file in python_files(ROOT, of_tools=False) if file.name != "__main__.py"],
            rf"rankone\.({'|'.join(TOOLS)})\b",
        ),
        (list(ROOT.glob("python/rankone/_builder/*.py")), r"rankone(?!\._builder)"),
    ],
    ids=["tools", "cli", "library", "builder"],
)
def test_the_tools_are_an_ordinary_user_and_the_builder_stands_alone(files, forbidden):
    names = [(file.name, name) for file in files for name in imports(file, ROOT)]
    assert names
    assert [pair for pair in names if re.match(forbidden, pair[1])] == []


def test_the_reference_takes_nothing_from_the_library():
    names = imports(ROOT / "python/rankone/check/reference.py", ROOT)
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_the_librarys_modules_import_each_other_in_no_cycle():
    package, files = ROOT / "python/rankone", python_files(ROOT, of_tools=False)
    modules = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in files
    }

    def used_by(file):
        for name in imports(file, ROOT):
            yield name if name in modules else name.rpartition(".")[0]

    # `from rankone import _C` names the package only for the type checker.
    ours = set(modules) - {"rankone"}
    graph = {name: set(used_by(file)) & ours - {name} for name, file in modules.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


def test_planted_violations_are_found(tmp_path):
    sources = {
        "include/rankone/potentials.h": "class B : public Potential {}; class L1 final : B {};",
        "src/engine/distributed/ranks.h": '#include "engine/step.h"',
        "src/engine/step.h": '#include "distributed/ranks.h"\n#include <rankone/potentials.h>',
        "src/engine/step.cpp": "dynamic_cast<const potentials::L1*>(p); dynamic_cast<Error*>(e);",
        "src/new/file.cpp": '#include "engine/step.h"',
        "python/rankone/recipes/data/text.py": "def f():\n    from ...cli import main",
        "python/rankone/cli/__init__.py": "from rankone.recipes import data",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert len(against(CPP_LAYERS, cpp_arrows(tmp_path))) == 3
    assert len(against(TOOL_LAYERS, tool_arrows(tmp_path))) == 2
    assert len(list(casts_of_potentials(tmp_path))) == 1
