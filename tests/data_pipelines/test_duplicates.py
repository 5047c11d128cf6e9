"""Drawn splits, and the count of rows that training saw."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.dataset import UNKNOWN_ANSWER, DataRules, stack_keys, text_key
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from data_pipelines.store import duplicates, prepare
from tests import media
from tests.data_pipelines import samples
from tests.data_pipelines.samples import PREPROCESSOR, encoded, noise, write, write_csv

EARLIER = dataclasses.replace(PREPROCESSOR, rules=DataRules())


def table(folder, texts, pictures):
    """Equal pictures are in files that differ. Each four rows have one label."""
    rows = []
    for n, (text, picture) in enumerate(zip(texts, pictures, strict=True)):
        write(folder / f"{n}.img", encoded(noise(picture), ["BMP", "TIFF"][n % 2]) + bytes(n))
        rows.append({"id": n, "text": text, "image": f"{n}.img", "label": "ab"[n // 4 % 2]})
    return write_csv(folder / "train.csv", rows)


def numbers(dataset):
    return {name: list(map(int, split.index.ids)) for name, split in dataset.splits.items()}


def chains(folder):
    """In each four rows, the middle two share pixels, and each shares a text with an outer one."""
    texts = [["A farm, {}", " a  FARM ,{}"][n % 2].format(n // 2) for n in range(80)]
    return table(folder, texts, [n - (n % 4 == 2) for n in range(80)])


def groups(**columns):
    keys = {name: np.array(column, np.uint64) for name, column in columns.items()}
    return duplicates.groups(keys, [()] * len(keys["image"]))


def test_rows_that_share_pixels_or_a_text_stay_together(tmp_path, prepared):
    dataset = prepared(chains(tmp_path))
    assert [len({n // 4 for n in rows}) for rows in numbers(dataset).values()] == [16, 2, 2]
    assert [len(rows) for rows in numbers(dataset).values()] == [64, 8, 8]
    assert dataset.overlaps == []


@pytest.mark.parametrize("stock", [False, True])
def test_splits_without_duplicates_are_those_of_the_first_release(tmp_path, prepared, stock):
    texts = ["No description" if stock and n % 2 else f"a farm {n}" for n in range(40)]
    pictures = [99 if stock and n % 3 == 0 else n for n in range(40)]
    drawn = numbers(prepared(table(tmp_path, texts, pictures)))
    assert (drawn["val"], drawn["test"]) == ([14, 18, 25, 30], [5, 9, 27, 28])


def test_a_run_of_the_first_release_gets_its_own_splits_back(tmp_path, prepared):
    path = chains(tmp_path)
    earlier = prepared(path, EARLIER)
    assert earlier.fingerprint == "306637cbc76410562635"  # What that release gave.
    keys = [earlier.content_keys(split) for split in ("train", "test")]
    assert duplicates.seen(*keys).sum() == 8
    assert prepared(path).fingerprint != earlier.fingerprint

    for file in earlier.folder.glob("keys-*"):  # It stored none.
        file.unlink()
    np.testing.assert_equal(prepared(path, EARLIER).content_keys("test"), keys[1])


def test_a_run_of_the_first_release_gets_its_own_classes_back(tmp_path, prepared):
    rows = [{"text": f"a farm {n}", "label": ["1.5", "2.5", "NA"][n % 3]} for n in range(30)]
    task = prepared(write_csv(tmp_path / "train.csv", rows), EARLIER).task
    assert (task.kind, task.classes) == ("single_label", ("1.5", "2.5", "NA"))


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), min_size=40, max_size=60))
def test_groups_are_the_closure_of_sharing_unless_that_is_most_of_the_rows(rows):
    keys = np.array(rows)
    equal = (keys.reshape(-1, 1) == keys.ravel()) & (keys.ravel() != 0)
    links = equal & (equal.sum(axis=1) <= max(len(rows) // 10, 5))
    links = links.reshape(len(rows), 2, len(rows), 2).any(axis=(1, 3))
    closure = np.linalg.matrix_power(links | np.eye(len(rows), dtype=bool), len(rows))
    found = groups(text=keys[:, 0], image=keys[:, 1])
    assert np.bincount(found).max() <= len(rows) // 2
    if closure.sum(axis=1).max() <= len(rows) // 2:
        np.testing.assert_array_equal(found[:, None] == found, closure)


@pytest.mark.parametrize("name", ["text", "question"])
def test_questions_asked_of_every_picture_do_not_chain_them_but_a_rare_text_does(name):
    pictures, questions = np.arange(600) // 3, np.arange(600) % 20
    questions[[0, 3]] = 99
    found = groups(**{name: 1000 + questions}, image=1 + pictures)
    expected = np.maximum(pictures, 1)
    np.testing.assert_array_equal(found[:, None] == found, expected[:, None] == expected)


def test_content_that_moves_to_another_input_is_a_duplicate(tmp_path, prepared):
    preprocessor = Preprocessor((Audio("first"), Audio("second")))
    for n in range(40):  # Equal samples, in files that differ.
        tone = media.sound(np.sin(np.arange(400) * (1 + n) / 20) / 2)
        for container in "wav", "matroska":
            write(tmp_path / f"{n}.{container}", media.write(container, tone))
    rows = [
        {"id": n, "first": f"{n}.wav", "second": f"{n ^ 1}.matroska", "label": "ab"[n // 2 % 2]}
        for n in range(40)
    ]
    inputs = "first=audio,second=audio"
    drawn = numbers(prepared(write_csv(tmp_path / "all.csv", rows), preprocessor, inputs=inputs))
    assert [len({n // 2 for n in rows}) for rows in drawn.values()] == [16, 2, 2]
    assert [len(rows) for rows in drawn.values()] == [32, 4, 4]

    given = [{**x, "split": {0: "test", 2: "val", 3: "val"}.get(x["id"], "train")} for x in rows]
    dataset = prepared(write_csv(tmp_path / "given.csv", given), preprocessor, inputs=inputs)
    assert dataset.overlaps == [
        "the second of train '1' is the first of test '0'",
        "the first of train '1' is the second of test '0'",
    ]


@pytest.mark.parametrize(("has_questions", "expected"), [(False, [1, 1, 0]), (True, [0, 1, 0])])
def test_a_question_about_another_recording_is_no_duplicate(has_questions, expected):
    def keys(*rows):
        found = [{"text": text_key(text), "visual": 1 + video} for text, video in rows]
        return stack_keys(found, ("text", "visual"), has_questions)

    training, test = keys(("Who?", 0), ("", 1)), keys(("who ?", 2), ("Why?", 1), ("", 3))
    assert duplicates.seen(training, test).tolist() == expected


def test_the_rows_of_a_given_split_that_training_saw_are_counted(tmp_path, prepared):
    rows = samples.pets(tmp_path, range(26))
    for row in [*rows[10:20], rows[24]]:
        row["text"] = "No description"
    rows[22]["text"] = "A  Farm 3"
    write(tmp_path / "images/23.png", encoded(noise(4), "BMP"))
    for split, some in {"train": rows[:20], "val": rows[20:22], "test": rows[22:]}.items():
        write_csv(tmp_path / f"{split}.csv", some)
    dataset = prepared(tmp_path)
    seen = duplicates.seen(dataset.content_keys("train"), dataset.content_keys("test"))
    assert seen.tolist() == [True, True, False, False]
    assert dataset.overlaps == [
        "the text of train '003' is that of test '022'",
        "the image of train '004' is that of test '023'",
    ]


@pytest.mark.parametrize(("is_listed", "kept"), [(True, 48), (False, 80)])
def test_drawn_splits_get_their_share_of_the_answers_that_are_no_class(tmp_path, is_listed, kept):
    answers = ["red", "blue"] * 30 + [f"rare {n}" for n in range(40)]
    rows = [{"video_id": n, "question": "a farm", "answer": x} for n, x in enumerate(answers)]
    write_csv(tmp_path / "train.csv", rows)
    if is_listed:
        write(tmp_path / "vocab.json", json.dumps({"blue": 1, "red": 0}))
    template, folders = "{question} [MASK]", {"path": str(tmp_path), "cache_dir": str(tmp_path)}
    settings = DataSettings(name="music_avqa", template=template, **folders)
    dataset = prepare.prepare(settings, samples.worded(template))
    labels = [split.index.labels for split in dataset.splits.values()]
    assert [(len(x), (x == UNKNOWN_ANSWER).sum()) for x in labels] == [(kept, 0), (10, 4), (10, 4)]
