import json

import numpy as np
import pytest

from data_pipelines.errors import UserError
from data_pipelines.formats.class_names import MMIMDB_CLASSES
from tests.data_pipelines.samples import contents, encoded, examples_of, noise, write, write_arrow

FILMS = {
    "0000009": (["a farm", "a quiet farm", "a farm"], ["Comedy", "News", "Drama"]),
    "0000001": ([], ["Film-Noir"]),
    "0000005": (["a secret"], ["Adult"]),
    "0000007": (["loud"], ["War"]),
}
SPLITS = {"train": ["0000009", "0000001"], "dev": ["0000005"], "test": ["0000007"]}


def write_folders(root, labels, images):
    write(root / "split.json", json.dumps(SPLITS))
    for film, (plots, genres) in FILMS.items():
        write(
            root / labels / f"{film}.json", json.dumps({"plot": plots, "genres": genres, "year": 1})
        )
        write(root / images / f"{film}.jpeg", encoded(noise(int(film))))


def write_arrow_files(root):
    for split, films in SPLITS.items():
        rows = [
            {
                "image": encoded(noise(int(film))),
                "plots": FILMS[film][0],
                "label": [int(genre in FILMS[film][1]) for genre in MMIMDB_CLASSES],
                "genres": FILMS[film][1],
                "image_id": film,
                "split": split,
            }
            for film in films
        ]
        write_arrow(root / f"mmimdb_{split}.arrow", rows)


def test_all_three_layouts_give_one_example_for_each_plot(tmp_path, prepared):
    write_folders(tmp_path / "official" / "mmimdb", "dataset", "dataset")
    write_folders(tmp_path / "authors", "labels", "images")
    write_arrow_files(tmp_path / "arrow")
    official, *others = (
        prepared(tmp_path / x, name="mmimdb") for x in ("official", "authors", "arrow")
    )
    train = official.splits["train"]
    assert train.index.ids.tolist() == ["0000009-1", "0000009-2", "0000009-3", "0000001-1"]
    assert train.index.items.tolist() == ["0000009"] * 3 + ["0000001"]
    assert train.index.cases.tolist() == [0, 0, 0, 1]
    assert [np.flatnonzero(x).tolist() for x in train.index.labels] == [[0, 1]] * 3 + [[22]]
    assert not official.splits["val"].index.labels.any()
    np.testing.assert_array_equal(
        [x["image"] for x in examples_of(train)], [*map(noise, [9, 9, 9, 1])]
    )
    for other in others:
        assert (contents(other), other.fingerprint) == (contents(official), official.fingerprint)
    with pytest.raises(UserError, match="could each be mmimdb"):
        write_folders(tmp_path / "second copy", "labels", "images")
        prepared(tmp_path, name="mmimdb")


def test_the_longest_plot_and_later_edits(tmp_path, prepared):
    write_folders(tmp_path, "dataset", "dataset")
    train = prepared(tmp_path, name="mmimdb", plots="longest").splits["train"]
    assert (train.index.ids.tolist(), train.text(0)) == (SPLITS["train"], "a quiet farm")
    write(tmp_path / "dataset" / "0000005.json", "{")
    (tmp_path / "dataset" / "0000009.jpeg").unlink()
    with pytest.raises(UserError, match=r"(?s)2 bad rows.*0000005.json is not valid JSON.*9.jpeg"):
        prepared(tmp_path, name="mmimdb", plots="longest")
