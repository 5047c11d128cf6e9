"""Measures how the time and memory of preparing data grow with its size, for each kind of input.

    python -m benchmarks.prepare_scaling [--kinds tables images] [--scale 0.1]

Each kind is generated at one size and at ten times that, without validation or test rows, so that
preparing also finds duplicates and draws the splits. A fresh process prepares each dataset, opens
it again as a later run would, and reads all its examples once.
"""

import argparse
import csv
import dataclasses
import importlib
import itertools
import json
import multiprocessing
import pathlib
import resource
import sys
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import av
import numpy as np
import tokenizers

from data_pipelines.modalities.audio import RATE, Audio
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import ImageModality, ImageRule
from data_pipelines.modalities.modality import Modality
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.modalities.text import Text
from data_pipelines.modalities.video import Video
from data_pipelines.settings import DataSettings
from data_pipelines.sources import demo
from data_pipelines.store.prepare import prepare

VOCABULARY = pathlib.Path(__file__).parent.parent / "tests/reference/vilt/backbone/tokenizer.json"
IMAGE_RULE = ImageRule("square", 112, 14)
TABLE_COLUMNS = tuple(f"x{number}" for number in range(60))

Cells = dict[str, Any]  # One row of a table, by column.


def texts(folder: pathlib.Path, count: int, rng: np.random.Generator) -> Iterator[Cells]:
    """Yields rows with a text of 50 of the demo's words."""
    rows = demo.source(DataSettings(name="demo")).rows("train")
    words = np.array([word for row in rows for word in row.inputs["text"].split()])
    for _ in range(count):
        yield {"x": " ".join(rng.choice(words, 50))}


def images(folder: pathlib.Path, count: int, rng: np.random.Generator) -> Iterator[Cells]:
    """Yields rows that each have one of the demo's images as a file of its own."""
    rows = itertools.cycle(demo.source(DataSettings(name="demo")).rows("train"))
    for number, row in enumerate(itertools.islice(rows, count)):
        # Decoders ignore what follows a JPEG's end, but it makes every file's hash differ.
        (folder / f"{number}.jpg").write_bytes(row.inputs["image"] + str(number).encode())
        yield {"x": f"{number}.jpg"}


def sounds(folder: pathlib.Path, count: int, rng: np.random.Generator) -> Iterator[Cells]:
    """Yields rows with a WAV file of two seconds of noise, at three times the encoder's rate."""
    for number in range(count):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 3 * RATE, 0, "NONE", ""))
            file.writeframes(rng.integers(-9999, 9999, 6 * RATE, np.int16).tobytes())
        yield {"x": f"{number}.wav"}


def videos(folder: pathlib.Path, count: int, rng: np.random.Generator) -> Iterator[Cells]:
    """Yields rows with an MP4 file of one second of random colours."""
    for number in range(count):
        frames = rng.integers(0, 256, (8, 6, 8, 3), np.uint8).repeat(16, 1).repeat(16, 2)
        with av.open(str(folder / f"{number}.mp4"), "w") as file:
            stream = file.add_stream("mpeg4", rate=8, width=128, height=96)
            for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
                file.mux(stream.encode(frame))
        yield {"x": f"{number}.mp4"}


def tables(folder: pathlib.Path, count: int, rng: np.random.Generator) -> Iterator[Cells]:
    """Yields rows of 60 numbers with six decimals."""
    for _ in range(count):
        values = rng.normal(size=len(TABLE_COLUMNS)).round(6).tolist()
        yield dict(zip(TABLE_COLUMNS, values, strict=True))


def features(folder: pathlib.Path, count: int, rng: np.random.Generator) -> Iterator[Cells]:
    """Yields rows with the key of a vector of 512 numbers, which are all in one .npz file."""
    vectors = rng.standard_normal((count, 512), np.float32)
    by_key: dict[str, Any] = {f"key{number}": vector for number, vector in enumerate(vectors)}
    np.savez(folder / "x.npz", **by_key)
    for key in by_key:
        yield {"x": key}


class Kind(NamedTuple):
    """Says how to generate and read the data of one kind of input, which is called "x"."""

    rows: Callable[[pathlib.Path, int, np.random.Generator], Iterator[Cells]]
    count: int  # The rows of the smaller dataset.
    inputs: str  # The value of `data.inputs`.
    modality: Callable[[], Modality]


KINDS = {
    "texts": Kind(
        texts,
        5_000,
        "x=text:x",
        lambda: Text("x", tokenizers.Tokenizer.from_file(str(VOCABULARY)), 256),
    ),
    "images": Kind(images, 2_000, "x=image:x", lambda: ImageModality("x", IMAGE_RULE)),
    "sounds": Kind(sounds, 200, "x=audio:x", lambda: Audio("x")),
    "videos": Kind(videos, 100, "x=video:x", lambda: Video("x", IMAGE_RULE, 4)),
    "tables": Kind(
        tables,
        10_000,
        f"x=table:{'+'.join(TABLE_COLUMNS)}",
        lambda: TableModality("x", TABLE_COLUMNS),
    ),
    "features": Kind(features, 5_000, "x=features:x", lambda: Features("x", 4)),
}


def write_dataset(kind: str, folder: pathlib.Path, count: int) -> None:
    """Writes a table of `count` rows in five classes, and any files that it lists."""
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, cells in enumerate(KINDS[kind].rows(folder, count, np.random.default_rng(0))):
            if number == 0:
                writer.writerow([*cells, "label"])
            writer.writerow([*cells.values(), f"class {number % 5}"])


def peak_megabytes() -> float:
    """Returns the most memory that this process has used so far."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def measure(kind: str, folder: str) -> dict[str, float]:
    """Returns the seconds to prepare a folder, to open it again and to read it, and the memory."""
    for module in ("data_pipelines.store.builder", "scipy.sparse.csgraph", "scipy.special"):
        importlib.import_module(module)  # A fixed cost would flatter the ratios.
    preprocessor = Preprocessor((KINDS[kind].modality(),))
    settings = DataSettings(path=folder, cache_dir=f"{folder}/cache", inputs=KINDS[kind].inputs)
    megabytes_before = peak_megabytes()

    start = time.perf_counter()
    rules = prepare(settings, preprocessor).rules
    prepared = time.perf_counter()
    dataset = prepare(settings, dataclasses.replace(preprocessor, rules=rules))
    reopened = time.perf_counter()
    for split in dataset.splits.values():
        for _ in split.read(enumerate(split.index.cases.tolist())):
            pass
    return {
        "prepare_seconds": prepared - start,
        "reopen_seconds": reopened - prepared,
        "read_seconds": time.perf_counter() - reopened,
        "added_megabytes": peak_megabytes() - megabytes_before,
    }


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns a function's result from a new process, whose peak memory is its own."""
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies every size.")
    args = parser.parse_args()
    for kind in args.kinds:
        small_count = round(args.scale * KINDS[kind].count)
        for count in (small_count, 10 * small_count):
            with tempfile.TemporaryDirectory() as folder:
                in_fresh_process(write_dataset, kind, pathlib.Path(folder), count)
                results = in_fresh_process(measure, kind, folder)
            rounded = {name: round(value, 3) for name, value in results.items()}
            print(json.dumps({"kind": kind, "rows": count, **rounded}), flush=True)


if __name__ == "__main__":
    main()
