"""`pytest --device NAME`: the tests that a device can change, with whatever packages are there.

This file is here, and not in python/, because pytest must know the option before it has found the
tests: otherwise it reads the device's name as a path.
"""

import pytest

# A device run may lack any package but these.
_NEEDED = ("rankone", "torch", "pytest")


def pytest_addoption(parser):
    parser.addoption("--device", help="run only the tests that take `device`, and run them there")
    parser.addoption("--one-of-each", action="store_true", help="one case of each test function")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    if config.getoption("--one-of-each"):
        items[:] = {item.nodeid.partition("[")[0]: item for item in items}.values()


def _lacking(config, error):
    """Why a device run skips what raised `error`, if it does."""
    device = config.getoption("--device")
    if device and isinstance(error, ModuleNotFoundError):
        package = (error.name or "rankone").partition(".")[0]
        return None if package in _NEEDED else f"needs {package}"
    if device and device != "cpu" and "fused=True" in str(error):
        import rankone

        return None if rankone.build_info()["cuda"] else "needs the CUDA kernels"
    return None


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if reason := _lacking(self.config, error.__cause__):
                pytest.skip(f"{self.path.name} {reason}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except (ModuleNotFoundError, ValueError) as error:
        if reason := _lacking(item.config, error):
            pytest.skip(reason)
        raise


pytest_runtest_setup = pytest_runtest_call
