"""Keeps a trained run in memory, and predicts with it."""

import contextlib
import copy
import dataclasses
import functools
import io
import os
import tarfile
import tempfile
from collections.abc import Iterator
from typing import Any

import jax

from data_pipelines.errors import UserError
from mmprompt_jax.engine import cache_rule
from mmprompt_jax.estimators.cached_towers import CachedTowerRunner
from mmprompt_jax.estimators.resources import RESOURCES, RESOURCES_LOCK
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import processes

_MIN_ROWS_FOR_CACHE = 32  # Fewer rows are soon encoded, and would fill the cache with tiny files.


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
        with RESOURCES_LOCK, _unpacked(self._archive) as folder:
            # The run is of this process, or comes from a pickle, which can run any code already.
            manifest = trained.read_manifest(folder, {}, trust_code=True)
            processes.use_compilation_cache(manifest.settings.runtime)
            run = trained.open_run(folder, manifest, RESOURCES, jax.local_devices()[:1])
        return _ArchivePredictor(run, self._archive)

    def model_for(self, row_count: int) -> RunPredictor:
        """Returns the model for one call on so many rows. For enough of them it uses the cache."""
        model = self.model
        manifest = model.run.manifest
        uses_cache = row_count >= _MIN_ROWS_FOR_CACHE and manifest.settings.runtime.cache_outputs
        if not (uses_cache and model.towers):
            return model
        with_cache = copy.copy(model)
        with_cache.towers = CachedTowerRunner.of(model.towers, self._cacheable_outputs, model.run)
        return with_cache

    @functools.cached_property
    def _cacheable_outputs(self) -> list[cache_rule.Activation]:
        """The outputs of those towers that no method adapts."""
        run = self.model.run
        return cache_rule.cacheable_activations(
            run.engine, run.params, training=False, allow_layers=False
        )

    def save(self, workdir: str | os.PathLike[str]) -> None:
        """Writes the run into a local folder, and raises unless that is new or empty."""
        folder = RunFolder(workdir)
        if not folder.is_local or folder.path.is_file() or folder.names_in():
            raise UserError(f"Give a new or empty folder on this machine, and not {folder.path}.")
        _unpack(self._archive, folder)

    def export(self, output: str | os.PathLike[str], keep_rows: bool, format: str) -> None:
        """Writes the run as an export."""
        from mmprompt_jax.exporting import export  # Fitting need not wait for it to load.

        with _unpacked(self._archive) as folder:
            export.export(folder.path, output, trust_code=True, keep_rows=keep_rows, format=format)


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
