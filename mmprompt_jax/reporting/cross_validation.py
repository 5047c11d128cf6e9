"""Pools the folds of a cross-validation, so that all the held-out predictions are scored together.

Each labelled row is held out in exactly one fold. A pooled score is one score of all those rows.
The mean of the folds' own scores would be noisier, and is undefined if a small fold lacks a class.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from data_pipelines.dataset import Index, Task
from data_pipelines.errors import UserError
from mmprompt_jax.experiments.grid import FOLD, Cell, describe
from mmprompt_jax.reporting import bootstrap
from mmprompt_jax.reporting.results import ALL_FOLDS, FinishedCell, UnfinishedCell
from mmprompt_jax.runs import calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.tasks import scoring

# These entries of results.json count rows by split, so those of the test add up over the folds.
_ROW_COUNTS = (
    "counts",
    "seen_in_training",
    "seen_in_part",
    "shared_groups",
    "without_group",
    "cut_texts",
)


@dataclasses.dataclass(frozen=True)
class PooledCell(FinishedCell):
    """Holds all the folds of one seed, as one cell whose test split is every labelled row.

    Its folder and its task are those of the first fold.
    """

    fold_cells: Sequence[FinishedCell]

    def logits(self) -> CaseLogits:
        """Returns each row's logits in every missing case, from the run that held the row out."""
        return _pooled_logits(self.fold_cells)

    def cases(self) -> Int[np.ndarray, "N"]:
        """Returns the missing case in which each row was scored in its own fold."""
        return np.concatenate([cell.cases() for cell in self.fold_cells])

    def csv_values(self) -> dict[str, Any]:
        """Returns what its row of results.csv has in addition to a run's, or in place of that."""
        interval = bootstrap.mean_over_seeds([self.scorer()], self.independent_units())
        low, high = (None if np.isnan(end) else end for end in (interval.low, interval.high))
        return {"run": None, "best_step": None, "score_low": low, "score_high": high}


def pool(cells: Sequence[FinishedCell | UnfinishedCell]) -> list[FinishedCell | UnfinishedCell]:
    """Returns the cells with those that differ only in their fold replaced by one.

    That one is unfinished until all the folds are finished, since a score of some of the rows
    could not be compared with the others. A grid that leaves out a fold is not pooled at all.

    Raises:
      UserError: If the folds were not all made from the same data and backbone.
    """
    folds_by_axes: dict[frozenset[tuple[str, Any]], list[FinishedCell | UnfinishedCell]] = {}
    for entry in cells:
        other_axes = frozenset(item for item in entry.cell.axes.items() if item[0] != FOLD)
        folds_by_axes.setdefault(other_axes, []).append(entry)

    pooled: list[FinishedCell | UnfinishedCell] = []
    for folds in folds_by_axes.values():
        first = folds[0]
        if len(folds) != first.cell.settings.data.folds:
            pooled += folds
            continue
        cell = Cell({**first.cell.axes, FOLD: ALL_FOLDS}, first.cell.settings)
        finished = [entry for entry in folds if isinstance(entry, FinishedCell)]
        finished = [entry for entry in finished if entry.split == "test"]
        if len(finished) == len(folds):
            pooled.append(_pooled_cell(cell, finished))
        else:
            cause = f"{len(finished)} of its {len(folds)} folds are finished."
            pooled.append(UnfinishedCell(cell, first.folder, "started", cause))
    return pooled


def _pooled_cell(cell: Cell, folds: Sequence[FinishedCell]) -> PooledCell:
    """Returns one cell for these folds, with the scores of all their held-out rows."""
    _check_same_inputs(cell, folds)
    first = folds[0]
    # Whatever is kept by this fingerprint must not be taken for that of the first fold.
    fingerprint = "+".join(str(fold.manifest.data_fingerprint) for fold in folds)
    manifest = dataclasses.replace(first.manifest, data_fingerprint=fingerprint)

    logits = _pooled_logits(folds)
    cases = np.concatenate([fold.cases() for fold in folds])
    summary = logits.summarize(manifest.task, manifest.modalities, cases)
    if all("calibrated" in fold.summary for fold in folds):
        assert logits.index.labels is not None
        task = calibration.task_for_decisions(manifest.task)
        margins = np.concatenate([_calibrated_margins(fold, task) for fold in folds])
        calibrated = scoring.summarize(
            task, manifest.modalities, margins, logits.index.labels, cases
        )
        summary["calibrated"] = calibrated["scores"]
    results_json = _pooled_results([fold.results_json for fold in folds])
    results_json["test"] = summary["scores"]
    return PooledCell(cell, first.folder, manifest, results_json, "test", summary, folds)


