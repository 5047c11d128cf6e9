import datetime
import decimal
import functools
import json
import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from data_pipelines.dataset import DataRules, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import dates, durations, numbers
from data_pipelines.formats.tables import JsonNumber
from data_pipelines.modalities import column_fitting, column_formats, columns, quantiles
from data_pipelines.modalities.table import TableModality


def fit(cells, name="price", copies=5, **options):
    """Fits a column. With five copies of each cell, none is too rare to be stored as it is."""
    rows = [(f"row {n}", [cell, "filled"]) for n, cell in enumerate(cells, start=2)]
    return column_fitting.fit([name, "other"], rows * copies, **options)


def encoded(schema, cell):
    """Returns the score and the code of a cell to train on or to score."""
    score, code = array_of(schema, [cell, "filled"])[0]
    return float(score), int(code)


def array_of(schema, cells):
    table = TableModality("facts", tuple(column.name for column in schema.columns))
    return table.encode(Row("", {"facts": cells}), rules_with(schema))[0]


def interpreted(schema, cell):
    """Returns the score and the code of a cell to predict from, and its notes."""
    table = TableModality("facts", tuple(column.name for column in schema.columns))
    array, notes = table.interpret(Row("", {"facts": [cell, "filled"]}), rules_with(schema))
    return tuple(array[0].tolist()), notes


@functools.cache
def rules_with(schema):
    return DataRules(3, fitted=(("facts", json.dumps(schema.to_json())),))


@pytest.mark.parametrize(
    ("text", "value", "unit"),
    [
        ("1,234.5", 1234.5, ""),
        ("1.234,5", 1234.5, ""),
        ("1 234,5 €", 1234.5, "€"),
        ("1\u2019234.5", 1234.5, ""),
        ("12,34,567", 1234567, ""),
        ("1.234.567", 1234567, ""),
        ("0,125", 0.125, ""),
        ("1234.567", 1234.567, ""),
        ("-$5", -5, "$"),
        ("r$ -5", -5, "r$"),
        ("($5.50)", -5.5, "$"),
        ("\u22123", -3, ""),
        (".5", 0.5, ""),
        ("1,5e-3", 0.0015, ""),
        ("12.5 %", 0.125, ""),
        ("80 km/h", 80, "km/h"),
        ("١٢", 12, ""),
        ("\uff11\uff0e\uff15", 1.5, ""),
        ("7.25-", -7.25, ""),
        ("$(1,683.26)", -1683.26, "$"),
        ("$ (5.00)", -5, "$"),
        ("(5,50) €", -5.5, "€"),
        ("(2.5%)", -0.025, ""),
        ("usd -5.25", -5.25, "usd"),
        ("1.234e-05", 0.00001234, ""),
        ("0.10000000149011612", 0.1, ""),
    ],
)
def test_numbers_are_read_as_people_write_them(text, value, unit):
    reading = numbers.read(text)
    assert (set(reading.values.values()), reading.unit) == ({value}, unit)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "inf",
        "1e999",
        "1,2,3",
        "1.2.3",
        "12 34",
        "3-5",
        "--3",
        "a1",
        "2024-13-01",
        "(5",
        "-(5)",
        "abc 5",
        "all-12",
        "4-door",
        "may 5",
        "32/01/2024",
        "paid 2",
    ],
)
def test_other_text_is_no_number(text):
    assert not any(read(text).values for read in columns.READERS.values())


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("2024-01-05t13:00:00+01:00", 45296.5),
        ("2024-01-05 12:00:00 utc", 45296.5),
        ("2024/1/5 6:00", 45296.25),
        ("january 5th, 2024", 45296),
        ("5-jan-24", 45296),
        ("fri, 05 jan 2024 13:00:00 gmt+0100", 45296.5),
        ("1/15/24 6:00 pm", 45306.75),
        ("15.01.2024", 45306),
        ("2024年1月5日", 45296),
        ("2024-02", 45323),
        ("feb 2024", 45323),
    ],
)
def test_dates_are_read_as_people_write_them(text, days):
    assert set(dates.read(text).values.values()) == {days}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1 day, 2:00:00", 93600),
        ("0 days 00:00:01.500000", 1.5),
        ("-1 day, 23:00:00", -3600),
        ("-1 days +23:00:00", -3600),
        ("100:30:00", 361800),
        ("1h 30m", 5400),
        ("2 hours and 5 minutes", 7500),
        ("p1dt2h", 93600),
        ("12:30 am", 1800),
        ("1:30:00 pm", 48600),
    ],
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert set(durations.read(text).values.values()) == {seconds}


