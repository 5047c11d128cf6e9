import json
import shutil

import pytest

from tests.data_pipelines.samples import contents, encoded, noise, write, write_arrow

CLASSES = {"tacos": 0, "apple_pie": 1}
TRAIN = [f"{dish}_{number}.jpg" for number in range(10) for dish in CLASSES]
TEST = ["apple_pie_175.jpg", "tacos_176.jpg"]
TITLES = {name: f"Mac &amp; {name}, again" for name in TRAIN + TEST}
SPLITS = {"train": ["tacos_999.jpg", *TRAIN[4:]], "val": TRAIN[:4], "test": TEST}


def dish_of(name):
    return name.rsplit("_", 1)[0]


def image_of(name):
    return encoded(noise(list(TITLES).index(name)))


@pytest.fixture
def download(tmp_path):
    root = tmp_path / "upmcfood101"
    for split, names in [("train", TRAIN), ("test", TEST)]:
        lines = [f'{name},"{TITLES[name]}",{dish_of(name)}\n' for name in names]
        write(root / "texts" / f"{split}_titles.csv", "".join(lines))
        for name in names:
            write(root / "images" / split / dish_of(name) / name, image_of(name))
    return root


def test_the_download_keeps_its_first_row_and_gets_a_validation_split(download, prepared):
    dataset = prepared(download.parent, name="food101")
    test = dataset.splits["test"]
    assert dataset.task.classes == ("apple_pie", "tacos")
    assert (test.index.ids.tolist(), test.index.labels.tolist()) == (TEST, [0, 1])
    assert test.text(0) == "Mac &amp; apple_pie_175.jpg, again"
    assert sorted(dataset.splits["val"].index.labels) == [0, 1]
    assert dataset.sources["val"].startswith("10% of texts/train_titles.csv")


def test_the_authors_files_decide_in_every_layout(download, prepared, tmp_path):
    write(download / "split.json", json.dumps(SPLITS))
    write(download / "class_idx.json", json.dumps(CLASSES))
    expected = prepared(download, name="food101")
    assert expected.task.classes == ("tacos", "apple_pie")
    assert [x.index.ids.tolist() for x in expected.splits.values()] == [TRAIN[4:], TRAIN[:4], TEST]
    assert expected.splits["test"].index.labels.tolist() == [1, 0]

    write(download / "text.json", json.dumps(TITLES))
    shutil.rmtree(download / "texts")
    for split, names in SPLITS.items():
        rows = [
            {
                "image": image_of(x),
                "text": [TITLES[x]],
                "label": CLASSES[dish_of(x)],
                "image_id": x,
                "split": split,
            }
            for x in names
            if x in TITLES
        ]
        write_arrow(tmp_path / "arrow" / f"food101_{split}.arrow", rows)
    for path in (download, tmp_path / "arrow"):
        dataset = prepared(path, name="food101")
        assert (dataset.task, contents(dataset)) == (expected.task, contents(expected))
