import numpy as np
import pytest

from data_pipelines.dataset import Index
from data_pipelines.errors import UserError
from data_pipelines.formats import torch_file
from data_pipelines.sources.benchmarks.stored_masks import stored_cases

FILMS = np.array(["9", "9", "1", "5", "5", "5", "3"])  # One for each plot, and not sorted.
REAL = np.array([0, 0, 0, 0, 0, 0, 1])
INDEX = Index(np.arange(7).astype(str), FILMS, REAL)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_file, "load", lambda path: np.loadtxt(path, np.float32))
    return lambda name, table: np.savetxt(tmp_path / name, table)


@pytest.mark.parametrize(
    ("name", "dataset", "split", "missing_type", "rate"),
    [
        ("mmimdb_dev_missing_both_07.pt", "mmimdb", "val", "both", 0.7),
        ("food101_val_missing_text_10.pt", "food101", "val", "text", 1.0),
        ("hatememes_train_missing_image_1.pt", "hateful_memes", "train", "image", 1.0),
    ],
)
def test_each_entry_covers_all_of_a_films_plots(
    tmp_path, store, name, dataset, split, missing_type, rate
):
    store(name, [2, 0, 1, 2])
    cases = stored_cases(tmp_path, dataset, split, missing_type, rate, INDEX)
    assert cases.tolist() == [2, 2, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("table", "rate", "message"),
    [
        ([0, 1, 2], 0.7, "3 entries, but the test split has 4 items"),
        ([0, 1, 2, 0.5], 0.7, "not a missing table"),
        ([0, 1, 2, 0], 0.3, "both_03.pt does not exist. There is mmimdb_test_missing_both_07.pt"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, store, table, rate, message):
    store("mmimdb_test_missing_both_07.pt", table)
    with pytest.raises(UserError, match=message):
        stored_cases(tmp_path, "mmimdb", "test", "both", rate, INDEX)