def _check_same_inputs(cell: Cell, folds: Sequence[FinishedCell]) -> None:
    """Raises an error unless the folds have one backbone and divide one dataset between them."""
    ids = np.concatenate([fold.logits().index.ids for fold in folds])
    class_lists = {fold.manifest.task.classes for fold in folds}
    if len({fold.manifest.backbone_fingerprint for fold in folds}) > 1:
        part = "backbone"
    elif len(class_lists) > 1 or len(np.unique(ids)) < len(ids):
        part = "data"
    else:
        return
    raise UserError(
        f"The {part} changed between the folds of {describe(cell.axes)}. "
        "Delete the runs that are out of date, and run the sweep again."
    )


def _pooled_logits(folds: Sequence[FinishedCell]) -> CaseLogits:
    """Returns the folds' held-out logits one after another, for the task of the first fold."""
    task = folds[0].manifest.task
    stored = [fold.logits() for fold in folds]
    logits = [
        _rescaled(part.logits, fold.manifest.task, task)
        for part, fold in zip(stored, folds, strict=True)
    ]
    index = _joined_index([part.index for part in stored])
    return dataclasses.replace(stored[0], index=index, logits=np.concatenate(logits))


def _joined_index(indexes: Sequence[Index]) -> Index:
    """Returns the index of all these rows, in order."""
    arrays_by_fold = [index.arrays() for index in indexes]
    dtypes = {name: array.dtype for arrays in arrays_by_fold for name, array in arrays.items()}
    joined = {}
    for name, dtype in dtypes.items():
        # A fold lacks an optional column if none of its rows has a value, which is "" or 0.
        columns = [
            arrays.get(name, np.zeros(len(arrays["ids"]), dtype)) for arrays in arrays_by_fold
        ]
        joined[name] = np.concatenate(columns)
    return Index.from_arrays(joined)


def _rescaled(
    logits: Float[np.ndarray, "*shape"], source: Task, target: Task
) -> Float[np.ndarray, "*shape"]:
    """Returns logits that predict the same under the task `target` as these do under `source`.

    A regression's outputs are scaled by its training labels, which differ between the folds.
    """
    if source.kind != "regression":
        return logits
    predictions = source.centre + source.spread * logits.astype(np.float64)
    return (predictions - target.centre) / target.spread


def _calibrated_margins(fold: FinishedCell, task: Task) -> Float[np.ndarray, "N C"]:
    """Returns a fold's held-out logits after the calibration that was fitted within that fold."""
    fitted = fold.calibration()
    assert fitted is not None
    cases = fold.cases()
    margins = fitted.margins(fold.logits().select(cases), cases)
    return _rescaled(margins, fold.manifest.task, task)


def _pooled_results(by_fold: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the first fold's results.json, with what a report reads made to speak for them all.

    The validation scores are the folds' means, the time is their median, and the counts of test
    rows are their sums.
    """
    pooled = dict(by_fold[0])
    pooled["train_seconds"] = float(np.median([results["train_seconds"] for results in by_fold]))
    pooled["val"] = _means([results["val"] for results in by_fold])
    for key in _ROW_COUNTS:
        counts = _of_test_split(by_fold, key)
        pooled[key] = {"test": _total(counts)} if counts else {}
    pooled["case_alone"] = {"test": _means(_of_test_split(by_fold, "case_alone"))}
    pooled["absent_classes"] = {}  # Every class has a row, and so is held out in some fold.
    return pooled


def _of_test_split(by_fold: Sequence[dict[str, Any]], key: str) -> list[Any]:
    """Returns the test split's entry under a key of results.json, from each fold that has one."""
    return [results[key]["test"] for results in by_fold if "test" in results.get(key, {})]


def _means(by_fold: Sequence[dict[str, float | None]]) -> dict[str, float | None]:
    """Returns the mean of each score over the folds that define it, or None if none does."""
    means = {}
    for name in dict.fromkeys(name for scores in by_fold for name in scores):
        defined = [score for scores in by_fold if (score := scores.get(name)) is not None]
        means[name] = float(np.mean(defined)) if defined else None
    return means


def _total(counts: Sequence[Any]) -> Any:
    """Adds up numbers, or dicts of them by key. If any count is unknown (None), so is the sum."""
    if None in counts:
        return None
    if not isinstance(counts[0], dict):
        return sum(counts)
    names = dict.fromkeys(name for entry in counts for name in entry)
    return {name: _total([entry[name] for entry in counts if name in entry]) for name in names}
