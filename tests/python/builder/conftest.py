import subprocess
import sysconfig

import pytest
from stand_in import MODULE, Installation

from rankone._builder.fit import BINARY


@pytest.fixture(scope="session")
def ready_binary(tmp_path_factory):
    binary = tmp_path_factory.mktemp("ready") / BINARY
    include = sysconfig.get_path("include")
    command = ["c++", "-shared", "-fPIC", f"-I{include}", "-o", binary, "-x", "c", "-"]
    subprocess.run(command, input=MODULE, text=True, check=True)
    return binary


@pytest.fixture
def installed(tmp_path, ready_binary):
    return Installation(tmp_path, ready_binary)