def test_every_way_to_write_a_column_gives_the_same_inputs():
    draw = random.Random(0)
    values = [round(draw.lognormvariate(5, 3) * draw.choice([1, -1]), 3) for _ in range(80)]
    ways = [
        float,
        lambda x: JsonNumber(repr(x)),
        "{:,.3f}".format,
        "$ {:.4f} ".format,
        lambda x: f"{x:,.3f}".translate(str.maketrans(",.", ".,")),
        lambda x: f"{x:,.3f} kg".translate(str.maketrans(",.", "\u202f,")),
    ]
    expected = stats.norm.ppf((stats.rankdata(values) - 0.5) / len(values))
    for way in ways:
        schema = fit(map(way, values))
        assert schema.columns[0].knots == tuple(sorted(values))
        for written in way, float:
            scores = [encoded(schema, written(x))[0] for x in values]
            np.testing.assert_allclose(scores, expected, atol=1e-6)


def test_an_ambiguous_column_is_settled_by_its_cells_its_table_or_the_user():
    cells = ["7", "1,250", "2,500"]
    message = r"row 3: '1,250' in the column price may be 1.25 or 1250, and no other .*data.decimal"
    with pytest.raises(UserError, match=message):
        fit(cells)
    with pytest.raises(
        UserError, match=r"'0,5' has a decimal comma and '0\.5' has a decimal point"
    ):
        fit([*cells, "0,5", "0.5"])
    assert fit(cells, decimal=".").columns[0].knots == (7, 1250, 2500)
    assert fit([*cells, "0,5"]).columns[0].knots == (0.5, 1.25, 2.5, 7)
    beside = column_fitting.fit(["a", "b"], [("", [x, "3.5"]) for x in cells * 5])
    assert beside.columns[0].knots == (7, 1250, 2500)


def test_a_later_file_with_other_marks_is_not_misread():
    schema = fit(["0.5", "1.5", "2.5"])
    assert encoded(schema, "1,5") == encoded(schema, "1.500") == (0, 0)
    for trained in schema, fit(["1", "2"]):
        with pytest.raises(UserError, match=r"may be 1\.5 or 1500"):
            encoded(trained, "1,500")


def test_skew_and_outliers_leave_scores_near_normal():
    values = np.r_[np.random.default_rng(0).lognormal(0, 4, 5000), 1e300]
    schema = fit(values, copies=1)
    scores = np.array([encoded(schema, x)[0] for x in np.sort(values)[::5]])
    assert abs(scores.mean()) < 0.02 and abs(scores.std() - 1) < 0.05
    assert (np.diff(scores) >= 0).all()
    assert [encoded(schema, x)[0] for x in (-1e308, 1e308)] == [-3, 3]
    assert encoded(fit([4.5] * 3), 9) == (0, 0)


def test_an_empty_cell_is_a_category_once_training_has_seen_it():
    schema = fit(["1", "2", "9", "", "N/A"])
    assert {encoded(schema, x) for x in ("", None, np.nan, " na ", "-")} == {(0, 1)}
    assert encoded(schema, "2") == encoded(fit(["1", "2", "9"]), "") == (0, 0)
    assert schema.notes[0] == "price: numbers from 1 to 9; 'n/a' is read as an empty cell"
    assert schema.encode(["NaN", None]) is None and schema.encode([0, ""])
    without_tables = column_fitting.fit(["a"], [("", [x]) for x in ("1", "2", "", "")])
    assert without_tables.category_count == 0


