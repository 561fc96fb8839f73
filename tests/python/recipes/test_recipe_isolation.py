"""A comparison's runs share nothing, so equal optimizers give equal runs on any task."""

import concurrent.futures
import runpy
import subprocess
import sys
import threading
import types

import pytest
import torch

import rankone.recipes
from rankone.recipes.comparison import processes
from recipe_support import metrics, terminate_the_group, untimed

EQUALS = {"optimizers": ["muon", "muon:momentum=0.95"], "quick": True}
TINY = {"steps": 9, "evaluations": 2, "device": "cpu", "threads": 1}
TASK = """\
import functools, os, random
import torch
from torch import nn

X = torch.randint(20, (48,))
Y = X % 2
BATCHES = list(zip(X.split(12), Y.split(12)))
with open(__file__ + ".loads", "a") as log:
    log.write("x")

def head(): return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
def model(): return nn.Sequential(nn.Embedding(20, 8), head())
def train_data(): return BATCHES
def val_data(): return [(X, Y)]
def loss(model, batch): return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""
LEAKS = {
    "pretrained vectors": """
VECTORS = torch.randn(20, 8)
def model(): return nn.Sequential(nn.Embedding.from_pretrained(VECTORS, freeze=False), head())
""",
    "a list shuffled in place": """
def train_data():
    random.shuffle(BATCHES)
    return BATCHES
""",
    "a frozen backbone's statistics": """
BACKBONE = nn.Sequential(nn.Embedding(20, 8), nn.BatchNorm1d(8)).requires_grad_(False)
def model(): return nn.Sequential(BACKBONE, head())
""",
    "validation that draws": """
def train_data(): yield from random.sample(BATCHES, 4)
def val_data(): return [(torch.randint(20, (48,)), Y)]
""",
    "a weight in shared memory": """
VECTORS = torch.randn(20, 8).share_memory_()
def model(): return nn.Sequential(nn.Embedding.from_pretrained(VECTORS, freeze=False), head())
""",
    "a weight in a mapped file": """
import numpy
torch.randn(20, 8).numpy().tofile(__file__ + ".bin")
VECTORS = torch.from_numpy(numpy.memmap(__file__ + ".bin", "f", shape=(20, 8)))
def model(): return nn.Sequential(nn.Embedding.from_pretrained(VECTORS, freeze=False), head())
""",
    "a file that is edited meanwhile": """
def val_data():
    with open(__file__, "a") as file:
        file.write("unused = 1\\n")
    return [(X, Y)]
""",
    "a cached model": "model = functools.cache(model)",
    "a place in an open file": """
FILE = open(__file__, "rb", buffering=0)
def train_data():
    while True: yield torch.tensor(list(FILE.read(12))) % 20, Y[:12]
""",
}


@pytest.fixture
def write(tmp_path):
    def written(added=""):
        (tmp_path / "leaky.py").write_text(TASK + added)
        return tmp_path / "leaky.py"

    return written


def runs(task, out, **options):
    rankone.recipes.compare(task, out=out, **EQUALS | TINY | options)
    return [untimed(metrics(run)) for run in sorted(out.glob("runs/*/*"))]


def as_object(file):
    torch.manual_seed(0)
    names = runpy.run_path(str(file))
    return types.SimpleNamespace(
        **{n: names[n] for n in ("model", "train_data", "val_data", "loss")}
    )


@pytest.fixture
def forks(monkeypatch):
    """Whatever other tests have imported."""
    if sys.platform != "linux":
        pytest.skip("only Linux forks")
    monkeypatch.setattr(processes, "_UNFORKABLE", set())
    children = processes.multiprocessing.active_children
    earlier = set(children())
    monkeypatch.setattr(
        processes.multiprocessing, "active_children", lambda: [*set(children()) - earlier]
    )


@pytest.mark.parametrize("leak", LEAKS)
def test_equal_optimizers_give_equal_runs(leak, write, tmp_path, forks):
    file = write(LEAKS[leak])
    task = as_object(file)
    found = runs(file, tmp_path / "file") + runs(file, tmp_path / "jobs", jobs=2)
    found += runs(task, tmp_path / "object") + runs(task, tmp_path / "again", jobs=2)
    assert found == [found[0]] * 8
    assert found[0][-1]["val_loss"] != found[0][0]["val_loss"]


def test_what_a_run_writes_to_a_file_of_the_tops_is_kept(write, tmp_path, forks):
    added = """
import numpy
MAPPED, LOG = numpy.memmap(__file__ + ".bin", mode="w+", shape=1), open(__file__ + ".log", "w")
LOG.write("top ")
def model():
    MAPPED[0] += 1
    LOG.write("run ")
    return nn.Sequential(nn.Embedding(20, 8), head())
"""
    runs(write(added), tmp_path / "out")
    (count,) = (tmp_path / "leaky.py.bin").read_bytes()
    assert count > 2
    assert (tmp_path / "leaky.py.log").read_text() == "top " + "run " * count


@pytest.mark.parametrize("pool", ["concurrent.futures.ProcessPoolExecutor", "multiprocessing.Pool"])
def test_a_pool_that_a_run_leaves_open_keeps_nobody_waiting(pool, write, tmp_path, forks):
    added = f"""
import concurrent.futures, multiprocessing
POOLS = []
def train_data():
    POOLS.append({pool}(1))
    return BATCHES[: max(POOLS[-1].map(abs, [4]))]
"""
    assert len(runs(write(added), tmp_path / "out", optimizers=["muon"])[0]) == 10


def test_loaded_weights_that_share_memory_stay_tied(write, tmp_path, forks):
    added = """
