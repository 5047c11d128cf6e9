"""Keeps a trained run in memory, and predicts with it."""

import contextlib
import dataclasses
import functools
import io
import os
import tarfile
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import Dataset
from data_pipelines.errors import UserError
from data_pipelines.inputs import TOWERS
from mmprompt_jax.engine import inference
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.estimators.resources import RESOURCES, RESOURCES_LOCK, remove_digests
from mmprompt_jax.exporting import export
from mmprompt_jax.methods.experts import kind_of_experts
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import processes

_MIN_ROWS_FOR_CACHE = 32  # Fewer rows need few programs, and would fill the cache with tiny files.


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

    def _output(self, name: str) -> Callable[[MemorySplit], Float[np.ndarray, "N D"]]:
        """Returns a function for one of the model's outputs, which for logits may use the cache."""
        uncached = super()._output(name)
        settings = self.run.manifest.settings
        has_encoders = any(entry.kind in TOWERS for entry in settings.data.modalities)
        if name != "logits" or not has_encoders or kind_of_experts(settings) != "stack":
            return uncached

        def logits(split: MemorySplit) -> Float[np.ndarray, "N C"]:
            is_few = len(split.index) < _MIN_ROWS_FOR_CACHE
            return uncached(split) if is_few else self._logits_through_cache(split)

        return logits

    def _logits_through_cache(self, split: MemorySplit) -> Float[np.ndarray, "N C"]:
        """Returns the logits as `evaluate` computes them, from the encoders' cached outputs.

        Other folds have encoded a fold's test rows already, or will need them. So however many
        fits a search makes, it encodes each row once.
        """
        manifest = self.run.manifest
        # Digests are found by the fingerprint and a row's position, so it must never recur.
        dataset = Dataset(manifest.task, split.modalities, {"test": split}, uuid.uuid4().hex, {})
        cache = ActivationCache(manifest.settings, manifest.backbone_fingerprint, dataset)
        try:
            return inference.infer(
                self.run.engine, self.run.params, split, split.index.cases, cache=cache
            )
        finally:
            remove_digests(dataset, manifest.settings.data.cache_dir)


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