def test_words_among_numbers_are_reported_and_typos_refused():
    schema = fit([*range(300)] * 5 + ["free"] * 4 + ["Free", "unknown", "1O5"], copies=1)
    assert schema.columns[0].knots[-1] == 299
    assert schema.notes[0].endswith(
        "7 other cells count as categories, such as the one in row 1508"
    )
    assert fit([1, 2, "free"]).notes[0].endswith("such as 'free' (row 4)")
    assert [encoded(schema, x) for x in ("FREE", "unknown", "ask")] == [(0, 1), (0, 0), (0, 0)]
    for cell in "1O5", "5k", "12 kg":
        with pytest.raises(UserError, match="in the column price is not a number like the others"):
            encoded(schema, cell)
    assert encoded(fit([*range(20), "<1", "<2"]), "<3") == (0, 0)


def test_codes_are_categories():
    zeros = fit(["01234", "90210", "10115"] * 2)
    assert not zeros.columns[0].knots
    assert encoded(zeros, 1234.0) == encoded(zeros, "1234") == encoded(zeros, "01234") == (0, 1)
    cells = ["17", "4", "23"] * 2
    for name in "shop_id", "shopID", "Zip":
        assert fit(cells, name).columns[0] == columns.Column(name, ("17", "23", "4"))
    assert not fit(cells, "Shop", categories=["shop"]).columns[0].knots
    assert fit(cells, "paid").columns[0].knots == (4, 17, 23)
    # Without a hint, whole numbers that repeat are both.
    both = fit(cells * 10)
    assert [encoded(both, x)[1] for x in ("17", 23.0, "4", "5")] == [1, 2, 3, 0]
    assert encoded(both, "4")[0] < encoded(both, "5")[0] < encoded(both, "17")[0] == 0


def test_only_the_commonest_of_very_many_categories_are_kept():
    schema = fit([f"k{n}" for n in range(3000)] * 5 + ["k2999", "once"], copies=1)
    assert len(schema.columns[0].categories) == column_fitting.MAX_CATEGORIES
    assert [encoded(schema, x)[1] for x in (" K2999", "k0", "k999", "once", "new")] == [
        1,
        2,
        0,
        0,
        0,
    ]
    assert (
        schema.notes[0]
        == "price: 1,000 categories; 10,001 cells hold rarer ones, which count as empty"
    )


def test_a_schema_has_no_category_or_number_of_fewer_than_five_rows():
    salaries = np.random.default_rng(0).lognormal(10, 1, 40).round(2)
    names = ["flu"] * 31 + ["asthma"] * 5 + ["leprosy"] * 4
    doses = [0] * 38 + [123.45, "overdose"]
    towns = [f"town {n // 2}" for n in range(40)]
    rows = [("", cells) for cells in zip(salaries, names, doses, towns, strict=True)]
    schema = column_fitting.fit(["salary", "illness", "dose", "town"], rows)
    stored = json.dumps(schema.to_json())
    for secret in ["leprosy", "overdose", "123.45", "town 1", *map(str, salaries)]:
        assert secret not in stored
    _, illness, dose, _ = schema.columns
    assert illness.categories == ("flu", "asthma") and dose.knots == (0, 200)
    assert schema.notes[3].endswith("count as empty (a category needs 5 training rows)")
    rare = schema.encode([1, "leprosy", 0, ""])[1]
    assert rare.code == 0 and "'leprosy' in the column illness was not learned" in rare.note
    with pytest.raises(UserError, match=r"table of town: .* no value that 5 training rows share"):
        column_fitting.fit(["town"], [("", [town]) for town in towns])


@settings(max_examples=40)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=30))
def test_rounded_knots_span_the_values_in_rising_order(values):
    knots, scores = quantiles.normal_scores(np.array(values))
    assert knots[0] <= min(values) and max(values) <= knots[-1] and np.isfinite(knots).all()
    assert list(knots) == sorted(set(knots)) and list(scores) == sorted(scores)


