"""The builder, as a user meets it."""

import os
import shutil
import signal
from contextlib import ExitStack

import pytest
from stand_in import BUILD, IMPORT, NO_TOOLS, TORCH_FILES, wait_until, write

from rankone._builder.fit import BINARY
from rankone._builder.jobs import job_count
from rankone._builder.toolchain import BuildError


def test_the_first_import_builds_and_says_so_and_later_ones_are_silent(installed):
    first = installed.run(*IMPORT)
    assert first.stdout.startswith(str(installed.cache))
    for words in ("compiling for torch 2.11.0 with 1 job", "all done after", "is a stand-in"):
        assert words in first.stderr
    later = installed.run(*IMPORT, **NO_TOOLS)
    assert (later.stdout, later.stderr, installed.builds()) == (first.stdout, "", 1)
    assert not list(installed.cache.glob("*/.build/work-*"))


@pytest.mark.parametrize(
    "torch",
    [
        {"version": "2.11.1"},
        {"cuda": None},
        {"cuda": "12.8"},
        {"cuda": None, "hip": "7.0"},
        {"commit": "def"},
    ],
    ids=str,
)
def test_a_binary_from_pip_is_used_for_as_long_as_it_fits(installed, torch):
    own = installed.move_binary_into_package()
    installed.install_torch(**torch)
    assert installed.imported_binary().is_relative_to(installed.cache)
    installed.install_torch()
    assert (installed.imported_binary(), installed.builds()) == (own, 2)


def test_progress_is_reported_while_a_file_compiles(installed):
    hold = write(installed.root / "hold", "")
    log = installed.root / "errors.txt"
    program = "import rankone._builder.compiling as c; c._SECONDS_BETWEEN_REPORTS = 0.01; "
    with log.open("w") as file, installed.start("-c", program + IMPORT[1], errors=file):
        try:
            wait_until(lambda: installed.builds() and log.read_text().count("0% done after") > 2)
        finally:
            hold.unlink()
    assert log.read_text().startswith("rankone: compiling for torch 2.11.0")


def test_a_wheel_serves_each_torch_that_it_lists_and_compiles_for_another(installed):
    torches = [{"version": "2.11.0", "commit": "abc"}, {"version": "2.16.0", "commit": "def"}]
    binaries = []
    for torch in torches:
        installed.install_torch(**torch)
        binaries.append(installed.move_binary_into_wheel())
    for torch, binary in zip(torches, binaries, strict=True):
        installed.install_torch(**torch)
        assert installed.imported_binary(**NO_TOOLS) == binary
        assert str(binary) in installed.run(*BUILD, **NO_TOOLS).stdout
    assert not installed.cache.exists()
    installed.install_torch(version="2.17.0", commit="ghi")
    assert installed.imported_binary().is_relative_to(installed.cache)


@pytest.mark.parametrize(
    ("torch", "shares"),
    [
        ({"version": "2.11.0+cpu", "cuda": None}, True),
        ({"version": "2.11.0+cu128", "cuda": "12.8"}, True),
        ({"cuda": None, "hip": "7.0"}, False),
        ({"cuda": None, "commit": "def"}, False),
        *(({"cuda": None, "files": {name: "other"}}, False) for name in list(TORCH_FILES)[1:]),
    ],
    ids=str,
)
def test_a_wheels_binary_serves_the_cpu_and_cuda_builds_that_agree(installed, torch, shares):
    own = installed.move_binary_into_wheel()
    installed.install_torch(**torch)
    assert (installed.imported_binary() == own) == shares


def test_a_wheel_serves_a_torch_whose_headers_were_deleted(installed):
    own = installed.move_binary_into_wheel()
    shutil.rmtree(installed.site / "torch" / "include")
    assert installed.imported_binary(**NO_TOOLS) == own


@pytest.mark.parametrize("command", [IMPORT, BUILD], ids=["import", "build"])
def test_a_wheels_binary_that_does_not_load_gives_way_to_a_new_one(installed, command):
    installed.move_binary_into_wheel().write_bytes(bytes(5000))
    installed.run(*command)
    assert installed.imported_binary(**NO_TOOLS).read_bytes().startswith(b"\x7fELF")


