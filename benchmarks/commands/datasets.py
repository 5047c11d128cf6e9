"""Writes the benchmark's datasets, each as train.csv, val.csv and test.csv with their files."""

import csv
import functools
import itertools
import json
import pathlib
import wave
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines import inputs

OPENMOJI = "openmoji"
SPLITS = ("train", "val", "test")
SPLIT_SHARES = (0.7, 0.1, 0.2)
CLASSES = 4
TABLE_COLUMNS = [f"x{number}" for number in range(60)]
FEATURE_WIDTH = 256
SAMPLE_RATE = 48_000

Cells = dict[str, Any]  # One row of a table, by column.


class Dataset(NamedTuple):
    """Names a folder with the three tables, and the value of `data.inputs` that reads them."""

    name: str
    folder: pathlib.Path
    inputs: str

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of input that each column holds."""
        return {column: each.kind for each in inputs.parse(self.inputs) for column in each.columns}

    def table(self, split: str) -> pathlib.Path:
        """Returns the path of a split's table."""
        return self.folder / f"{split}.csv"

    def count_rows(self) -> int:
        """Returns the number of rows in all splits."""
        return sum(sum(1 for _ in read_rows(self.table(split))) for split in SPLITS)

    def thinned(self, folder: pathlib.Path, step: int) -> "Dataset":
        """Returns a copy in a new folder with one row in `step`, and links to the same files."""
        copy = self._replace(folder=folder)
        folder.mkdir()
        for split in SPLITS:
            rows = itertools.islice(read_rows(self.table(split)), 0, None, step)
            write_rows(copy.table(split), rows)
        for path in self.folder.resolve().iterdir():
            if not (folder / path.name).exists():
                (folder / path.name).symlink_to(path)
        return copy


def read_rows(table: pathlib.Path) -> Iterable[Cells]:
    """Yields the rows of a CSV file."""
    with table.open(newline="", encoding="utf-8") as file:
        yield from csv.DictReader(file)


def write_rows(table: pathlib.Path, rows: Iterable[Cells]) -> None:
    """Writes a CSV file with the columns of the first row."""
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            if number == 0:
                writer.writerow(row)
            writer.writerow(row.values())


@functools.cache
def _emoji() -> list[Cells]:
    """Returns the rows of the demo's data."""
    import pyarrow.parquet

    from data_pipelines.sources import demo

    return pyarrow.parquet.read_table(demo.PATH).to_pylist()


@functools.cache
def _words() -> np.ndarray:
    """Returns the distinct words of the demo's texts, in alphabetical order."""
    return np.unique([word for row in _emoji() for word in row["text"].split() if word.isalpha()])


# Each of these returns the cells of one input, which carry a noisy sign of the label. Any file is
# written to `path`, with a suffix.


def _text(label: int, path: pathlib.Path, rng: np.random.Generator) -> Cells:
    """Returns 10 to 80 random words, two of which are typical of the class."""
    words = [*rng.choice(_words(), rng.integers(8, 79)), *rng.choice(_words()[label::200], 2)]
    return {"text": " ".join(rng.permutation(words))}


def _image(label: int, path: pathlib.Path, rng: np.random.Generator) -> Cells:
    """Returns a JPEG file of 640 by 480 pixels, with smooth random colours."""
    from PIL import Image

    image = Image.fromarray(_colours(label, rng)).resize((640, 480), Image.Resampling.BICUBIC)
    image.save(path.with_suffix(".jpg"))
    return {"image": f"files/{path.name}.jpg"}