@pytest.mark.parametrize("count", [30, 300, 3000])
def test_rounded_knots_keep_the_ranks(count):
    values = np.random.default_rng(count).lognormal(size=count)
    knots, scores = quantiles.normal_scores(values)
    assert not set(knots) & set(values)
    ranks = count * stats.norm.cdf(np.interp(values, knots, scores))
    assert np.abs(ranks - stats.rankdata(values)).mean() < 1.5 + count / 1000


def test_rounding_does_not_make_a_column_pass_for_whole_numbers():
    schema = fit(np.arange(0.5, 2000, 40), copies=1)
    assert encoded(schema, "1.500") == encoded(schema, 1.5)


def test_dates_are_numbers():
    schema = fit(["2024-01-01", "2024-03-01", "2025-01-01"])
    assert encoded(schema, datetime.date(2024, 3, 1)) == (0, 0)
    assert encoded(schema, datetime.datetime(2025, 1, 1))[0] == pytest.approx(stats.norm.ppf(5 / 6))


def test_the_order_of_day_and_month_is_proved_and_never_guessed():
    assert fit(["02/01/2024", "13/01/2024"]).columns[0].knots == (45293, 45304)
    assert fit(["02/01/2024", "01/13/2024"]).columns[0].knots == (45304, 45323)
    with pytest.raises(UserError, match=r"row 2: '02/01/2024' .* day or the month first, and no"):
        fit(["02/01/2024", "03/01/2024"], decimal=",")


def test_a_schema_is_the_same_in_any_order_and_after_storing():
    rows = [("", [n % 7 / 2, "abc"[n % 3], n % 2 == 0]) for n in range(40)]
    schema = column_fitting.fit(["x", "letter", "even"], rows)
    assert column_fitting.fit(["x", "letter", "even"], rows[::-1]) == schema
    stored = json.loads(json.dumps(schema.to_json(), allow_nan=False))
    assert columns.Schema.from_json(stored) == schema
    assert array_of(schema, ["1", "C", "TRUE"])[:, 1].tolist() == [0, 3, 5]
    with pytest.raises(UserError, match="newer"):
        columns.Schema.from_json(stored | {"version": 3})
    with pytest.raises(UserError, match="one number or category"):
        schema.encode([[1, 2], "a", True])


def test_a_thousands_point_from_another_country_is_not_taken_for_a_decimal_one():
    rows = [("0.5", "0", "acme"), ("49.9", "12", "acme"), ("1999.5", "1500", "b")]
    schema = column_fitting.fit(["price", "stock", "brand"], [("", row) for row in rows * 5])
    for row, column in (("", "1.500", ""), "stock"), (("1.500", "2,5", ""), "price"):
        with pytest.raises(UserError, match=f"{column} may be 1.5 or 1500"):
            array_of(schema, row)
    expected = array_of(schema, ("1.5", "1500", "acme"))
    np.testing.assert_equal(array_of(schema, ("1.500", "1,500", "\uff21cme")), expected)


MOMENT = datetime.datetime(2024, 3, 1)
WAIT = datetime.timedelta(minutes=90)