VECTORS = torch.randn(20, 8)
torch.save({"0.weight": VECTORS, "2.weight": VECTORS[4:6]}, __file__ + ".pt")
def model():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 2))
    model.load_state_dict(torch.load(__file__ + ".pt"), assign=True, strict=False)
    return model
def metrics(model, batch): return {"gap": (model[0].weight[4:6] - model[2].weight).abs().max()}
"""
    assert runs(write(added), tmp_path / "out", optimizers=["muon"])[0][-1]["val_gap"] == 0


def test_a_change_to_a_file_that_only_a_function_imports_is_refused(write, tmp_path, forks):
    (tmp_path / "late_sizes.py").write_text("COUNT = 4")
    added = """
def train_data():
    import late_sizes
    with open(late_sizes.__file__, "w") as file:
        file.write("COUNT = 3")
    return BATCHES[: late_sizes.COUNT]
"""
    with pytest.raises(rankone.recipes.RecipeError, match="its code has changed"):
        runs(write(added), tmp_path / "out")


def test_the_top_of_a_file_runs_once(write, tmp_path, forks):
    runs(write(), tmp_path / "out", jobs=2)
    assert (tmp_path / "leaky.py.loads").read_text() == "x"


def test_a_fork_has_threads_after_the_top_has_used_them(write, tmp_path, forks):
    added = """
torch.ones(2**20).exp()
def metrics(*_): return {"sum": torch.ones(2**20).sum(), "threads": torch.get_num_threads()}
"""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        last = runs(write(added), tmp_path / "out", threads=2, optimizers=["muon"])[0][-1]
    finally:
        torch.set_num_threads(before)
    assert (last["val_sum"], last["val_threads"]) == (2**20, 2)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["object", "module", "instance", "file"])
def test_new_interpreters_give_the_same_runs(kind, write, tmp_path, monkeypatch):
    """As on a GPU that this process has already used."""
    methods = """
import collections
Batch = collections.namedtuple("Batch", "x y")
def val_data():
    return torch.utils.data.DataLoader([*map(Batch, X, Y)], 48, num_workers=1, timeout=60)
class Task:
    model, train_data, val_data, loss = map(staticmethod, (model, train_data, val_data, loss))
"""
    file = write(LEAKS["pretrained vectors"] + methods)
    expected = runs(file, tmp_path / "expected", optimizers=["muon"])
    monkeypatch.setattr(processes, "_a_fork_can_use", lambda device: False)
    task = as_object(file) if kind == "object" else file
    if kind in ("module", "instance"):
        task = sys.modules[file.stem] if kind == "module" else sys.modules[file.stem].Task()
        file.write_text("raise SystemExit('must not be imported again')")
    assert runs(task, tmp_path / "out", optimizers=["muon"]) == expected


def test_a_thread_that_the_top_starts_serves_the_run(write, tmp_path):
    added = """
import concurrent.futures
POOL = concurrent.futures.ThreadPoolExecutor(1)
POOL.submit(int).result()
def train_data(): return POOL.submit(list, BATCHES).result(timeout=20)
"""
    assert len(runs(write(added), tmp_path / "out", optimizers=["muon"])[0]) == 10


def test_an_sqlite_connection_that_the_top_opens_serves_the_run(write, tmp_path):
    added = """
import sqlite3
DATABASE = sqlite3.connect(":memory:")
def train_data(): return BATCHES[: DATABASE.execute("select 4").fetchone()[0]]
"""
    assert len(runs(write(added), tmp_path / "out", optimizers=["muon"])[0]) == 10


def test_a_program_whose_output_the_top_reads_rules_out_forks():
    earlier = processes.forks.left_behind()
    with subprocess.Popen(["true"], stdout=subprocess.PIPE) as program:
        assert processes.forks.left_behind() - earlier == {program.stdout}


def test_an_object_with_a_thread_pool_is_refused_and_does_not_hang(write, tmp_path, forks):
    task = as_object(write())
    batches = task.train_data()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        task.train_data = lambda: pool.submit(list, batches).result(timeout=20)
        with pytest.raises(rankone.recipes.RecipeError, match="give a task file"):
            runs(task, tmp_path / "out")


def test_a_new_interpreter_has_the_callers_dtype_and_precision(write, tmp_path, monkeypatch):
    added = """
def metrics(*_):
    is_narrow = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"bytes": torch.ones(1).element_size(), "tf32": float(is_narrow)}
"""
    monkeypatch.setattr(processes, "_a_fork_can_use", lambda device: False)
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    torch.set_default_dtype(torch.float64)
    try:
        last = runs(write(added), tmp_path / "out", optimizers=["muon"])[0][-1]
    finally:
        torch.set_default_dtype(torch.float32)
        matmul.fp32_precision = precision
    assert (last["val_bytes"], last["val_tf32"]) == (8, 1)


def test_an_object_that_cannot_be_sent_is_refused(write, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_a_fork_can_use", lambda device: False)
    task = as_object(write())
    task.lock = threading.Lock()
    with pytest.raises(rankone.recipes.RecipeError, match="can be pickled"):
        runs(task, tmp_path / "out")


def test_a_process_that_dies_is_reported(write, tmp_path):
    with pytest.raises(rankone.recipes.RecipeError, match="process died"):
        runs(write("def loss(model, batch): os._exit(9)"), tmp_path / "out")


def test_sigterm_that_ends_the_users_workers_saves_the_checkpoint(write, tmp_path):
    file = write(
        "def train_data(): return torch.utils.data.DataLoader(BATCHES, None, num_workers=1)"
    )
    command = ["compare", str(file), "--quick", "--optimizers", "lion", "--steps", "1000000"]
    command += ["--device", "cpu", "--out", str(tmp_path / "out")]
    terminate_the_group(command, lambda: tmp_path.rglob("metrics.jsonl"), count=1)
