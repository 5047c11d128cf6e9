"""Runs the one training loop: steps, validations, checkpoints and orderly stops."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Split
from mmprompt_jax.engine import compiling, cost
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.optimizer import merge_params
from mmprompt_jax.errors import Stopped
from mmprompt_jax.runs.checkpoints import Checkpoints, Progress
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import allocator, processes
from mmprompt_jax.training.monitor import HostMetrics, Monitor, OnMetrics, peak_flops
from mmprompt_jax.training.profiling import Profiler
from mmprompt_jax.training.setup import Setup
from mmprompt_jax.training.step import GradAccumulator, State, StepConstants, train_step
from mmprompt_jax.training.stopping import stop_requests
from mmprompt_jax.training.validation import Validation
from mmprompt_jax.training.warm_up import warm_up_step

logger = logging.getLogger(__name__)


def fit(
    setup: Setup,
    constants: StepConstants,
    state: State,
    total: GradAccumulator,
    progress: Progress,
    *,
    folder: RunFolder,
    checkpoints: Checkpoints,
    check_lock: Callable[[], None],
    on_metrics: OnMetrics,
) -> State:
    """Trains from the step after `progress.step` to the end, and returns the final state.

    Args:
        setup: The run's settings, model and data.
        constants: With `state` and `total`, the first arguments of `train_step`.
        progress: What the run has done so far. It is kept up to date.
        folder: Gets the history, TensorBoard's events and any trace.
        checkpoints: Gets the state after a new best score, on schedule, on a stop, and at the end.
        check_lock: Raises if another job has taken the folder over.
        on_metrics: Gets the numbers that TensorBoard does, on the leader.

    Raises:
        Stopped: After saving a checkpoint, if any host was asked to stop.
    """
    runtime = setup.settings.runtime
    constants, split = _prepare_training_split(setup, constants, state, progress)
    engine = constants.engine
    validation = Validation(setup, constants.frozen, state.params)
    steps = range(progress.step + 1, setup.steps + 1)  # As the log counts them, from 1.
    monitor = Monitor(folder, progress, setup.steps, check_lock, on_metrics)

    def save(state: State) -> None:
        """Writes the history and then a checkpoint, once all the steps so far are recorded."""
        monitor.catch_up()  # Nothing is saved before it is known to be finite.
        processes.on_every_host(check_lock)
        # First, so that the history is never behind the checkpoint that a run resumes from.
        processes.on_every_host(monitor.flush)
        checkpoints.save(state.params, state.optimizer, progress)

    with contextlib.ExitStack() as stack:
        stack.callback(monitor.close)
        stack.enter_context(allocator.keeping_freed_memory(jax.default_backend()))
        stop_requested = stack.enter_context(stop_requests())

        stopping = False
        if validation.was_cut_short(progress):
            stopping = not validation.run(state.params, progress, monitor, stop_requested)
            save(state)

        if steps and not stopping:
            layout = engine.model.layout
            packer = setup.sampler.packer(
                layout, engine.cost_model, setup.steps, runtime.max_shapes
            )
            evaluation = validation.warm_up_calls(state.params)
            seconds_at_peak = _seconds_at_peak(
                engine, warm_up_step(constants, state, total, packer.shapes, split, evaluation)
            )
            del evaluation  # Its batches of padding take up the devices' memory.
            plans = setup.sampler.micro_batches(range(progress.step, setup.steps), layout, packer)
            loader = stack.enter_context(contextlib.closing(engine.load(split, plans)))
            profiler = Profiler(folder, runtime.profiled_steps, steps)
            stack.callback(profiler.close)
            poll = processes.Poll(engine.mesh)
            save_timer = _Timer(runtime.checkpoint_seconds)
            monitor.start_clock()

            for step in steps:
                load = HostMetrics()
                profiler.before_step(step, state)
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    micro_batches = next_step(loader, load, seconds_at_peak)
                    state, total, metrics = train_step(constants, state, total, micro_batches)
                    monitor.add_step(metrics, load)
                profiler.after_step(step, state)

                # The hosts' signals and clocks differ, but all must act after the same step.
                has_timer_elapsed = processes.is_leader() and save_timer.has_elapsed()
                stopping, saving = poll(stop_requested.is_set(), has_timer_elapsed)
                if not stopping and validation.is_due(step):
                    stopping = not validation.run(state.params, progress, monitor, stop_requested)
                is_best = progress.best_step == step
                is_scheduled = runtime.checkpoint_steps and step % runtime.checkpoint_steps == 0
                if stopping or saving or is_best or is_scheduled or step == setup.steps:
                    save(state)
                if stopping:
                    break

        checkpoints.wait()  # Still shielded from SIGTERM, which would cut the last save short.

    if any(processes.gather(stop_requested.is_set())):
        raise Stopped(f"Stopped after step {progress.step}. The same command resumes the run.")
    return state


def _prepare_training_split(
    setup: Setup, constants: StepConstants, state: State, progress: Progress
) -> tuple[StepConstants, Split]:
    """Caches the frozen activations of the training split, and keeps it on the devices if it fits.

    The time spent on the cache is added to `progress`, since it takes the place of work in steps.

    Returns:
        The constants with an engine that reads the cache, and the split to load from.
    """
    started = time.monotonic()
    positions, cases = constants.engine.model.training_examples(setup.sampler, setup.steps)
    engine, split = setup.cache.attach(
        constants.engine,
        merge_params(constants.frozen, state.params),
        setup.dataset.splits["train"],
        positions,
        cases,
        training=True,
    )
    progress.seconds += time.monotonic() - started
    if engine.model.reads_unmasked:
        logger.info("A method also trains on the inputs that missing.train hides.")
    engine = engine.for_training()
    examples_left = (setup.steps - progress.step) * constants.batch_size
    return dataclasses.replace(constants, engine=engine), engine.preload(split, reads=examples_left)


def _seconds_at_peak(engine: Engine, calls: Mapping[Shape, compiling.Call]) -> dict[Shape, float]:
    """Returns how long each call's matrix products would take at the devices' peak rate.

    The result is empty on devices whose peak is unknown, such as a CPU.
    """
    peak = peak_flops(engine)
    if peak is None:
        return {}
    return {
        shape: cost.matrix_flops(function.trace(*arguments)) / peak
        for shape, (function, arguments) in calls.items()
    }


def next_step(
    loader: Iterator[tuple[MicroBatch, Any]],
    load: HostMetrics,
    seconds_at_peak: Mapping[Shape, float],
) -> Iterator[tuple[MicroBatch, Any]]:
    """Yields the loader's micro-batches up to the end of a step, and counts each in `load`."""
    while True:
        started = time.monotonic()
        with jax.profiler.TraceAnnotation("wait_for_data"):
            plan, batch = next(loader)
        load.data_wait_seconds += time.monotonic() - started
        load.examples += len(plan.positions)
        load.seconds_at_peak += seconds_at_peak.get(plan.shape, 0.0)
        yield plan, batch
        if plan.ends_step:
            return


class _Timer:
    """Tells when each interval of so many seconds has passed. With 0 seconds, none ever does."""

    def __init__(self, seconds: float):
        self._seconds = seconds
        self._started = time.monotonic()

    def has_elapsed(self) -> bool:
        """Returns whether the interval has passed, and if so starts the next one."""
        is_up = 0 < self._seconds <= time.monotonic() - self._started
        if is_up:
            self._started = time.monotonic()
        return is_up