@pytest.mark.parametrize(
    ("training", "spellings"),
    [
        ([True, False] * 2, [True, np.True_, 1, 1.0, "1", "TRUE", "yes", "Y", "wahr"]),
        ([1, 0] * 2, ["0", False, "no", "F", decimal.Decimal("0.00")]),
        (["yes", "no", "maybe"] * 2, ["Yes", True, 1]),
        (["0.05", "0.1", "0.1000001"], [0.1, np.float32(0.1), float(np.float32(0.1)), "10%"]),
        (["1e-6", "1.234e-05", "1e-3"], ["0.00001234", 1.234e-05, decimal.Decimal("1.234E-5")]),
        (["-5", "1250.5", "7"], [1250.5, "$1,250.50", "1.250,50 €"]),
        (["1.50", "b"] * 2, ["1.50", 1.5, JsonNumber("1.500")]),
        (
            ["2024-02-29", "2024-03-01", "2024-03-02"],
            [
                "2024-03-01", "1 March 2024", "01.03.2024", MOMENT, MOMENT.date(),
                MOMENT.replace(tzinfo=datetime.UTC), np.datetime64(MOMENT, "ns"),
                pd.Timestamp("2024-03-01 09:00+09:00"), 45352, 20240301, 1709251200,
                1709251200000, "1709251200000000000",
            ],
        ),
        (
            [WAIT / 2, WAIT, WAIT * 2],
            ["1:30:00", "1:30", "90 min", "PT1H30M", WAIT, pd.Timedelta(WAIT),
             np.timedelta64(90, "m"), np.timedelta64(WAIT, "ns"), datetime.time(1, 30)],
        ),
        (["45 min", "90 min", "100 min"], ["90 min", 90, "1.5 h", WAIT]),
    ],
)  # fmt: skip
def test_a_cell_has_one_meaning_however_it_arrives(training, spellings):
    schema = fit(training)
    expected, _ = interpreted(schema, spellings[0])
    assert expected in [interpreted(schema, cell)[0] for cell in training]
    assert len({interpreted(schema, cell)[0] for cell in training}) == len(set(training))
    assert [interpreted(schema, cell) for cell in spellings] == [(expected, [])] * len(spellings)


def test_cells_to_predict_that_cannot_be_read_count_as_empty_and_are_noted():
    prices = fit(["10", "20", "30", "", ""])
    colours = fit(["f", "f", "m", "m", "x", "x", "", ""], "Colour_Name")
    days = fit(["13/01/2024", "02/02/2024", "", ""], "day")
    for schema, cell, cause in [
        (prices, "1O5", "'1o5' in the column price is not a number like the others"),
        (prices, "1,500", "'1,500' in the column price may be 1.5 or 1500"),
        (colours, False, "'false' in the column Colour_Name was not learned in training"),
        (
            days,
            "01/13/2024",
            "'01/13/2024' in the column day does not have the day first, as training's dates do "
            "(the whole file may have the month first, and then its other dates, such as "
            "01/02/2024, are misread)",
        ),
        (days, 2024, "'2024' in the column day is not a date like the others"),
    ]:
        assert interpreted(schema, cell) == (
            interpreted(schema, "")[0],
            [f"{cause}, so it counts as missing"],
        )
    highest, _ = interpreted(prices, 30)
    assert interpreted(prices, 35) == (highest, [])
    note = "900 in the column price is far outside training's range, 10 to 30"
    assert interpreted(prices, "900.0") == (highest, [note])


def test_the_order_of_hours_and_minutes_is_assumed_only_where_nothing_speaks_against_it():
    assert fit(["9:30", "12:00"]).columns[0].knots == (34200, 43200)
    with pytest.raises(UserError, match=r"'59:30' .* hours or the minutes first.* as 1:30:00"):
        fit(["59:30", "1:02:10"])


def test_a_fraction_of_a_second_shows_that_the_minutes_come_first():
    laps = fit(["1:19.7", "1:20", "1:20.3"])
    assert laps.columns[0].knots == pytest.approx((79.7, 80, 80.3))
    assert interpreted(fit(["1:19.7", "1:20.0", "1:20.3"]), "1:20") == ((0, 0), [])


@pytest.mark.parametrize("cell", ["0:06:40", "6m 40s", datetime.timedelta(seconds=400)])
def test_a_duration_that_speaks_against_the_assumed_hours_is_noted(cell):
    encoding, (note,) = interpreted(fit(["1:10", "6:40", "7:25"]), cell)
    assert encoding == (0, 0) and "may have had the minutes first" in note


