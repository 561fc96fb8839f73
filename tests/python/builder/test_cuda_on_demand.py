"""The CUDA kernels' own library, as the extension and `rankone build --cuda` ask for it."""

import pytest
import torch
from stand_in import BUILD, IMPORT, NO_TOOLS, write

import rankone
from rankone import _C
from rankone._builder import cuda_kernels
from rankone._builder.fit import CUDA_KERNELS

DESCRIBE = "from rankone._builder.cuda_kernels import *; print(*describe(), sep='|')"
ASK_TWICE = """
import ctypes
from rankone._builder.cuda_kernels import *
for address in (entry_point(), entry_point()):
    print(address and ctypes.CFUNCTYPE(ctypes.c_long)(address)())
print(*describe(), sep="|")
"""
LOADED = "42\n42\n12.9|\n"


def test_they_are_compiled_when_first_asked_for_and_no_sooner(installed):
    installed.run(*IMPORT)
    installed.run(*BUILD)
    assert "rankone build --cuda" in installed.run("-c", DESCRIBE).stdout
    assert installed.builds() == 1
    first = installed.run("-c", ASK_TWICE)
    assert "compiling the CUDA kernels for torch 2.11.0" in first.stderr
    later = installed.run("-c", ASK_TWICE, **NO_TOOLS)
    assert (first.stdout, later.stdout, later.stderr, installed.builds()) == (LOADED, LOADED, "", 2)
    assert installed.run("-c", DESCRIBE, **NO_TOOLS).stdout == "12.9|\n"


def test_the_command_builds_them_and_forces_only_them(installed):
    assert CUDA_KERNELS in installed.run(*BUILD, "--cuda").stdout
    installed.run(*BUILD, "--cuda")
    assert (installed.run("-c", ASK_TWICE, **NO_TOOLS).stdout, installed.builds()) == (LOADED, 2)
    installed.run(*BUILD, "--cuda", "--force")
    assert installed.builds() == 3


def test_another_cuda_of_torchs_gets_other_kernels(installed):
    installed.run("-c", ASK_TWICE)
    installed.install_torch(cuda="12.8")
    assert (installed.run("-c", ASK_TWICE).stdout, installed.builds()) == (LOADED, 2)


def test_a_damaged_library_is_built_again(installed):
    installed.run("-c", ASK_TWICE)
    (library,) = installed.cache.glob(f"*/{CUDA_KERNELS}")
    library.write_bytes(bytes(library.stat().st_size))
    assert installed.run("-c", DESCRIBE).stdout.startswith("|")
    assert (installed.run("-c", ASK_TWICE).stdout, installed.builds()) == (LOADED, 2)


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [("no nvcc", "there is no nvcc"), ("fail", "error: planted"), (None, "built without CUDA")],
)
def test_a_failure_is_tried_once_a_process_and_gives_its_reason(installed, obstacle, words):
    installed.run(*BUILD)
    if obstacle:
        write(installed.root / obstacle, "backend.cu:1: error: planted\n")
    else:
        installed.install_torch(cuda=None)
    result = installed.run("-c", ASK_TWICE)
    assert result.stdout.startswith("None\nNone\n|")
    assert words in result.stdout
    assert result.stderr.count(words) == 1
    assert words in installed.run(*BUILD, "--cuda", status=2).stderr


def test_the_extension_asks_the_builder(monkeypatch):
    asked = []
    monkeypatch.setattr(cuda_kernels, "describe", lambda: ("", "a reason"))
    monkeypatch.setattr(cuda_kernels, "entry_point", lambda: asked.append(True))
    assert (rankone.build_info()["cuda"], rankone.build_info()["why_no_cuda"]) == (None, "a reason")
    assert _C.has_kernels(torch.device("cpu"))
    assert not asked
    if not torch.cuda.is_available():  # or an earlier test has loaded the kernels
        assert not _C.has_kernels(torch.device("cuda"))
        assert asked
