"""Real ranks, joined by Gloo on loopback, that stay up to run one case after another."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist

import stand_in_device

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=60)
CASE_SECONDS = 120

# Ranks are forked from a server that has paid for these imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "rankone",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
    ]
)


def _serve(rank, size, store, connection, stand_in):
    if stand_in:
        stand_in_device.install(stand_in)
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "rankone")
    dist.init_process_group(
        "gloo", f"file://{store}", COLLECTIVE_TIMEOUT, world_size=size, rank=rank
    )
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((None, function(*arguments)))
        except BaseException:
            connection.send((traceback.format_exc(), None))


class World:
    def __init__(self, size):
        self.size = size
        self._ranks = []

    def run(self, function, *arguments):
        """Calls `function` on every rank, and returns their results. A hang fails."""
        if not self._ranks:
            self._start()
        for _, connection in self._ranks:
            connection.send((function, arguments))
        deadline, results = time.monotonic() + CASE_SECONDS, {}
        while waiting := [end for _, end in self._ranks if end not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            if not ready:
                self._fail(f"{len(waiting)} of {self.size} ranks hang")
            for end in ready:
                try:
                    error, results[end] = end.recv()
                except EOFError:
                    error = "its process died"
                if error:
                    self._fail(f"on rank {[end for _, end in self._ranks].index(end)}: {error}")
        return [results[end] for _, end in self._ranks]

    def stop(self):
        for process, _ in self._ranks:
            process.kill()
            process.join()
        self._ranks = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            store = f"{self._folder.name}/store"
            arguments = (rank, self.size, store, theirs, stand_in_device.installed)
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._ranks.append((process, ours))

    def _fail(self, message):
        # The others may be waiting in a collective, so the next case gets new ranks.
        self.stop()
        pytest.fail(message, pytrace=False)


# Not for longer, since a comparison does not fork a task object while other processes are alive.
@pytest.fixture(scope="module")
def world():
    """The world of a given size."""
    made = {}
    yield lambda size: made.setdefault(size, World(size))
    for each in made.values():
        each.stop()
