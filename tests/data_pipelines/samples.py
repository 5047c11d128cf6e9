"""Small files for the data tests."""

import csv
import io
import json
import pathlib

import numpy as np
import openpyxl
import pyarrow as pa
import tokenizers
from PIL import Image

from data_pipelines.dataset import Row
from data_pipelines.modalities.images import ImageModality, ImageRule
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.modalities.text import TemplatedText, Text
from data_pipelines.reading import open_source
from data_pipelines.settings import DataSettings, UserSourceSettings
from data_pipelines.sources.rows import BadRows
from data_pipelines.store import survey

REFERENCE = pathlib.Path(__file__).parent.parent / "reference" / "vilt"
TOKENIZER = tokenizers.Tokenizer.from_str(
    tokenizers.BertWordPieceTokenizer(str(REFERENCE / "backbone" / "vocab.txt")).to_str()
)


def preprocessor(limit=16, rule=("square", 12, 4)):
    return Preprocessor((Text("text", TOKENIZER, limit), ImageModality("image", ImageRule(*rule))))


def worded(template, tokenizer=TOKENIZER):
    return Preprocessor((TemplatedText("text", tokenizer, 16, template),))


def example_of(preprocessor, **inputs):
    return preprocessor.encode(Row("", inputs)).example


PREPROCESSOR = preprocessor()


def noise(seed, height=12, width=12):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_csv(path, rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return write(path, text.getvalue())


def write_json_lines(path, rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_arrow(path, rows):
    table = pa.Table.from_pylist(rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def pets(folder, numbers):
    """Returns rows of alternating cats and dogs; row n's image is `noise(n)`."""
    for number in numbers:
        write(folder / "images" / f"{number}.png", encoded(noise(number)))
    return [
        {
            "id": f"{n:03}",
            "image": f"images/{n}.png",
            "text": f"a farm {n}",
            "label": ["cat", "dog"][n % 2],
        }
        for n in numbers
    ]


def pet_tables(folder):
    """Writes 6 training, 2 validation and 2 test rows, and returns them by split."""
    numbers = {"train": range(6), "val": range(6, 8), "test": range(8, 10)}
    rows = {split: pets(folder, some) for split, some in numbers.items()}
    for split, some in rows.items():
        write_csv(folder / f"{split}.csv", some)
    return rows


def plan_of_tables(path, names=("x",), rules=None, **settings):
    """Plans the splits of a table input with these columns, which stores nothing."""
    data = DataSettings(path=str(path), inputs=f"facts=table:{'+'.join(names)}", **settings)
    return _plan(data, names, rules)


def plan_of_source(source, **settings):
    data = UserSourceSettings(name="own:Rows", inputs="facts=table:x", source=source, **settings)
    return _plan(data, ("x",), None)


def _plan(data, names, rules):
    bad_rows = BadRows("error")
    preprocessor = Preprocessor((TableModality("facts", tuple(names)),), rules)
    plan = survey.survey(open_source(data), data, preprocessor, bad_rows)
    bad_rows.settle()
    return plan


def examples_of(split):
    return list(split.read(enumerate(split.index.cases)))


def plain(example):
    """Returns an example as lists, which compare by value."""
    return {name: values.tolist() for name, values in example.items()}


def contents(dataset):
    return {
        name: (
            split.index.ids.tolist(),
            split.index.items.tolist(),
            split.index.labels.tolist(),
            [plain(example) for example in examples_of(split)],
        )
        for name, split in dataset.splits.items()
    }
