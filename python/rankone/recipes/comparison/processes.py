"""Runs each job in a process of its own, so that no job sees what another did to the task.

A fork starts from the task as this process loaded it, at no cost. Where a fork cannot work, a new
interpreter loads the task again. Both give the same run.
"""

import inspect
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]
import torch
import torch._dynamo  # Every torch optimizer imports it, which would cost each fork seconds.

from rankone._tools.devices import choose_device
from rankone._tools.errors import with_type
from rankone.recipes.common.errors import RecipeError, first_line
from rankone.recipes.common.settings import Settings
from rankone.recipes.comparison import forks
from rankone.recipes.data.order import seed_generators
from rankone.recipes.tasks import Task, load_source
from rankone.recipes.tasks.own_code import FUNCTIONS, code_on_disk
from rankone.recipes.training.terminal import stop_watching_loaders

# Takes the task, a function to report progress to, and one that says whether to stop.
Job = Callable[[Task, Callable[[Any], None], Callable[[], bool]], Any]
# Their native threads do not survive a fork, after which they wait for ever.
_UNFORKABLE = {"jax", "polars", "tensorflow"}


class Launcher:
    def __init__(self, settings: Settings, cache: Path, given: object | None) -> None:
        """`given` is a task of the user's own that is already a Python object."""
        # Otherwise, merely asking whether there is a GPU keeps forks from using it.
        os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        earlier = forks.left_behind()
        self._file = Path(getattr(settings, "task_file", None) or "")
        self._code = code_on_disk(self._file) if given is None and self._file.name else {}
        self._source = load_source(settings, cache, given)
        self._arguments = (settings, cache)
        self._given = given
        self._forks = (
            sys.platform == "linux"
            and not forks.left_behind() - earlier
            and not (given is not None and forks.may_have_helpers(given))
            and not _UNFORKABLE & sys.modules.keys()
            and torch.get_default_device().type == "cpu"
            and _a_fork_can_use(settings.device)
        )

    def start(self, job: Job) -> "Process":
        self._check_code()
        arguments, source = self._arguments, self._source
        if self._forks:
            return Process(lambda *channels: job(source(), *channels), fork=True)
        dtype = torch.get_default_dtype()
        precisions = [backend.fp32_precision for backend in _backends()]

        def work(*channels: Any) -> Any:
            torch.set_default_dtype(dtype)
            for backend, precision in zip(_backends(), precisions, strict=True):
                if backend.fp32_precision != precision:
                    backend.fp32_precision = precision
            return job(load_source(*arguments, given)(), *channels)

        with _by_value(self._given) as given:
            return Process(work, fork=False)

    def _check_code(self) -> None:
        """Even a fork reads a file anew, if only a function imports it."""
        loaded = {self._file.stem, *sys.modules} if self._forks else set()
        if unread := self._code.keys() - loaded:
            now = code_on_disk(self._file)
            if any(now.get(module) != self._code[module] for module in unread):
                raise RecipeError(
                    f"{self._file}: its code has changed; restore it, and add --resume"
                )


def _backends() -> list[Any]:
    """Those whose precision a caller may have set. A new interpreter would not know of it."""
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul]


@contextmanager
def _by_value(given: object) -> Iterator[object]:
    """The task's own code must arrive as the caller has it, not as a new import makes it."""
    functions = {name: getattr(given, name, None) for name in FUNCTIONS}
    own = set(map(inspect.getmodule, [type(given), *functions.values()]))
    installed = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    own = {
        each for each in own if not getattr(each, "__file__", installed[0]).startswith(installed)
    }
    if isinstance(given, ModuleType) and given.__name__ in sys.modules:
        own.add(given)
        given = SimpleNamespace(__name__=given.__name__, **functions)
    with ExitStack() as registered:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        yield given


def _a_fork_can_use(device: str) -> bool:
    """It cannot once this process has used that GPU."""

    def attempt(*_: object) -> None:
        torch.ones((), device=choose_device(device), requires_grad=True).exp().backward()

    try:
        Process(attempt, fork=True).finish()
    except (RuntimeError, RecipeError):
        return False
    return True


