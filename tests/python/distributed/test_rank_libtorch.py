"""`process_group` in the C++ front end, through tests/cpp/distributed/on_ranks.cpp."""

import ctypes
import os
from pathlib import Path

import pytest
import torch.distributed as dist

BUILD = Path(os.environ.get("RANKONE_BUILD_DIR", Path(__file__).parents[3] / "build/dev"))
MODULE = BUILD / "tests/cpp/distributed/rankone_on_ranks.so"


def error_of(name):
    assert MODULE.exists(), f"build the target rankone_on_ranks in {BUILD}"
    function = getattr(ctypes.CDLL(MODULE), name)
    function.restype = ctypes.c_char_p
    return function(dist.group.WORLD.group_name.encode()).decode()


def test_a_process_group_or_a_backend_gives_one_processs_updates(world):
    assert world(3).run(error_of, "step_together") == [""] * 3


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (
            "disagree_on_momentum",
            "momentum=0.25 in group 0, but rank 1 has momentum=0.5",
        ),
        ("disagree_on_a_later_group", "but rank 1 has parameter 2 at position 2"),
        ("disagree_at_a_step", "but rank 1 has lr=0.5 in group 0"),
        ("refuse_a_step", "lr must be finite"),
        ("refuse_a_later_group", "lr must be finite"),
    ],
)
def test_ranks_that_disagree_all_throw(world, case, words):
    for message in world(3).run(error_of, case):
        assert words in message
