"""Trains a run in a temporary folder, and keeps in memory what it needs to predict."""

import contextlib
import dataclasses
import functools
import io
import os
import pathlib
import shutil
import tarfile
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from data_pipelines.dataset import Dataset
from data_pipelines.errors import UserError
from data_pipelines.modalities.data_frames import PlainFrame
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.store.stored import StoredDataset
from mmprompt_jax.engine import cache_inventory, example_digests
from mmprompt_jax.engine.cache_store import CacheStore
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.estimators.columns import LABEL, Cells
from mmprompt_jax.exporting import export
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import EVENTS, FRAMES_FOLDER, LOGITS, RESULTS, RunFolder
from mmprompt_jax.runtime import processes
from mmprompt_jax.training import direct_fit, job, score_warnings

_PLACEHOLDER_ROWS = 3  # More than one, since `data.bad_rows` may skip some.


class _TemporaryDataResources(Resources):
    """Prepares data in a temporary folder, while the encoders' outputs still go to the cache.

    Prepared data serves only the very same rows, so every fold would leave a copy that nothing
    uses again. An encoder's outputs are found by their input's content, and serve every fit.
    """

    def __init__(self) -> None:
        """Starts without a folder, since each fit has its own."""
        super().__init__()
        self.data_folder = ""
        self.prepared: Dataset | None = None

    def dataset(self, settings: DataSettings, preprocessor: Preprocessor) -> Dataset:
        """Returns the dataset, prepared in `data_folder`, and keeps it as `prepared`."""
        settings = dataclasses.replace(settings, cache_dir=self.data_folder)
        self.prepared = super().dataset(settings, preprocessor)
        return self.prepared

    def remove_digests(self, cache_dir: str) -> None:
        """Deletes the cached digests of the prepared rows, which have copies of small inputs."""
        if self.prepared is None:
            return
        root = cache_inventory.outputs_folder(cache_dir)
        for split in self.prepared.splits:
            store = CacheStore(
                root, "contents", example_digests.store_key(self.prepared, split), ""
            )
            shutil.rmtree(root / store.name, ignore_errors=True)


# All estimators of a process share these, so that a backbone is loaded once for all folds.
_RESOURCES = _TemporaryDataResources()
_RESOURCES_LOCK = threading.Lock()


class FittedRun:
    """Holds a run's files as a tar archive, which can be pickled and leaves nothing to clean up."""

    def __init__(self, archive: bytes):
        """Keeps the archive, which is not opened until the model is used."""
        self._archive = archive

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the archive alone, without the model on the device."""
        return FittedRun, (self._archive,)

    @functools.cached_property
    def model(self) -> RunPredictor:
        """Returns the run, opened for predicting."""
        with _RESOURCES_LOCK, _unpacked(self._archive) as folder:
            # The run is of this process, or comes from a pickle, which can run any code already.
            manifest = trained.read_manifest(folder, {}, trust_code=True)
            processes.use_compilation_cache(manifest.settings.runtime)
            run = trained.open_run(folder, manifest, _RESOURCES, jax.local_devices()[:1])
        return _ArchivePredictor(run, self._archive)

    def save(self, workdir: str | os.PathLike[str]) -> None:
        """Writes the run into a local folder, and raises unless that is new or empty."""
        folder = RunFolder(workdir)
        if not folder.is_local or folder.path.is_file() or folder.names_in():
            raise UserError(f"Give a new or empty folder on this machine, and not {folder.path}.")
        _unpack(self._archive, folder)

    def export(self, output: str | os.PathLike[str], keep_rows: bool) -> None:
        """Writes the run as an export."""
        with _unpacked(self._archive) as folder:
            export.export(folder.path, output, trust_code=True, keep_rows=keep_rows)


class _ArchivePredictor(RunPredictor):
    """Predicts with a run whose folder is gone, and whose files are in an archive."""

    def __init__(self, run: trained.TrainedRun, archive: bytes):
        """Takes the opened run, and the archive that it was opened from."""
        super().__init__(run)
        self._archive = archive

    @functools.cached_property
    def statistics(self) -> RowStatistics:
        """Returns what a coverage and explanations need, which is read only when they ask."""
        with _unpacked(self._archive) as folder:
            return RunPredictor(dataclasses.replace(self.run, folder=folder)).statistics


def _unpack(archive: bytes, folder: RunFolder) -> None:
    """Writes the files of a tar archive into a folder."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(folder.path, filter="data")


@contextlib.contextmanager
def _unpacked(archive: bytes) -> Iterator[RunFolder]:
    """Yields a temporary folder with the files of a tar archive."""
    with tempfile.TemporaryDirectory(prefix="mmprompt-") as scratch:
        folder = RunFolder(scratch)
        _unpack(archive, folder)
        yield folder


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
        _RESOURCES_LOCK,
        tempfile.TemporaryDirectory(prefix="mmprompt-") as scratch,
        warnings.catch_warnings(),
    ):
        # These are the warnings of `train` itself, most of which are about the copied rows.
        warnings.filterwarnings("ignore", category=UserWarning, module=__name__)
        workdir = pathlib.Path(scratch, "run")
        _RESOURCES.data_folder = os.path.join(scratch, "data")
        _RESOURCES.prepared = None
        try:
            job.train(config, workdir, _RESOURCES, data=frames)
        finally:
            _RESOURCES.remove_digests(config.data.cache_dir)
        assert isinstance(_RESOURCES.prepared, StoredDataset)
        notes = _warnings_on_training_rows(_RESOURCES.prepared)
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
