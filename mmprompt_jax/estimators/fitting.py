"""Trains a run in a temporary folder, on all the rows that it is given if it can."""

import dataclasses
import io
import os
import pathlib
import tarfile
import tempfile
import warnings
from collections.abc import Sequence

from ml_collections import ConfigDict

from data_pipelines.modalities.data_frames import PlainFrame
from data_pipelines.store.stored import StoredDataset
from mmprompt_jax.estimators.columns import LABEL, Cells
from mmprompt_jax.estimators.fitted_run import FittedRun
from mmprompt_jax.estimators.resources import RESOURCES, RESOURCES_LOCK, remove_digests
from mmprompt_jax.runs.folder import EVENTS, FRAMES_FOLDER, LOGITS, RESULTS, RunFolder
from mmprompt_jax.training import direct_fit, job, score_warnings

_PLACEHOLDER_ROWS = 3  # More than one, since `data.bad_rows` may skip some.


def fit(config: ConfigDict, cells: Cells, holds_out: bool) -> tuple[FittedRun, list[str]]:
    """Trains on a table, and returns the run and the warnings about its training rows.

    Args:
        config: The run's settings.
        cells: The table, with its labels.
        holds_out: Whether to draw a validation split from the rows. No test split is ever drawn.
    """
    # `train` draws any split that it is not given. A few copied rows stand in for those that
    # nothing is chosen on, so that no row is lost. Their scores mean nothing, and are dropped.
    labelled_rows = [row for row, label in enumerate(cells[LABEL]) if label is not None]
    placeholder = _rows_of(cells, labelled_rows[:_PLACEHOLDER_ROWS])
    frames = {"train": PlainFrame(cells), "test": placeholder}
    if not holds_out:
        frames["val"] = placeholder

    with (
        RESOURCES_LOCK,
        tempfile.TemporaryDirectory(prefix="mmprompt-") as scratch,
        warnings.catch_warnings(),
    ):
        # These are the warnings of `train` itself, most of which are about the copied rows.
        warnings.filterwarnings("ignore", category=UserWarning, module=__name__)
        workdir = pathlib.Path(scratch, "run")
        RESOURCES.data_folder = os.path.join(scratch, "data")
        RESOURCES.prepared = None
        try:
            job.train(config, workdir, RESOURCES, data=frames)
        finally:
            if RESOURCES.prepared is not None:
                remove_digests(RESOURCES.prepared, config.data.cache_dir)
        assert isinstance(RESOURCES.prepared, StoredDataset)
        notes = _warnings_on_training_rows(RESOURCES.prepared)
        notes += direct_fit.caveats(RunFolder(workdir))
        if not holds_out:
            (workdir / LOGITS / "val.npz").unlink()
        return FittedRun(_archive_of(workdir)), notes


def _rows_of(cells: Cells, rows: Sequence[int]) -> PlainFrame:
    """Returns a table of the rows at these positions."""
    return PlainFrame({name: [column[row] for row in rows] for name, column in cells.items()})


def _archive_of(workdir: pathlib.Path) -> bytes:
    """Returns a tar archive of a run without its copy of the rows, and without its scores."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for path in sorted(workdir.iterdir()):
            if path.name not in (RESULTS, EVENTS) and not FRAMES_FOLDER.fullmatch(path.name):
                archive.add(path, path.name)
    return content.getvalue()


def _warnings_on_training_rows(dataset: StoredDataset) -> list[str]:
    """Returns what `train` would warn of in a dataset that had only its training split."""
    training_only = dataclasses.replace(
        dataset,
        splits={"train": dataset.splits["train"]},
        cut_texts={"train": dataset.cut_texts.get("train", 0)},
        overlaps=(),
    )
    return score_warnings.about_data(training_only)
