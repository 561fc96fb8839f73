"""Task files, and `rankone.recipes.compare`."""

import collections
import dataclasses
import itertools
import json
import re
import runpy
import shutil
import textwrap
import threading
import types
from pathlib import Path

import pytest
import torch

import rankone.recipes
from rankone.cli import main
from rankone.recipes.common.presets import resolve
from rankone.recipes.tasks import load_task
from rankone.recipes.tasks.own import mapped
from recipe_support import (
    assert_same_run,
    error_line,
    metrics,
    press_ctrl_c,
    read_json,
    terminate_the_group,
    weights,
)

EXAMPLES = Path(__file__).parents[3] / "examples" / "python"
TASK = """\
import random

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

X = torch.randn(50, 4)
Y = (X[:, 0] > 0).long()


def model():
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 8), nn.Linear(8, 2))


def train_data():
    return DataLoader(TensorDataset(X[:40], Y[:40]), batch_size=20, shuffle=True)


def val_data():
    return [(X[40:47], Y[40:47]), (X[47:], Y[47:])]


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def metrics(model, batch):
    x, y = batch
    return {"accuracy": (model(x).argmax(1) == y).float().mean(), "size": len(x)}
"""
FIRST_ADDED_LINE = TASK.count("\n") + 1


@pytest.fixture
def write(tmp_path):
    """Writes the task above, followed by any replacements for its functions."""

    def written(added=""):
        (tmp_path / "my_task.py").write_text(TASK + textwrap.dedent(added))
        return tmp_path / "my_task.py"

    return written


def command(name, file, out, *arguments):
    where = ["--out", str(out)] if out else []
    optimizer = ["--optimizer", "muon"] if name == "train" else []
    flags = ["--steps", "6", "--device", "cpu", "--threads", "1", "--set", "evaluations=2"]
    return [name, str(file), *where, *optimizer, *flags, *map(str, arguments)]


def train(*arguments):
    return main(command("train", *arguments))


def compare(*arguments):
    return main(command("compare", *arguments))


