import functools
import json
import sys
import time

import numpy as np
import pytest

from benchmarks import accelerator_check, padding, step, turns, workload
from benchmarks.workload import VILT, WORKLOADS
from tests import forks


@pytest.mark.parametrize(
    ("name", "mean"), [("mmimdb", 105), ("food101", 15), ("hateful_memes", 17)]
)
def test_workloads_have_the_real_lengths_and_a_fair_sample(name, mean):
    split = WORKLOADS[name].split()
    assert split.index.sizes["text"][:, 0].mean() == pytest.approx(mean, rel=0.04)
    tokens = sum(workload.real_tokens(split))
    assert tokens[workload.stratified(split, 32)].mean() == pytest.approx(tokens.mean(), rel=0.02)


def test_useful_flops_are_near_the_rule_of_thumb():
    split = WORKLOADS["food101"].split()
    tokens = sum(workload.real_tokens(split)).mean() + 76  # With the prompts.
    # Two FLOPs for each weight and token, in each direction.
    assert workload.useful_flops(split, VILT) == pytest.approx(4 * 85e6 * tokens, rel=0.05)


def check_accelerator(arguments):
    sys.argv[1:] = arguments
    accelerator_check.FIRST_STEP_SECONDS = float("inf")  # A test times nothing.
    accelerator_check.main()


@pytest.mark.long
def test_the_accelerator_check_passes_on_a_cpu_and_can_fail(tmp_path):
    # In a process of its own, since it turns the compilation cache off.
    arguments = ["--tiny", f"--out={tmp_path}/check.json"]
    forks.Fork(tmp_path / "log", check_accelerator, arguments).ends_with(0)
    report = json.loads((tmp_path / "check.json").read_text())
    errors, run = report["errors"], report["runs"]["auto"]
    assert report["failures"] == [] and list(errors) == ["float32 plain", "bfloat16 plain"]
    assert accelerator_check.failures_of_default(run | {"first_step_seconds": 61}, "cudnn") == [
        "the defaults fell back from cudnn to plain attention",
        "the first step came after 61 s",
    ]
    errors["bfloat16 plain"]["prompts"] = float("nan")
    runs = {"plain": run, "cudnn": {**run, "last_loss": run["first_loss"]}}
    assert accelerator_check.failures(errors, runs) == [
        "bfloat16 plain: the error in prompts is nan",
        "cudnn: the loss did not halve",
    ]


@pytest.mark.parametrize("rows", [1, 8])
def test_the_sorted_baseline_sorts_within_batches_and_its_sample_pads_as_much(rows):
    split = WORKLOADS["mmimdb"].split()
    lengths = workload.real_tokens(split)[0]
    expected = np.sort(lengths.reshape(-1, 256)).reshape(-1, rows).max(1)
    members, padded = zip(*workload.sorted_micro_batches(split, rows), strict=True)
    assert list(padded) == expected.tolist()
    assert np.sort(np.reshape(members, (-1, 256))).ravel().tolist() == list(range(len(lengths)))

    sample = workload.sorted_micro_batches(split, rows, examples=32)
    assert len(sample) * rows == 32 and all(lengths[own].max() <= n for own, n in sample)
    assert np.mean([length for _, length in sample]) == pytest.approx(expected.mean(), abs=0.5)


@pytest.mark.parametrize(("name", "devices"), [("mmimdb", (1, 8, 32)), ("hateful_memes", (32,))])
def test_accelerators_get_two_shapes_with_little_padding(name, devices, tmp_path, monkeypatch):
    monkeypatch.setattr(padding, "DEVICES", devices)
    monkeypatch.setattr(padding, "WORKLOADS", {name: WORKLOADS[name]})
    monkeypatch.setattr(sys, "argv", ["padding", f"--out={tmp_path}/new/padding.json"])
    padding.main()
    found = json.loads((tmp_path / "new/padding.json").read_text())[name]
    assert list(found) == list(map(str, devices))
    for count, plan in zip(devices, found.values(), strict=True):
        assert 1 <= plan["launches"] <= 1.05 and len(plan["shapes"]) <= 2
        assert 0 < plan["padding"] <= (0.15 if count == 32 else 0.1)
        assert all(rows % count == 0 == length % 8 for rows, length in plan["shapes"])
        assert all(tokens % 8 == 0 for tokens in plan["tokens"])


def write_letters(path, letter, count):
    for done in range(count):
        yield done / count
        with open(path, "a") as file:
            file.write(letter)
    return {"count": count}


def test_the_measurement_that_is_furthest_behind_goes_next(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "SETTLE_SECONDS", 0)
    counts, path = {"a": 2, "b": 6}, tmp_path / "order"
    starts = {x: functools.partial(write_letters, path, x, n) for x, n in counts.items()}
    assert turns.take_turns(starts) == {"a": {"count": 2}, "b": {"count": 6}}
    assert path.read_text() == "abbbabbb"


def never_ends():
    yield 0.0
    time.sleep(3600)


def test_a_measurement_is_killed_at_the_deadline_and_ours_comes_first_on_a_gpu():
    assert turns.take_turns({"slow": never_ends}, deadline=time.monotonic() + 0.5) == {}
    assert step.schedule("gpu", ["a", "b"], ["ours", "torch_sorted"]) == [
        ("a", ["ours"]),
        ("b", ["ours"]),
        ("a", ["torch_sorted"]),
        ("b", ["torch_sorted"]),
    ]
