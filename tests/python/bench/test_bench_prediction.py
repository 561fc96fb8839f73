"""`rankone bench --predict`: the counts, the model's arithmetic, and what it says of Muon."""

import dataclasses
import json

import pytest
import torch

from rankone.bench.counting import Count, Product, Work, bytes_of, count
from rankone.bench.prediction import H100, times_of
from rankone.bench.workloads import STEPS
from rankone.cli import main

GPU = dataclasses.replace(
    H100,
    bytes_per_second=1.0,
    flops_per_second={"float16": 2.0**20},
    multiprocessors=4,
    launch_seconds=10.0,
    view_seconds=0.5,
    least_kernel_seconds=2.0,
)


@pytest.fixture
def command(capsys):
    def run(arguments):
        return main(["bench", "--predict", *arguments.split()]), *capsys.readouterr()

    return run


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_bytes_are_those_read_and_written():
    x, row = meta(4, 8), meta(8)
    counted = count(lambda: (x.add(row), x.mul_(2), x.copy_(row.expand(4, 8)), x.mT))
    assert [each.bytes for each in counted.work] == [288, 256, 160]
    assert (counted.launches, counted.views, counted.flops) == (3, 2, 0)


def test_a_product_hides_a_copy_of_its_addend_unless_it_is_in_place_or_unused():
    a, b, c = meta(2, 3, 5), meta(2, 5, 7), meta(2, 3, 7)
    counted = count(lambda: torch.baddbmm(c, a, b, beta=2, out=meta(2, 3, 7)))
    assert bytes_of(counted.hidden_copies) == 2 * c.nbytes
    assert (counted.launches, counted.flops) == (2, 2 * 2 * 3 * 5 * 7)
    for call in (lambda: c.baddbmm_(a, b), lambda: c.baddbmm(a, b, beta=0), lambda: a.bmm(b)):
        counted = count(call)
        assert (counted.launches, counted.flops) == (1, 2 * 2 * 3 * 5 * 7)


def test_aten_really_copies_that_addend():
    """It does so for every device alike, before the device's own kernel."""
    a, out = torch.ones(2, 3, 3), torch.empty(2, 3, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        torch.baddbmm(a, a, a, beta=2, out=out)
    assert "aten::copy_" in {event.name for event in trace.events()}


@pytest.mark.parametrize(
    ("tensors", "launches"),
    [
        ([meta(8)] * 110, 1),
        ([meta(8)] * 111, 2),
        ([meta(5000, 5000)] * 2, 3),
        ([meta(8, 8)[:, :4]] * 5, 5),
        ([meta(8), meta(8, dtype=torch.float16), meta(8)], 3),
    ],
    ids=["full", "too many", "too long", "gaps", "two dtypes"],
)
def test_a_list_operator_is_as_many_launches_as_cuda_needs(tensors, launches):
    assert count(lambda: torch._foreach_mul_(tensors, 2)).launches == launches


def test_the_slower_of_host_and_device_sets_the_time():
    tiny, large = Work("tiny", bytes=1), Work("large", bytes=100)
    assert times_of(Count([tiny] * 3), GPU) == (30, 0, 6, 32)
    assert times_of(Count([large] * 3), GPU) == (30, 0, 300, 310)
    # The host runs ahead during a large kernel, but cannot make up for a slow start.
    assert times_of(Count([large, tiny, tiny]), GPU).step == 114
    assert times_of(Count([tiny, tiny, large]), GPU).step == 130
    assert times_of(Count([tiny], views=4), GPU).host == 12


@pytest.mark.parametrize(("tiles", "waves"), [(1, 1), (4, 1), (5, 2)])
def test_a_product_takes_whole_waves(tiles, waves):
    work = Work("bmm", bytes=1, product=Product(tiles, 128, 128, 32, torch.float16))
    assert times_of(Count([work]), GPU).products == 4 * waves


def test_muon_is_modelled_as_faster_than_torchs(command):
    status, output, _ = command("--models vit-b llama-1b llama-7b --layers 4 --steps muon --json")
    assert status == 0
    rows = {(row["model"], row["contender"]): row for row in json.loads(output)["rows"]}
    for model in ("vit-b", "llama-1b", "llama-7b"):
        ours, theirs = rows[model, "rankone-portable"], rows[model, "torch"]
        assert 0 < ours["modelled_seconds"] < theirs["modelled_seconds"]
        assert rows[model, "torch-fused"]["bytes_per_weight"] == pytest.approx(28)
    # The plain form, as the equations are written.
    assert rows["llama-1b", "torch"]["flops"] == 4 * (4 * 30 + 3 * 90) * 2048**3


@pytest.mark.parametrize(("model", "steps"), [("small", STEPS), ("resnet-18", ["muon"])])
def test_the_table_has_every_step_and_says_that_it_is_a_model(command, model, steps):
    status, output, _ = command(f"--models {model} --layers 1 --steps {' '.join(steps)}")
    assert status == 0
    assert output.startswith("A MODEL of an H100")
    for step in steps:
        assert f"| {step}, rankone-portable " in output
    assert "as fast as torch.optim.Muon" in output


@pytest.mark.parametrize(
    "arguments", ["--ranks 2", "--repeats 3", "--chart a.png", "--device cuda", "--ns-dtype int16"]
)
def test_arguments_that_it_would_ignore_are_refused(command, arguments):
    status, output, errors = command(arguments)
    assert (status, output) == (2, "")
    assert arguments.split()[0] in errors
    assert "--predict" in errors
