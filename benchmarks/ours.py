"""Times the step and the batch shaping that `train` uses."""

import collections
import functools
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workload as workloads
from benchmarks.random_vilt import RandomVilt
from benchmarks.workload import BATCH_SIZE, SEED, Workload
from data_pipelines import shaping
from data_pipelines.batches import MicroBatch
from data_pipelines.curriculum import Curriculum
from data_pipelines.dataset import IMAGE_TEXT
from data_pipelines.memory import MemorySplit
from mmprompt_jax import assembly
from mmprompt_jax.training.step import Report, Stepper

WARM_UP_STEPS, TIMED_STEPS = 4, 32


def curriculum_of(split: MemorySplit) -> Curriculum:
    masks = functools.partial(workloads.draw_cases, split)
    return Curriculum(split.index, IMAGE_TEXT, masks, False, BATCH_SIZE, SEED)


def make_stepper(bench: RandomVilt) -> Stepper:
    engine = bench.engine()
    params = assembly.start_values(engine.model, bench.vilt.weights, SEED)
    frozen = bench.frozen(engine, bench.vilt)
    return Stepper.create(engine, bench.settings.optimizer, 1000, params, frozen)


def measure(workload: Workload, config: dict, attention: str) -> dict:
    bench, split = RandomVilt(workload, config, {"runtime.attention": attention}), workload.split()
    stepper, curriculum = make_stepper(bench), curriculum_of(split)
    layout, budget = bench.model.layout, stepper.engine.budget
    shapes = curriculum.choose_shapes(layout, budget, bench.settings.runtime.max_shapes)
    started = time.perf_counter()
    stepper.compile(shapes, split.index)
    compile_seconds = time.perf_counter() - started

    def micro_batches(steps: int) -> Iterator[MicroBatch]:
        return curriculum.micro_batches(range(steps), layout, shapes, budget)

    on_cpu = jax.default_backend() == "cpu"
    seconds = (_time_each_shape if on_cpu else _time_whole_steps)(stepper, split, micro_batches)
    memory = jax.local_devices()[0].memory_stats() or {}
    return {
        "rate": BATCH_SIZE / seconds,
        "padding_share": shaping.padding_share(curriculum.sample(layout), shapes, budget),
        "shapes": [[shape.rows, shape.length] for shape in shapes],
        "compile_seconds": compile_seconds,
        "device_bytes": memory.get("peak_bytes_in_use"),
        "matrix_flops": _matrix_flops(8192 // (2 if on_cpu else 1), stepper.engine.dtype),
        "platform": jax.default_backend(),
        "setup": f"jax {jax.__version__}. {stepper.engine}",
    }


def _time_whole_steps(stepper: Stepper, split: MemorySplit, micro_batches: Callable) -> float:
    """Includes planning, collating and the copy to the device."""
    loaded = stepper.engine.load(split, lambda: micro_batches(WARM_UP_STEPS + TIMED_STEPS))
    report: Report | None = None
    for steps in (WARM_UP_STEPS, TIMED_STEPS):
        started = time.perf_counter()
        for _ in range(steps):
            earlier, report = report, stepper.step(loaded)
            jax.block_until_ready(earlier)  # As in the training loop.
        jax.block_until_ready(report)
    return (time.perf_counter() - started) / TIMED_STEPS


def _time_each_shape(stepper: Stepper, split: MemorySplit, micro_batches: Callable) -> float:
    """A whole step takes minutes on a CPU, but a micro-batch's cost depends on its shape alone.

    So this times one of each shape, and weights it by how often an average step has that shape.
    """
    planned = list(micro_batches(TIMED_STEPS))
    counts = collections.Counter(micro.shape for micro in planned)

    def timed(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        jax.block_until_ready(stepper.total)
        return time.perf_counter() - started

    def run(micro: MicroBatch) -> None:
        for _, batch in stepper.engine.load(split, lambda: [micro]):
            stepper.add(micro.shape, batch)

    one_of_each = {micro.shape: micro for micro in planned}
    seconds = 0.0
    for shape, micro in one_of_each.items():
        # The rarest shapes are the slowest, and too rare for their first call's cost to matter.
        if counts[shape] >= TIMED_STEPS:
            timed(functools.partial(run, micro))
        seconds += timed(functools.partial(run, micro)) * counts[shape] / TIMED_STEPS
    timed(stepper.finish)
    return seconds + timed(stepper.finish)


def _matrix_flops(size: int, dtype: jnp.dtype) -> float:
    x = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    product, repeats = jax.jit(jnp.matmul), 3 if jax.default_backend() == "cpu" else 100
    product(x, x).block_until_ready()
    started = time.perf_counter()
    for _ in range(repeats):
        result = product(x, x)
    result.block_until_ready()
    return 2 * size**3 * repeats / (time.perf_counter() - started)
