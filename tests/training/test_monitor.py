"""What TensorBoard and `on_metrics` get for each step, and the profiler's trace."""

import contextlib
import dataclasses
import math
import re
import signal
import time
import types

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mmprompt_jax
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import devices
from mmprompt_jax.training import loop, step
from mmprompt_jax.training.profiling import Profiler
from tests import probes, tiny

PEAK = 1e12
DELAY = 0.3


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    """Three steps of several micro-batches, with a method's loss and a loader that is once late."""
    workdir = tmp_path_factory.mktemp("monitored")
    changes = {"prompt.sharing": "modality", "prompt.orthogonality": 0.5, "prompt.start": "normal"}
    changes |= {"train.max_steps": 3, "train.test": False, "optimizer.warmup": 0.0}
    changes |= {"runtime.token_budget": 64, "runtime.profile_steps": "2:99"}
    changes |= {"optimizer.head.learning_rate": 0.003, "runtime.packing": False}
    config = tiny.config(table, **changes)
    run = types.SimpleNamespace(config=config, workdir=workdir, logged={}, first_step=[])
    load = Engine.load

    def watched_load(*arguments, **named):
        for plan, batch in load(*arguments, **named):
            if plan.dropout_stream == (0, 0):
                run.first_step.append(plan)
            if plan.dropout_stream == (0, 1) and plan.ends_step:
                time.sleep(DELAY)
            yield plan, batch

    def lower_the_step(constants, state, total, shapes, split, _):
        (shape,) = shapes
        batch = constants.engine.blank(shape, split, training=True)
        arguments = constants.accumulate_arguments(total, state.params, shape, batch)
        run.lowered = step.accumulate.lower(*arguments)

    def log(metrics, number):
        run.logged.setdefault(number, {}).update(metrics)

    spec = dataclasses.replace(devices.DEVICES["h100"], float32_flops=PEAK)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "spec_of", lambda kind: spec)
        patch.setattr(Engine, "load", watched_load)
        probes.after(loop, "warm_up_step", lower_the_step, patch.setattr)
        mmprompt_jax.train(config, workdir, on_metrics=log)
    return run


def test_each_group_in_use_has_its_learning_rate(run):
    for number, metrics in run.logged.items():
        rates = {tag.split("/")[2]: x for tag, x in metrics.items() if "learning_rate" in tag}
        factor = 1 - (number - 1) / 3
        assert rates == pytest.approx({"prompts": 0.01 * factor, "head": 0.003 * factor})


def test_the_norm_and_the_methods_loss_are_those_of_the_whole_batch(run):
    assert len(run.first_step) > 1
    setup = mmprompt_jax.Setup(run.config)
    grads = jax.jit(jax.grad(setup.loss))(setup.trainable, setup.frozen, next(setup.batches()))
    norm = np.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(grads)]))
    assert run.logged[1]["train/gradient_norm"] == pytest.approx(norm, rel=1e-4)

    (table,) = jax.tree.leaves(setup.trainable["prompts"])
    text, image = np.reshape(table, (2, -1))
    cosine = text @ image / np.linalg.norm(text) / np.linalg.norm(image)
    losses = {tag: x for tag, x in run.logged[1].items() if "method_loss" in tag}
    expected = 0.5 * abs(cosine)
    assert expected > 0
    assert losses == pytest.approx({"train/method_loss/prompts": expected}, rel=1e-4)


def test_a_late_batch_counts_as_waiting_in_its_own_step(run):
    late, on_time = (run.logged[number]["train/data_wait_seconds"] for number in (2, 3))
    assert late >= DELAY and on_time < late


def numbers_in(text):
    return [int(digits) for digits in re.findall(r"\d+", text)]


def test_the_share_of_the_peak_follows_from_the_programs_matrix_products(run):
    flops = 0
    product = (
        r"dot_general .*contracting_dims = \[([\d, ]*)\].*: \(tensor<(\S*)f32>.* tensor<(\S*)f32>"
    )
    for axes, left, result in re.findall(product, run.lowered.as_text()):
        summed = [numbers_in(left)[axis] for axis in numbers_in(axes)]
        flops += 2 * math.prod(summed) * math.prod(numbers_in(result))
    metrics = run.logged[1]
    seconds = 8 / metrics["train/examples_per_second"]
    expected = len(run.first_step) * flops / seconds / PEAK
    assert metrics["train/share_of_peak"] == pytest.approx(expected, rel=0.02)


def test_tensorboard_gets_the_same_and_no_share_on_a_cpu(run, finished_run):
    events = EventAccumulator(str(run.workdir / "tensorboard")).Reload()
    for tag, value in run.logged[2].items():
        assert {x.step: x.value for x in events.Scalars(tag)}[2] == pytest.approx(value)
    tags = EventAccumulator(str(finished_run / "tensorboard")).Reload().Tags()["scalars"]
    assert "train/gradient_norm" in tags
    assert not [tag for tag in tags if "share" in tag or "method_loss" in tag]


def traced_steps(workdir):
    """Returns the numbers of the annotated steps in each of a run's traces."""
    steps = {}
    for path in workdir.glob("tensorboard/plugins/profile/*/*.xplane.pb"):
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        events = [event for plane in planes for line in plane.lines for event in line.events]
        numbers = [dict(event.stats)["step_num"] for event in events if event.name == "train"]
        steps[path.parent.name] = sorted(map(int, numbers))
    return steps


def test_a_trace_that_would_go_beyond_the_end_stops_there(run):
    assert traced_steps(run.workdir) == {"steps-2-3": [2, 3]}
    assert "jvp(loss)" in run.lowered.as_text(debug_info=True)


def test_a_trace_is_written_on_a_stop_and_on_an_error_and_goes_on_after_resuming(
    table, tmp_path, monkeypatch
):
    config = tiny.config(table, runtime__profile_steps="2:7", train__test=False)
    with monkeypatch.context() as patch, pytest.raises(mmprompt_jax.Stopped, match="step 3"):
        probes.signal_at(signal.SIGTERM, 2, patch.setattr)
        mmprompt_jax.train(config, tmp_path)
    with pytest.raises(ZeroDivisionError):  # Step 4 is reported during step 5.
        mmprompt_jax.train(config, tmp_path, on_metrics=lambda *_: 1 / 0)
    mmprompt_jax.train(config, tmp_path)
    expected = {"steps-2-3": [2, 3], "steps-4-5": [4, 5], "steps-4-7": [4, 5, 6, 7]}
    assert traced_steps(tmp_path) == expected
    RunFolder(tmp_path).remove_events()
    assert traced_steps(tmp_path) == {}


def test_steps_that_will_not_run_are_warned_of(tmp_path, caplog):
    with contextlib.closing(Profiler(RunFolder(tmp_path), range(20, 23), range(1, 13))) as profiler:
        for number in range(1, 13):
            profiler.before_step(number, None)
            profiler.after_step(number, None)
    assert "none of the steps 1 to 12" in caplog.text and not list(tmp_path.iterdir())
