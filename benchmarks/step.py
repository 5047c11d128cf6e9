"""Whole training steps of full-size ViLT, side by side: ours and three PyTorch baselines."""

import argparse
import functools
import json
import pathlib
import resource
import sys

from benchmarks.turns import Measurement, take_turns
from benchmarks.workload import TINY_VILT, VILT, WORKLOADS, useful_flops

CONTENDERS = ("ours", "torch_padded", "torch_tuned", "torch_sorted")


def measure(contender: str, name: str, config: dict, attention: str, whole: bool) -> Measurement:
    if contender == "ours":
        from benchmarks import ours

        found = yield from ours.measure(WORKLOADS[name], config, attention, whole)
    else:
        from benchmarks import torch_steps

        found = yield from torch_steps.measure(WORKLOADS[name], config, contender)
    print(f"{name}, {contender}: {found['rate']:.4g} examples/s", flush=True)
    unit = 1 if sys.platform == "darwin" else 1024
    return {**found, "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


def compare(name: str, contenders: list[str], config: dict, attention: str, whole: bool) -> dict:
    measured = take_turns(
        {x: functools.partial(measure, x, name, config, attention, whole) for x in contenders}
    )
    if len(platforms := {found["platform"] for found in measured.values()}) > 1:
        raise SystemExit(f"The contenders ran on {platforms}. On a GPU: make bench JAX=cuda13")
    entries: dict = {}
    for contender in contenders:
        entries |= _entries(contender, measured[contender], name, config)
    return entries


def _entries(contender: str, found: dict, name: str, config: dict) -> dict:
    entries = {contender: found["rate"], f"{contender}_setup": found["setup"]}
    if contender != "ours":
        return {**entries, f"{contender}_micro_batch": found["micro_batch"]}
    flops = found["rate"] * useful_flops(WORKLOADS[name].split(), config)
    return {
        **entries,
        "useful_flops": flops,
        "useful_share_of_matrix_rate": flops / found["matrix_flops"],
        "peak_memory_gb": (found["device_bytes"] or found["host_bytes"]) / 1e9,
        **{
            key: found[key]
            for key in ("matrix_flops", "padding_share", "shapes", "compile_seconds")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default="bench.json")
    parser.add_argument("--datasets", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--attention", default="auto", help="our runtime.attention")
    parser.add_argument("--whole-step", action="store_true", help="on a CPU, do not sample ours")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    config = TINY_VILT if args.tiny else VILT
    results = {
        name: compare(name, args.contenders, config, args.attention, args.whole_step)
        for name in args.datasets
    }
    args.out.write_text(json.dumps(results, indent=2) + "\n")
    for name, found in results.items():
        rivals = [rival for rival in CONTENDERS[1:] if {"ours", rival} <= found.keys()]
        for rival in rivals:
            print(f"{name}: {found['ours'] / found[rival]:.2f} times {rival}")


if __name__ == "__main__":
    main()
