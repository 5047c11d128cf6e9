"""The ways that read a table input a column at a time, against reading it cell by cell."""

import contextlib
import decimal
import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipelines.dataset import DataRules, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import numbers
from data_pipelines.formats.tables import JsonNumber
from data_pipelines.modalities import column_fitting, columns
from data_pipelines.modalities.modality import Modality
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality

# Each makes a cell of one style from a random generator.
STYLES = [
    lambda rng: f"{rng.gauss(0, 9):.6f}",
    lambda rng: f"{rng.gauss(0, 9):.3f}",
    lambda rng: f"{rng.uniform(1, 900):.3f}",
    lambda rng: f"{rng.gauss(0, 9):.2f}".replace(".", ","),
    lambda rng: f"{rng.gauss(0, 9):.18e}",
    lambda rng: round(rng.gauss(0, 9), 3),
    lambda rng: float(np.float32(rng.gauss(0, 9))),
    lambda rng: rng.randint(-1, 2),
    lambda rng: str(rng.randint(2, 5000)),
    lambda rng: f"{rng.randint(2, 5000):,}",
    lambda rng: f"{rng.randint(990, 1003):05}",
    lambda rng: f"${rng.randint(2, 99)}.50",
    lambda rng: f"{rng.randint(2, 99)} kg",
    lambda rng: rng.choice(["yes", "No", "0", "1.00"]),
    lambda rng: rng.choice(["red", "Dark Blue", "7", "2.5"]),
    lambda rng: f"{rng.randint(1, 28)}/{rng.randint(1, 12)}/2024",
    lambda rng: f"{rng.randint(1, 9)}:{rng.randint(10, 59)}",
]
ODD_CELLS = ["", None, "n/a", "?", "other", "<5", "1.234", "1,5", "2.5", "1e9", 7, "0", "-3"]


def table_of(seed):
    """Returns the names of three columns, rows to train on, and rows with more odd cells."""
    rng = random.Random(seed)
    styles = [rng.choices(STYLES, k=2) for _ in range(3)]
    mixed_share = rng.choice([0, 0, 0.1, 0.6])

    def rows(count, odd_share):
        def cell(usual, other):
            style = other if rng.random() < mixed_share else usual
            return rng.choice(ODD_CELLS) if rng.random() < odd_share else style(rng)

        return [[cell(*pair) for pair in styles] for _ in range(count)]

    return ("size", "shop id", "rest"), rows(90, rng.choice([0, 0.04])), rows(60, 0.2)


def fitted(names, rows, decimal_mark=""):
    """Returns the schema of some rows, or None if they are refused."""
    with contextlib.suppress(UserError):
        numbered = [(f"row {number}", row) for number, row in enumerate(rows)]
        return column_fitting.fit(names, numbered, decimal_mark)
    return None


def comparable(result):
    """Returns a result for a row with its arrays as bytes."""
    example = result.example and {name: x.tobytes() for name, x in result.example.items()}
    return result._replace(example=example)


@settings(max_examples=400)
@given(
    st.from_regex(r"-?[0-9]{1,4}(\.[0-9]{1,6})?(e[-+]?[0-9]{1,3})?", fullmatch=True)
    | st.floats().map(repr)
    | st.floats(width=32).map(repr)
    | st.integers().map(lambda number: str(number / 16))
    | st.text("0123456789.,-e", max_size=7)
)
def test_plain_numbers_have_the_values_that_each_has_alone(text):
    (value,), (may_be_ambiguous,) = numbers.read_plain([text])
    if not np.isnan(value):
        reading = numbers.read(text)
        assert (repr(float(value)), "") == (repr(reading.values["."]), reading.unit)
        assert may_be_ambiguous or not reading.is_ambiguous


def test_numbers_as_programs_write_them_are_plain():
    values, may_be_ambiguous = numbers.read_plain(["-7", "0.125", "1.125", "1e-05", "007", "1,5"])
    np.testing.assert_array_equal(values, [-7, 0.125, 1.125, 1e-5, np.nan, np.nan])
    assert may_be_ambiguous.tolist() == [False, False, True, False, False, False]


