"""A tiny ViLT and a small table that it can learn, for tests of whole runs."""

import csv
import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
from PIL import Image

import mmprompt_jax

ROOT = pathlib.Path(__file__).parent.parent
REFERENCE = ROOT / "tests/reference/vilt"
BACKBONE = REFERENCE / "backbone"
CLASSES = {"dawn": (240, 120, 20), "farm": (20, 200, 40), "rain": (30, 40, 230)}
FILLER = ["a", "the", "and", "on", "every", "quiet", "loud", "last", "about", "story"]


def write_backbone(folder, **changes):
    """The reference ViLT's first two layers, which compile in half the time."""
    shutil.copytree(BACKBONE, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2, **changes}))
    return folder


def write_table(folder, sizes=(("train", 44), ("val", 13), ("test", 17))):
    """Each example's class shows in its image's colour and in its text's first word."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    for split, size in sizes:
        rows = [["id", "image", "text", "label"]]
        for number in range(size):
            name, (label, colour) = f"{split}{number}", list(CLASSES.items())[number % 3]
            pixels = rng.normal(colour, 20, (64, rng.choice([64, 100]), 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"images/{name}.png")
            text = " ".join([label, *rng.choice(FILLER, rng.integers(0, 8))])
            rows.append([name, f"images/{name}.png", text, label])
        with open(folder / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)
    write_backbone(folder / "backbone")
    return folder


def overrides(table, **changes):
    """Six steps an epoch, the last one partial. Write a key's dots as double underscores."""
    return {
        "data.path": str(table),
        "data.image_size": 64,
        "data.max_text_length": 16,
        "backbone.name": str(table / "backbone"),
        "prompt.length": 2,
        "train.batch_size": 8,
        "train.epochs": 2,
        "missing.val.rate": 0.7,
        "missing.test.rate": 0.7,
        "runtime.max_shapes": 1,
        **{key.replace("__", "."): value for key, value in changes.items()},
    }


def config(table, **changes):
    return mmprompt_jax.load_config("table", overrides(table, **changes))


def flags(table, **changes):
    settings = overrides(table, **changes).items()
    return ["--config=table", *(f"--config.{key}={value}" for key, value in settings)]


def command(*arguments):
    return [sys.executable, str(ROOT / "launch.py"), *map(str, arguments)]


def launch(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)
