"""An installed rankone with the real builder, but a tiny CMake project and a pretend torch."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from rankone._builder import fit
from rankone._builder.fit import BINARY, CUDA_KERNELS

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = ROOT / "python" / "rankone"

# It copies a ready binary, and waits for as long as the file "hold" exists.
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(stand_in NONE)
set(binary {binary})
if(RANKONE_CUDA_MODULE)
  set(binary {kernels})
  if(EXISTS "$ENV{{STAND_IN}}/no nvcc")
    message(FATAL_ERROR "there is no nvcc.")
  endif()
endif()
message(STATUS "rankone: this is a stand-in")
add_custom_target(binary ALL COMMAND sh "$ENV{{STAND_IN}}/compile.sh" ${{binary}} VERBATIM)
"""
COMPILE = """
echo started >> "$STAND_IN/builds"
head -c 100 "$STAND_IN/ready.so" > "$1"
while [ -e "$STAND_IN/hold" ]; do sleep 0.02; done
if [ -e "$STAND_IN/fail" ]; then cat "$STAND_IN/fail"; exit 1; fi
cp "$STAND_IN/ready.so" "$1"
"""
# It passes for the extension and for the CUDA kernels.
MODULE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", NULL, -1, NULL};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
const char* rankone_cuda_toolkit(void) { return "12.9"; }
long rankone_cuda_backend(void) { return 42; }
"""
TORCH = """
__version__ = {version!r}
cuda, hip, git_version = {cuda!r}, {hip!r}, {commit!r}
"""
TORCH_FILES = {
    "__init__.py": "",
    "include/ATen/Config.h": "#define AT_PARALLEL_OPENMP 1",
    "include/torch/headeronly/macros/cmake_macros.h": "",
    "include/torch/headeronly/version.h": "",
    "share/cmake/Caffe2/Caffe2Targets.cmake": "USE_DISTRIBUTED",
}
# An editable install's finder would import the checkout, whatever PYTHONPATH says.
WITHOUT_CHECKOUT = """
import sys
sys.meta_path[:] = [each for each in sys.meta_path if "rankone" not in type(each).__module__]
"""
IMPORT = ("-c", "import rankone; print(rankone._C.__file__)")
BUILD = ("-m", "rankone", "build")
NO_TOOLS = {"CXX": "", "PATH": ""}


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Installation:
    def __init__(self, root, ready_binary):
        self.root = root
        self.cache = root / "the cache"
        self.site = root / "site packages"
        self.package = self.site / "rankone"
        self.sources = self.package / "_source"
        shutil.copytree(PACKAGE, self.package, ignore=shutil.ignore_patterns(".*", "_C.*"))
        shutil.copy(ready_binary, root / "ready.so")
        write(self.site / "sitecustomize.py", WITHOUT_CHECKOUT)
        write(self.sources / "CMakeLists.txt", PROJECT.format(binary=BINARY, kernels=CUDA_KERNELS))
        write(self.sources / "pyproject.toml", 'version = "9.8.7"\n')
        write(self.sources / "src" / "step.cpp", "")
        write(root / "compile.sh", COMPILE)
        self.install_torch()
        self.environment = os.environ | {
            "PYTHONPATH": str(self.site),
            "PYTHONDONTWRITEBYTECODE": "1",
            "RANKONE_CACHE": str(self.cache),
            "STAND_IN": str(root),
            "CXX": "true",
            "MAX_JOBS": "1",
        }

    def install_torch(self, version="2.11.0", cuda="13.0", hip=None, commit="abc", files=None):
        """It has no module but `version`, so whatever needs the real torch fails."""
        text = TORCH.format(version=version, cuda=cuda, hip=hip, commit=commit)
        for name, content in (TORCH_FILES | {"version.py": text} | (files or {})).items():
            write(self.site / "torch" / name, content)

    def start(self, *arguments, errors=subprocess.PIPE, **environment):
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.root,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, status=0, **environment):
        with self.start(*arguments, **environment) as process:
            output, errors = process.communicate(timeout=120)
        assert process.returncode == status, errors
        return subprocess.CompletedProcess(arguments, status, output, errors)

    def imported_binary(self, **environment):
        return Path(self.run(*IMPORT, **environment).stdout.strip())

    def builds(self):
        record = self.root / "builds"
        return len(record.read_text().splitlines()) if record.exists() else 0

    def move_binary_into_package(self):
        """As pip leaves it with --no-build-isolation."""
        built = self.imported_binary()
        for name in (built.name, "_C.json"):
            shutil.move(built.with_name(name), self.package)
        shutil.rmtree(self.cache)
        return self.package / built.name

    def move_binary_into_wheel(self):
        """As `make wheel` leaves it."""
        built, torch = self.imported_binary(), self.site / "torch"
        needed = fit.needed(torch, self.sources)
        folder = self.package / fit.BINARIES / f"torch-{needed['torch']}"
        folder.mkdir(parents=True)
        shutil.move(built, folder)
        fit.write_note(folder / fit.NOTE, needed | fit.across_variants(needed, torch))
        shutil.rmtree(self.cache)
        return folder / built.name

    def turn_into_checkout(self):
        for path in list(self.sources.iterdir()):
            shutil.move(path, self.root)
        self.sources.rmdir()
