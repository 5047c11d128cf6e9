import base64
import csv
import gzip
import json
import lzma
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.formats.tables import is_blank
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources.table_rows import open_rows
from tests.data_pipelines.samples import (
    encoded,
    noise,
    write,
    write_csv,
    write_json_lines,
    write_workbook,
)

CLEAN = 'id,image,text,label\n007,a/b.png,"Café, ""au lait""\nto go",None\nNA,,5" nail,01|x\n'
SEMICOLONS = 'id;image;text;label\n007;a/b.png;"Café, ""au lait""\nto go";None\nNA;;5" nail;01|x\n'
EXPECTED = [
    ("007", "a/b.png", 'Café, "au lait"\nto go', ("None",)),
    ("NA", None, '5" nail', ("01", "x")),
]


def rows_of(path, **settings):
    return list(open_rows(epath.Path(path), DataSettings(**settings)).rows())


def notes_of(path, **settings):
    opened = open_rows(epath.Path(path), DataSettings(**settings))
    assert list(opened.rows()) == list(opened.rows())  # Twice, as preparing does.
    return opened.notes()


def read(path, **settings):
    rows = rows_of(path, **settings)
    assert not [row.problem for row in rows if row.problem]
    images = [x.inputs.get("image") for x in rows]
    images = [x.removeprefix(f"{path.parent}/") if isinstance(x, str) else x for x in images]
    return [
        (x.id, image, x.inputs.get("text"), x.labels) for x, image in zip(rows, images, strict=True)
    ]


SAVED_AGAIN = {
    "clean.csv": CLEAN,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "tabs.TSV": SEMICOLONS.replace(";", "\t"),
    "unicode text.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "windows.csv": CLEAN.replace("\n", "\r\n").replace("/", "\\").encode("cp1252"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "marked.csv": CLEAN.encode("utf-8-sig"),
    "titled.csv": 'Text, and "more\n\n' + CLEAN,
    "capitals.csv": CLEAN.replace("id,image,text,label", 'ID, Image ,"TEXT",Label,,'),
    "empty rows.csv": CLEAN.replace("\nNA,", "\n\n,,,\n  \nNA,") + ",,,\n\n",
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "packed.tsv.xz": lzma.compress(SEMICOLONS.replace(";", "\t").encode()),
    "joined.csv": CLEAN.replace("\nNA,", "\nid,image,text,label\nNA,"),
}


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(write(tmp_path / name, SAVED_AGAIN[name])) == EXPECTED


def test_json_and_parquet_read_the_same(tmp_path):
    rows = [dict(zip(["id", "Image", "text", "label"], row, strict=True)) for row in EXPECTED]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(write_json_lines(tmp_path / "a.jsonl", rows)) == EXPECTED
    assert read(write(tmp_path / "a.json", json.dumps(rows, indent=2))) == EXPECTED
    assert read(tmp_path / "a.parquet") == EXPECTED


def test_a_workbook_is_read_from_the_sheet_with_the_table(tmp_path):
    rows = [
        ["Films"],
        [],
        [None, "ID", "text", "label"],
        [None, 7, 1.5, True],
        [None, "007", "#N/A", 2],
    ]
    path = write_workbook(tmp_path / "a.xlsx", about=[["Made in May"]], films=rows)
    assert read(path) == [("7", None, "1.5", ("true",)), ("007", None, None, ("2",))]
    assert rows_of(path)[1].where == f"{path}, row 5"
    assert notes_of(path) == [
        "read sheet 'films', and not 'about'",
        "cells such as NA count as missing: 1 in 'text' (data.missing_markers)",
    ]
    with pytest.raises(UserError, match="sheet 'train' and on 'test'"):
        read(write_workbook(path, train=rows, test=rows))


def test_a_cell_that_only_looks_empty_makes_a_bad_row_if_it_is_read(tmp_path):
    rows = [
        [*[None] * 26, "note", "label", "text"],
        *([*[None] * 26, "=1+1", "a", text] for text in ("plain", "#REF!", "=AA2")),
    ]
    path = write_workbook(tmp_path / "a.xlsx", about=[["=2+2"]], films=rows)
    problems = [row.problem.partition(";")[0] for row in rows_of(path)]
    assert problems == [
        "",
        "its column 'text' holds the error #REF!",
        "its column 'text' holds a formula without a stored value",
    ]
    assert not rows_of(path, missing_markers="#REF!")[1].problem


def test_json_values_stay_as_written(tmp_path):
    lines = '{"id": 1.10, "text": 12345678901234567890123, "label": true}\n\n{}\n'
    lines += '{"id": "007", "img": "a.png", "text": NaN, "label": [1, "b"]}\n'
    assert read(write(tmp_path / "a.jsonl", lines)) == [
        ("1.10", None, "12345678901234567890123", ("true",)),
        ("007", "a.png", None, ("1", "b")),
    ]


