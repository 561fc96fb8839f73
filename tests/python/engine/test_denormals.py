"""ATen's products would be many times slower on denormals, so a step flushes them everywhere."""

import contextlib

import pytest
import torch

import rankone


def surviving_denormals():
    """Of enough products to reach every thread."""
    return int(torch.full((2**17,), 1e-30).mul(1e-10).view(torch.int32).count_nonzero())


@pytest.mark.parametrize("fails", [False, True])
def test_every_thread_flushes_denormals_only_during_a_step(fused, fails):
    seen = []

    class Spy(rankone.potentials.Potential):
        def subgradient(self, m):
            seen.append(surviving_denormals())
            if fails:
                raise KeyError("planted")
            return m.sign()

    weight = torch.nn.Parameter(torch.zeros(4, 4))
    weight.grad = torch.ones(4, 4)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        optimizer = rankone.LionK([weight], Spy(), lr=0.1, fused=fused)
        with pytest.raises(KeyError) if fails else contextlib.nullcontext():
            optimizer.step()
        assert (seen, surviving_denormals()) == ([0], 2**17)
    finally:
        torch.set_num_threads(before)
