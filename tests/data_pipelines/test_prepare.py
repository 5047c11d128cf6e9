import dataclasses
import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_pipelines.dataset import DataRules, Task
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.reading import open_inputs, read_inputs
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.store import prepare
from tests.data_pipelines import samples
from tests.data_pipelines.samples import PREPROCESSOR, contents, noise, plain, write, write_csv


def labelled(tmp_path, labels):
    rows = [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]
    return write_csv(tmp_path / "rows.csv", rows)


def test_a_table_gives_its_rows_in_order_as_predict_sees_them(tmp_path, prepared):
    rows = samples.pet_tables(tmp_path)["train"]
    rows[1]["text"], rows[2]["image"], rows[3]["text"] = " ", "", "farm " * 20
    write_csv(tmp_path / "train.csv", rows)
    dataset = prepared(tmp_path)
    train = dataset.splits["train"]
    assert dataset.task == Task("single_label", ("cat", "dog"), "accuracy")
    assert train.index.ids.tolist() == ["000", "001", "002", "003", "004", "005"]
    assert train.index.labels.tolist() == [0, 1, 0, 1, 0, 1]
    assert train.index.cases.tolist() == [0, 1, 2, 0, 0, 0]
    assert train.index.sizes["text"][:, 0].tolist() == [5, 0, 5, 16, 5, 5]
    assert train.index.sizes["image"][1:3].tolist() == [[12, 12], [0, 0]]
    assert [train.text(0), train.text(1)] == ["a farm 0", ""]
    stored = samples.examples_of(train)
    np.testing.assert_array_equal(stored[5]["image"], noise(5))
    opened = open_inputs(tmp_path / "train.csv", DataSettings())
    predicted = read_inputs(opened, DataSettings(), PREPROCESSOR)
    assert [plain(x) for x in stored] == [plain(x.example) for _, x in predicted]
    summary = re.sub(" +", " ", prepare.summarize(dataset))
    for line in [
        "examples 6 2 2",
        "missing_text 1 0 0",
        "texts cut 1 0 0",
        "dog 3 1 1",
        "val: val.csv",
    ]:
        assert line in summary


def test_every_table_layout_gives_the_same_dataset(tmp_path, prepared):
    rows = samples.pet_tables(tmp_path)
    expected = prepared(tmp_path)
    together = [row | {"split": split} for split, some in rows.items() for row in some]
    samples.write_json_lines(tmp_path / "all.jsonl", together)
    (tmp_path / "hub" / "data").mkdir(parents=True)
    shards = {
        "train-00000-of-00002": rows["train"][:4],
        "train-00001-of-00002": rows["train"][4:],
        "validation-00000-of-00001": rows["val"],
        "test-00000-of-00001": rows["test"],
    }
    for name, some in shards.items():
        embedded = [x | {"image": {"bytes": (tmp_path / x["image"]).read_bytes()}} for x in some]
        pq.write_table(
            pa.Table.from_pylist(embedded), tmp_path / "hub" / "data" / f"{name}.parquet"
        )
    for path in (tmp_path / "all.jsonl", tmp_path / "hub"):
        dataset = prepared(path)
        assert contents(dataset) == contents(expected)
        assert dataset.fingerprint == expected.fingerprint


def test_absent_splits_are_taken_from_train_and_announced(tmp_path, prepared, caplog):
    path = labelled(tmp_path, ["a"] * 80 + ["b"] * 20)
    with caplog.at_level(logging.INFO, "data_pipelines"):
        dataset = prepared(path, test_share=0.2)
    indexes = [split.index for split in dataset.splits.values()]
    assert [np.bincount(index.labels).tolist() for index in indexes] == [[56, 14], [8, 2], [16, 4]]
    assert len({name for index in indexes for name in index.ids}) == 100
    assert "no test split, so it is 20% of rows.csv" in caplog.text
    assert "Task: binary" in caplog.text


def test_multi_label_classes_are_sorted_with_numbers_by_value(tmp_path, prepared):
    dataset = prepared(labelled(tmp_path, ["10|b", "9", "A|9", ""] * 5), task="multi_label")
    assert dataset.task == Task("multi_label", ("9", "10", "A", "b"), "macro_f1")
    flags = [[0, 1, 0, 1], [1, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0]]
    index = dataset.splits["train"].index
    assert index.labels.tolist() == [
        flags[(int(x.removeprefix("rows:")) - 1) % 4] for x in index.ids
    ]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat"] * 4, "at least two classes"),
        (["cat", "Cat", "dog"], "'Cat' .* and 'cat'"),
        (["1", "1.0", "0"], "'1' .* and '1.0'"),
        (["a", "b", "a, b"], "label_separator=','"),
        (["a|b", "b", ""] * 4, "row 4: it has no label .*data.task=multi_label"),
        (["a", "b"], "too few rows"),
    ],
)
def test_doubtful_labels_are_refused(tmp_path, prepared, labels, message):
    with pytest.raises(UserError, match=message):
        prepared(labelled(tmp_path, labels))


