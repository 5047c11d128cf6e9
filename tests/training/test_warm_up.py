"""What an NVIDIA GPU would be asked to do, carried out on the CPU."""

import dataclasses
import logging
import time
import types

import jax
import numpy as np
import pytest
from jax._src import compiler

import mmprompt_jax
from data_pipelines import progress
from data_pipelines.batching import batches
from data_pipelines.batching.shaping import Shape
from mmprompt_jax.config.settings import OptimizerSettings
from mmprompt_jax.engine import compiling, inference
from mmprompt_jax.engine import engine as engines
from mmprompt_jax.engine.hardware import NVIDIA_OPTIONS
from mmprompt_jax.runtime import mesh
from mmprompt_jax.training import step
from mmprompt_jax.training.warm_up import warm_up_step
from tests import harness, probes, tiny

AS_NVIDIA = {"accelerated": True, "compiler_options": NVIDIA_OPTIONS}


@pytest.fixture(scope="module")
def events(table, tmp_path_factory):
    """In order, what training and then predicting compile, try out, load and run."""
    found, workdir, engine = [], tmp_path_factory.mktemp("as_nvidia"), engines.Engine
    compile_program, load, try_out = (
        compiler.compile_or_get_cached,
        batches.Loader.each,
        compiling.Jitted.try_out,
    )

    def compiling_(backend, module, *rest, **named):
        # Its place among the arguments depends on JAX's version.
        (options,) = (value for value in rest if hasattr(value, "env_option_overrides"))
        name = module.operation.attributes["sym_name"].value.removeprefix("jit_")
        found.append(("compile", name, dict(options.env_option_overrides)))
        return compile_program(backend, module, *rest, **named)

    def loading(*arguments):
        found.append(("loader", 1, None))
        try:
            for micro, batch in load(*arguments):
                found.append(("shape", micro.shape, None))
                yield micro, batch
        finally:
            found.append(("loader", -1, None))

    def trying(function, *arguments):
        found.append(("try", function, None))
        try_out(function, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "compile_or_get_cached", compiling_)
        patch.setattr(batches.Loader, "each", loading)
        patch.setattr(compiling.Jitted, "try_out", trying)
        probes.after(engine, "__init__", lambda x, **_: vars(x).update(AS_NVIDIA), patch.setattr)
        mmprompt_jax.train(tiny.config(table), workdir)
        trained = len(found)
        predictor = mmprompt_jax.load(workdir)
        for _ in range(2):
            predictor.predict(texts=["a loud farm"])
    return types.SimpleNamespace(all=found, trained=trained, workdir=workdir)


def test_the_compiler_is_told_to_leave_out_triton(events):
    options = {"accumulate": [], "forward": []}
    for kind, name, given in events.all:
        if kind == "compile" and name in options:
            options[name].append(given.get("xla_gpu_enable_triton_gemm"))
    assert options["accumulate"] == [False]
    assert len(options["forward"]) >= 2 and set(options["forward"]) == {False}


def test_each_program_compiles_and_runs_once_while_no_loader_does(events):
    loaders, counts = 0, {"compile": 0, "try": 0}
    for kind, what, _ in events.all[: events.trained]:
        loaders += what if kind == "loader" else 0
        if kind == "try" or (kind == "compile" and what in ("accumulate", "update", "forward")):
            assert loaders == 0, (kind, what)
            counts[kind] += 1
    assert counts["compile"] == counts["try"] >= 3
    # Predicting has no loader, so it needs no trial run.
    predicting = [event[:2] for event in events.all[events.trained :]]
    assert predicting.count(("compile", "forward")) == 1 and ("loader", 1) not in predicting


