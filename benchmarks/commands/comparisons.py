"""Compares training, predicting and serving with their peers, on a dataset of texts and images."""

import itertools
import sys
from collections.abc import Collection

from benchmarks.commands import datasets, processes
from benchmarks.commands.calls import IN_PYTHON, MMPROMPT, Calls, NamedMeasurements
from benchmarks.commands.results import STATES

JOBS = ("training", "predicting", "serving")
PREDICTED_ROWS = 200


def compare(calls: Calls, jobs: Collection[str]) -> NamedMeasurements:
    """Trains the run that all of `JOBS` need, and yields the measurements of those given."""
    yield "train from empty caches", calls.measure("train", repeat=0)
    if "training" in jobs:
        yield from calls.measure_peer()
        yield "train with another seed", calls.measure("train", repeat=1)
    if "predicting" in jobs:
        yield from _predicting(calls)
    if "serving" in jobs:
        yield from _serving(calls)


def _predicting(calls: Calls) -> NamedMeasurements:
    """Yields `predict` with an empty cache and again, and then its arithmetic alone."""
    table = calls.dataset.folder / "to-predict.csv"
    rows = (datasets.read_rows(calls.dataset.table(split)) for split in ("test", "val"))
    datasets.write_rows(table, itertools.islice(itertools.chain(*rows), PREDICTED_ROWS))
    cache = calls.folder / "predict-cache"
    for state in STATES:
        output = calls.folder / f"predictions-{state}.csv"
        flags = [f"--workdir={calls.workdir}", f"--input={table}", f"--output={output}"]
        measurement = processes.run([*MMPROMPT, "predict", *flags], cache)
        yield f"predict {PREDICTED_ROWS} rows, {state}", measurement
    timed = processes.run([*IN_PYTHON, "arithmetic", calls.workdir, table], cache)
    yield "the arithmetic of that", {"seconds": float(timed["last_line"])}


def _serving(calls: Calls) -> NamedMeasurements:
    """Yields the ways to answer for a text alone: an int8 export, and plain ONNX Runtime."""
    export = calls.folder / "int8"
    flags = [f"--workdir={calls.workdir}", f"--output={export}", "--format=onnx", "--int8"]
    yield "export for ONNX Runtime in int8", calls.run([*MMPROMPT, "export", *flags])

    texts = [row["text"] for row in calls.requests()]
    command = [*MMPROMPT, "predict", f"--workdir={export}", f"--text={texts[0]}"]
    yield "predict one text from that export", calls.run(command)
    yield "serve texts from that export", calls.serve(export, [{"text": text} for text in texts])

    graph = calls.run([*IN_PYTHON, "download_onnx_peer"])["last_line"]
    files = [graph, export / "tokenizer.json"]
    start = calls.run([sys.executable, "-m", "benchmarks.onnx_peer", *files, texts[0]])
    latency = calls.run([*IN_PYTHON, "onnx_runtime_latency", *files, *texts])
    yield "plain ONNX Runtime in int8", start | {"request_ms": float(latency["last_line"])}
