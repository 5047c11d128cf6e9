"""The weights of training rows, from their column to the loss."""

import dataclasses

import numpy as np
import pytest

from data_pipelines.batching import batches
from data_pipelines.batching.collate import Collator
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.settings import Columns, DataSettings
from data_pipelines.store.prepare import prepare
from mmprompt_jax.tasks.balance import class_weights
from tests.data_pipelines.samples import examples_of, plan_of_tables, write_csv

FACTS = Preprocessor((TableModality("facts", ("x",)),))
WEIGHTED = Columns(weight="w")


def write_rows(path, weights):
    rows = [{"id": n, "x": n, "w": w, "label": "ab"[n % 2]} for n, w in enumerate(weights)]
    return write_csv(path, rows)


def test_weights_reach_the_batches_and_change_no_split(tmp_path, prepared):
    path = write_rows(tmp_path / "all.csv", ["0", "0,5", "2", "150%", "3"] * 8)
    plain = prepared(path, FACTS, inputs="facts=table:x")
    dataset = prepared(path, FACTS, inputs="facts=table:x", columns=WEIGHTED)
    assert dataset.fingerprint != plain.fingerprint
    for name in "val", "test":
        assert dataset.splits[name].index.ids.tolist() == plain.splits[name].index.ids.tolist()
        assert dataset.splits[name].index.weights is None
    assert plain.splits["train"].index.weights is None

    train = dataset.splits["train"]
    numbers = [int(name) for name in plain.splits["train"].index.ids if int(name) % 5]
    assert train.index.ids.astype(int).tolist() == numbers
    given = np.array([0, 0.5, 2, 1.5, 3])[np.mod(numbers, 5)]
    np.testing.assert_allclose(train.index.weights, given / given.mean())
    assert any(f"0.5 to 3, and leaves out {32 - len(numbers)} of" in x for x in dataset.notes)

    micro = batches.MicroBatch(Shape(0, 4, 0), np.arange(3), np.zeros(3, int), weight=1 / 3)
    layout = Collator(FACTS.modalities, (0,))
    batch = batches.collate(micro, np.arange(4), examples_of(train)[:3], train.index, layout)
    np.testing.assert_allclose(batch["weight"], [*(given[:3] / given.mean() / 3), 0], rtol=1e-6)

    write_rows(path, ["0", "0,5", "2", "150%", "4"] * 8)
    edited = prepared(path, FACTS, inputs="facts=table:x", columns=WEIGHTED)
    assert edited.fingerprint != dataset.fingerprint


def test_rows_that_are_only_scored_need_no_weights(tmp_path):
    write_rows(tmp_path / "train.csv", range(20))
    path = write_csv(tmp_path / "test.csv", [{"x": n, "label": "ab"[n]} for n in range(2)])
    plan = plan_of_tables(tmp_path, columns=WEIGHTED)
    data = DataSettings(
        path=str(path), cache_dir=str(tmp_path / ".cache"), inputs="facts=table:x", columns=WEIGHTED
    )
    scored = prepare(data, dataclasses.replace(FACTS, rules=plan.rules), ("test", plan.task))
    assert len(scored.splits["test"].index) == 2
    with pytest.raises(UserError, match=r"test\.csv has no column 'w'.*data\.columns\.weight"):
        plan_of_tables(tmp_path, columns=WEIGHTED, folds=2)


@pytest.mark.parametrize(
    ("cells", "column", "message"),
    [
        ([1, -2] + [1] * 18, "w", r"all\.csv, row 3: its weight '-2' is negative"),
        (["heavy"] * 19 + [1], "w", "(?s)19 bad rows.*row 2: its weight 'heavy' is not a number"),
        (["5k"] * 19 + [300], "w", "row 2: its weight '5k' is not a number"),
        (["inf"] + [1] * 19, "w", "row 2: its weight 'inf' is not a number"),
        (["NA"] + [1] * 19, "w", "row 2: its weight is empty"),
        (["1,500"] + [1] * 19, "w", r"row 2: '1,500' .* may be 1\.5 or 1500.*data\.decimal"),
        ([0] * 20, "w", r"all\.csv, row \d: its weight is 0, as is that of every other"),
        ([""] * 20, "w", r"'w', which is empty in every row of all\.csv"),
        ([1] * 20, "v", r"has no column 'v', only id, x, w, label.*data\.columns\.weight"),
        ([1] * 20, "label", "names the labels' column"),
    ],
)
def test_bad_weights_are_refused_with_their_row(tmp_path, cells, column, message):
    write_rows(tmp_path / "all.csv", cells)
    with pytest.raises(UserError, match=message):
        plan_of_tables(tmp_path, columns=Columns(weight=column))


@pytest.mark.parametrize("kind", ["single_label", "multi_label"])
def test_class_balance_counts_a_weight_as_so_many_copies(kind):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=30) if kind == "single_label" else rng.random((30, 3)) < 0.3
    copies = rng.integers(1, 6, size=30)
    task = Task(kind, ("a", "b", "c"), "accuracy")
    expected = class_weights(task, np.repeat(labels, copies, axis=0), 0.7)
    assert class_weights(task, labels, 0.7, copies / copies.mean()) == pytest.approx(expected)