def _audio(label: int, path: pathlib.Path, rng: np.random.Generator) -> Cells:
    """Returns a WAV file with one to three seconds of a tone in noise."""
    times = np.arange(rng.integers(SAMPLE_RATE, 3 * SAMPLE_RATE)) / SAMPLE_RATE
    pitch = 200 * 2 ** rng.normal(label, 0.4)
    samples = np.sin(2 * np.pi * pitch * times) + rng.uniform(-1, 1, len(times))
    with wave.open(str(path.with_suffix(".wav")), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((9999 * samples).astype(np.int16).tobytes())
    return {"audio": f"files/{path.name}.wav"}


def _video(label: int, path: pathlib.Path, rng: np.random.Generator) -> Cells:
    """Returns an MP4 file with one second of random colours, and no sound."""
    import av

    frames = [_colours(label, rng).repeat(16, 0).repeat(16, 1) for _ in range(8)]
    with av.open(str(path.with_suffix(".mp4")), "w") as file:
        stream = file.add_stream("mpeg4", rate=8, width=128, height=96)
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            file.mux(stream.encode(frame))
    return {"video": f"files/{path.name}.mp4"}


def _table(label: int, path: pathlib.Path, rng: np.random.Generator) -> Cells:
    """Returns 60 numbers, where the class shifts one column and widens another."""
    values = rng.normal(size=len(TABLE_COLUMNS))
    values[label] += 1.5
    values[CLASSES + label] *= 3
    return dict(zip(TABLE_COLUMNS, values.round(4).tolist(), strict=True))


def _features(label: int, path: pathlib.Path, rng: np.random.Generator) -> Cells:
    """Returns a vector, written as a list."""
    vector = rng.normal(size=FEATURE_WIDTH)
    vector[label::CLASSES] += 0.2
    return {"features": json.dumps(vector.round(3).tolist())}


def _colours(label: int, rng: np.random.Generator) -> np.ndarray:
    """Returns 6 by 8 random pixels, which are darker in a higher class."""
    return rng.integers(0, 256 - 40 * label, (6, 8, 3), np.uint8)


class Kind(NamedTuple):
    """Says how to generate one kind of input, and how many rows the large dataset has."""

    cells: Callable[[int, pathlib.Path, np.random.Generator], Cells]
    rows: int


KINDS = {
    "text": Kind(_text, 400),
    "image": Kind(_image, 400),
    "audio": Kind(_audio, 200),
    "video": Kind(_video, 200),
    "table": Kind(_table, 20_000),
    "features": Kind(_features, 10_000),
}


def can_write(name: str) -> bool:
    """Returns whether a name is that of a dataset which `write` makes."""
    return name == OPENMOJI or set(name.split("+")) <= set(KINDS)


def inputs_of(name: str) -> str:
    """Returns the `data.inputs` of "openmoji", or of generated kinds such as "audio+video"."""
    kinds = ["image", "text"] if name == OPENMOJI else name.split("+")
    columns = {"table": ":" + "+".join(TABLE_COLUMNS)}
    return ",".join(f"{kind}={kind}{columns.get(kind, '')}" for kind in kinds)


def write(name: str, folder: pathlib.Path, scale: float) -> None:
    """Writes "openmoji", or generated kinds such as "audio+video" with `scale` times the rows."""
    (folder / "files").mkdir(parents=True)
    if name == OPENMOJI:
        _write_openmoji(folder)
    else:
        _write_generated([KINDS[kind] for kind in name.split("+")], folder, scale)


def _write_openmoji(folder: pathlib.Path) -> None:
    """Writes the demo's data as a user would have it, with a file for each image."""
    rows: dict[str, list[Cells]] = {split: [] for split in SPLITS}
    for row in _emoji():
        image = f"files/{row['id']}.jpg"
        (folder / image).write_bytes(row["image"])
        rows[row["split"]].append({"image": image, "text": row["text"], "label": row["label"]})
    for split in SPLITS:
        write_rows(folder / f"{split}.csv", rows[split])


def _write_generated(kinds: Sequence[Kind], folder: pathlib.Path, scale: float) -> None:
    """Writes rows with an input of each kind. The slowest kind decides how many there are."""
    rng = np.random.default_rng(0)
    count = scale * min(kind.rows for kind in kinds)

    def row(name: str) -> Cells:
        label = int(rng.integers(CLASSES))
        cells: Cells = {}
        for kind in kinds:
            cells |= kind.cells(label, folder / "files" / name, rng)
        return cells | {"label": f"class {label}"}

    for split, share in zip(SPLITS, SPLIT_SHARES, strict=True):
        names = (f"{split}-{number}" for number in range(round(share * count)))
        write_rows(folder / f"{split}.csv", map(row, names))
