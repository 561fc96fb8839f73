"""Installs the last commit as users do, outside the checkout, and upgrades torch under it.

Each form of the package (a git URL, a wheel, an sdist) goes into two fresh environments: one with
the system's CMake and CUDA toolkit hidden, and one with them in reach. They all see one torch, so
it is downloaded and upgraded once. The forms must install the same bytes, so they share a binary,
and one `rankone check` speaks for all three. This script needs ccache, but no Python package.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLD, NEW = "2.11.0", "2.14.1"
DESCRIBE = """
import time, torch._dynamo  # as any of torch's optimizers does
started = time.process_time()
import rankone
print(f"{time.process_time() - started:.2f}", bool(torch.version.cuda))
weight = torch.nn.Parameter(torch.zeros(3))
weight.grad = torch.ones(3)
rankone.Lion([weight], lr=0.5).step()
assert weight.tolist() == [-0.5] * 3
info = rankone.build_info()
print(torch.__version__.partition("+")[0], info["torch"], bool(info["cuda"]))
"""


class Environment:
    def __init__(self, folder, **variables):
        venv.create(folder, symlinks=True, with_pip=True)
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self.variables = os.environ | variables

    def run(self, program, *arguments):
        command = [self.folder / "bin" / program, *arguments]
        result = subprocess.run(command, env=self.variables, stdout=subprocess.PIPE, text=True)
        if result.returncode != 0:
            sys.exit(f"{result.stdout}\n{command} failed with status {result.returncode}.")
        return result.stdout

    def install(self, requirement):
        print(f"{self.folder}: pip install {requirement}", flush=True)
        self.run("pip", "install", "--quiet", "--no-compile", requirement)

    def package_files(self):
        paths = (path for path in (self.site / "rankone").rglob("*") if path.is_file())
        return {path.relative_to(self.site): path.read_bytes() for path in paths}


def make_packages(work):
    subprocess.run(["git", "clone", "--quiet", ROOT, work / "clone"], check=True)
    tools = Environment(work / "tools")
    tools.install("build")
    tools.run("python", "-m", "build", "--outdir", work / "dist", work / "clone")
    return {
        "git": f"git+{(work / 'clone').as_uri()}",
        "wheel": next((work / "dist").glob("*-py3-none-any.whl")),
        "sdist": next((work / "dist").glob("*.tar.gz")),
    }


def hiding_variables(work):
    """They hide CMake, Ninja and nvcc, the last also from CMake's look into /usr/local/cuda."""
    visible = work / "bin"
    visible.mkdir()
    folders = reversed(os.get_exec_path())
    programs = {path.name: path for folder in folders for path in Path(folder).glob("*")}
    for name in programs.keys() - {"cmake", "ninja", "nvcc"}:
        (visible / name).symlink_to(programs[name])
    toolchain = work / "no_toolkit.cmake"
    toolchain.write_text(
        "set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)\n"
        "set(CMAKE_IGNORE_PATH /usr/local/cuda /usr/local/cuda/bin)\n"
    )
    return {
        "PATH": str(visible),
        "CUDA_HOME": "",
        "CUDA_PATH": "",
        "LIBRARY_PATH": "",
        "CMAKE_TOOLCHAIN_FILE": str(toolchain),
    }


def sharing_variables(folder):
    """The three forms in `folder` share a binary, and all folders share what compiles alike."""
    return {
        "RANKONE_CACHE": str(folder / "cache"),
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_DIR": str(folder.parent / "ccache"),
        "CCACHE_BASEDIR": str(folder),
        "CXXFLAGS": f"-fmacro-prefix-map={folder}=.",
    }


def cpu_seconds():
    return os.times().children_user + os.times().children_system


def check(users, torch):
    started = cpu_seconds()
    users[0].run("rankone", "check", "--device", "cpu")
    print(f"The build and the check took {cpu_seconds() - started:.0f} s of CPU time.", flush=True)
    for user in users:
        seconds, has_cuda, *found = user.run("python", "-c", DESCRIBE).split()
        has_nvcc = shutil.which("nvcc", path=user.variables["PATH"]) is not None
        expected = [torch, torch, str(has_nvcc and has_cuda == "True")]
        if found != expected:
            sys.exit(f"torch, the binary's torch and its CUDA kernels are {found}, not {expected}.")
        print(f"{user.folder} works with torch {torch}, and imports in {seconds} s.", flush=True)


def install_each_form(packages, folder, torch_site, variables):
    users = []
    for form, package in packages.items():
        user = Environment(folder / form, **variables, **sharing_variables(folder))
        (user.site / "torch.pth").write_text(f"{torch_site}\n")
        user.install(package)
        users.append(user)
        if (user.site / "torch").exists():
            sys.exit(f"Installing {package} brought another torch.")
        if user.package_files() != users[0].package_files():
            sys.exit(f"{user.folder} and {users[0].folder} got different files.")
    return users


def main(work):
    os.chdir(work)
    os.environ["OMP_WAIT_POLICY"] = "passive"  # a spinning thread would count as CPU time
    for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "RANKONE_CUDA"):
        os.environ.pop(name, None)
    packages = make_packages(work)
    shared = Environment(work / "shared")
    shared.install(f"torch=={OLD}")
    hidden = install_each_form(packages, work / "hidden", shared.site, hiding_variables(work))
    in_reach = install_each_form(packages, work / "in-reach", shared.site, {})
    check(hidden, OLD)
    check(in_reach, OLD)
    shared.install(f"torch=={NEW}")
    check(hidden, NEW)
    check(in_reach, NEW)
    binaries = list(work.glob("*/cache/*/_C.*.so"))
    if len(binaries) != 4:
        sys.exit(f"Expected one binary for each torch in each cache, but found {binaries}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rankone-install-") as name:
        main(Path(name).resolve())
