"""How batches of 256 are cut up for accelerators. It needs none, and runs no model."""

import argparse
import dataclasses
import json
import pathlib

import numpy as np

from benchmarks.ours import sampler_of
from benchmarks.random_vilt import RandomVilt
from benchmarks.workload import VILT, WORKLOADS, Workload
from data_pipelines.batching import shaping
from mmprompt_jax.assembly.engine import ACCELERATOR_TOKENS, CPU_TOKENS
from mmprompt_jax.runtime import mesh

DEVICES = (1, 8, 32)


def measure(workload: Workload, devices: int, accelerated: bool = True) -> dict:
    """Returns the share of tokens that are padding, the shapes, and a step's mean micro-batches."""
    bench, sampler = RandomVilt(workload, VILT), sampler_of(workload.split())
    engine = dataclasses.replace(
        bench.engine(),
        mesh=mesh.abstract_mesh(devices),
        tokens=ACCELERATOR_TOKENS if accelerated else CPU_TOKENS,
        accelerated=accelerated,
    )
    layout, budget = engine.model.layout, engine.budget
    shapes = sampler.choose_shapes(layout, budget, bench.settings.runtime.max_shapes)
    batches = sampler.sample(layout)
    return {
        "padding": shaping.padding_share(batches, shapes, budget),
        "shapes": [[shape.rows, shape.length] for shape in shapes],
        "launches": float(np.mean([len(shaping.plan(x, shapes, budget)) for x in batches])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, help="a JSON file for the results")
    out = parser.parse_args().out
    results: dict[str, dict] = {name: {} for name in WORKLOADS}
    for name, workload in WORKLOADS.items():
        for devices in DEVICES:
            found = results[name][str(devices)] = measure(workload, devices)
            print(
                f"{name} on {devices}: {found['padding']:.1%} padding, "
                f"{len(found['shapes'])} shapes, {found['launches']:.1f} launches a step"
            )
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
