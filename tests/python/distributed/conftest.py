import pytest
import torch.distributed as dist

from rank_cases import mesh_of
from worlds import world  # noqa: F401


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
