"""The wheel and the sdist, as a build that cannot see torch makes them."""

import subprocess
import sys
import tarfile
import zipfile

import pytest
from stand_in import ROOT, write

from rankone._builder.fit import needed, torch_folder

pytest.importorskip("scikit_build_core")

HOOK = """
import sys
sys.modules["torch"] = None
sys.path[:0] = ["cmake", sys.argv[2]]
import backend
getattr(backend, sys.argv[1])(sys.argv[2])
"""


def call(hook, project, folder):
    command = [sys.executable, "-c", HOOK, hook, folder]
    return subprocess.run(command, cwd=project, capture_output=True, text=True)


def test_a_wheel_from_the_sdist_is_pure_and_carries_the_sources(tmp_path):
    assert call("build_sdist", ROOT, tmp_path).returncode == 0
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", "_C.json"))]
    subprocess.run(["tar", "-xf", sdist, "-C", tmp_path], check=True)
    result = call("build_wheel", tmp_path / sdist.name.removesuffix(".tar.gz"), tmp_path)
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    package = tmp_path / "site" / "rankone"
    assert needed(torch_folder(), package / "_source") == needed(torch_folder(), ROOT)
    assert [path.name for path in package.glob("_C.*")] == ["_C.pyi"]
    (metadata,) = package.parent.glob("*.dist-info/METADATA")
    assert "Requires-Dist: torch>=2.11\n" in metadata.read_text()


def test_an_older_torch_is_not_replaced(tmp_path):
    write(tmp_path / "torch-2.10.0.dist-info/METADATA", "Name: torch\nVersion: 2.10.0+cu126\n")
    result = call("prepare_metadata_for_build_wheel", ROOT, tmp_path)
    assert result.returncode == 1
    assert "will not replace your torch 2.10.0+cu126" in result.stderr
