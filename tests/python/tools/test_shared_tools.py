"""The clock, the table and the other helpers that the commands share."""

import json
import math

import pytest
import torch

from rankone._tools import devices
from rankone._tools.errors import UserError
from rankone._tools.output import table, to_json


def test_a_table_aligns_text_left_and_figures_right():
    rows = [["Muon", "a|b", "1.5", "7"], ["NormalizedSGD", "", "10.25", "8"]]
    assert table(["name", "path", "ms", "n"], rows, text_columns=2).splitlines() == [
        "| name          | path |    ms |  n |",
        "| ------------- | ---- | ----: | -: |",
        r"| Muon          | a\|b |   1.5 |  7 |",
        "| NormalizedSGD |      | 10.25 |  8 |",
    ]


def test_a_row_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="shorter"):
        table(["name", "ms"], [["Muon"]])


def test_json_has_null_for_what_is_not_finite():
    text = to_json({"a": (math.nan, 1.5), "b": {"c": -math.inf}})
    assert json.loads(text) == {"a": [None, 1.5], "b": {"c": None}}


def test_a_call_is_timed_from_an_idle_device_to_an_idle_device(device, monkeypatch):
    events = []
    module = torch.get_device_module(device)
    with monkeypatch.context() as patch:
        patch.setattr(module, "synchronize", lambda *_: events.append("wait"))
        patch.setattr(devices.time, "perf_counter", lambda: len(events))
        assert devices.seconds_for(lambda: events.append("call"), device) == 2
    assert events == ["wait", "call", "wait"]


def test_a_device_is_found_and_named(device):
    found = devices.choose_device(device.type)
    assert found.type == device.type
    assert devices.hardware_name(found).strip()


@pytest.mark.parametrize("name", ["abacus", "cuda:99", "meta"])
def test_a_device_that_cannot_compute_is_refused(name):
    with pytest.raises(UserError, match=f"device '{name}' is not available"):
        devices.choose_device(name)
