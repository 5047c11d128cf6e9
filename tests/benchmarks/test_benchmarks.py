import functools

import pytest

from benchmarks import accelerator_check, turns, workload
from benchmarks.workload import VILT, WORKLOADS


@pytest.mark.parametrize(
    ("name", "mean"), [("mmimdb", 105), ("food101", 15), ("hateful_memes", 17)]
)
def test_workloads_have_the_real_lengths_and_a_fair_sample(name, mean):
    split = WORKLOADS[name].split()
    assert split.index.text_lengths.mean() == pytest.approx(mean, rel=0.04)
    tokens = sum(workload.real_tokens(split))
    assert tokens[workload.stratified(split, 32)].mean() == pytest.approx(tokens.mean(), rel=0.02)


def test_useful_flops_are_near_the_rule_of_thumb():
    split = WORKLOADS["food101"].split()
    tokens = sum(workload.real_tokens(split)).mean() + 76  # With the prompts.
    # Two FLOPs for each weight and token, in each direction.
    assert workload.useful_flops(split, VILT) == pytest.approx(4 * 85e6 * tokens, rel=0.05)


def test_the_accelerator_check_passes_on_a_cpu_and_can_fail():
    errors = accelerator_check.agreement(*accelerator_check.TINY, {})
    run = accelerator_check.short_run(*accelerator_check.TINY, {"train.test": False})
    assert accelerator_check.failures(errors, run) == []
    errors["bfloat16 plain"]["prompts"] = float("nan")
    assert len(accelerator_check.failures(errors, {**run, "last_loss": run["first_loss"]})) == 2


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
