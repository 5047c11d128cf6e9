import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from etils import epath

from data_pipelines.errors import UserError
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources.table_rows import open_rows
from tests.data_pipelines.samples import write, write_json_lines

CLEAN = 'id,image,text,label\n007,a/b.png,"Café, ""au lait""\nto go",NA\nNA,,5" nail,01|x\n'
SEMICOLONS = 'id;image;text;label\n007;a/b.png;"Café, ""au lait""\nto go";NA\nNA;;5" nail;01|x\n'
EXPECTED = [
    ("007", "a/b.png", 'Café, "au lait"\nto go', ("NA",)),
    ("NA", None, '5" nail', ("01", "x")),
]


def rows_of(path, **settings):
    return list(open_rows(epath.Path(path), DataSettings(**settings)).rows())


def read(path, **settings):
    rows = rows_of(path, **settings)
    assert not [row.problem for row in rows if row.problem]
    images = [
        x.image.removeprefix(f"{path.parent}/") if isinstance(x.image, str) else x.image
        for x in rows
    ]
    return [(x.id, image, x.text, x.labels) for x, image in zip(rows, images, strict=True)]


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
    "empty rows.csv": CLEAN.replace("\nNA,", "\n\n,,,\n  \nNA,") + ",,,\n\n\x1a",
    "joined.csv": CLEAN.replace("\nNA,", "\nid,image,text,label\nNA,"),
}


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(write(tmp_path / name, SAVED_AGAIN[name])) == EXPECTED


def test_json_lines_and_parquet_read_the_same(tmp_path):
    rows = [dict(zip(["id", "Image", "text", "label"], row, strict=True)) for row in EXPECTED]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read(write_json_lines(tmp_path / "a.jsonl", rows)) == EXPECTED
    assert read(tmp_path / "a.parquet") == EXPECTED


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
        ("a.csv", "text,Text\na,b\n", "two columns called 'text'"),
        ("a.csv", "photo,text\na.JPG,b\n", "data.columns.image=photo"),
        ("a.csv", "image,caption\na.jpg,a red hat\n", "data.columns.text=caption"),
        ("a.csv", "id,label\n1,a\n", "needs a text or an image column"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", "id,text\n1,こんにちは世界\n".encode("shift_jis"), "data.encoding"),
        ("a.json", '[{"text": "a"}]', "one object on each line"),
        ("a.xlsx", "PK", "Save it as one of those"),
        ("a.parquet", "id,text\n1,a\n", "no Parquet file"),
    ],
    ids=range(12),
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
    (row,) = [row for row in rows_of(write(tmp_path / name, content)) if row.problem]
    assert row.where == f"{tmp_path / name}, {place}"
    assert cause in row.problem
