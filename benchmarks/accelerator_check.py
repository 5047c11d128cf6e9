"""Checks the fast path on this machine's accelerator. Needs no TensorFlow and no downloads.

1. bfloat16, with and without the fused attention kernel, against the padded float32 twin.
2. A short run of `train` itself on generated data, whose loss must fall.
"""

import argparse
import dataclasses
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks import workload as workloads
from benchmarks.ours import make_stepper
from benchmarks.random_vilt import RandomVilt
from benchmarks.workload import TINY_VILT, VILT, WORKLOADS, Workload
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.shaping import Shape
from mmprompt_jax.assembly.engine import Engine
from mmprompt_jax.runs.folder import HISTORY, RunFolder
from mmprompt_jax.training import job, step

FULL_SIZE = WORKLOADS["hateful_memes"], VILT
TINY = dataclasses.replace(FULL_SIZE[0], image_size=(64, 96)), {**TINY_VILT, "image_size": 64}
# Relative errors. bfloat16 keeps 8 bits, and its roundings add up over the layers.
TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}


def agreement(workload: Workload, config: dict, overrides: dict) -> dict[str, dict[str, float]]:
    """Returns each path's errors in the loss and the gradients, with dropout on."""
    bench = RandomVilt(workload, config, {"prompt.start": "normal", **overrides})
    stepper, split = make_stepper(bench), workload.split(256)
    frozen = jax.device_put(bench.model.split(bench.vilt.weights)[1])
    positions = workloads.stratified(split, 14)
    cases = workloads.draw_cases(split)[positions]
    longest = int(bench.model.layout.sizes(split.index.take(positions), cases).lengths.max())
    rule = bench.vilt.backbone.image_rule
    assert rule is not None
    limit = workload.max_text_length + 1 + rule.max_patches
    rows = -(-16 // jax.device_count()) * jax.device_count()  # At least two are filler.

    def differentiate(engine: Engine) -> dict[str, np.ndarray]:
        shape = Shape(0, rows, limit if engine.padded else longest)
        ((_, batch),) = engine.load(split, lambda: [MicroBatch(shape, positions, cases, 1 / 14)])
        compute = jax.jit(jax.value_and_grad(step.weighted_loss), static_argnums=3)
        loss, grads = compute(stepper.state.params, frozen, batch, engine)
        return {"loss": np.ravel(loss)} | {
            k: np.asarray(ravel_pytree(g)[0]) for k, g in grads.items()
        }

    plain = dataclasses.replace(stepper.engine, attention="plain", dtype=jnp.float32)
    engines = {
        "twin": dataclasses.replace(plain, padded=True),
        "float32 plain": plain,
        "bfloat16 plain": dataclasses.replace(plain, dtype=jnp.bfloat16),
    }
    if stepper.engine.attention != "plain":
        engines[f"{jnp.dtype(stepper.engine.dtype)} {stepper.engine.attention}"] = stepper.engine
    with ThreadPoolExecutor() as pool:
        found = dict(zip(engines, pool.map(differentiate, engines.values()), strict=True))
    twin, norm = found.pop("twin"), np.linalg.norm
    return {
        path: {part: float(norm(x - twin[part]) / norm(twin[part])) for part, x in parts.items()}
        for path, parts in found.items()
    }


def short_run(workload: Workload, config: dict, overrides: dict) -> dict[str, float]:
    short = {"train.epochs": 12, "train.batch_size": 64, "train.validations_per_epoch": 1}
    # The demo's data passes the check of settings, and `RandomVilt` supplies its own instead.
    rest = {"data.name": "demo", "runtime.max_shapes": 2, "optimizer.head.learning_rate": 3e-3}
    bench = RandomVilt(workload, config, {**short, **rest, **overrides})
    with tempfile.TemporaryDirectory() as workdir:
        results = job.train(bench.settings, workdir, bench)
        losses = RunFolder(workdir).read_json(HISTORY)["losses"]
    first, last = float(np.mean(losses[:4])), float(np.mean(losses[-4:]))
    return {"first_loss": first, "last_loss": last, "validation_auroc": results["val"]["all"]}


def failures(errors: dict[str, dict[str, float]], run: dict[str, float]) -> list[str]:
    found = [
        f"{path}: the error in {part} is {error:.2g}"
        for path, parts in errors.items()
        for part, error in parts.items()
        if not error <= TOLERANCES[path.split()[0]]
    ]
    return found + ["the loss did not halve"] * (not run["last_loss"] < run["first_loss"] / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kernel = {"gpu": "cudnn", "tpu": "splash"}.get(jax.default_backend(), "plain")
    parser.add_argument("--attention", default=kernel, help="by default this platform's kernel")
    parser.add_argument("--tiny", action="store_true", help="a model small enough for a CPU")
    args = parser.parse_args()
    if jax.default_backend() == "cpu" and not args.tiny:
        raise SystemExit("JAX sees no accelerator. Install the cuda or tpu extra, or pass --tiny.")
    size, overrides = TINY if args.tiny else FULL_SIZE, {"runtime.attention": args.attention}
    errors = agreement(*size, overrides)
    print(json.dumps(errors, indent=2), flush=True)
    run = short_run(*size, overrides)
    print(json.dumps(run, indent=2))
    if found := failures(errors, run):
        raise SystemExit("FAILED: " + "; ".join(found))
    print(f"All checks passed on {jax.devices()[0].device_kind}.")


if __name__ == "__main__":
    main()
