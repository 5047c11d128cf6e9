"""How a classifier's y goes into a run and comes back."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from data_pipelines.sources.table_rows import labels_in
from mmprompt_jax import UserError
from mmprompt_jax.estimators import labels

MATRIX = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1]], np.int8)


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (np.array([10, 9, 10], np.uint8), ["9", "10"]),
        ([True, False], ["false", "true"]),
        ([2.0, -1.0], ["-1", "2"]),
        (pd.Series(["NA", "a|b"], dtype="category"), ["NA", "a|b"]),
        (["None", "mild"], ["0", "1"]),
        (["a b", "a  b"], ["0", "1"]),
        (MATRIX, ["0", "1", "2"]),
        (pd.DataFrame(MATRIX > 0, columns=["x", "y", "z"]), ["x", "y", "z"]),
    ],
)
def test_labels_come_back_as_they_were_given(y, names):
    coding, flags = labels.encode(y)
    assert coding.names == names
    np.testing.assert_array_equal(coding.to_y(flags), np.asarray(y), strict=True)


@pytest.mark.parametrize("y", [sparse.csr_array(MATRIX), MATRIX.tolist()])
def test_other_forms_of_a_matrix_are_the_same_labels(y):
    coding, flags = labels.encode(y)
    assert coding.to_cells(flags) == [[0, 2], [], [1, 2]]


@pytest.mark.parametrize("form", [list, pd.Series])
@pytest.mark.parametrize("rows", [[["b", "a"], [], {"c"}], [["b", "a"], ("c", "a")], [[1, 5], [5]]])
def test_collections_of_labels_come_back_as_sorted_lists(form, rows):
    coding, flags = labels.encode(form(rows))
    assert coding.to_y(flags).tolist() == [sorted(row) for row in rows]


@settings(max_examples=50)
@given(st.lists(st.text("a |-?['1.", max_size=3).filter(str.strip), min_size=2, unique=True))
def test_a_run_tells_any_classes_apart(y):
    coding, flags = labels.encode(np.array(y * 3, object))
    read = [labels_in(cell, "|") for cell in coding.to_cells(flags)]
    assert [coding.classes[coding.names.index(name)] for (name,) in read] == y * 3


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (pd.Series(["a", None, "b"]), "NaN or empty in row 2"),
        ([0.5, 1.25], "Unknown label type"),
        ([1, 1], "only one class"),
        ([[0, 2], [1, 3]], "only 0 and 1"),
        (pd.Series([[0, 1, 1], [1, 0, 0]]), "stack them into one matrix"),
        ([["a"], "b"], "'b' in row 2"),
    ],
)
def test_a_y_that_is_no_classes_is_refused(y, message):
    with pytest.raises((UserError, ValueError), match=message):
        labels.encode(y)
