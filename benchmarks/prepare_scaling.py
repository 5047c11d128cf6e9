"""Measures how the time and memory of preparing grow with the number of examples, at 84 px.

    python benchmarks/prepare_scaling.py [--sizes 5000 50000]

Each size is a table of distinct image files, made from the demo's, and gets a fresh process.
"""

import argparse
import csv
import importlib
import itertools
import json
import multiprocessing
import pathlib
import resource
import sys
import tempfile
import time
from concurrent import futures

import tokenizers

from data_pipelines.modalities.images import ImageRule, Picture
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.text import Text
from data_pipelines.settings import DataSettings
from data_pipelines.sources import demo
from data_pipelines.store.prepare import prepare

VOCABULARY = pathlib.Path(__file__).parent.parent / "tests/reference/vilt/backbone/tokenizer.json"


def write_table(folder: pathlib.Path, count: int) -> None:
    rows = itertools.cycle(demo.source(DataSettings(name="demo")).rows("train"))
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "image", "text", "label"])
        for number, row in enumerate(itertools.islice(rows, count)):
            # Decoders ignore what follows a JPEG's end, but it makes every file's hash differ.
            (folder / f"{number}.jpg").write_bytes(row.inputs["image"] + str(number).encode())
            writer.writerow([number, f"{number}.jpg", row.inputs["text"], row.labels[0]])


def measure(folder: str) -> dict[str, float]:
    importlib.import_module("data_pipelines.store.builder")  # A fixed cost would flatter the ratio.
    tokenizer = tokenizers.Tokenizer.from_file(str(VOCABULARY))
    preprocessor = Preprocessor(
        (Text("text", tokenizer, 24), Picture("image", ImageRule("square", 84, 14)))
    )
    results = {}
    for name in ("prepare_seconds", "reopen_seconds"):
        start = time.perf_counter()
        prepare(DataSettings(path=folder, cache_dir=f"{folder}/cache"), preprocessor)
        results[name] = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return results | {"peak_megabytes": peak * (1 if sys.platform == "darwin" else 1024) / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs=2, default=[5_000, 50_000])
    results = {}
    for count in parser.parse_args().sizes:
        fresh = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            write_table(pathlib.Path(folder), count)
            results[str(count)] = fresh.submit(measure, folder).result()
    small, large = results.values()
    results["ratio"] = {name: large[name] / small[name] for name in small}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
