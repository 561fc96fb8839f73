import functools

import pytest

from worlds import World


@pytest.fixture(scope="session")
def world():
    """The world of a given size."""
    of_size = functools.cache(World)
    yield of_size
    for size in (2, 3):
        of_size(size).stop()
