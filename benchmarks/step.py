"""Whole training steps of full-size ViLT, side by side: ours and two PyTorch baselines."""

import argparse
import json
import multiprocessing
import pathlib
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.workload import TINY_VILT, VILT, WORKLOADS, useful_flops

CONTENDERS = ("ours", "torch_padded", "torch_tuned")


def measure(contender: str, names: list[str], config: dict, attention: str) -> dict[str, dict]:
    found = {}
    for name in names:
        if contender == "ours":
            from benchmarks import ours

            found[name] = ours.measure(WORKLOADS[name], config, attention)
        else:
            from benchmarks import torch_steps

            found[name] = torch_steps.measure(WORKLOADS[name], config, contender == "torch_tuned")
        unit = 1 if sys.platform == "darwin" else 1024
        found[name]["host_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        print(f"{name}, {contender}: {found[name]['rate']:.4g} examples/s", flush=True)
    return found


def compare(
    names: list[str], contenders: list[str], config: dict, attention: str
) -> dict[str, dict]:
    results: dict[str, dict] = {name: {} for name in names}
    platforms = set()
    for contender in contenders:
        # A process of its own, so that it has all the memory and its peak is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            measured = pool.submit(measure, contender, names, config, attention).result()
            for name, found in measured.items():
                results[name] |= _entries(contender, found, name, config)
                platforms.add(found["platform"])
        if len(platforms) > 1:
            raise SystemExit(f"The contenders ran on {platforms}. On a GPU: make bench JAX=cuda13")
    return results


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
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    results = compare(
        args.datasets, args.contenders, TINY_VILT if args.tiny else VILT, args.attention
    )
    args.out.write_text(json.dumps(results, indent=2) + "\n")
    for name, found in results.items():
        rivals = [rival for rival in CONTENDERS[1:] if {"ours", rival} <= found.keys()]
        for rival in rivals:
            print(f"{name}: {found['ours'] / found[rival]:.2f} times {rival}")


if __name__ == "__main__":
    main()