def test_hugging_face_images_and_class_names(tmp_path):
    features = {
        "label": {"names": ["cat", "dog"], "_type": "ClassLabel"},
        "image": {"_type": "Image"},
    }
    images = [{"bytes": b"png", "path": "gone.png"}, {"bytes": None, "path": "a.png"}]
    table = pa.table({"image": images, "label": [1, -1]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [
        ("1", b"png", None, ("dog",)),
        ("2", "a.png", None, None),
    ]


@pytest.mark.parametrize("cell", ["a | b|a", "\"['a', 'b']\"", "['a' 'b']", '"[""a"", ""b""]"'])
def test_ways_to_write_several_labels(tmp_path, cell):
    assert read(write(tmp_path / "a.csv", f"text,label\nx,{cell}\n"))[0][3] == ("a", "b")


@pytest.mark.parametrize("cell", ['"[1, 3]"', "[1 3]", "1|3"])
def test_lists_of_class_numbers(tmp_path, cell):
    assert read(write(tmp_path / "a.csv", f"text,label\nx,{cell}\n"))[0][3] == ("1", "3")


@pytest.mark.parametrize("cell", ['"[0, 1, 0]"', "1|0|0"])
def test_a_flag_for_each_class_is_not_taken_for_two_classes(tmp_path, cell):
    (row,) = rows_of(write(tmp_path / "a.csv", f"text,label\nx,{cell}\n"))
    assert "a 0 or 1 for each class" in str(row.problem)


def test_quotes_are_plain_text_in_a_tsv_file_that_does_not_quote(tmp_path):
    path = write(tmp_path / "a.tsv", 'text\tlabel\n"Hi" she said\ta\n"open\tb\nlast\tc\n')
    assert [row[2] for row in read(path)] == ['"Hi" she said', '"open', "last"]


def test_a_table_may_lack_a_modality_and_have_other_columns(tmp_path):
    path = write(tmp_path / "a.csv", "image,taken,by\na.png,2024-01-02 10:00,Zoë\n")
    assert read(path) == [("1", "a.png", None, None)]


def test_configured_columns_and_encoding(tmp_path):
    path = write(tmp_path / "a.csv", "Plot Summary,text,genre\nЖизнь,x,a\n".encode("cp1251"))
    columns = Columns(text="plot_summary", label="Genre")
    assert read(path, columns=columns, encoding="cp1251") == [("1", None, "Жизнь", ("a",))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text,label\n1,"Hello,cat\n2,"x",dog\n', "row 2: a cell starts with a quote"),
        ("a.csv", 'id,text\n1,x\n\n2,"open\n3,y\n', "row 4: a cell starts with a quote"),
        ("a.csv", "1,a.png,hello,cat\n", "no header"),
        ("a.csv", "text,Text\na,b\n", "two columns called 'Text'"),
        ("a.csv", "photo,text\na.JPG,b\n", "data.columns.image=photo"),
        ("a.csv", "image,caption\na.jpg,a red hat\n", "data.columns.text=caption"),
        ("a.csv", "id,label\n1,a\n", "needs a text or an image column"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", 'text,label\nx,a\n"open,a\ny,b\n27",b\n', "row 3: a cell starts with a quote"),
        ("a.csv", "photo,text\niVBORw0KGgoAAA,b\n", "data.columns.image=photo"),
        ("a.csv.gz", gzip.compress(b"text\na")[:-9], "cannot be read"),
        ("a.json", '[{"text": "a"}', "not valid JSON"),
        ("a.xlsx", "PK", "no workbook"),
        ("a.docx", "PK", "Save it as one of those"),
        ("a.parquet", "id,text\n1,a\n", "no Parquet file"),
    ],
    ids=range(15),
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        rows_of(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "content", "place", "cause"),
    [
        ("a.csv", "Title\nid,text\n1,a\n\n2,one, two\n", "row 5", "3 cells, but the header has 2"),
        ("a.csv", "image\nhttps://example.invalid/a.png\n", "row 2", "web address"),
        ("a.csv", f"id,text\n{'9' * 1001},a\n", "row 2", "limit of 1000"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3", "not valid JSON"),
        ("a.jsonl", '{"text": ["a", "b"]}\n', "line 1", "its text is a list"),
    ],
    ids=range(5),
)
def test_a_bad_row_is_placed_and_explained(tmp_path, name, content, place, cause):
    # A cell that its input cannot take is a flaw, which spares the row's other inputs.
    field = "flaw" if cause in ("web address", "its text is a list") else "problem"
    (row,) = [row for row in rows_of(write(tmp_path / name, content)) if getattr(row, field)]
    assert row.where == f"{tmp_path / name}, {place}"
    assert cause in getattr(row, field)


def test_stray_quotes_in_a_tsv_file_do_not_merge_its_rows(tmp_path):
    texts = ["first", '"the last train', "between", 'a screen of 27"', "last"]
    for lines in ([f"{x}\ta" for x in ["text", *texts]], [f"a\t{x}" for x in ["text", *texts]]):
        assert [row[2] for row in read(write(tmp_path / "a.tsv", "\n".join(lines)))] == texts


@pytest.mark.parametrize("separator", ",;\t")
def test_whatever_a_csv_writer_quotes_is_read_back(tmp_path, separator):
    rng = random.Random(0)
    texts = ["x" + "".join(rng.choices('ab é,;|\t\n"', k=rng.randrange(12))) for _ in range(300)]
    path = tmp_path / ("a.tsv" if separator == "\t" else "a.csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([x, "a"] for x in ["text", *texts])
    assert [row[2] for row in read(path)] == texts


@pytest.mark.parametrize("marker", ["NA", "#N/A", "\\N", "NULL", " nan "])
def test_a_marker_is_missing_as_a_whole_cell_and_never_as_an_id(tmp_path, marker):
    rows = [
        {"id": marker, "image": "a.png", "text": marker, "label": marker},
        {"id": "2", "image": marker, "text": f"x {marker}", "label": marker},
    ]
    for path in write_csv(tmp_path / "a.csv", rows), write_json_lines(tmp_path / "a.jsonl", rows):
        assert read(path) == [
            (marker.strip(), "a.png", None, None),
            ("2", None, f"x {marker}", None),
        ]
        assert "missing: 1 in 'text', 2 in 'label', 1 in 'image'" in notes_of(path)[-1]
        assert read(path, missing_markers="-,?")[0][3] == (marker.strip(),)


@pytest.mark.parametrize(
    ("encoding", "named", "text"),
    [
        ("cp1252", "Windows-1252", "She said “no” — and left the café at 5½ hours…"),
        *(("cp1252", "Windows-1252", x) for x in ("à la carte", "è vero", "£5 ½", "l'été à Paris")),
        ("cp1251", "Windows-1251", "кот"),
        ("cp1251", "Windows-1251", "Еда очень вкусная и обслуживание хорошее"),
        ("shift_jis", "CP932", "このレストランはとても美味しいです"),
    ],
)
def test_the_encoding_is_detected_and_named(tmp_path, encoding, named, text):
    path = write(tmp_path / "a.csv", f"text\n{text}\n{text}\n".encode(encoding))
    assert [row[2] for row in read(path)] == [text, text]
    assert notes_of(path) == [f"read as {named} text (data.encoding)"]


def test_one_accent_after_a_long_plain_start_is_noticed(tmp_path):
    path = write(tmp_path / "a.csv", "text\n" + f"{'word ' * 1000}\n" * 100 + "café\n")
    assert read(path)[-1][2] == "café"


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.csv", b'\xef\xbb\xbf"text"\n"two\nlines"\ncaf\xc3\nlast\n', "row 3"),
        ("a.jsonl", b'{"text": "caf\xc3\xa9"}\n{"text": "caf\xc3"}\n', "line 2"),
    ],
)
def test_a_byte_that_the_named_encoding_lacks_is_placed(tmp_path, name, content, place):
    with pytest.raises(UserError, match=f"{name}, {place} is not valid utf-8"):
        rows_of(write(tmp_path / name, content), encoding="utf-8")


def test_half_an_emoji_becomes_a_question_mark(tmp_path):
    assert read(write(tmp_path / "a.jsonl", r'{"text": "fun \ud83d"}'))[0][2] == "fun ?"


def test_unread_columns_are_listed(tmp_path):
    path = write(tmp_path / "a.csv", "id,image,Caption,label,year\n1,a.jpg,red,x,1999\n")
    assert "unread columns: 'Caption', 'year' (data.columns, data.inputs)" in notes_of(path)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP"])
def test_an_image_may_be_base64(tmp_path, kind):
    image = encoded(noise(0, 24, 24), kind)
    text = base64.b64encode(image).decode()
    cells = [text, f"data:image/{kind};base64,{text}", base64.urlsafe_b64encode(image).decode()]
    path = write_csv(tmp_path / "a.csv", [{"image": cell} for cell in [*cells, repr(image)]])
    *good, bad = rows_of(path)
    assert [row.inputs["image"] for row in good] == [image] * 3
    assert "too long for a path" in bad.flaw and len(bad.flaw) < 150


def test_what_counts_as_blank():
    class NAType:  # As pandas' is: comparing it gives itself, which has no truth value.
        def __ne__(self, other):
            return self

        def __bool__(self):
            raise TypeError

    assert all(map(is_blank, [None, " \n", float("nan"), np.float32("nan"), NAType()]))
    assert not any(map(is_blank, ["0", 0, 0.0, False, [], np.zeros((2, 2))]))
