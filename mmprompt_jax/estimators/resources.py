"""Holds what the estimators of a process share, and keeps their rows out of the cache."""

import dataclasses
import shutil
import threading

from data_pipelines.dataset import Dataset
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from mmprompt_jax.engine import cache_inventory, example_digests
from mmprompt_jax.engine.cache_store import CacheStore
from mmprompt_jax.engine.resources import Resources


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


# All estimators of a process share these, so that a backbone is loaded once for all folds.
RESOURCES = _TemporaryDataResources()
RESOURCES_LOCK = threading.Lock()


def remove_digests(dataset: Dataset, cache_dir: str) -> None:
    """Deletes the cached digests of a dataset's rows, which come with copies of small inputs."""
    root = cache_inventory.outputs_folder(cache_dir)
    for split in dataset.splits:
        store = CacheStore(root, "contents", example_digests.store_key(dataset, split), "")
        shutil.rmtree(root / store.name, ignore_errors=True)
