import csv
import json
import os
import subprocess
import sys

import pytest

from data_pipelines.errors import UserError
from data_pipelines.formats.class_names import MMIMDB_CLASSES, read_class_names
from data_pipelines.formats.spreadsheet import write_csv
from data_pipelines.reading import open_inputs, read_inputs
from data_pipelines.settings import Columns, DataSettings
from tests.data_pipelines import samples
from tests.data_pipelines.samples import PREPROCESSOR, noise, plain, write

BAD = "id,image,text\na,images/0.png,\nb,gone.png,a farm\nc,,\na,,again\nd,,a farm\n"


def read(path, split=None, **settings):
    data = DataSettings(**settings)
    inputs = read_inputs(open_inputs(path, data), data, PREPROCESSOR, split)
    return [(name, row.example and plain(row.example)) for name, row in inputs]


def test_hateful_memes_lines_are_read_as_downloaded(tmp_path):
    write(tmp_path / "img" / "01235.png", samples.encoded(noise(3)))
    path = samples.write_json_lines(
        tmp_path / "test.jsonl", [{"id": 1235, "img": "img/01235.png", "text": "a farm"}]
    )
    tokens = samples.TOKENIZER.encode("a farm").ids
    assert read(path) == [("1235", {"text": tokens, "image": noise(3).tolist()})]


def test_rows_are_numbered_and_can_be_selected_by_split(tmp_path):
    path = write(tmp_path / "all.csv", "text,split\na,train\nb,Dev\n\nc,validation\n")
    assert [name for name, _ in read(path)] == ["1", "2", "3"]
    assert [name for name, _ in read(path, "val")] == ["2", "3"]
    with pytest.raises(UserError, match="no test rows"):
        read(path, "test")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\na farm\n\na farm\n\n"),
        ("a.csv", 'text\na farm\n""\na farm\n'),
        ("a.csv", "text\na farm\nNA\na farm\n"),
        ("a.csv", "image,text\n,a farm\n,\n\n,a farm\n,\n"),
        ("a.jsonl", '{"text": "a farm"}\n{"text": null}\n\n{"text": "a farm"}\n'),
        ("a.xlsx", [["text"], ["a farm"], [], ["a farm"]]),
    ],
)
def test_an_empty_row_without_an_id_keeps_its_place(tmp_path, name, content):
    path, farm = tmp_path / name, {"text": samples.TOKENIZER.encode("a farm").ids}
    samples.write_workbook(path, a=content) if name == "a.xlsx" else write(path, content)
    assert read(path) == [("1", farm), ("2", None), ("3", farm)]


def test_a_folder_of_images_is_predicted_by_file_name(tmp_path):
    samples.pets(tmp_path, [4])
    assert read(tmp_path / "images") == [("4.png", {"image": noise(4).tolist()})]


def test_the_usual_column_names_work_for_a_run_trained_on_others(tmp_path):
    path = write(tmp_path / "new.csv", "text\na farm\n")
    assert read(path, columns=Columns(text="plot")) == read(path)


def test_all_bad_rows_are_reported_at_once(tmp_path):
    samples.pets(tmp_path, [0])
    path = write(tmp_path / "new.csv", BAD)
    with pytest.raises(UserError) as error:
        read(path)
    assert str(error.value).splitlines()[:3] == [
        "2 bad rows:",
        f"  {path}, row 3: the image {tmp_path}/gone.png does not exist",
        f"  {path}, row 5: an earlier row has its id 'a'",
    ]


def test_a_long_list_of_bad_rows_goes_to_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(UserError, match="and 30 more"):
        read(write(tmp_path / "new.csv", "image\n" + "gone.png\n" * 80))
    assert len(next(tmp_path.glob("bad-rows-*")).read_text().splitlines()) == 80


@pytest.mark.parametrize(("policy", "second"), [("skip", None), ("missing", ["text"])])
def test_lenient_policies_keep_one_result_for_each_row(tmp_path, policy, second):
    samples.pets(tmp_path, [0])
    results = read(write(tmp_path / "new.csv", BAD), bad_rows=policy)
    assert [(name, example and list(example)) for name, example in results] == [
        ("a", ["image"]), ("b", second), ("c", None), ("a", None), ("d", ["text"]),
    ]  # fmt: skip


def test_a_skipped_row_keeps_its_id(tmp_path):
    path = write(tmp_path / "new.csv", "id,image\nx7,https://example.invalid/a.png\n")
    assert read(path, bad_rows="skip") == [("x7", None)]


def test_reading_rows_and_finding_prepared_data_import_nothing_slow():
    code = "import sys, data_pipelines.reading, data_pipelines.store.prepare\n"
    code += "print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "data_pipelines.store.stored" in modules
    assert not {"tensorflow", "jax", "scipy", "ml_dtypes"}.intersection(modules)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "\tx", "-1", -0.25, "007", 'é, "x"\ny']
    write_csv(tmp_path / "new" / "out.csv", ["+p"], [cells])
    with (tmp_path / "new" / "out.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["'+p"],
            ["'=1+1", "' @SUM(A1)", "'-2+3", "'\tx", "-1", "-0.25", "007", 'é, "x"\ny'],
        ]


def test_only_a_file_is_written_over(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(UserError, match="is not a file"):
            write_csv(path, ["id"], [])


def test_a_failed_write_keeps_the_older_file(tmp_path):
    def rows():
        yield ["new"]
        raise UserError("bad row")

    path = write(tmp_path / "out.csv", "old")
    with pytest.raises(UserError, match="bad row"):
        write_csv(path, ["id"], rows())
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("out.csv", "old")]


@pytest.mark.parametrize(
    "content",
    ["\ufefftacos \r\n\r\ncrème\r\n", '["tacos", "crème"]', json.dumps({"crème": 1, "tacos": 0})],
)
def test_class_names(tmp_path, content):
    assert read_class_names(write(tmp_path / "classes", content)) == ("tacos", "crème")


@pytest.mark.parametrize(
    ("content", "message"),
    [("a\nb\na", "'a' 2 times"), ("a", "at least two"), ('{"a": 1, "b": 2}', "the number 0")],
)
def test_bad_class_names(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_class_names(write(tmp_path / "classes", content))


def test_mmimdb_has_its_23_genres():
    assert (len(set(MMIMDB_CLASSES)), MMIMDB_CLASSES[0], MMIMDB_CLASSES[-1]) == (
        23,
        "Drama",
        "Film-Noir",
    )