@pytest.fixture
def spoilt(tmp_path):
    rows = samples.pet_tables(tmp_path)
    rows["train"][1]["id"] = "000"
    rows["train"][2]["image"] = "gone.png"
    rows["train"][4] |= {"image": "", "text": ""}
    rows["val"][0]["label"] = "cats"
    write(tmp_path / "images" / "9.png", b"junk")
    for split, some in rows.items():
        write_csv(tmp_path / f"{split}.csv", some)
    return tmp_path


def test_all_bad_rows_are_reported_at_once(spoilt, prepared):
    with pytest.raises(UserError) as error:
        prepared(spoilt)
    assert sorted(str(error.value).replace(f"{spoilt}/", "").splitlines()[1:-1]) == [
        "  test.csv, row 3: the image images/9.png is not a JPEG, PNG, WebP, AVIF, HEIC, GIF, "
        "BMP or TIFF file",
        "  train.csv, row 3: an earlier row has its id '000'",
        "  train.csv, row 4: the image gone.png does not exist",
        "  train.csv, row 6: it has neither text nor image",
        "  val.csv, row 2: training never saw its label 'cats'. Did you mean 'cat'?",
    ]


def test_damaged_images_alone_are_all_reported(tmp_path, prepared):
    samples.pet_tables(tmp_path)
    for number in (0, 7):
        write(tmp_path / "images" / f"{number}.png", b"junk")
    with pytest.raises(UserError, match=r"(?s)2 bad rows.*train.csv, row 2.*val.csv, row 3"):
        prepared(tmp_path)


@pytest.mark.parametrize(
    ("policy", "cases"),
    [
        ("skip", {"000": 0, "003": 0, "005": 0, "007": 0, "008": 0}),
        ("missing", {"000": 0, "002": 2, "003": 0, "005": 0, "007": 0, "008": 0, "009": 2}),
    ],
)
def test_lenient_policies(spoilt, prepared, policy, cases):
    dataset = prepared(spoilt, bad_rows=policy)
    indexes = [split.index for split in dataset.splits.values()]
    assert {
        x: case for index in indexes for x, case in zip(index.ids, index.cases, strict=True)
    } == cases
    assert "counted as missing: 5" in prepare.summarize(dataset)
    with pytest.raises(UserError, match="5 bad rows"):
        prepared(spoilt)


def test_images_and_ids_in_two_splits_are_named(tmp_path, prepared):
    rows = samples.pet_tables(tmp_path)
    write(tmp_path / "images" / "8.png", samples.encoded(noise(2)))
    rows["val"][0]["id"] = "004"
    write_csv(tmp_path / "val.csv", rows["val"])
    summary = prepare.summarize(prepared(tmp_path))
    assert "flatter the scores: 2" in summary
    assert "the image of train '002' is that of test '008'" in summary
    assert "the id '004' is in train and in val" in summary


def test_a_test_table_may_lack_labels_but_validation_may_not(tmp_path, prepared):
    samples.pet_tables(tmp_path)
    write(tmp_path / "test.csv", "id,text\nx,a farm\n")
    assert prepared(tmp_path).splits["test"].index.labels is None
    write(tmp_path / "val.csv", "id,text\ny,a farm\n")
    with pytest.raises(UserError, match=r"val\.csv has no labels"):
        prepared(tmp_path)


def test_a_configured_column_must_exist(tmp_path, prepared):
    samples.pet_tables(tmp_path)
    with pytest.raises(UserError, match="no column 'plot', only id, image, text, label"):
        prepared(tmp_path, columns=Columns(text="plot"))


@pytest.mark.parametrize(
    ("name", "present", "message"),
    [
        ("table", [], "does not exist"),
        ("table", ["a.csv", "b.csv"], "has no train.csv.* It has a.csv, b.csv"),
        ("table", ["train.csv", "train.jsonl"], "Keep only one"),
        ("mmimdb", ["train.csv"], "expected split.json with dataset"),
        ("food101", ["food101_train.arrow"], "not food101_val.arrow"),
    ],
)
def test_check_names_what_is_wrong_with_a_path(tmp_path, name, present, message):
    for file in present:
        write(tmp_path / "data" / file, "")
    with pytest.raises(UserError, match=message):
        prepare.check(DataSettings(name=name, path=str(tmp_path / "data")))


