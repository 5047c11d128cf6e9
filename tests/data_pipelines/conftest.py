import os

import pytest

from data_pipelines.settings import DataSettings
from data_pipelines.store.prepare import prepare
from tests.data_pipelines.samples import PREPROCESSOR

os.environ["EPATH_USE_TF"] = "false"  # As the product sets it, so that buckets go through fsspec.


@pytest.fixture
def prepared(tmp_path_factory):
    """Prepares the data at a path, with a cache that lasts for the test."""
    cache_dir = str(tmp_path_factory.mktemp("cache"))

    def run(path, preprocessor=PREPROCESSOR, **settings):
        settings = {"max_unknown_share": 1.0, **settings}  # The vocabulary has few words.
        return prepare(DataSettings(path=str(path), cache_dir=cache_dir, **settings), preprocessor)

    run.cache_dir = cache_dir
    return run
