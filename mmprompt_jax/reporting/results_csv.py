"""Writes results.csv, which has each cell's scores in full precision."""

from collections.abc import Sequence
from typing import Any

from data_pipelines.formats import spreadsheet
from mmprompt_jax.reporting import paper, results
from mmprompt_jax.reporting.cross_validation import PooledCell
from mmprompt_jax.reporting.results import FinishedCell, UnfinishedCell
from mmprompt_jax.runs.folder import CSV, RunFolder


def write(folder: RunFolder, cells: Sequence[FinishedCell | UnfinishedCell]) -> None:
    """Writes results.csv, with a row for each cell: its axes, the seed last, and its scores."""
    every_axis = dict.fromkeys(axis for entry in cells for axis in entry.cell.axes)
    axes = sorted(every_axis, key=lambda axis: axis == "seed")
    records = list(map(_record, cells))
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = []
    for entry, record in zip(cells, records, strict=True):
        coordinates = [results.value_on(axis, entry.cell) for axis in axes]
        rows.append(coordinates + [record.get(column) for column in columns])
    spreadsheet.write_csv(folder.path / CSV, [*axes, *columns], rows)


def _record(entry: FinishedCell | UnfinishedCell) -> dict[str, Any]:
    """Returns a cell's row of results.csv. It has no timings, so equal sweeps give equal files."""
    if isinstance(entry, UnfinishedCell):
        return {"run": entry.folder.path.name, "state": entry.state}
    by_case = dict(entry.summary["scores"])
    row = {
        "run": entry.folder.path.name,
        "state": "finished",
        "split": entry.split,
        "metric": entry.manifest.task.metric,
        "score": by_case.pop("all"),
    }
    row |= by_case | entry.summary["metrics"]["all"]
    if "calibrated" in entry.summary:
        row["calibrated_score"] = entry.calibrated_score
    row |= {
        "val_score": entry.results_json["val"]["all"],
        "paper_score": paper.score(entry.cell.settings) if entry.split == "test" else None,
        "examples": entry.summary["counts"]["all"],
        "best_step": entry.results_json["best_step"],
        "trainable_parameters": entry.results_json["parameters"]["trainable"],
        "prompt_share": entry.method_share,
    }
    return row | entry.csv_values() if isinstance(entry, PooledCell) else row
