"""The share of computed tokens that are padding at batch 256, for several device counts."""

from benchmarks.ours import sampler_of
from benchmarks.random_vilt import RandomVilt
from benchmarks.workload import VILT, WORKLOADS, Workload
from data_pipelines.batching import shaping
from mmprompt_jax.assembly import engine

ACCELERATOR = (engine.ACCELERATOR_TOKENS, engine.ACCELERATOR_OVERHEAD)
MACHINES = {
    "1 CPU": (engine.CPU_TOKENS, engine.CPU_OVERHEAD, 1),
    "1 accelerator": (*ACCELERATOR, 1),
    **{f"{count} accelerators": (*ACCELERATOR, count) for count in (8, 32, 256)},
}


def padding(workload: Workload, machine: str) -> tuple[float, int]:
    """Returns the share and the number of shapes."""
    bench, sampler = RandomVilt(workload, VILT), sampler_of(workload.split())
    layout = bench.model.layout
    budget = shaping.Budget(*MACHINES[machine], layout.row_tokens)
    shapes = sampler.choose_shapes(layout, budget, bench.settings.runtime.max_shapes)
    return shaping.padding_share(sampler.sample(layout), shapes, budget), len(shapes)


def main() -> None:
    for machine in MACHINES:
        for name, workload in WORKLOADS.items():
            share, shapes = padding(workload, machine)
            print(f"{machine}, {name}: {share:.1%} padding in {shapes} shapes")


if __name__ == "__main__":
    main()