def test_texts_that_the_tokenizer_cannot_read_are_refused(tmp_path, prepared):
    rows = [{"text": f"a farm a {'ก' * (n + 1)}", "label": n % 2} for n in range(20)]
    path = write_csv(tmp_path / "rows.csv", rows)
    with pytest.raises(UserError, match=r"25% of the tokens.*multilingual-MiniLM.*from 0\.2\.$"):
        prepared(path, max_unknown_share=DataSettings.max_unknown_share)
    allowed = prepared(path, max_unknown_share=0.25)
    first, second = (dataclasses.replace(PREPROCESSOR, rules=DataRules(n)) for n in (1, 2))
    unchecked = prepared(path, first, max_unknown_share=0.2)
    assert unchecked.folder == prepared(path, second, max_unknown_share=0.25).folder
    assert unchecked.fingerprint == allowed.fingerprint


def test_cut_texts_are_announced_whenever_the_data_is_opened(tmp_path, prepared, caplog):
    rows = samples.pet_tables(tmp_path)["train"]
    rows[0]["text"], rows[1]["text"], rows[2]["text"] = "farm " * 15, "a " * 99, "farm " * 14
    write_csv(tmp_path / "train.csv", rows)
    prepared(tmp_path)
    with caplog.at_level(logging.INFO, "data_pipelines"):
        assert prepared(tmp_path).cut_texts == {"train": 2, "val": 0, "test": 0}
    assert "2 of 10 texts (20%) were too long" in caplog.text


def test_the_training_images_give_one_white_level_that_other_data_keeps(tmp_path, prepared):
    def greys(dataset, split):
        return [x["image"][0, 0, 0] for x in samples.examples_of(dataset.splits[split])]

    samples.pet_tables(tmp_path)
    for number, value in enumerate([16, 160, 800, 1600, 2400, 4000, 32, 64, 320, 9000]):
        grey = np.full((12, 12), value, np.uint16)
        write(tmp_path / f"images/{number}.png", samples.encoded(grey))
    dataset = prepared(tmp_path)
    assert dataset.rules.white_level == 4095
    assert greys(dataset, "train") == [1, 10, 50, 100, 150, 250]
    assert greys(dataset, "test") == [20, 255]

    of_run = dataclasses.replace(PREPROCESSOR, rules=dataset.rules)
    assert samples.example_of(of_run, image=tmp_path / "images/1.png")["image"].max() == 10
    assert prepared(tmp_path, of_run).folder == dataset.folder
    for name in ("one/rows.csv", "two/test.csv"):
        lone = write(tmp_path / name, "image,label\n../images/1.png,dog\n")
        settings = DataSettings(path=str(lone.parent), cache_dir=prepared.cache_dir)
        other = prepare.prepare(settings, of_run, ("test", dataset.task))
        assert (list(other.splits), other.splits["test"].index.labels.tolist()) == (["test"], [1])
        assert greys(other, "test") == [10]


def test_prepared_data_is_found_without_its_source(tmp_path, prepared):
    samples.pet_tables(tmp_path)
    settings = DataSettings(path="gone", cache_dir=str(tmp_path / "cache[1]"))
    assert prepare.find(settings, "any") is None
    there = dataclasses.replace(settings, path=str(tmp_path), max_unknown_share=1.0)
    fingerprint = prepare.prepare(there, PREPROCESSOR).fingerprint
    assert prepare.find(settings, fingerprint).splits["test"].text(1) == "a farm 9"
    assert prepare.find(settings, "another") is None


def test_a_cell_that_its_input_cannot_take_costs_only_that_input(tmp_path):
    rows = [{"v": f"[{n}, 1]", "w": f"[{n}]", "label": "ab"[n % 2]} for n in range(40)]
    rows[7]["v"] = "[1.0, oops]"
    table = samples.write_csv(tmp_path / "all.csv", rows)

    def cases(policy):
        settings = DataSettings(
            path=str(table), cache_dir=str(tmp_path / policy), inputs="v=features,w=features"
        )
        modalities = Features("v", frames=1), Features("w", frames=1)
        dataset = prepare.prepare(
            dataclasses.replace(settings, bad_rows=policy), Preprocessor(modalities)
        )
        return sorted(case for split in dataset.splits.values() for case in split.index.cases)

    assert cases("missing") == [0] * 39 + [1]
    assert cases("skip") == [0] * 39
    with pytest.raises(UserError, match="row 9"):
        cases("error")