@given(st.lists(st.text("07.,aA \n-", max_size=4), max_size=4))
def test_cells_are_spelt_together_as_each_is_alone(cells):
    assert columns.texts_of(cells) == tuple(map(columns.text_of, cells))


@given(st.text("07.,aA <_\t", max_size=5) | st.floats() | st.integers() | st.just(1.125))
def test_the_commonest_types_of_cell_are_spelt_as_others_are(cell):
    of_other_type = np.str_(cell) if isinstance(cell, str) else JsonNumber(cell)
    if isinstance(cell, float):
        of_other_type = np.float64(cell)
    assert columns.text_of(cell) == columns.text_of(of_other_type)


def test_columns_are_fitted_as_if_each_number_were_examined(monkeypatch):
    arguments = [(*table_of(seed)[:2], ["", "", ".", ","][seed % 4]) for seed in range(120)]
    schemas = [fitted(*some) for some in arguments]
    assert sum(schema is not None for schema in schemas) > 50

    def none_plain(texts):
        return np.full(len(texts), np.nan), np.zeros(len(texts), bool)

    monkeypatch.setattr(numbers, "read_plain", none_plain)
    assert schemas == [fitted(*some) for some in arguments]


def test_every_cell_keeps_its_row_through_the_chunks_of_a_column(monkeypatch):
    monkeypatch.setattr(column_fitting, "_ROWS_IN_A_CHUNK", 4)
    rows = [["Dark\nblue" if number % 2 else "", str(number)] for number in range(11)]
    rows[9][1] = "unknown"
    schema = fitted(("colour", "size"), rows)
    assert schema.columns[0].categories == ("", "dark blue")
    assert schema.notes[1].endswith("1 other cells count as categories, such as the one in row 9")


def test_rows_are_encoded_together_as_each_is_alone():
    encoded_together = 0
    for seed in range(80):
        names, training_rows, other_rows = table_of(seed)
        schema = fitted(names, training_rows, ["", "", ".", ","][seed % 4])
        if schema is None:
            continue
        table = TableModality("facts", names)
        rules = DataRules(3, fitted=(("facts", json.dumps(schema.to_json())),))
        preprocessor = Preprocessor((table,), rules)
        values = [*training_rows[:20], *other_rows, None, ["", "", ""], {"size": 3}]
        rows = [Row("", {"facts": value}) for value in values]
        encoded = preprocessor.encode_all(rows, False, 1)
        interpreted = preprocessor.interpret_all(rows, False, 1)
        for row, to_train, (_, to_predict) in zip(rows, encoded, interpreted, strict=True):
            assert comparable(to_train) == comparable(preprocessor.encode(row))
            assert comparable(to_predict) == comparable(preprocessor.interpret(row))
        arrays = table.encode_together(rows, rules, allows_notes=False)
        encoded_together += sum(array is not None for array in arrays)
    assert encoded_together > 1500


@pytest.mark.parametrize("bad_value", [[[1, 2]], {"prise": 1}, [1, 2]])
def test_a_bad_value_among_many_is_reported_with_its_own_row(bad_value):
    table = TableModality("facts", ("price",))
    rows = [Row("", {"facts": [number / 4]}) for number in range(40)]
    rules = DataRules(3, fitted=(("facts", table.fit(("", row.inputs["facts"]) for row in rows)),))
    rows[7] = Row("", {"facts": bad_value})
    results = Preprocessor((table,), rules).encode_all(rows, False, 1)
    assert [number for number, result in enumerate(results) if result.problem] == [7]


@pytest.mark.parametrize("value", [("1.5", "", "é"), ("a", np.str_("b")), (decimal.Decimal(1),)])
def test_a_row_has_the_digest_that_any_tuple_has(value):
    assert TableModality("facts", ()).digest(value) == Modality("facts").digest(value)