def test_other_sources_get_another_binary_and_the_first_is_kept(installed):
    first = installed.imported_binary()
    write(installed.sources / "src" / "step.cpp", "// newer")
    assert installed.imported_binary() != first
    write(installed.sources / "src" / "step.cpp", "")
    assert (installed.imported_binary(), installed.builds()) == (first, 2)


def test_the_default_cache_is_the_users(installed, tmp_path):
    home = {"RANKONE_CACHE": "", "HOME": str(tmp_path / "home")}
    assert installed.imported_binary(**home, XDG_CACHE_HOME="").is_relative_to(
        tmp_path / "home/.cache/rankone"
    )
    assert installed.imported_binary(**home, XDG_CACHE_HOME=str(tmp_path)).is_relative_to(
        tmp_path / "rankone"
    )


@pytest.mark.parametrize("fails", [False, True])
def test_eight_ranks_make_one_build_and_share_its_outcome(installed, fails):
    hold = write(installed.root / "hold", "")
    if fails:
        write(installed.root / "fail", "step.cpp:1: error: planted\n")
    logs = [installed.root / f"rank{rank}.txt" for rank in range(8)]
    with ExitStack() as stack:
        files = [stack.enter_context(log.open("w")) for log in logs]
        ranks = [stack.enter_context(installed.start(*IMPORT, errors=file)) for file in files]
        stack.callback(hold.unlink, missing_ok=True)
        wait_until(lambda: sum("waiting for another" in log.read_text() for log in logs) == 7)
        hold.unlink()
        outputs = {rank.communicate(timeout=120)[0] for rank in ranks}
    assert [rank.returncode for rank in ranks] == [int(fails)] * 8
    assert (len(outputs), installed.builds()) == (1, 1)
    if fails:
        assert all("error: planted" in log.read_text() for log in logs)
        (installed.root / "fail").unlink()
    assert installed.imported_binary().exists()


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["python alone", "its group"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_a_killed_build_leaves_nothing_in_the_way(installed, kill, how):
    hold = write(installed.root / "hold", "")
    try:
        with installed.start(*IMPORT) as first:
            wait_until(lambda: list(installed.cache.glob(f"*/.build/work-*/{BINARY}")))
            kill(first.pid, how)
        assert not list(installed.cache.glob("*/_C.*"))
        with installed.start(*IMPORT) as second:
            wait_until(lambda: installed.builds() == 2 or second.poll() is not None)
            hold.unlink()
            errors = second.communicate(timeout=120)[1]
    finally:
        hold.unlink(missing_ok=True)
    assert second.returncode == 0, errors
    assert "waiting" not in errors
    assert not list(installed.cache.glob("*/.build/work-*"))


@pytest.mark.parametrize("command", [IMPORT, BUILD], ids=["import", "build"])
@pytest.mark.parametrize("damage", ["cut short", "overwritten", "note"])
def test_a_damaged_binary_is_built_again(installed, command, damage):
    binary = installed.imported_binary()
    whole = binary.read_bytes()
    if damage == "note":
        binary.with_name("_C.json").write_bytes(b"[\xff")
    else:
        binary.write_bytes(whole[:5000] if damage == "cut short" else bytes(len(whole)))
    installed.run(*command)
    assert (binary.read_bytes(), installed.builds()) == (whole, 2)


def test_the_command_builds_once_unless_it_is_forced(installed):
    report = installed.run(*BUILD).stdout
    assert str(installed.imported_binary()) in report
    call = "from rankone.cli import main; main(['build'])"
    assert installed.run("-c", call).stdout == report
    assert installed.builds() == 1
    installed.run(*BUILD, "--force")
    assert installed.builds() == 2


@pytest.mark.parametrize("place", ["package", "wheel"])
def test_a_forced_build_replaces_the_binary_that_an_import_would_use(installed, place):
    own = getattr(installed, f"move_binary_into_{place}")()
    assert str(own) in installed.run(*BUILD, "--force").stdout
    assert (installed.imported_binary(), installed.builds()) == (own, 2)


def test_a_failed_forced_build_keeps_the_old_binary(installed):
    binary = installed.imported_binary()
    write(installed.root / "fail", "")
    installed.run(*BUILD, "--force", status=2)
    assert (installed.imported_binary(), installed.builds()) == (binary, 2)


def test_a_checkout_builds_only_when_it_is_told_to(installed):
    checkout = installed
    checkout.turn_into_checkout()
    assert "has not been built. Run `make build`" in checkout.run(*IMPORT, status=1).stderr
    checkout.run(*BUILD)
    write(checkout.root / "src" / "step.cpp", "// edited")
    assert checkout.imported_binary().parent == checkout.package
    checkout.install_torch(cuda=None)
    refusal = checkout.run(*IMPORT, status=1).stderr
    assert "built for variant CUDA 13.0, but this is variant CPU" in refusal
    assert (checkout.builds(), checkout.cache.exists()) == (1, False)


@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"CXX": "", "PATH": ""}, "needs a C++ compiler, and found none. Install GCC 11"),
        ({"CXX": "/no/g++"}, "cannot run the C++ compiler '/no/g++'. Install GCC 11"),
        ({"CXX": "sh old.sh"}, "'sh old.sh' lacks (g++: error: no -std=c++20). Install GCC 11"),
        ({"RANKONE_CACHE": "old.sh/cache"}, "Set RANKONE_CACHE to a folder that you can write"),
        ({"MAX_JOBS": "many"}, "MAX_JOBS must be a positive whole number, but is 'many'"),
    ],
    ids=["no compiler", "wrong CXX", "old compiler", "unwritable cache", "MAX_JOBS"],
)
def test_an_obstacle_gets_one_line_with_the_remedy(installed, environment, words):
    write(installed.root / "old.sh", "echo 'g++: error: no -std=c++20' >&2; exit 1")
    (line,) = installed.run("-m", "rankone", "check", status=2, **environment).stderr.splitlines()
    assert words in line
    traceback = installed.run(*IMPORT, status=1, **environment).stderr
    assert traceback.endswith(f"BuildError: {line}\n")
    assert traceback.count("Traceback") == 1


