"""Times everything that users call with `recipes/fast`, each call in a new process.

    python -m benchmarks.commands [--data table text+image] [--calls train predict] [--peers]

Each dataset is measured at a small size, and at ten times that. The calls come in the order that a
user would make them, from an empty cache. A call's first time is "cold", and its second is "warm".
Then we are compared with the peers on OpenMoji. The exit status is 1 if a call fails, or if its
time or memory grows faster than the rows. An option that is given no values leaves its part out.
"""

import argparse
import pathlib
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.commands import comparisons, datasets, processes, results
from benchmarks.commands.calls import COMMANDS, IN_PYTHON, NEED_A_RUN, PEER, Calls
from benchmarks.commands.results import COLD, SIZES, STATES, Result

DATASETS = ("table", "text+image+audio+video+features")
CALLS = (*COMMANDS, PEER)
GROWTH = 10  # The large size over the small one.


def parse_options() -> argparse.Namespace:
    """Returns the command line's options."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    data_help = (
        f"openmoji; any of the generated {', '.join(datasets.KINDS)}, joined by +; or a folder "
        "with train.csv, val.csv and test.csv, whose classes are in the column label"
    )
    parser.add_argument("--data", nargs="*", default=DATASETS, help=data_help)
    parser.add_argument("--inputs", default="image=image,text=text", help="a folder's data.inputs")
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    warm_help = "the sizes at which each call is made a second time"
    parser.add_argument("--warm", nargs="*", choices=SIZES, default=["small"], help=warm_help)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the generated rows")
    parser.add_argument("--peers", nargs="*", choices=comparisons.JOBS, default=comparisons.JOBS)
    parser.add_argument("--torch-python", default=sys.executable, help="runs the plain script")
    parser.add_argument("--out", type=pathlib.Path, help="a JSON file for the measurements")
    show_help = "measure nothing, but show these files of --out together"
    parser.add_argument("--show", nargs="+", type=pathlib.Path, help=show_help)
    return parser.parse_args()


def open_dataset(name: str, options: argparse.Namespace, scratch: pathlib.Path) -> datasets.Dataset:
    """Returns the user's folder or a newly written dataset, once its encoders are downloaded."""
    if datasets.can_write(name):
        dataset = datasets.Dataset(name, scratch / "data", datasets.inputs_of(name))
        arguments = [name, str(dataset.folder), str(options.scale)]
        processes.run([*IN_PYTHON, "write_dataset", *arguments], scratch)
    else:
        dataset = datasets.Dataset(name, pathlib.Path(name).resolve(), options.inputs)
        if not all(dataset.table(split).exists() for split in datasets.SPLITS):
            raise SystemExit(f"{name} is no folder with train.csv, val.csv and test.csv.")
    if not set(dataset.kinds.values()) <= {"table", "features"}:
        processes.run([*IN_PYTHON, "download_encoders", dataset.inputs], scratch)
    return dataset


def measure_calls(calls: Calls, size: str, options: argparse.Namespace) -> Iterator[Result]:
    """Yields the measurements of the chosen calls, on one dataset at one size."""
    names = options.calls
    states = STATES if size in options.warm else [COLD]
    dataset = calls.dataset
    rows = dataset.count_rows()
    if "train" not in names and set(names) & set(NEED_A_RUN):
        calls.measure("train", repeat=0)
    for command in COMMANDS:
        if command in names:
            for repeat, state in enumerate(states):
                measurement = calls.measure(command, repeat)
                yield Result(dataset.name, rows, command, measurement, size, state)
    if PEER in names:
        for peer, measurement in calls.measure_peer():
            yield Result(dataset.name, rows, peer, measurement, size, COLD)


def measure(options: argparse.Namespace) -> Iterator[Result]:
    """Yields all the measurements that the options ask for."""
    for name in options.data:
        with tempfile.TemporaryDirectory() as temporary:
            scratch = pathlib.Path(temporary)
            large = open_dataset(name, options, scratch)
            by_size = {"small": large.thinned(scratch / "thinned", GROWTH), "large": large}
            for size in options.sizes:
                calls = Calls(by_size[size], scratch / size, options.torch_python)
                yield from measure_calls(calls, size, options)
    if options.peers:
        with tempfile.TemporaryDirectory() as temporary:
            scratch = pathlib.Path(temporary)
            dataset = open_dataset(datasets.OPENMOJI, options, scratch)
            calls = Calls(dataset, scratch / "calls", options.torch_python)
            for call, measurement in comparisons.compare(calls, options.peers):
                yield Result(dataset.name, dataset.count_rows(), call, measurement)


def main() -> None:
    """Prints each measurement as it is made, and then the tables."""
    options = parse_options()
    found: list[Result] = []
    problems = []
    if options.show:
        found = [result for path in options.show for result in results.read(path)]
    else:
        try:
            for result in measure(options):
                print(result, file=sys.stderr, flush=True)
                found.append(result)
                if options.out:
                    results.write(options.out, found)
        except processes.Failed as failure:
            problems.append(str(failure))
    print(results.tables(found))
    problems += results.grown_too_fast(found)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
