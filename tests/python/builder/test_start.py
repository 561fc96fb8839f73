"""What runs before there is a binary: the package's first file, and the command line."""

import pickle
import subprocess
import sys

import pytest
from stand_in import NO_TOOLS, PACKAGE, write

import rankone
from rankone import cli
from rankone._checkpoint.version_1 import pickles
from rankone.recipes.common import settings

OLD_MODULES = [name for name, each in sys.modules.items() if isinstance(each, pickles._Renamed)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--version"], "rankone 9.8.7\n"),
        (["--help"], "usage: rankone"),
        *(([name, "--help"], f"rankone {name}") for name in ("train", "check", "build", "bench")),
    ],
    ids=str,
)
def test_help_and_version_need_neither_torch_nor_a_binary(installed, arguments, words):
    write(installed.site / "torch" / "__init__.py", "raise SystemExit('torch was imported')")
    result = installed.run("-m", "rankone", *arguments, **NO_TOOLS)
    assert words in result.stdout
    assert (result.stderr, installed.cache.exists()) == ("", False)


def test_a_build_is_announced_before_torch_is_imported(installed):
    write(installed.site / "torch" / "__init__.py", "raise SystemExit('torch was imported')")
    errors = installed.run("-c", "from rankone import Muon", status=1).stderr
    assert errors.startswith("rankone: compiling")
    assert errors.endswith("torch was imported\n")


def test_no_import_reads_the_arguments(installed):
    script = write(installed.root / "rankone", "import rankone._binary; print('the script ran')")
    assert installed.run(script, "build").stdout == "the script ran\n"


def test_the_helps_lists_are_the_recipes_own():
    assert (cli.OPTIMIZERS, cli.PRESET_NAMES) == (settings.OPTIMIZERS, settings.PRESET_NAMES)


def test_every_public_name_is_found_and_no_other():
    assert {*rankone.__all__} <= {*dir(rankone)}
    for name in {*rankone.__all__, "monitor"} - {"__version__"}:
        assert getattr(rankone, name).__name__.rpartition(".")[2] == name
    assert rankone.__version__ == rankone.build_info()["version"]
    assert not hasattr(rankone, "Adam")


def test_each_module_of_old_pickles_has_a_file():
    files = (PACKAGE / "_checkpoint/version_1/modules").glob("*.py")
    assert sorted(f"rankone.{file.stem}" for file in files) == sorted(OLD_MODULES)


def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing():
    program = "import pickle, sys; print(pickle.loads(sys.stdin.buffer.read()).__name__)"
    old = pickle.GLOBAL + b"rankone._presets\nMuon\n" + pickle.STOP
    result = subprocess.run([sys.executable, "-c", program], input=old, capture_output=True)
    assert result.stdout == b"Muon\n", result.stderr.decode()
