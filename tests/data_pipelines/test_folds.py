"""The folds of cross-validation."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipelines.dataset import Row
from data_pipelines.errors import UserError
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.sources.rows import Source
from data_pipelines.store import folds
from tests.data_pipelines.samples import plan_of_source, plan_of_tables, write_csv


def ids(plan, split):
    return [entry.id for entry in plan.splits[split].entries]


def test_every_labelled_row_of_every_split_is_tested_once(tmp_path):
    rows = [{"x": n, "label": "ab"[n >= 30], "home": n // 2} for n in range(60)]
    for name, part in [("train", rows[:40]), ("val", rows[40:])]:
        write_csv(tmp_path / f"{name}.csv", [{"id": n, **row} for n, row in enumerate(part)])
    write_csv(tmp_path / "test.csv", [{"id": "unlabelled", "x": 1}])
    columns = Columns(group="home")
    plans = [plan_of_tables(tmp_path, folds=3, fold=k, columns=columns) for k in range(3)]
    expected = sorted([*map(str, range(40)), *(f"val:{n}" for n in range(20))])
    assert sorted(name for plan in plans for name in ids(plan, "test")) == expected
    for plan in plans:
        train, val, test = splits = [split.entries for split in plan.splits.values()]
        assert [len(train), len(val), len(test)] == [36, 4, 20]
        assert sum(entry.labels == ("a",) for entry in test) == 10
        assert sum(len({entry.group for entry in entries}) for entries in splits) == 30
        read_again = plan.scanner.again("train", test)
        assert [row.id for row in read_again] == ids(plan, "test")
    reseeded = plan_of_tables(tmp_path, folds=3, columns=columns, split_seed=1)
    assert ids(reseeded, "test") != ids(plans[0], "test")


def test_nothing_that_is_fitted_depends_on_the_test_rows(tmp_path):
    rows = [{"id": n, "x": n / 4, "y": f"kind {n % 3}", "label": n + 0.5} for n in range(60)]

    def plan():
        write_csv(tmp_path / "all.csv", rows)
        return plan_of_tables(tmp_path, "xy", folds=4, fold=2)

    before = plan()
    assert before.task.centre == pytest.approx(
        np.mean([int(n) + 0.5 for n in ids(before, "train")])
    )
    for n in map(int, ids(before, "test")):
        rows[n] |= {"x": 1e6 + n, "y": "secret", "label": -n - 0.5}
    after = plan()
    assert ids(after, "test") == ids(before, "test")
    assert (after.task, after.rules) == (before.task, before.rules)
    assert len(json.loads(dict(after.rules.fitted)["facts"])["columns"][1]["categories"]) == 3


@dataclasses.dataclass
class Visits(Source):
    has_times: bool = False

    def rows(self, split):
        for n in range(30):  # Each split has the same items, and rows 0 to 5 are copies.
            cells = (n if n < 6 else f"{n}{len(split)}00",)
            time = n if self.has_times else None
            item = f"film {n}" if n >= 9 else ""
            yield Row(f"{split} {n}", {"facts": cells}, "ab"[n % 2], item=item, time=time)


def test_copies_and_items_of_a_users_source_stay_in_one_fold():
    visits = Visits()
    plans = [plan_of_source(visits, folds=2, fold=fold) for fold in range(2)]
    first, second = ({int(name.split()[1]) for name in ids(plan, "test")} for plan in plans)
    assert first | second == set(range(30)) and first & second <= {6, 7, 8}
    with pytest.raises(UserError, match=r"too few rows for 40 folds.* only 36"):
        plan_of_source(visits, folds=40)
    with pytest.raises(UserError, match="cannot keep the rows in order of time"):
        plan_of_source(Visits(has_times=True), folds=2)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(2, 7), st.integers(0, 99))
def test_folds_are_stratified_whatever_the_order_of_the_rows(sizes, count, seed):
    classes = np.repeat(list("abcdef"[: len(sizes)]), sizes)
    names = [str(n) for n in range(len(classes))]
    labels = [(name,) for name in classes]
    groups = np.arange(len(classes))
    fold_of = folds.assign(names, labels, groups, folds=count, seed=seed)
    for members in [fold_of, *(fold_of[classes == name] for name in set(classes))]:
        assert np.ptp(np.bincount(members, minlength=count)) <= 1
    backwards = folds.assign(names[::-1], labels[::-1], groups, folds=count, seed=seed)
    np.testing.assert_array_equal(backwards[::-1], fold_of)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"folds": 1}, "data.folds must be at least 2"),
        ({"fold": 1}, "data.fold needs data.folds"),
        ({"folds": 3, "fold": 3}, "from 0 to 2, not 3"),
        ({"folds": 3, "columns": Columns(time="day")}, "order of time.*data.columns.time"),
    ],
)
def test_impossible_folds_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        DataSettings(**values)


def test_each_fold_has_prepared_data_of_its_own(tmp_path, prepared):
    rows = [{"text": f"a farm {n}", "label": "ab"[n % 2]} for n in range(12)]
    path = write_csv(tmp_path / "all.csv", rows)
    first, second = (prepared(path, folds=2, fold=fold) for fold in range(2))
    assert len({*first.splits["test"].index.ids, *second.splits["test"].index.ids}) == 12
    assert first.fingerprint != second.fingerprint and set(first.drawn) == {"val", "test"}
