import functools

import pytest
import torch.distributed as dist

from rank_cases import mesh_of
from worlds import World


# Not for longer, since a comparison does not fork a task object while other processes are alive.
@pytest.fixture(scope="module")
def world():
    """The world of a given size."""
    of_size = functools.cache(World)
    yield of_size
    for size in (2, 3, 4):
        of_size(size).stop()


@pytest.fixture
def fake_world():
    """Makes this process rank 1 of a given number, whose collectives move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def leave():
        if dist.is_initialized():
            dist.destroy_process_group()
        mesh_of.cache_clear()

    def join(size):
        leave()
        dist.init_process_group("fake", rank=1, world_size=size, store=FakeStore())

    yield join
    leave()