def test_a_file_system_without_locks_is_refused(installed):
    program = (
        "import errno, fcntl\n"
        "def flock(*_): raise OSError(errno.ENOSYS, 'not implemented')\n"
        "fcntl.flock = flock\n"
        "import rankone._binary"
    )
    errors = installed.run("-c", program, status=1).stderr
    assert "its file system has no locks. Set RANKONE_CACHE" in errors
    assert installed.builds() == 0


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("noise\nstep.cpp:3: error: planted\nmore noise", "failed: step.cpp:3: error: planted\n"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
    ],
)
def test_a_failed_build_names_its_cause_and_its_log(installed, output, words):
    write(installed.root / "fail", output + "\n")
    errors = installed.run(*BUILD, status=2).stderr
    (log,) = installed.cache.glob("*/.build/log.txt")
    assert words in errors
    assert errors.endswith(f"The log is {log}\n")
    assert output in log.read_text()


GIB = 1 << 30
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": f"{9 * GIB}\n",
    "sys/fs/cgroup/job/memory.stat": f"anon {2 * GIB}\nfile {7 * GIB}\n",
}
VERSION_1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/hidden\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{5 * GIB}\n",
}


@pytest.mark.parametrize(
    ("max_jobs", "free", "files", "jobs"),
    [
        ("", 512, {}, 16),
        ("3", 512, {}, 3),
        ("32", 512, {}, 32),
        ("32", 9, {}, 4),
        ("", 1, {}, 1),
        ("", 512, VERSION_2, 3),
        ("", 512, VERSION_1, 2),
    ],
)
def test_jobs_respect_the_limit_the_cores_and_the_memory(
    tmp_path, monkeypatch, max_jobs, free, files, jobs
):
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for name, text in (files | {"proc/meminfo": f"MemAvailable:  {free << 20} kB\n"}).items():
        write(tmp_path / name, text)
    assert job_count(tmp_path) == jobs


@pytest.mark.parametrize("max_jobs", ["0", "-1", "1.5", "²"])
def test_a_bad_job_limit_is_refused(monkeypatch, max_jobs):
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    with pytest.raises(BuildError, match="MAX_JOBS"):
        job_count()