class Process:
    """Wait on `connection`, and call `receive` until `done`."""

    def __init__(self, work: Callable[..., Any], *, fork: bool) -> None:
        self.done, self.progress, self.result = False, None, None
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._join = self._fork(work, theirs) if fork else self._spawn(work, theirs)

    def _fork(self, work: Callable[..., Any], theirs: Connection) -> Callable[[], object]:
        def unshared() -> Callable[..., Any]:
            forks.unshare()
            return work

        def child() -> None:
            self.connection.close()
            _serve(theirs, unshared)
            forks.finish()

        forks.flush_files()
        process = multiprocessing.get_context("fork").Process(target=child)
        # OpenMP keeps a pool for each thread, and hangs on an inherited one. A new thread has none.
        starter = threading.Thread(target=process.start)
        starter.start()
        starter.join()
        if process.pid is None:
            raise RecipeError("the system could not start another process; use fewer --jobs")
        return process.join

    def _spawn(self, work: Callable[..., Any], theirs: Connection) -> Callable[[], object]:
        """Unlike multiprocessing's, it does not run the caller's script again."""
        try:
            pickled = cloudpickle.dumps(work)
        except Exception as error:  # Pickling runs the object's own code.
            raise RecipeError(
                f"give a task file, or an object that can be pickled: {first_line(error)}"
            ) from error
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            # A set of strings must have one order in every run.
            env={"PYTHONHASHSEED": "0", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        theirs.close()
        with suppress(OSError):  # If it has died, `receive` will say so.
            self.connection.send_bytes(pickled)
        return process.wait

    def receive(self) -> None:
        """Takes the next message, and raises what the job raised."""
        try:
            self.done, value, causes = self.connection.recv()
        except (EOFError, OSError):
            died = "a run's process died, perhaps out of memory; add --resume, with fewer --jobs"
            self.done, value, causes = True, None, [RecipeError(died)]
        if not self.done:
            self.progress = value
            return
        self._join()
        self.connection.close()
        self.result = value
        for error, cause in itertools.pairwise(causes):
            error.__cause__ = cause
        if causes:
            raise causes[0]

    def finish(self) -> Any:
        try:
            while not self.done:
                self.receive()
        finally:
            self.connection.close()  # After an interruption, this ends the process.
        return self.result

    def ask_to_stop(self) -> None:
        with suppress(OSError):
            self.connection.send(None)


def _serve(connection: Connection, get_work: Callable[[], Callable[..., Any]]) -> None:
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        stop.set()
        stop_watching_loaders()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                connection.recv()
                stop.set()
        os._exit(1)  # The parent has gone.

    # A terminal or a job scheduler signals every process, but a run must save its checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, request_stop)
    # A loader's workers must still end when torch terminates them.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        work = get_work()
        threading.Thread(target=listen, daemon=True).start()
        result = work(lambda progress: connection.send((False, progress, [])), stop.is_set)
        connection.send((True, result, []))
    except BaseException as error:
        # Pickling drops an error's cause and traceback.
        chain = [error, error.__cause__, Exception("".join(traceback.format_exception(error)))]
        connection.send((True, None, [_portable(each) for each in chain if each is not None]))


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:  # Pickling runs the error's own code.
        return RuntimeError(with_type(error))
    return copy


def _reduce_code(_: object, value: object) -> Any:
    """Code that came by value has no name to be sent by, as a loader's batch class must be."""
    is_code = isinstance(value, type | FunctionType)
    return (pickle.loads, (cloudpickle.dumps(value),)) if is_code else NotImplemented


if __name__ == "__main__":
    ForkingPickler.reducer_override = _reduce_code  # type: ignore[method-assign]
    parent = Connection(int(sys.argv[1]))
    seed_generators(0)  # What the task's imports draw must be the same in every run.
    _serve(parent, lambda: pickle.loads(parent.recv_bytes()))
