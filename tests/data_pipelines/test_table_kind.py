import numpy as np
import pytest
from scipy import stats

from data_pipelines.dataset import DataRules, Row
from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from tests.data_pipelines import samples

FACTS = TableModality("facts", ("price", "brand"))
TRAINING = [("1.5", "a"), ("2.5", "a"), ("900", "b")] * 5
RULES = DataRules(fitted=(("facts", FACTS.fit(("", cells) for cells in TRAINING)),))


def encoded(value):
    return FACTS.encode(Row("", {"facts": value}), RULES)[0]


def test_statistics_come_from_training_rows_in_any_format(tmp_path, prepared):
    rows = "a{0};0,5;x;p\nb{0};1,250;x;q\nc{0};1.000,5;y;p\nd{0};2;y;q\n"
    train = "id;price;brand;label\n" + "".join(map(rows.format, ["", 1, 2, 3, 4]))
    samples.write(tmp_path / "train.csv", train)
    samples.write(tmp_path / "val.csv", "id,price,brand,label\ne,99999,new,p\nf,,Y,q\ng,,new,q\n")
    samples.write(
        tmp_path / "test.jsonl", '{"id": "h", "price": 1.250, "brand": null, "label": "p"}\n'
    )
    dataset = prepared(tmp_path, Preprocessor((FACTS,)), inputs="facts=table:price+brand")
    found = {
        name: example["facts"]
        for split in dataset.splits.values()
        for name, example in zip(split.index.ids, samples.examples_of(split), strict=True)
    }
    least, low, high, most = stats.norm.ppf([1 / 8, 3 / 8, 5 / 8, 7 / 8])
    batch = FACTS.collate([*map(found.get, "abcdefgh"), None], 0)
    prices = [least, low, most, high, most, 0, 0, low, 0]
    np.testing.assert_allclose(batch["numbers"][:, 0], prices, atol=1e-6)
    assert batch["codes"][:, 1].tolist() == [1, 1, 2, 2, 0, 2, 0, 0, 0]
    assert "price: numbers from 0.5 to 1000.5, with a decimal comma" in dataset.notes


def test_tables_alone_are_stored_as_arrays_with_their_absences(tmp_path, prepared):
    both = Preprocessor((TableModality("file", ("x",)), TableModality("age", ("y",))))
    rows = [
        {"x": n if n % 3 else "", "y": n if n % 3 != 1 else "", "label": "ab"[n % 2]}
        for n in range(30)
    ]
    path = samples.write_csv(tmp_path / "all.csv", rows)
    dataset = prepared(path, both, inputs="file=table:x,age=table:y")
    assert not list(dataset.folder.glob("*tfrecord*"))
    fitted = Preprocessor(both.modalities, dataset.rules)
    for split in dataset.splits.values():
        for name, example in zip(split.index.ids, samples.examples_of(split), strict=True):
            row = rows[int(name.removeprefix("all:")) - 1]
            expected = samples.example_of(fitted, file=(row["x"],), age=(row["y"],))
            assert samples.plain(example) == samples.plain(expected)
    stored = dataset.folder / "tables-train.npz"
    stored.write_bytes(stored.read_bytes()[:-30])
    with pytest.raises(UserError, match="is damaged"):
        prepared(path, both, inputs="file=table:x,age=table:y")


def test_a_caller_gives_cells_by_name_or_in_order():
    for value in {"Brand": "A", "price": 2.5}, ("2,5", "a"):
        assert encoded(value).tolist() == [[0, 0], [0, 1]]
    assert encoded({"brand": "a"}).tolist() == [[0, 0], [0, 1]]
    with pytest.raises(UserError, match=r"no column 'prise'\. Did you mean 'price'"):
        encoded({"prise": 1})
    with pytest.raises(UserError, match="with the columns price, brand"):
        encoded(2.5)


def test_a_table_of_empty_cells_is_missing():
    assert TableModality.read(["", None], "facts", "") is None
    assert encoded(("-", "n/a")) is None
    assert encoded({}) is encoded({"price": np.nan, "brand": None}) is None
