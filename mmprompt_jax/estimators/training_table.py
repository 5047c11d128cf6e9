"""Joins X with the targets, weights and groups into the table that a run trains on."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.utils import check_array, column_or_1d

from data_pipelines.errors import UserError
from mmprompt_jax.estimators.columns import GROUP, ID, LABEL, ROLES, WEIGHT, Cells, is_missing


def checked_weights(sample_weight: Any, rows: int) -> Float[np.ndarray, "N"] | None:
    """Returns the rows' weights as an array, or raises unless they are finite and not negative."""
    if sample_weight is None:
        return None
    weights = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (rows,):
        raise UserError(f"sample_weight has the shape {weights.shape}, and y has {rows:,} rows.")
    if not weights.any():
        raise UserError("sample_weight is zero in every row.")
    return weights


def refuse_target_among_inputs(y: Any, cells: Cells, kinds: Mapping[str, str]) -> None:
    """Raises if y is a column of a frame, and X still has that column as an input."""
    name = getattr(y, "name", None)
    is_input = name is not None and kinds.get(str(name), "ignore") not in (*ROLES, "ignore")
    if is_input and cells[str(name)] == list(y):
        raise UserError(
            f"X has y as its column {name!r}, so the model would only learn to copy it. Drop that "
            f"column, or give kinds={{{name!r}: 'ignore'}}."
        )


def with_targets(
    kinds: Mapping[str, str],
    cells: Cells,
    label_cells: list[Any],
    weights: Float[np.ndarray, "N"] | None,
    groups: Any,
    markers: Collection[str],
) -> tuple[dict[str, str], Cells, list[str]]:
    """Adds labels, ids and any weights and groups to a table, and empties the rows of no use.

    Those are the rows without any input, or with the weight 0. A run passes over an empty row, and
    its errors still give the other rows the numbers that they have in X.

    Args:
        kinds: The kind of each column.
        cells: The columns that the run reads.
        label_cells: Each row's label.
        weights: Each row's weight, or None.
        groups: Each row's group, or None.
        markers: The texts that stand for an empty cell.

    Returns:
        The new kinds, the new cells, and a warning if some rows have no input.
    """
    input_columns = [cells[name] for name, kind in kinds.items() if kind not in ROLES]
    if not input_columns:
        raise UserError("X has no column to learn from: each is empty, ignored or no input.")
    has_input = np.array(
        [
            not all(is_missing(cell, markers) for cell in row)
            for row in zip(*input_columns, strict=True)
        ]
    )
    is_used = has_input
    kinds = dict(kinds)
    cells = cells | {LABEL: label_cells, ID: [f"row {row + 1}" for row in range(len(has_input))]}
    if weights is not None:
        kinds[WEIGHT] = "weight"
        cells[WEIGHT] = weights.tolist()
        is_used = has_input & (weights > 0)
    if groups is not None:
        kinds[GROUP] = "group"
        cells[GROUP] = column_or_1d(groups, input_name="groups").tolist()
    if not is_used.any():
        raise UserError("No row of X has both an input and a weight above zero.")

    if not is_used.all():
        cells = {
            name: [cell if keeps else None for cell, keeps in zip(column, is_used, strict=True)]
            for name, column in cells.items()
        }
    notes = []
    if not has_input.all():
        notes.append(
            f"{np.count_nonzero(~has_input):,} of {len(has_input):,} rows, first row "
            f"{has_input.argmin() + 1}, have no input and are left out."
        )
    return kinds, cells, notes
