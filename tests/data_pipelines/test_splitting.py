"""Drawn splits of equal rows, rare classes, groups and times."""

import dataclasses
import datetime
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipelines.dataset import DataRules
from data_pipelines.errors import UserError
from data_pipelines.settings import Columns
from data_pipelines.store import holdout
from mmprompt_jax.training import score_warnings
from tests.data_pipelines.samples import PREPROCESSOR, plan_of_tables, write_csv


def plan_of(folder, rows, columns=("x",), rules=None, **roles):
    """Plans the splits of a table input, which stores nothing. Each row's id is its number."""
    rows = [{"id": n, "label": "ab"[n % 2], "x": n, **row} for n, row in enumerate(rows)]
    path = write_csv(folder / "all.csv", rows)
    return plan_of_tables(path, columns, rules, columns=Columns(**roles))


def numbers(plan):
    return [np.array([int(entry.id) for entry in split.entries]) for split in plan.splits.values()]


def are_apart(values, splits):
    sets = [set(np.asarray(values)[rows]) for rows in splits]
    return sum(map(len, sets)) == len(set().union(*sets))


@pytest.mark.parametrize(
    ("count", "width", "copies"), [(200, 12, 3), (40, 3, 5), (100, 3, 10), (40, 1, 3)]
)
def test_copies_of_a_tables_rows_stay_in_one_split(tmp_path, count, width, copies):
    columns = [f"x{n}" for n in range(width)]
    originals = np.random.default_rng(0).normal(size=(count, width)).round(4)
    origin = np.arange(count * copies) % count
    rows = [dict(zip(columns, originals[n], strict=True)) for n in origin]
    splits = numbers(plan_of(tmp_path, rows, columns))
    assert are_apart(origin, splits)
    assert [10 * len(rows) / len(origin) for rows in splits] == [8, 1, 1]
    assert not are_apart(origin, numbers(plan_of(tmp_path, rows, columns, DataRules(2))))


def test_rows_that_are_equal_by_chance_are_parted_and_the_user_is_told(tmp_path):
    rows = [{"x": f"zone {n % 12}", "flag": n % 24 < 12} for n in range(240)]
    plan = plan_of(tmp_path, rows, ("x", "flag"))
    train, _, test = numbers(plan)
    assert len(test) == 24 and set(test % 24) <= set(train % 24)
    assert any(note.startswith("240 rows equal many others") for note in plan.notes)


@pytest.mark.parametrize("roles", [{}, {"time": "day"}])
@pytest.mark.parametrize(("count", "products"), [(600, 20), (300, 5), (2500, 100)])
def test_rows_that_recur_often_are_no_copies_however_detailed(tmp_path, count, products, roles):
    columns = ("x", "maker", "price", "weight")
    rows = [dict.fromkeys(columns, n % products) | {"day": n} for n in range(count)]
    plan = plan_of(tmp_path, rows, columns, **roles)
    train, _, test = splits = numbers(plan)
    assert [10 * len(rows) / count for rows in splits] == [8, 1, 1]
    assert set(test % products) <= set(train % products)
    [warning] = score_warnings.about_data(types.SimpleNamespace(notes=plan.notes))
    assert warning.startswith(f"{count:,} rows equal many others")


def test_a_common_row_among_detailed_ones_is_in_every_split(tmp_path):
    rows = [dict.fromkeys("xyz", n if n >= 90 else 0) for n in range(300)]
    assert all((rows < 90).any() for rows in numbers(plan_of(tmp_path, rows, "xyz")))


def test_a_split_by_time_loses_no_rows_that_are_equal_by_chance(tmp_path):
    people = np.random.default_rng(0).integers([50, 2, 4], size=(500, 3))
    rows = [dict(zip("xyz", cells, strict=True), day=n) for n, cells in enumerate(people)]
    splits = numbers(plan_of(tmp_path, rows, "xyz", time="day"))
    assert [len(rows) for rows in splits] == [400, 50, 50]


@pytest.mark.parametrize("rare_rows", [3, 4, 5])
def test_a_rare_class_is_in_every_split(tmp_path, rare_rows):
    rows = [{"label": "fraud" if n < rare_rows else "ok"} for n in range(120)]
    splits = numbers(plan_of(tmp_path, rows))
    assert [(rows < rare_rows).sum() for rows in splits] == [rare_rows - 2, 1, 1]


@settings(max_examples=40)
@given(st.lists(st.integers(3, 25), min_size=2, max_size=6), st.integers(1, 8), st.integers(0, 99))
def test_every_class_in_three_groups_is_held_out_and_leaves_enough(sizes, tenths, seed):
    classes = np.repeat(list("abcdef"[: len(sizes)]), np.multiply(sizes, 2))
    rows = [str(n) for n in range(len(classes))], [(name,) for name in classes]
    groups = np.arange(len(classes)) // 2
    drawn = holdout.stratified(*rows, groups, share=tenths / 10, seed=seed, split="test")
    held_out = holdout.with_every_class(
        drawn, *rows, groups, classes=set(classes), later_splits=1, seed=seed
    )
    assert are_apart(groups, [held_out, ~held_out])
    for name in set(classes):
        assert held_out[classes == name].any() and (~held_out[classes == name]).sum() >= 4


