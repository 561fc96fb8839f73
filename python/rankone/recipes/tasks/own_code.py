"""Runs the user's code, and turns a mistake in it into one line that points there."""

import ast
import hashlib
import inspect
import linecache
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rankone._tools.errors import with_type
from rankone.recipes.common.errors import RecipeError
from rankone.recipes.data.order import seed_generators

_SIGNATURES = {
    "model": "model()",
    "train_data": "train_data()",
    "val_data": "val_data()",
    "loss": "loss(model, batch)",
}
FUNCTIONS = (*_SIGNATURES, "metrics")
# Of torch's DataLoader, which passes on a worker's traceback as text.
_QUOTED_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in ', re.MULTILINE)
_task_modules: set[str] = set()


class OwnCode:
    """The functions of a task file, or of any object with the same names."""

    def __init__(self, path: str | None, given: object | None) -> None:
        if given is None and path is None:
            raise RecipeError("this task is a Python object; give it to rankone.recipes.compare")
        self._files = {path} if path else set()
        self.name = Path(path).name if path else getattr(given, "__name__", type(given).__name__)
        self._imported = code_on_disk(Path(path)) if path else {}
        self._code = self._imported.pop(Path(path).stem, None) if path else None
        self._owner = self._load(Path(path or "")) if given is None else given
        for name, signature in _SIGNATURES.items():
            self._check_function(name, signature)
        self.has_metrics = getattr(self._owner, "metrics", None) is not None
        if self.has_metrics:
            self._check_function("metrics", "metrics(model, batch)")
        self._places = {
            name: (code.co_filename, code.co_firstlineno)
            for name in FUNCTIONS
            if (code := getattr(inspect.unwrap(getattr(self._owner, name, id)), "__code__", None))
        }
        self._files = self._files or {file for file, _ in self._places.values()}
        self.imported_digests = [
            hashlib.sha256(code.encode(errors="replace")).hexdigest()[:16]
            for _, code in sorted(self._imported.items())
        ]

    def call(self, name: str, *arguments: Any) -> Any:
        with self.blaming(name):
            return getattr(self._owner, name)(*arguments)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """An error with no line of the user's in its traceback is put down to this function."""
        try:
            yield
        except (RecipeError, MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise self._located(error) or self.mistake(name, f"led to {_gist(error)}") from error

    def mistake(self, name: str, problem: str) -> RecipeError:
        where = "{}, line {}".format(*self._places[name]) if name in self._places else self.name
        return RecipeError(f"{where}: {name}() {problem}")

    def source(self) -> str:
        """The code without its comments or layout, as far as Python still has it."""
        if self._code is not None:
            return self._code
        texts = []
        for name in self._places:
            with suppress(OSError, SyntaxError):
                text = textwrap.dedent(inspect.getsource(getattr(self._owner, name)))
                texts.append(ast.unparse(ast.parse(text)))
        return "\n".join(texts)

    def _load(self, path: Path) -> ModuleType:
        """As Python runs a script, but not as `__main__`."""
        source = path.read_bytes()
        linecache.checkcache(str(path))
        for name in self._imported.keys() & _task_modules:
            sys.modules.pop(name, None)  # An earlier comparison's, perhaps of older code.
        _task_modules.update(self._imported.keys() - sys.modules.keys())
        # A loader's workers find the file's classes under this name.
        is_free = path.stem not in sys.modules or path.stem in _task_modules
        module = ModuleType(path.stem if is_free and "." not in path.stem else "_rankone_task")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        _task_modules.add(module.__name__)
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        arguments, sys.argv = sys.argv, [str(path)]
        seed_generators(0)  # Data that the file makes at its top is then the same in every process.
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise self._located(error) or RecipeError(f"{path}: {_gist(error)}") from error
        finally:
            sys.argv = arguments
        return module

    def _check_function(self, name: str, signature: str) -> None:
        function = getattr(self._owner, name, None)
        if function is None:
            wanted = ", ".join(_SIGNATURES.values())
            raise RecipeError(f"{self.name}: defines no {name}; a task needs {wanted}")
        if not callable(function) or (name == "model" and isinstance(function, torch.nn.Module)):
            raise RecipeError(
                f"{self.name}: {name} is a {type(function).__name__}, but must be a function: "
                f"def {signature}"
            )

    def _located(self, error: BaseException) -> RecipeError | None:
        frames = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
        frames += [(file, int(line)) for file, line in _QUOTED_FRAME.findall(str(error))]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno or 0))
        own = [frame for frame in frames if frame[0] in self._files]
        if not own:
            return None
        file, line = own[-1]
        message = f"{file}, line {line}: {_gist(error)}"
        if text := linecache.getline(file, line).strip():
            message += f", at `{text}`"
        inner = [frame for frame in frames if Path(frame[0]).parent == Path(file).parent][-1]
        if inner != own[-1]:
            message += " (raised in {}, line {})".format(*inner)
        return RecipeError(message)


def code_on_disk(task: Path) -> dict[str, str]:
    """By module, the code of the task and of the files in its folder that its imports lead to."""
    found: dict[str, str] = {}
    waiting = [(task.stem, task)]
    while waiting:
        module, file = waiting.pop()
        with suppress(OSError, SyntaxError, ValueError):  # Importing it will name the mistake.
            tree = ast.parse(file.read_bytes())
            found[module] = ast.unparse(tree)
            package = file.relative_to(task.parent).parts[:-1]
            for parts in _imported_names(tree, package):
                place = task.parent.joinpath(*parts)
                for candidate in (place / "__init__.py", place.with_suffix(".py")):
                    if ".".join(parts) not in found and candidate.is_file():
                        waiting.append((".".join(parts), candidate))
    return found


def _imported_names(tree: ast.AST, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Each dotted name in an import statement, and the packages above it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level = getattr(node, "level", 0)
            above = package[: len(package) + 1 - level] if level else ()
            for alias in node.names:
                name = f"{getattr(node, 'module', None) or ''} {alias.name}"
                parts = [*above, *name.replace(".", " ").split()]
                yield from (parts[: end + 1] for end in range(len(parts)))


def _gist(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg}"
    if _QUOTED_FRAME.search(str(error)):
        return str(error).strip().splitlines()[-1]
    return with_type(error)
