"""cmake/Cuda.cmake, in a small project whose program prints what it was built with."""

import functools
import os
import shutil
import subprocess
import sys

import pytest
from packaging.version import Version
from stand_in import ROOT, write

from rankone._builder.toolchain import find_program

PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(stand_in CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_UNITY_BUILD ON)
set(RANKONE_TORCH_ROOT "${{PROJECT_SOURCE_DIR}}/torch")
add_library(rankone_settings INTERFACE)
target_include_directories(rankone_settings INTERFACE src "{ROOT}/src")
add_library(rankone STATIC main.cpp)
target_link_libraries(rankone PRIVATE rankone_settings)
include("{ROOT}/cmake/Torch.cmake")
include("{ROOT}/cmake/Cuda.cmake")
add_executable(program empty.cpp)
target_link_libraries(program rankone)
"""
MAIN = """
#include <cstdio>
#include "kernels/cuda_build.h"
int main() {
  const auto [toolkit, why_absent] = rankone::kernels::cuda_build();
  std::printf("%s|%s", toolkit.c_str(), why_absent.c_str());
}
"""
KERNELS = """
#include "kernels/cuda_build.h"
template <class T> concept NeedsCpp20 = true;
__global__ void kernel() {}
rankone::kernels::CudaBuild rankone::kernels::cuda_build() { return {RANKONE_CUDA_VERSION, ""}; }
"""
MOCK_NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release {release}, V{release}.0" ;;
  --list-gpu-arch) printf 'compute_%s\\n' 61 70 75 80 86 89 90 ;;
  *) echo '#error -- unsupported "GNU" version; $(later) than 13\\'; exit 1 ;;
esac
"""
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")


def run(*command, **environment):
    cleared = {"RANKONE_CUDA": "", "TORCH_CUDA_ARCH_LIST": "8.0"}
    result = subprocess.run(
        command, env=os.environ | cleared | environment, capture_output=True, text=True
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


@functools.cache
def cmake():
    """The system's if it will do: Debian 12 has 3.25.1, which does not know C++20 for CUDA."""
    system = shutil.which("cmake", path=os.defpath)
    if system and Version(run(system, "--version")[1].split()[2]) >= Version("3.25"):
        return system
    return find_program("cmake")


def mock_nvcc(folder, release="12.4"):
    return write(folder / "nvcc", MOCK_NVCC.format(release=release), 0o755)


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "CMakeLists.txt", PROJECT)
    write(tmp_path / "main.cpp", MAIN)
    write(tmp_path / "empty.cpp", "")
    write(tmp_path / "torch/lib/libc10_cuda.so", "/* an empty linker script */\n")
    write(tmp_path / "src/kernels/backend.h", "struct Backend;\n")
    write(tmp_path / "src/kernels/cuda/backend.cu", KERNELS)
    shutil.copy(ROOT / "src/kernels/cuda/absent.cpp", tmp_path / "src/kernels/cuda")
    return tmp_path


def build(project, *options, **environment):
    """The build's output, and the program's if there is one."""
    folder = project / "build"
    status, output = run(cmake(), "-S", project, "-B", folder, *options, **environment)
    if status == 0:
        status, more = run(cmake(), "--build", folder, **environment)
        output += more
    return output, run(folder / "program")[1] if status == 0 else None


@pytest.mark.parametrize(
    ("wanted", "gpus", "expected"),
    [
        ("", "", "75-real;80-real;90-real;90-virtual|"),
        ("8.0 9.0a+PTX", "", "80-real;90a-real;90a-virtual|"),
        ("Ampere;Hopper", "", "80-real;86-real;86-virtual;90-real;90-virtual|"),
        ("native", "8.9\n8.9", "89-real;89-virtual|"),
        ("native", "", "75-real;80-real;90-real;90-virtual|"),
        ("5.2 6.1 7.0 12.0+PTX", "", "70-real|"),
        ("Pascal", "", "|each architecture in '6.0;6.1+PTX' is older than 7.0 or unknown"),
        ("8.0;sm_90", "", "|TORCH_CUDA_ARCH_LIST has 'sm_90'"),
    ],
)
def test_architecture_lists(tmp_path, wanted, gpus, expected):
    write(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{gpus}'\n", 0o755)
    script = f"""
        cmake_minimum_required(VERSION 3.25)
        include("{ROOT}/cmake/CudaArchitectures.cmake")
        rankone_cuda_architectures("{mock_nvcc(tmp_path)}" "{wanted}" result problem)
        message("<${{result}}|${{problem}}")
    """
    status, output = run(cmake(), "-P", write(tmp_path / "s.cmake", script), PATH=str(tmp_path))
    assert status == 0, output
    found = output.partition("<")[2]
    assert found == expected if expected.endswith("|") else found.startswith(expected)


@pytest.mark.parametrize(
    ("release", "architectures", "reason"),
    [
        ("11.8", "8.0", "nvcc is version '11.8', and 12.1 or newer is needed"),
        ("12.4", "6.1", "each architecture in '6.1' is older than 7.0"),
        ("12.4", "8.0", "nvcc failed a trial compile: error -- unsupported GNU version"),
    ],
)
def test_auto_falls_back_and_says_why_where_on_fails(project, release, architectures, reason):
    nvcc = f"-DCMAKE_CUDA_COMPILER={mock_nvcc(project, release)}"
    output, program = build(project, nvcc, TORCH_CUDA_ARCH_LIST=architectures)
    assert f"no CUDA kernels, because {reason}" in output
    assert program.startswith(f"|{reason}")
    output, program = build(project, nvcc, TORCH_CUDA_ARCH_LIST=architectures, RANKONE_CUDA="on")
    assert f"RANKONE_CUDA is on, but {reason}" in output
    assert program is None


def test_the_kernels_own_library_fails_with_the_bare_reason(project):
    nvcc = f"-DCMAKE_CUDA_COMPILER={mock_nvcc(project, '11.8')}"
    output, program = build(project, nvcc, "-DRANKONE_CUDA_MODULE=ON", RANKONE_CUDA="OFF")
    assert "(message): nvcc is version '11.8', and 12.1 or newer is needed." in output
    assert program is None


@needs_nvcc
def test_kernels_that_fail_to_compile_are_left_out_unless_they_are_required(project):
    output, program = build(project)
    assert program, output
    assert program.endswith("|")
    write(project / "src/kernels/cuda/backend.cu", "#error planted\n")
    output, program = build(project)
    assert "no CUDA kernels, because they failed to compile" in output
    assert program.startswith("|they failed to compile with nvcc")
    output, program = build(project, RANKONE_CUDA="ON")
    assert "planted" in output
    assert program is None