@pytest.mark.parametrize(
    "cells",
    ["T F N", "0 1 N", "on off no", "1.1.10 2.5.11 3.5.12", "1W 2W 1M 6M 1Y", "1W 2W 3W 1M 6M"],
)
def test_categories_are_not_taken_for_flags_dates_or_durations(cells):
    schema = fit(cells.split() * 2)
    assert schema.columns[0].kind in ("category", "number")
    assert len({encoded(schema, cell) for cell in cells.split()}) == len(cells.split())


def test_flags_dates_and_durations_that_resemble_those_categories_are_still_read():
    assert fit(["T", "F", "yes", "no"]).columns[0].knots == (0, 1)
    assert fit(["05.01.24", "6.1.2024"]).columns[0].knots == (45296, 45297)
    assert fit(["30m", "1h 30m", "1w"]).columns[0].knots == (1800, 5400, 604800)


def test_the_range_of_a_column_chooses_the_unit_of_a_unix_time():
    births = fit(["1940-01-01", "1969-01-01", "1971-01-01", "2004-12-31"])
    for day in "1960-05-01", "1968-05-01", "1970-01-01", "1972-05-01", "1980-01-01":
        for unit in "s", "ms", "us", "ns":
            ticks = int(np.datetime64(day, unit).astype(np.int64))
            assert interpreted(births, ticks) == interpreted(births, day)
    encoding, (note,) = interpreted(births, 19 * 86_400_000)
    assert encoding == interpreted(births, "1970-01-20")[0]
    assert note.endswith("is read as 1970-01-20, but in another unit it is 2022-01-08")
    assert "is not a date" in interpreted(births, 1985)[1][0]


def test_two_digit_years_must_not_straddle_the_change_of_century():
    with pytest.raises(UserError, match=r"'25/03/65' would be 2065-03-25 and '25/03/75' .* 1975"):
        fit([f"25/03/{year}" for year in (55, 65, 75, 85)])
    assert fit(["31/12/99", "01/01/00"]).columns[0].knots == (36525, 36526)


def test_a_column_of_unique_codes_is_refused_with_what_makes_them_codes():
    with pytest.raises(UserError, match="PassengerId: its name makes it a column of codes"):
        fit(range(5), "PassengerId", copies=1)
    with pytest.raises(UserError, match=r"price: data\.categories makes it a column of codes"):
        fit(range(5), copies=1, categories=["price"])


def test_months_are_not_ordered_as_decimal_numbers():
    for months in ["11.2023", "12.2023", "01.2024"], ["2023.9", "2023.10", "2024.1"]:
        with pytest.raises(UserError, match=r"row 2: .* a decimal number, or a year and its month"):
            column_formats.read_times("month", [("row 2", cell) for cell in months])
    for times in ["2023.25", "2023.5"], ["2023.09", "2023.10"]:
        cells = [("", cell) for cell in times]
        assert column_formats.read_times("year", cells) == list(map(float, times))


def test_times_are_ordered_whatever_their_column_is_called():
    cells = [("", cell) for cell in ["02/01/2024", "", "13/01/2024", "soon"]]
    assert column_formats.read_times("day", cells) == [45293, None, 45304, None]
    assert column_formats.read_times("visit_id", [("", "0010"), ("", 9)]) == [10, 9]


def test_a_schema_of_the_first_version_encodes_as_it_was_released():
    flag = {"name": "member", "categories": ["false", "true"]}
    day = {
        "name": "day",
        "categories": [],
        "knots": [45000, 45002],
        "scores": [-1, 1],
        "unit": "date",
    }
    fitted = json.dumps({"version": 1, "columns": [flag, day], "notes": []})
    table = TableModality("facts", ("member", "day"))

    def interpret(*cells):
        array, notes = table.interpret(
            Row("", {"facts": cells}), DataRules(2, fitted=(("facts", fitted),))
        )
        return array.tolist(), len(notes)

    assert interpret(True, "2023-03-15") == ([[0, 2], [-1, 0]], 0)
    assert interpret(1, 1678924800000) == ([[0, 0], [1, 0]], 2)