def test_all_lengths_are_multiples_of_8_and_the_losses_stay(events, finished_run):
    assert {shape.length % 8 for kind, shape, _ in events.all if kind == "shape"} == {0}
    found, expected = (probes.read(x, "history")["losses"] for x in (events.workdir, finished_run))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_warming_up_leaves_the_state_bit_for_bit(table):
    engine, pretrained = harness.build(tiny.overrides(table))
    engine, split = dataclasses.replace(engine, **AS_NVIDIA), harness.random_split(pretrained)
    params, frozen = harness.random_parameters(engine, pretrained)
    settings, shape = OptimizerSettings(warmup=0), Shape(0, 8, 24)
    constants, state, total = step.prepare(engine, settings, 3, params, engine.place_frozen(frozen))
    batch = mesh.place_rows(harness.arrays(engine, split, shape, np.arange(6)), engine.mesh)
    # With a gradient in the sums, an update would show.
    total, _ = step.accumulate(*constants.accumulate_arguments(total, state.params, shape, batch))

    def snapshot():
        return [np.array(x).tobytes() for x in jax.tree.leaves((state, total))]

    before = snapshot()
    warm_up_step(constants, state, total, [shape], split)
    assert snapshot() == before
    state, total, _ = step.update(state, total, engine, constants.hyperparameters)
    assert snapshot() != before


@pytest.fixture
def own_loop(table, monkeypatch):
    """A `Setup` as on a GPU, whose texts give batches of several lengths, and its live loaders."""
    config = tiny.config(table, train__batch_size=2, missing__resample=False)
    config.missing.train.update(type="text", rate=0.5)
    setup = mmprompt_jax.Setup(config)
    on_cpu = jax.device_get(list(setup.batches(2)))
    setup = mmprompt_jax.Setup(config)
    setup.engine = dataclasses.replace(setup.engine, accelerated=True)
    seen = types.SimpleNamespace(loaders=0, starts=0, results=[], busy_at_start=False)
    load = engines.Engine.load

    def counting_load(*arguments):
        seen.busy_at_start |= not all(result.is_ready() for result in seen.results)
        seen.loaders += 1
        seen.starts += 1
        try:
            yield from load(*arguments)
        finally:
            seen.loaders -= 1

    monkeypatch.setattr(engines.Engine, "load", counting_load)
    return setup, on_cpu, seen


def test_an_own_step_first_meets_each_shape_while_nothing_loads(own_loop):
    setup, on_cpu, seen = own_loop
    # Long enough to be running still when the next batch is asked for.
    slow_step = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, y: jax.numpy.sin(y), x))
    found, shapes, undisturbed = [], [], []
    for batch in setup.batches(2):
        shapes.append(str(jax.tree.map(np.shape, batch)))
        if seen.loaders == 0:
            undisturbed.append(len(found))
            assert all(array.is_ready() for array in jax.tree.leaves(batch))
            seen.results.append(slow_step(np.ones(20_000, np.float32)))
        found.append(jax.device_get(batch))

    # The very first batch does not count, since a step is often compiled again for the second.
    first_of_each_shape = {shapes.index(shape, 1) for shape in shapes[1:]}
    assert len(first_of_each_shape) > 1
    assert undisturbed == [0, *sorted(first_of_each_shape)]
    assert not seen.busy_at_start and seen.starts <= 2 * len(undisturbed)
    jax.tree.map(np.testing.assert_array_equal, found, on_cpu)


def test_scoring_in_mid_epoch_stops_the_loader_and_loses_no_batch(own_loop, monkeypatch):
    setup, on_cpu, seen = own_loop
    loaders_while_scoring = []

    def infer(engine, params, split, cases, **_):
        loaders_while_scoring.append(seen.loaders)
        return np.zeros((len(cases), 3))

    monkeypatch.setattr(inference, "infer", infer)
    found = []
    for batch in setup.batches(2):
        found.append(jax.device_get(batch))
        if seen.loaders and len(loaders_while_scoring) < 2:
            setup.score(setup.trainable)
    assert loaders_while_scoring == [0, 0]
    jax.tree.map(np.testing.assert_array_equal, found, on_cpu)


def test_slow_compiling_shows_its_progress_and_a_failure_is_raised(monkeypatch, caplog):
    @compiling.jit(static=["seconds"])
    def slow(engine, seconds):
        time.sleep(seconds)
        raise ValueError("cannot be traced")

    @dataclasses.dataclass(frozen=True)
    class Plain:
        compiler_options = ()

    monkeypatch.setattr(progress, "LOG_SECONDS", 0.05)
    with (
        caplog.at_level(logging.INFO, progress.__name__),
        pytest.raises(ValueError, match="traced"),
    ):
        compiling.warm_up(Plain(), [(slow, (Plain(), 0)), (slow, (Plain(), 0.5))])
    assert "Compiling: 1/2 programs, " in caplog.text
