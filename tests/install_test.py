"""Installs the last commit as users do, outside the checkout and in fresh environments.

    make install-test

`make wheel`'s wheel goes beside each torch, with no compiler in reach. A git URL and an sdist go
beside the last torch, and compile. Each must pass `rankone check`.

uv fetches each torch once, and the environments see it through a .pth file. pip installs rankone.
The compilers run through the user's ccache, so a second run compiles only what has changed.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STARTED = time.monotonic()
STEP = """
import rankone, torch
weight = torch.nn.Parameter(torch.zeros(3))
weight.grad = torch.ones(3)
rankone.Lion([weight], lr=0.5).step()
assert weight.tolist() == [-0.5] * 3
info = rankone.build_info()
print(torch.__version__.partition("+")[0], info["torch"], info["cuda"])
"""
# What a step with fused=True asks, which needs no GPU.
ASK_FOR_KERNELS = """
import rankone, torch
assert rankone._C.has_kernels(torch.device("cuda")) == torch.cuda.is_available()
"""
CUDA_TOOLKIT = "import rankone; print(rankone.build_info()['cuda'])"


def say(message):
    print(f"[{time.monotonic() - STARTED:4.0f} s] {message}", flush=True)


def require(condition, complaint):
    if not condition:
        sys.exit(complaint)


def run(*command, **variables):
    result = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    require(not result.returncode, f"{result.stdout}\n{command} failed: {result.returncode}")
    return result.stdout.strip()


def tool(*command):
    return run(sys.executable, "-m", *command)


class Environment:
    def __init__(self, folder, cache=None):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self.cache = cache or folder / "cache"
        self.path = os.environ["PATH"]

    def run(self, program, *arguments):
        program = self.folder / "bin" / program
        return run(program, *arguments, PATH=self.path, RANKONE_CACHE=str(self.cache))

    def pip(self, *arguments):
        tool("pip", "--python", self.python, "--quiet", *arguments)

    def install(self, package, torch):
        (self.site / "torch.pth").write_text(f"{torch.site}\n")
        self.pip("install", "--no-compile", package)
        require(not (self.site / "torch").exists(), f"Installing {package} brought another torch.")

    def check(self, version):
        found = self.run("python", "-c", STEP).split()
        expected = [version, version, "None"]
        require(found == expected, f"torch, the binary's and its CUDA are {found}, not {expected}.")
        self.run("rankone", "check", "--device", "cpu")
        say(f"{self.folder.name} passes `rankone check` beside torch {version}.")

    def check_cuda_kernels(self, *command):
        self.path = os.environ["PATH"]
        if not shutil.which("nvcc"):
            return say("There is no nvcc, so the CUDA kernels are not tried.")
        self.run(*command)
        toolkit = self.run("python", "-c", CUDA_TOOLKIT)
        require(toolkit != "None", f"{command} left no CUDA kernels.")
        say(f"{self.folder.name} compiles and loads the kernels with CUDA {toolkit}.")


def fetch_torch(work, version):
    torch = Environment(work / f"torch-{version}")
    tool("uv", "pip", "install", "--quiet", "--python", torch.python, f"torch=={version}")
    say(f"torch {version} is installed.")
    return torch


def make_wheel(clone, torches):
    for version, torch in torches.items():
        (clone / "build").mkdir(exist_ok=True)
        (clone / "build" / f"torch-{version}").symlink_to(torch.site)
    tools = (f"PACKAGING={sys.prefix}", f"--old-file={sys.prefix}/.tools")
    run("make", "-C", clone, "wheel", f"TORCHES={' '.join(torches)}", *tools)
    (wheel,) = (clone / "dist").glob("*manylinux*.whl")
    say(f"{wheel.name} has {wheel.stat().st_size / 1e6:.1f} MB.")
    return wheel


def try_wheel(work, wheel, version, torch):
    user = Environment(work / f"wheel-{version}")
    user.install(wheel, torch)
    user.pip("uninstall", "--yes", "cmake", "ninja")
    user.path = str(user.folder / "bin")
    user.check(version)
    require(not user.cache.exists(), f"{user.folder.name} tried to compile.")
    return user


def try_extras(wheel, torch):
    wanted = f"{wheel}[recipes,bench]"
    command = [sys.executable, "-m", "uv", "pip", "install", "--dry-run", "--python", torch.python]
    plan = subprocess.run([*command, wanted], stderr=subprocess.PIPE, text=True).stderr
    require("+ transformers==" in plan, f"{wanted} cannot be installed:\n{plan}")
    require(" torch==" not in plan and " torchvision==" not in plan, f"torch would move:\n{plan}")
    say("The extras leave torch in place.")


def try_sources(work, clone, version, torch):
    """Both forms install the same sources, so they share one binary."""
    tool("build", "--sdist", "--no-isolation", "--outdir", work / "sdist", clone)
    (sdist,) = (work / "sdist").glob("*.tar.gz")
    cache = work / "cache"
    for form, package in {"git": f"git+{clone.as_uri()}", "sdist": sdist}.items():
        user = Environment(work / f"from-{form}", cache)
        user.install(package, torch)
        user.check(version)
    built = [path.name for path in cache.glob("*/*.so")]
    require(len(built) == 1, f"Expected one binary in the cache, but found {built}.")
    user.check_cuda_kernels("python", "-c", ASK_FOR_KERNELS)


def main(work, versions):
    require(shutil.which("ccache"), "This needs ccache, such as from `apt install ccache`.")
    os.chdir(work)
    for name in ("CXX", "MAKEFLAGS", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH"):
        os.environ.pop(name, None)
    os.environ |= {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        # ccache must not see this run's folder.
        "TMPDIR": str(work),
        "CCACHE_BASEDIR": str(work),
        "CXXFLAGS": f"-fmacro-prefix-map={work}=.",
        "CUDAFLAGS": f"-Xcompiler=-fmacro-prefix-map={work}=.",
        "OMP_WAIT_POLICY": "passive",
        "TORCH_CUDA_ARCH_LIST": "8.0+PTX",
    }
    clone = work / "clone"
    run("git", "clone", "--quiet", ROOT, clone)
    say(f"The commit is {run('git', '-C', clone, 'rev-parse', '--short', 'HEAD')}.")
    torches = {version: fetch_torch(work, version) for version in versions}
    with ThreadPoolExecutor() as pool:
        sources = pool.submit(try_sources, work, clone, versions[-1], torches[versions[-1]])
        wheel = make_wheel(clone, torches)
        users = [try_wheel(work, wheel, version, torch) for version, torch in torches.items()]
        users[0].check_cuda_kernels("rankone", "build", "--cuda")
        try_extras(wheel, torches[versions[0]])
        sources.result()
    times = os.times()
    say(f"All passed, in {times.children_user + times.children_system:.0f} s of CPU time.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rankone-install-") as name:
        main(Path(name).resolve(), sys.argv[1:])
