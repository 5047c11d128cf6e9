"""Times the input pipeline alone at ViLT's image size, and estimates Food-101's size on disk.

    python benchmarks/input_pipeline.py [PHOTOGRAPH ...]

By default it uses the three photographs that come with scikit-learn and Matplotlib.
"""

import argparse
import csv
import io
import json
import pathlib
import tempfile
import time
from collections.abc import Callable
from importlib import resources

import numpy as np
import tensorflow as tf
import tokenizers
from PIL import Image, ImageOps

from data_pipelines import missing, parallel
from data_pipelines.dataset import Split
from data_pipelines.modalities import images
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.text import Text
from data_pipelines.settings import DataSettings
from data_pipelines.store import records
from data_pipelines.store.prepare import prepare

HEIGHT, WIDTH = 384, 512
FOOD101_IMAGES = 90_688
VOCABULARY = pathlib.Path(__file__).parent.parent / "tests/reference/vilt/backbone/tokenizer.json"
PHOTOGRAPHS = [
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
]


def write_table(folder: pathlib.Path, photographs: list[Image.Image], count: int) -> None:
    for number, photograph in enumerate(photographs):
        photograph.save(folder / f"{number}.bmp")
    for split, rows in [("train", count), ("val", 2), ("test", 2)]:
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "text", "label"])
            for row in range(rows):
                writer.writerow([f"{row % len(photographs)}.bmp", "a quiet farm " * 5, row % 2])


def time_reading(split: Split, cases: np.ndarray, epochs: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(cases)) for _ in range(epochs)])
    start, start_cpu = time.perf_counter(), time.process_time()
    reader = split.read(zip(order, cases[order], strict=True))
    next(reader)
    first = time.perf_counter() - start
    count = 1 + sum(1 for _ in reader)
    return {
        "examples_per_second_per_core": count / (time.perf_counter() - start) / parallel.cores(),
        "examples_per_cpu_second": count / (time.process_time() - start_cpu),
        "seconds_to_first_example": first,
    }


def time_codec(
    pixels: list[np.ndarray], pack: Callable[[np.ndarray], bytes], unpack: Callable[[bytes], object]
) -> dict[str, float]:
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
    parser.add_argument("--examples", type=int, default=900)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    paths = args.photographs or [str(resources.files(package) / x) for package, x in PHOTOGRAPHS]
    photographs = [ImageOps.fit(images.decode(path), (WIDTH, HEIGHT)) for path in paths]
    tokenizer = tokenizers.Tokenizer.from_file(str(VOCABULARY))
    rule = images.ImageRule("vilt", 384, 32)
    preprocessor = Preprocessor((Text("text", tokenizer, 512), images.Picture("image", rule)))

    with tempfile.TemporaryDirectory() as folder:
        write_table(pathlib.Path(folder), photographs, args.examples)
        dataset = prepare(DataSettings(path=folder, cache_dir=f"{folder}/cache"), preprocessor)
        split = dataset.splits["train"]
        size = sum(path.stat().length for path in dataset.folder.glob("*train*")) / args.examples
        list(split.read([(0, 0)]))  # Traces the pipeline, once in a process.
        masked = missing.draw_cases(
            split.index, dataset.modalities, missing_type="both", rate=0.7, seed=0, split="train"
        )
        results = {
            "cores": parallel.cores(),
            "complete": time_reading(split, split.index.cases, args.epochs),
            "70% both missing": time_reading(split, masked, args.epochs),
            "food101_gigabytes": size * FOOD101_IMAGES / 1e9,
        }
    pixels = [np.asarray(photograph) for photograph in photographs]
    unpack = tf.function(
        lambda packed: records.unpack_image(packed, [HEIGHT, WIDTH]), autograph=False
    )
    results["stored_codec"] = time_codec(
        pixels, records.pack_image, lambda x: unpack(tf.constant(x))
    )
    results["png"] = time_codec(pixels, to_png, tf.io.decode_png)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
