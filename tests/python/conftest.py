import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take `device` run")


def pytest_collection_modifyitems(config, items):
    # A run on an accelerator repeats only what the device can change.
    if config.getoption("--device") != "cpu":
        items[:] = [item for item in items if "device" in item.fixturenames]


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(params=[True, False], ids=["fused", "portable"])
def fused(request):
    return request.param
