import numpy as np
import pytest

from data_pipelines.errors import UserError
from data_pipelines.settings import DataSettings
from data_pipelines.store import prepare
from tests.data_pipelines import samples
from tests.data_pipelines.samples import encoded, noise


def write_memes(root, names, id_type):
    for position, name in enumerate(names):
        rows = []
        for number in (2 * position, 2 * position + 1):
            samples.write(root / "img" / f"{number:05}.png", encoded(noise(number)))
            row = {"id": id_type(f"{number:05}"), "img": f"img/{number:05}.png", "text": "a farm"}
            rows.append(row if name == "test" else row | {"label": number % 2})
        samples.write_json_lines(root / f"{name}.jsonl", rows)


def test_phase_one_has_an_unlabelled_test_set(tmp_path, prepared):
    write_memes(tmp_path / "memes" / "data", ["train", "dev", "test"], int)
    dataset = prepared(tmp_path, name="hateful_memes")
    train, test = dataset.splits["train"].index, dataset.splits["test"].index
    assert (train.ids.tolist(), train.labels.tolist()) == (["00000", "00001"], [0, 1])
    assert (len(test), test.labels, dataset.task.metric) == (2, None, "auroc")
    assert "test: test.jsonl (no labels)" in prepare.summarize(dataset)
    assert "test_seen.jsonl" in prepare.unlabelled_help(DataSettings(name="hateful_memes"), "test")


def test_phase_two_uses_the_seen_files_unless_told_otherwise(tmp_path, prepared):
    write_memes(tmp_path, ["train", "dev_seen", "dev_unseen", "test_seen", "test_unseen"], str)
    dataset = prepared(tmp_path, name="hateful_memes")
    assert list(dataset.sources.values()) == ["train.jsonl", "dev_seen.jsonl", "test_seen.jsonl"]
    unseen = prepared(tmp_path, name="hateful_memes", memes_test="test_unseen")
    assert unseen.splits["test"].index.ids.tolist() == ["00008", "00009"]
    with pytest.raises(UserError, match=r"has no dev\.jsonl, only dev_seen"):
        prepared(tmp_path, name="hateful_memes", memes_val="dev")


def test_arrow_files_keep_memes_that_share_a_text(tmp_path, prepared):
    for split in ("train", "dev", "test"):
        rows = [
            {"image": encoded(noise(n)), "text": ["a farm"], "label": 1 - n, "split": split}
            for n in (0, 1)
        ]
        samples.write_arrow(tmp_path / f"hatememes_{split}.arrow", rows)
    val = prepared(tmp_path, name="hateful_memes").splits["val"]
    assert (val.index.labels.tolist(), val.text(1)) == ([1, 0], "a farm")
    np.testing.assert_array_equal(
        [x["image"] for x in samples.examples_of(val)], [noise(0), noise(1)]
    )