def test_a_group_stays_in_one_split_however_it_is_spelt(tmp_path):
    spellings = ["{}", "{}.0", "00{}", " {} "]
    rows = [{"Patient ID": spellings[n % 4].format(n // 4)} for n in range(80)]
    rows += [{"Patient ID": blank} for blank in ["", "NA"] * 10]
    plan = plan_of(tmp_path, rows, group="patient_id")
    assert are_apart([n // 4 if n < 80 else n for n in range(100)], numbers(plan))
    assert [len(rows) for rows in numbers(plan)] == pytest.approx([80, 10, 10], abs=3)
    assert any("20 groups, apart from 20 that have none" in note for note in plan.notes)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%dT%H:%M:%S+01:00", "%Y%m%d"])
def test_splits_are_in_order_of_time(tmp_path, form):
    days = np.random.default_rng(0).permutation(100) // 2 * 9
    dates = [datetime.datetime(2023, 11, 1) + datetime.timedelta(int(day)) for day in days]
    plan = plan_of(tmp_path, [{"seen": date.strftime(form)} for date in dates], time="seen")
    expected = np.split(np.sort(days), [80, 90])
    for rows, split_days in zip(numbers(plan), expected, strict=True):
        np.testing.assert_array_equal(np.sort(days[rows]), split_days)


def test_groups_copies_and_times_hold_together_and_lost_rows_are_counted(tmp_path):
    rows = [{"x": n, "y": n, "z": n, "day": n + 4 * (n % 2), "visit": n // 4} for n in range(100)]
    rows[99] |= {"x": 0, "y": 0, "z": 0}  # A late copy of the first row.
    plan = plan_of(tmp_path, rows, "xyz", group="visit", time="day")
    train, val, test = splits = numbers(plan)
    days = np.array([row["day"] for row in rows])
    assert days[train].max() < days[val].min() and days[val].max() < days[test].min()
    assert are_apart(np.arange(100) // 4, splits) and are_apart([row["x"] for row in rows], splits)
    lost = 100 - sum(map(len, splits))
    assert 0 < lost <= 10 and min(len(val), len(test)) >= 7
    assert any(note.startswith(f"{lost} of 100 rows are left out") for note in plan.notes)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 8)), min_size=2, max_size=40))
def test_held_out_rows_are_later_than_the_others_and_share_no_group_with_them(rows):
    times, groups = np.array(rows).T
    ids = [str(n) for n in range(len(rows))]
    held_out, remains = holdout.latest(ids, times.astype(float), groups, share=0.2, seed=0)
    can_be_split = ((times[:, None] < times) & (groups[:, None] != groups)).any()
    assert held_out.any() == can_be_split
    if can_be_split:
        assert times[remains].max() < times[held_out].min()
        assert are_apart(groups, [held_out, remains])


@pytest.mark.parametrize(
    ("cells", "roles", "message"),
    [
        (["a", "b"] * 10, {"group": "c"}, r"too few groups \(data.columns.group\)"),
        ([""] * 20, {"group": "c"}, "'c', which is empty in every row"),
        (range(20), {"group": "d"}, "has no column 'd'.*data.columns.group"),
        (range(20), {"group": "label"}, "names the labels' column"),
        ([2020, 2021] * 10, {"time": "c"}, "no val split.*too few different times"),
        (["soon"] * 20, {"time": "c"}, "neither dates nor numbers.*row 2: its time 'soon'"),
        (["", *range(19)], {"time": "c"}, "row 2: its time is empty"),
        (["x", *["2020-01-01"] * 19], {"time": "c"}, "row 2: its time 'x' is not a date"),
        (["01/02/2020", "03/04/2020"] * 10, {"time": "c"}, "day or the month first"),
    ],
)
def test_a_column_that_cannot_split_the_rows_is_refused(tmp_path, cells, roles, message):
    with pytest.raises(UserError, match=message):
        plan_of(tmp_path, [{"c": cell} for cell in cells], **roles)


def test_the_group_and_the_time_may_be_inputs_too(tmp_path):
    rows = [{"shop": f"s{n // 4}", "day": n} for n in range(40)]
    plan = plan_of(tmp_path, rows, ("shop", "day"), group="shop", time="day")
    assert [rows.min() for rows in numbers(plan)] == [0, 32, 36]
    assert any("'shop' names the groups and is also in the input" in note for note in plan.notes)


def test_an_input_that_no_training_row_has_is_refused(tmp_path, prepared):
    rows = [{"text": f"a farm {n}", "image": "", "label": "ab"[n % 2]} for n in range(10)]
    path = write_csv(tmp_path / "all.csv", rows)
    with pytest.raises(UserError, match="No training row has image"):
        prepared(path, inputs="text=text,image=image")
    earlier = dataclasses.replace(PREPROCESSOR, rules=DataRules(2))
    assert len(prepared(path, earlier, inputs="text=text,image=image").splits["test"].index) == 1
