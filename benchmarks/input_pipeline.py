"""Times the way from prepared files to the device, at ViLT's image size with 70% `both` missing.

    python -m benchmarks.input_pipeline [PHOTOGRAPH ...]

By default it uses the three photographs that come with scikit-learn and Matplotlib. It times three
ways of loading, which take turns so that a busy machine slows them alike:

- "one by one": whole images are padded on the host, as for an image tower of your own.
- "joined": only the real patches are sent, which is the default.
- "held": the patches are on the device already.
"""

import argparse
import csv
import dataclasses
import functools
import io
import json
import pathlib
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import resources

import jax
import numpy as np
import tensorflow as tf
import tokenizers
from PIL import Image, ImageOps

from benchmarks.ours import RUN_STEPS
from benchmarks.random_vilt import RandomVilt
from benchmarks.workload import BATCH_SIZE, SEED, TINY_VILT, WORKLOADS, draw_cases
from data_pipelines import parallel
from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.sampler import Sampler
from data_pipelines.dataset import IMAGE_TEXT, Split
from data_pipelines.modalities import images
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.text import Text
from data_pipelines.settings import DataSettings
from data_pipelines.store import records, serialization
from data_pipelines.store.prepare import prepare
from mmprompt_jax.engine.hardware import ACCELERATOR

HEIGHT, WIDTH = 384, 512
STEPS = 12  # In one turn.
FOOD101_IMAGES = 90_688
VOCABULARY = pathlib.Path(__file__).parent.parent / "tests/reference/vilt/backbone/tokenizer.json"
PHOTOGRAPHS = [
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
]


def write_table(folder: pathlib.Path, photographs: list[Image.Image], count: int) -> None:
    """Writes a dataset whose `count` training rows cycle through the photographs."""
    for number, photograph in enumerate(photographs):
        photograph.save(folder / f"{number}.bmp")
    for split, rows in [("train", count), ("val", 2), ("test", 2)]:
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "text", "label"])
            for row in range(rows):
                writer.writerow([f"{row % len(photographs)}.bmp", "a quiet farm " * 5, row % 2])


def without_joining(micro: MicroBatch) -> MicroBatch:
    """Returns the micro-batch in a shape that has its patches padded on the host."""
    return dataclasses.replace(micro, shape=micro.shape._replace(patches=()))


def loaders(split: Split) -> dict[str, Callable[[range], int]]:
    """Returns functions that put some steps' batches on the device, and count the examples."""
    bench = RandomVilt(WORKLOADS["food101"], TINY_VILT, {"runtime.device_data_gb": 100.0})
    # Batches as for one accelerator, where the loader's speed matters.
    engine = dataclasses.replace(bench.engine(), tokens=ACCELERATOR.tokens, accelerated=True)
    masks = functools.partial(draw_cases, split)
    sampler = Sampler(split.index, IMAGE_TEXT, masks, False, BATCH_SIZE, SEED)
    layout = engine.model.layout
    held = engine.preload(split, reads=sys.maxsize)
    packer = sampler.packer(layout, engine.cost_model, RUN_STEPS, limit=2)

    def load(source: Split, joined: bool, steps: range) -> int:
        planned = sampler.micro_batches(steps, layout, packer)
        if not joined:
            planned = map(without_joining, planned)
        count = 0
        for micro, batch in engine.load(source, planned):
            jax.block_until_ready(batch)
            count += len(micro.positions)
        return count

    return {
        "one by one": functools.partial(load, split, False),
        "joined": functools.partial(load, split, True),
        "held": functools.partial(load, held, True),
    }


def time_loading(loaders: dict[str, Callable[[range], int]], turns: int) -> dict[str, dict]:
    """Returns each loader's examples a second, by the clock and by CPU time."""
    totals = {name: np.zeros(3) for name in loaders}  # Examples, seconds and CPU seconds.
    for turn in range(turns + 1):
        for name, load in loaders.items():
            start, start_cpu = time.perf_counter(), time.process_time()
            count = load(range(turn * STEPS, (turn + 1) * STEPS))
            if turn:  # The first traces the pipeline.
                totals[name] += count, time.perf_counter() - start, time.process_time() - start_cpu
    return {
        name: {
            "examples": int(count),
            "examples_per_second_per_core": count / seconds / parallel.cores(),
            "examples_per_cpu_second": count / cpu_seconds,
        }
        for name, (count, seconds, cpu_seconds) in totals.items()
    }


def time_codec(
    pixels: list[np.ndarray], pack: Callable[[np.ndarray], bytes], unpack: Callable[[bytes], object]
) -> dict[str, float]:
    """Returns an image's mean size once packed, and the CPU time to pack and to unpack it."""
    unpack(pack(pixels[0]))
    start = time.process_time()
    packed = [pack(image) for image in pixels * 20]
    middle = time.process_time()
    for content in packed:
        unpack(content)
    return {
        "kilobytes": float(np.mean([len(content) for content in packed])) / 1e3,
        "write_cpu_ms": 1e3 * (middle - start) / len(packed),
        "read_cpu_ms": 1e3 * (time.process_time() - middle) / len(packed),
    }


def to_png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="*")
    parser.add_argument("--examples", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", choices=["one by one", "joined", "held"], help="for a profiler")
    args = parser.parse_args()
    default_paths = [str(resources.files(package) / path) for package, path in PHOTOGRAPHS]
    paths = args.photographs or default_paths
    photographs = [ImageOps.fit(images.decode(path), (WIDTH, HEIGHT)) for path in paths]
    tokenizer = tokenizers.Tokenizer.from_file(str(VOCABULARY))
    rule = images.ImageRule("vilt", 384, 32)
    preprocessor = Preprocessor((Text("text", tokenizer, 512), images.ImageModality("image", rule)))

    with tempfile.TemporaryDirectory() as folder:
        write_table(pathlib.Path(folder), photographs, args.examples)
        dataset = prepare(DataSettings(path=folder, cache_dir=f"{folder}/cache"), preprocessor)
        split = dataset.splits["train"]
        size = sum(path.stat().length for path in dataset.folder.glob("*train*")) / args.examples
        ways = {name: load for name, load in loaders(split).items() if args.only in (None, name)}
        results = {
            "cores": parallel.cores(),
            **time_loading(ways, args.turns),
            "food101_gigabytes": size * FOOD101_IMAGES / 1e9,
        }
    pixels = [np.asarray(photograph) for photograph in photographs]
    unpack = tf.function(
        lambda packed: records.unpack_image(packed, [HEIGHT, WIDTH]), autograph=False
    )
    results["stored_codec"] = time_codec(
        pixels, serialization.pack_pixels, lambda packed: unpack(tf.constant(packed))
    )
    results["png"] = time_codec(pixels, to_png, tf.io.decode_png)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
