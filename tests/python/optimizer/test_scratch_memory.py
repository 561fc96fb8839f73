"""The memory that a step borrows does not grow with the number of matrices."""

import itertools

import pytest
import torch

from optim_cases import build_on_own_rule, every_optimizer, peak_bytes, randn, takes

SCRATCH_CAP = 256 * 2**20


@pytest.mark.large
@every_optimizer
def test_many_matrices_stay_under_the_cap_with_the_same_results(name, device, fused):
    # 256 of these fill the cap: in one copy, or in the two or more that the portable path makes.
    # So thin a shape keeps Newton-Schulz cheap.
    grads = randn((8, 8, 2**15 if fused else 2**14), device=device)

    def step(count):
        params = [torch.nn.Parameter(torch.zeros_like(grads[0])) for _ in range(count)]
        for param, grad in zip(params, itertools.cycle(grads)):
            param.grad = grad
        settings = {"ns_steps": 1} if takes(name, "ns_steps") else {}
        optimizer = build_on_own_rule(name, params, fused=fused, **settings)
        assert peak_bytes(optimizer.step, device) < SCRATCH_CAP
        return torch.stack(params[:8]), torch.stack(params[-8:])

    few, _ = step(8)
    first, last = step(256)
    assert (first - few).norm() < 1e-5 * few.norm()
    if name != "ROBN":  # which draws another basis at each position
        assert (last - few).norm() < 1e-5 * few.norm()


def test_the_rational_form_borrows_under_six_copies_of_a_matrix(device, fused):
    # A square has the largest Gram matrix for its size.
    param = torch.nn.Parameter(torch.zeros(1024, 1024, device=device))
    param.grad = randn(param.shape, device=device)
    optimizer = build_on_own_rule("Muon", [param], fused=fused, polar="rational", ns_dtype=None)
    assert param.nbytes < peak_bytes(optimizer.step, device) < 6 * param.nbytes