def test_one_command_gives_a_report(write, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert compare(write().name, None, "--quick") == 0
    out = tmp_path / "runs" / "compare-my_task"
    results = read_json(out / "results.json")
    names = [entry["optimizer"] for entry in results["optimizers"]]
    assert {"adamw", "muonadamw"} <= {*names}
    assert "oam" not in names  # The model has no attention.
    page = (out / "report.html").read_text()
    assert all(text in page for text in ("compared on my_task", "Accuracy, %", "Val size"))


def test_validation_is_the_mean_over_samples(write, tmp_path):
    assert train(write(), tmp_path / "run") == 0
    torch.manual_seed(0)
    task = runpy.run_path(write())
    model = task["model"]().eval()
    model.load_state_dict(weights(tmp_path / "run"))
    whole, summary = (task["X"][40:], task["Y"][40:]), read_json(tmp_path / "run/summary.json")
    assert summary["val_loss"] == pytest.approx(task["loss"](model, whole).item())
    assert summary["val_accuracy"] == pytest.approx(
        task["metrics"](model, whole)["accuracy"].item()
    )
    assert summary["val_size"] == pytest.approx((7 * 7 + 3 * 3) / 10)


SOURCES = {
    "loader": "",
    "loader with a generator, kept between runs": """
        LOADER = DataLoader(TensorDataset(X, Y), 25, shuffle=True, generator=torch.Generator())
        def train_data(): return LOADER
        """,
    "endless generator": """
        def train_data():
            while True:
                rows = random.sample(range(40), 8)
                yield X[rows] + 0.1 * torch.randn(8, 4), Y[rows]
        """,
    "generators that both draw": """
        def train_data(): yield from ((X[rows], Y[rows]) for rows in torch.randperm(40).split(10))
        def val_data(): yield torch.randn(5, 4), Y[:5]
        """,
    "generator of dicts that the loss empties": """
        BATCHES = [{"x": X[n::2], "y": {"label": Y[n::2]}, "id": "text"} for n in (0, 1)]
        def train_data(): yield from BATCHES
        def val_data(): return iter(BATCHES)
        def loss(model, batch):
            return nn.functional.cross_entropy(model(batch.pop("x")), batch["y"]["label"])
        metrics = None
        """,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_resumed_run_equals_an_unbroken_one(source, write, tmp_path, monkeypatch):
    file, flags = write(SOURCES[source]), ("--set", "batches_per_step=3")
    assert train(file, tmp_path / "unbroken", *flags) == 0
    press_ctrl_c(monkeypatch, during_step=3)
    assert train(file, tmp_path / "broken", *flags) == 130
    write(SOURCES[source] + "# A comment is no change.")
    assert train(file, tmp_path / "broken", "--resume") == 0
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("training", ["yield from", "return iter"])
@pytest.mark.parametrize("validation", ["yield from", "return iter"])
def test_a_split_in_both_functions_shares_nothing(training, validation, write):
    file = write(f"""
        def part(number): return list(torch.utils.data.random_split(range(20), [16, 4])[number])
        def train_data(): {training}(part(0))
        def val_data(): {validation}(part(1))
        """)
    task = load_task(resolve("own", "small", "muon", {"task_file": str(file)}), file.parent)
    trained = set(itertools.islice(task.training(seed=1), 64))
    assert set(task.validation()) == set(range(20)) - trained


@pytest.mark.parametrize("validation", ["", "def val_data(): return [(torch.randn(5, 4), Y[:5])]"])
def test_a_generator_reshuffles_whatever_validation_draws(validation, write):
    file = write(f"def train_data(): yield from torch.randperm(20).tolist()\n{validation}")
    task = load_task(resolve("own", "small", "muon", {"task_file": str(file)}), file.parent)
    first, second = (list(itertools.islice(task.training(seed), 60)) for seed in (0, 1))
    passes = {tuple(first[start : start + 20]) for start in (0, 20, 40)}
    assert [sorted(each) for each in passes] == [list(range(20))] * 3
    assert first != second


def test_a_model_of_another_size_does_not_resume(write, tmp_path):
    task = types.SimpleNamespace(**runpy.run_path(write()), width=4)
    task.model = lambda: torch.nn.Linear(4, task.width)
    rankone.recipes.compare(task, optimizers=["adamw"], out=tmp_path, steps=2, quick=True)
    task.width = 5
    with pytest.raises(rankone.recipes.RecipeError, match="20 parameters, but this one has 25"):
        rankone.recipes.compare(task, optimizers=["adamw", "lion"], out=tmp_path, resume=True)


def test_a_changed_task_does_not_resume(write, tmp_path, monkeypatch, capsys):
    press_ctrl_c(monkeypatch, during_step=3)
    train(write(), tmp_path / "run")
    capsys.readouterr()
    status = train(write("X = 2 * X"), tmp_path / "run", "--resume")
    assert "the task's code" in error_line(status, capsys)


@pytest.mark.parametrize("command", [train, compare])
@pytest.mark.parametrize("changed", ["beside.py", "parts/__init__.py", "parts/inner.py"])
def test_a_changed_import_does_not_resume(command, changed, write, tmp_path, capsys):
    (tmp_path / "parts").mkdir()
    files = {"beside.py": "from parts import WIDTH", "parts/__init__.py": "from .inner import *"}
    for name, text in (files | {"parts/inner.py": "WIDTH = 4"}).items():
        (tmp_path / name).write_text(text)
    file = write("def model():\n    import beside\n    return nn.Linear(beside.WIDTH, 2)")
    flags = ["--quick", "--optimizers", "lion"] * (command is compare)
    assert command(file, tmp_path / "run", *flags) == 0
    if command is train:
        (tmp_path / "run/summary.json").unlink()
    with (tmp_path / changed).open("a", buffering=1) as text:
        text.write("\n# A comment is no change.\n")
        assert command(file, tmp_path / "run", "--resume") == 0
        text.write("SCALE = 2\n")
    if command is train:
        (tmp_path / "run/summary.json").unlink()
    assert "the task's code" in error_line(command(file, tmp_path / "run", "--resume"), capsys)


def test_a_run_of_0662c61_resumes_though_it_recorded_no_imports(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "fixtures" / "own-0662c61", tmp_path / "out")
    file = out / "old_task.py"
    settings = read_json(out / "settings.json") | {"task_file": str(file)}
    (out / "settings.json").write_text(json.dumps(settings))
    assert main(["train", str(file), "--optimizer", "adamw", "--out", str(out), "--resume"]) == 0
    assert len(metrics(out)) == 7


@pytest.mark.filterwarnings("ignore:.*found no hidden weight matrix")
@pytest.mark.parametrize("command", [train, compare])
@pytest.mark.parametrize(
    "layer",
    ["nn.Embedding(9, 2, sparse=True)", "Narrow()"],
)
def test_a_weight_that_an_optimizer_refuses_gets_one_line(command, layer, write, tmp_path, capsys):
    file = write(f"""
        class Narrow(nn.Embedding):
            def __init__(self): super().__init__(9, 2, _weight=X[:9, :2].to(torch.float8_e5m2))
            def forward(self, rows): return self.weight.float()[rows]
        def model(): return {layer}
        def loss(model, batch): return model(batch[1]).float().sum()
        metrics = None
        """)
    assert re.search("refuses|cannot step", error_line(command(file, tmp_path / "run"), capsys))


def test_epochs_count_batches(write, tmp_path):
    arguments = ["train", str(write()), "--optimizer", "lion", "--out", str(tmp_path / "run")]
    assert main([*arguments, "--set", "epochs=4.5", "--set", "batches_per_step=2"]) == 0
    assert metrics(tmp_path / "run")[-1]["step"] == 5


def test_a_negative_loss_and_an_undefined_metric_are_no_divergence(write, tmp_path):
    added = """
        def loss(model, batch): return model(batch[0]).square().mean() - 100
        def metrics(model, batch): return {"auc": float("nan")}
        """
    for _ in range(2):
        assert (
            compare(write(added), tmp_path / "out", "--quick", "--optimizers", "lion", "--resume")
            == 0
        )
        (entry,) = read_json(tmp_path / "out/results.json")["optimizers"]
        assert entry["val_loss"]["mean"] < -99


@pytest.mark.parametrize(
    ("added", "line", "words"),
    [
        ("def loss(model, batch)\n    pass", 0, "SyntaxError"),
        ("import no_such_package", 0, "No module named 'no_such_package'"),
        ("raise SystemExit('stop')", 0, "SystemExit: stop"),
        (
            "def model():\n    return Net()",
            1,
            "NameError: name 'Net' is not defined, at `return Net",
        ),
        ("def model():\n    nn.Linear(4, 2)", 0, "model() must return a module, not NoneType"),
        ("def model():\n    return nn.ReLU()", 0, "no trainable parameter"),
        ("def loss(model, batch):\n    return model(batch[0].T)", 1, "mat1 and mat2 shapes"),
        ("def loss(model, batch):\n    return model(batch[0])", 0, "not a torch.float32 tensor of"),
        ("def loss(model, batch):\n    return 1.0", 0, "must return a scalar tensor, not a float"),
        ("def loss(model, batch):\n    return X.sum()", 0, "has no gradient"),
        ("def loss(batch):\n    pass", 0, "takes 1 positional argument"),
        ("def loss(m, b):\n    return m(b[0]).exp().add_(1).sum()", 0, "inplace operation"),
        ("def metrics(model, batch):\n    return 1", 0, "must return a dict"),
        ("def metrics(model, batch):\n    return {'x': X}", 0, "but 'x' is a torch.float32 tensor"),
        ("def train_data():\n    return []", 0, "train_data() gave no batches"),
        ("def train_data():\n    return {'x': X}", 0, "an iterable of batches, not a dict"),
        ("def train_data():\n    yield 1 / 0", 1, "ZeroDivisionError"),
        ("ONCE = iter([(X, Y)])\ndef val_data():\n    return ONCE", 1, "a new iterator"),
        ("def val_data():\n    while True: yield X, Y", 0, "set eval_batches"),
        (
            "def bad(rows):\n    return {}['key']\n"
            "def train_data(): return DataLoader(X, collate_fn=bad, num_workers=1)",
            1,
            "KeyError: 'key'",
        ),
    ],
)
def test_a_mistake_is_shown_with_its_line(added, line, words, write, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rankone.recipes.tasks.own._MOST_UNSIZED_BATCHES", 5)
    complaint = error_line(compare(write(added), tmp_path / "out", "--quick"), capsys)
    assert f"my_task.py, line {FIRST_ADDED_LINE + line}: " in complaint
    assert words in complaint
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("added", "flags", "words"),
    [
        ("del loss", [], "my_task.py: defines no loss"),
        ("model = model()", [], "model is a Sequential, but must be a function"),
        ("", ["--batch-size", 4], "a task of your own has no setting 'batch_size'"),
        ("", ["--preset", "paper"], "only small or finetune"),
    ],
)
def test_a_misuse_is_explained(added, flags, words, write, tmp_path, capsys):
    assert words in error_line(train(write(added), tmp_path / "run", *flags), capsys)


@pytest.mark.parametrize(("name", "words"), [("no.py", "No such file"), ("gpt", "unknown task")])
def test_a_task_that_does_not_exist(name, words, tmp_path, capsys):
    assert words in error_line(train(name, tmp_path / "run"), capsys)


def test_a_file_imports_its_neighbours_and_is_not_main(write, tmp_path, capsys):
    (tmp_path / "neighbour_of_the_task.py").write_text("\ndef fail():\n    raise ValueError('no')")
    added = """\
        from neighbour_of_the_task import fail as model
        assert __name__ != "__main__"
        def train_data(): return model()
        """
    complaint = error_line(train(write(added), tmp_path / "run"), capsys)
    assert "neighbour_of_the_task.py, line 3)" in complaint


class Recorded:
    """A task that is an object, and saves what each run was given."""

    def __init__(self, folder):
        self.x = torch.linspace(-1, 1, 48).view(12, 4)
        self.folder, self.given = folder, []
        self.loader = torch.utils.data.DataLoader(self.x, 2, True, generator=torch.Generator())

    def model(self):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        self.given = [model[0].weight.detach().clone()]
        return model

    def train_data(self):
        return self.loader

    def val_data(self):
        return self.x.split(6)

    def loss(self, model, batch):
        if model.training:
            self.given.append(batch)
            if len(self.given) == 9:
                torch.save(self.given, self.folder / f"{len(list(self.folder.glob('*.pt')))}.pt")
        return model(batch).square().mean()


SMALL = {"optimizers": ["adamw", "muon"], "rates": 1, "seeds": 2, "steps": 8, "device": "cpu"}


def test_an_object_is_compared_on_equal_terms_from_any_thread(tmp_path):
    task, results = Recorded(tmp_path), {}
    thread = threading.Thread(
        target=lambda: results.update(rankone.recipes.compare(task, out=tmp_path, **SMALL))
    )
    thread.start()
    thread.join()
    assert {"format_version": 1, **results} == read_json(tmp_path / "results.json")
    adamw, muon, adamw_again, muon_again = map(torch.load, sorted(tmp_path.glob("*.pt")))
    assert task.given == []
    torch.testing.assert_close([adamw, adamw_again], [muon, muon_again], rtol=0, atol=0)
    assert not torch.equal(adamw[0], adamw_again[0])
    assert not torch.equal(torch.cat(adamw[1:]), torch.cat(adamw_again[1:]))
    first_epoch = torch.cat(adamw[1:7])
    assert torch.equal(first_epoch.sort(dim=0).values, task.x)
    assert not torch.equal(first_epoch[:4], torch.cat(adamw[7:]))


def test_the_function_raises_with_the_users_error_as_its_cause(tmp_path):
    own = Recorded(tmp_path)
    task = types.SimpleNamespace(
        model=own.model, train_data=own.train_data, val_data=own.val_data, loss=lambda m, b: 1 / 0
    )
    with pytest.raises(rankone.recipes.RecipeError, match=r"own_task\.py, line \d+") as caught:
        rankone.recipes.compare(task, out=tmp_path, **SMALL)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_sigterm_that_ends_the_users_workers_saves_the_checkpoint(write, tmp_path):
    file = write("def train_data(): return DataLoader(TensorDataset(X, Y), 1, num_workers=1)")
    arguments = command("train", file, tmp_path / "run", "--steps", 10**6)
    terminate_the_group(arguments, lambda: tmp_path.glob("run/metrics.jsonl"), count=1)


def test_a_batch_keeps_its_types():
    @dataclasses.dataclass(frozen=True)
    class Fields:
        x: object

    def nest(x):
        pair = Pair(x, "text")
        return [pair, collections.UserDict(a=(x, None)), collections.OrderedDict(b=Fields(x))]

    Pair = collections.namedtuple("Pair", "x name")
    given = nest(torch.ones(()))
    assert repr(mapped(given, torch.neg)) == repr(nest(-torch.ones(())))
    assert repr(given) == repr(nest(torch.ones(())))


def test_the_gpt_example_learns(tmp_path):
    assert train(EXAMPLES / "task_small_gpt.py", tmp_path, "--set", "eval_batches=1") == 0
    summary = read_json(tmp_path / "summary.json")
    assert summary["val_loss"] < summary["initial_val_loss"] - 0.5


def test_the_encoder_example_trains(tmp_path):
    """With a tiny encoder of the same kind in place of the download."""
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    (tmp_path / "bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\na\nlog\n")
    text = (EXAMPLES / "task_finetune_encoder.py").read_text()
    file = tmp_path / "encoder.py"
    file.write_text(text.replace("sentence-transformers/all-MiniLM-L6-v2", str(tmp_path / "bert")))
    assert train(file, tmp_path / "run", "--preset", "finetune", "--lr", 0.01) == 0
    summary = read_json(tmp_path / "run/summary.json")
    assert 0 <= summary["val_accuracy"] <= 1
    assert summary["val_loss"] != summary["initial_val_loss"]
