"""Turns a classifier's y into a table's labels, and predictions back into the form of y."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target

from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.formats.cells import BadCell
from data_pipelines.settings import DataSettings
from data_pipelines.sources import labels, table_rows


@dataclasses.dataclass(frozen=True)
class LabelCoding:
    """Holds the C classes of y, and the form in which y gave them.

    Attributes:
        classes: The classes in the order of scikit-learn's `classes_`.
        cells: What stands for each class in the run's column of labels.
        is_multi_label: Whether a row may have any number of classes.
        indicator_dtype: The type of y if it was a matrix of 0 and 1, and otherwise None.
    """

    classes: Shaped[np.ndarray, "C"]
    cells: tuple[Any, ...]
    is_multi_label: bool = False
    indicator_dtype: np.dtype | None = None

    @property
    def names(self) -> list[str]:
        """Returns the name that the run has for each class."""
        return [_name_of(cell) for cell in self.cells]

    def to_cells(self, flags: Bool[np.ndarray, "N C"]) -> list[list[Any]]:
        """Returns each row's cell of labels. It is a list, which no separator or marker affects."""
        return [[self.cells[number] for number in np.flatnonzero(row)] for row in flags]

    def to_y(self, flags: Bool[np.ndarray, "N C"]) -> Shaped[np.ndarray, "N ..."]:
        """Returns the rows' classes as y had them: single labels, a matrix, or lists of labels."""
        if not self.is_multi_label:
            return self.classes[flags.argmax(axis=1)]
        if self.indicator_dtype is not None:
            return flags.astype(self.indicator_dtype)
        return np.fromiter((self.classes[row].tolist() for row in flags), object)


def encode(y: Any) -> tuple[LabelCoding, Bool[np.ndarray, "N C"]]:
    """Returns the classes of y, and flags for those of each row.

    Args:
        y: A label for each row, a collection of labels for each row, or a matrix of 0 and 1.

    Raises:
        ValueError: If y has gaps, or holds anything but classes.
    """
    values = _as_array(y)
    if values.ndim == 1 and any(map(_is_collection, values)):
        return _encode_collections(values)
    if values.ndim == 2 and values.shape[1] > 1:
        if type_of_target(values, input_name="y") != "multilabel-indicator":
            raise UserError(
                "A y of several columns must hold only 0 and 1, with a column for each label. For "
                "several targets, use scikit-learn's MultiOutputClassifier."
            )
        classes = np.arange(values.shape[1])
        cells = _cells_for(list(getattr(y, "columns", classes.tolist())))
        return LabelCoding(classes, cells, True, values.dtype), values > 0

    values = column_or_1d(values, warn=True)
    refuse_gaps(values)
    assert_all_finite(values, input_name="y")
    check_classification_targets(values)
    classes, numbers = np.unique(values, return_inverse=True)
    if len(classes) < 2:
        raise UserError("Training needs at least two classes, and y has only one class.")
    flags = numbers[:, None] == np.arange(len(classes))
    return LabelCoding(classes, _cells_for(classes.tolist())), flags


def refuse_gaps(y: Shaped[np.ndarray, "N"]) -> None:
    """Raises an error that names the first row without a label, if there is one."""
    for number, label in enumerate(y.tolist(), start=1):
        if tables.is_blank(label):
            raise UserError(f"y is NaN or empty in row {number}. Leave out the rows that lack it.")


def _as_array(y: Any) -> np.ndarray:
    """Returns y as an array, which has one dimension if its rows are collections of labels."""
    if sparse.issparse(y):
        return y.toarray()
    if isinstance(y, list | tuple) and any(map(_is_collection, y)):
        is_matrix = all(isinstance(row, list | tuple | np.ndarray) for row in y)
        is_matrix = is_matrix and len({len(row) for row in y}) == 1
        if not (is_matrix and (len(y[0]) == 1 or np.asarray(y).dtype.kind in "biuf")):
            return np.fromiter(y, object)
    return np.asarray(y)


def _is_collection(value: Any) -> bool:
    """Returns whether a row of y holds any number of labels, and is not a single one."""
    return isinstance(value, list | tuple | set | frozenset | np.ndarray)


def _encode_collections(y: Shaped[np.ndarray, "N"]) -> tuple[LabelCoding, Bool[np.ndarray, "N C"]]:
    """Does what `encode` does, for a y with a collection of labels in each row."""
    for number, row in enumerate(y, start=1):
        if not _is_collection(row):
            raise UserError(f"y has {row!r} in row {number}, where others have a list of labels.")
        if len(set(row)) < len(row):
            raise UserError(
                f"y has a label twice in row {number}. If its lists have a 0 or 1 for each class, "
                "stack them into one matrix."
            )
    binarizer = MultiLabelBinarizer()
    flags = binarizer.fit_transform(y).astype(bool)
    classes = binarizer.classes_
    return LabelCoding(classes, _cells_for(classes.tolist()), is_multi_label=True), flags


def _cells_for(classes: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the classes themselves if a run can tell them apart, and otherwise their numbers.

    It cannot if two differ only in their spaces, or if it takes one, such as "?", for no label.
    """
    cells = tuple(value.item() if isinstance(value, np.generic) else value for value in classes)
    names = {_name_of(cell) for cell in cells}
    no_labels = {"", *labels.placeholders(names, DataSettings())}
    if len(names - no_labels) == len(cells):
        return cells
    return tuple(range(len(cells)))


def _name_of(cell: Any) -> str:
    """Returns the name of the class that a run reads in a cell, or "" if it reads none."""
    if not isinstance(cell, str | int | float):
        return ""
    try:
        return "".join(table_rows.labels_in([cell], separator="") or ())
    except BadCell:
        return ""
