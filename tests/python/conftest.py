import gc

import pytest
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import rankone
import stand_in_device


def pytest_configure(config):
    if (name := config.getoption("--device")) in stand_in_device.NAMES:
        stand_in_device.install(name)


def _device(config):
    name = config.getoption("--device") or "cpu"
    return torch.device(stand_in_device.NAMES.get(name, name))


def pytest_collection_finish():
    # Each new optimizer asks the collector for all objects, and the imports have made most of them.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton lists its frozen objects as leaked


@pytest.fixture(scope="session")
def device(request):
    return _device(request.config)


@pytest.fixture(params=[True, False], ids=["fused", "portable"])
def fused(request):
    where = _device(request.config).type
    has_kernels = rankone.build_info()["cuda"] if where == "cuda" else where in ("cpu", "standin")
    if request.param and not has_kernels:
        pytest.skip(f"this build has no kernels for {where}")
    return request.param


@pytest.fixture(scope="session")
def quick(request):
    """Whether to leave out the sizes that only a real accelerator does in good time."""
    return request.config.getoption("--quick")


@pytest.fixture
def on_stand_in(device):
    if not stand_in_device.installed:
        pytest.skip("needs --device standin")


@pytest.fixture(autouse=True)
def _no_step_waits(request):
    """On the stand-in, a test fails if one of rankone's steps waits, unless it is marked so."""
    if not stand_in_device.installed or request.node.get_closest_marker("waits"):
        yield
        return
    started, waited = {}, []

    @torch.compiler.disable
    def before(optimizer, args, kwargs):
        is_ours = any(each.__module__.startswith("rankone") for each in type(optimizer).__mro__)
        # A closure or a hook is the user's code.
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        # A first step at a rate of 0 looks whether it is only asked to create the state.
        rates = [group.get("lr") for group in optimizer.param_groups]
        may_look = not optimizer.state and all(getattr(x, "is_cpu", True) and x == 0 for x in rates)
        # MPS takes the Haar basis's QR on the host.
        bases = {group.get("basis") for group in optimizer.param_groups}
        needs_host = "haar" in bases and _device(request.config).type == "mps"
        started.pop(id(optimizer), None)
        if is_ours and not (has_closure or has_hooks or may_look or needs_host):
            started[id(optimizer)] = stand_in_device.waits()

    @torch.compiler.disable
    def after(optimizer, args, kwargs):
        if started.pop(id(optimizer), None) not in (None, stand_in_device.waits()):
            waited.append(type(optimizer).__name__)

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
    assert not waited, "a step made the host wait for the device"
