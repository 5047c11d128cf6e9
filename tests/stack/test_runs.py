"""Trains recipes/fast as it is shipped, but for a tiny text encoder."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.spatial import distance

import mmprompt_jax
from data_pipelines import missing
from mmprompt_jax.exporting.export import export
from mmprompt_jax.methods.stack import folds, weighing
from mmprompt_jax.methods.stack import method as stack_method
from mmprompt_jax.reporting import single_run
from mmprompt_jax.runs import out_of_fold
from mmprompt_jax.runs.folder import RunFolder
from tests import tiny

BERT = tiny.ROOT / "tests/reference/towers/bert"
NUMBERS = [f"x{column}" for column in range(6)]
FLIPPED = ["train5", "train17", "train64"]


def config(path, **changes):
    values = {
        "data.path": str(path),
        "data.inputs": f"words=text,facts=table:{'+'.join(NUMBERS)}+shop",
        "data.max_text_length": 8,
        "backbone.text": str(BERT),
    }
    return mmprompt_jax.load_config("recipes/fast", values | changes)


@pytest.fixture(scope="module", autouse=True)
def keep_every_learner():
    """The labels here are so easy that some learners get no weight, and would go unchecked."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weighing, "MIN_WEIGHT", 0)
        yield


@pytest.fixture(scope="module")
def words():
    vocabulary = json.loads((BERT / "tokenizer.json").read_text())["model"]["vocab"]
    return {word: token for word, token in vocabulary.items() if word.isalpha()}


@pytest.fixture(scope="module")
def data(tmp_path_factory, words):
    """The first word and x0 each tell the label. Four rows have a rare word and a rare shop."""
    folder = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    first, second, rare, *common = list(words)[:9]
    for split, count in {"train": 120, "val": 24, "test": 24}.items():
        classes = np.arange(count) % 2
        frame = pd.DataFrame(rng.normal(size=(count, 6)), columns=NUMBERS)
        frame["x0"] += 6 * classes
        frame["id"] = [f"{split}{row}" for row in range(count)]
        frame["words"] = [" ".join([(first, second)[c], *rng.choice(common, 3)]) for c in classes]
        frame["shop"] = rng.choice(["north", "south"], count)
        frame.loc[:3, "words"] += f" {rare}"
        frame.loc[:3, "shop"] = "hideaway"
        frame["label"] = np.array(["a", "b"])[classes ^ np.isin(frame["id"], FLIPPED)]
        frame.to_csv(folder / f"{split}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run") / "run"
    mmprompt_jax.train(config(data), workdir)
    export(workdir, workdir.with_name("export"))
    return workdir


def rows_found(arrays, vectors):
    """Counts the vectors that some stored matrix has as a row or a column.

    Each is tried as it is, and mapped back by every stored mean and scale of its width. It is found
    if it is ten times nearer to a training row than training rows are to each other.
    """
    width = vectors.shape[1]
    means = [0, *(array for array in arrays if array.shape == (width,))]
    scales = [1, *(array for array in arrays if array.shape == () and 0 < array < np.inf)]
    matrices = [matrix for array in arrays if array.ndim == 2 for matrix in (array, array.T)]
    candidates = [
        matrix * scale + mean
        for matrix in matrices
        if matrix.shape[1] == width
        for mean in means
        for scale in scales
    ]
    spacing = np.median(np.sort(distance.cdist(vectors, vectors), axis=1)[:, 1])
    return (distance.cdist(vectors, np.concatenate(candidates)).min(1) < spacing / 10).sum()


def test_no_training_row_can_be_read_back_from_the_run_or_its_export(run, data, words):
    setup = mmprompt_jax.Setup(config(data))
    examples = stack_method.examples_of(setup)
    flags = stack_method.fitting.table_flags(examples)
    text, table = stack_method.model.with_flags(examples.readings, flags)
    in_run = dict(np.load(run / "memories.npz"))
    in_export = load_file(run.with_name("export") / "model.safetensors")
    rare_token = list(words.values())[2]
    for stored in in_run, in_export:
        head = {name: array for name, array in stored.items() if name.startswith("stack/")}
        assert rows_found(list(head.values()), text.vectors) == 0
        assert rows_found(list(head.values()), table.vectors) == 0
        assert not any(len(text.vectors) in array.shape for array in head.values())
        (terms,) = (
            array for name, array in head.items() if name.endswith("words_0_0/arrays/terms")
        )
        assert rare_token in text.terms and rare_token not in terms
    for path in run / "config.json", *run.with_name("export").iterdir():
        assert b"hideaway" not in path.read_bytes(), path


def test_the_same_search_reads_every_row_back_from_kernel_experts(data):
    setup = mmprompt_jax.Setup(config(data, **{"head.kernel": True}))
    expert = setup.memories["kernel"]["memory"]["words"]
    text, _ = stack_method.readings_of(setup, "train")
    assert rows_found([np.asarray(array) for array in expert.values()], text.vectors) == 120


def test_the_run_and_its_export_predict_what_was_fitted_in_every_case(run, data):
    setup = mmprompt_jax.Setup(config(data))
    readings = stack_method.readings_of(setup, "test")
    stack = setup.fitted_stack.arrays
    scored = np.load(run / "logits/test.npz")["logits"]
    for case in range(3):
        present = missing.present(np.full(24, case), setup.dataset.modalities)
        expected = stack_method.model.logits(stack, readings, present)
        np.testing.assert_allclose(scored[:, case], expected, atol=1e-3)
        assert (expected.argmax(1) == np.arange(24) % 2).all()

    frame = pd.read_csv(data / "test.csv")
    exported = mmprompt_jax.load(run.with_name("export")).predict(frame)
    assert exported.labels == frame["label"].tolist()


def test_flipped_labels_head_the_list_to_check(run):
    with (run / "labels_to_check.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 120
    assert {row["id"] for row in rows[:3]} == set(FLIPPED)
    assert all(row["suggestion"] != row["label"] and float(row["doubt"]) > 0.5 for row in rows[:3])
    held_out = out_of_fold.load(RunFolder(run))
    accuracy = (held_out.logits[:, 0].argmax(1) == held_out.index.labels).mean()
    assert accuracy == json.loads((run / "head.json").read_text())["out_of_fold"] == 117 / 120


def test_the_report_of_an_untested_run_has_its_validation_score_and_its_learners(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "logits/test.npz").unlink()
    folder = RunFolder(copy)
    scores, learners, _ = single_run.parts(folder, folder.read_manifest())
    assert scores.rows[0][1:3] == ["24", "100.00"]
    weights = folder.read_json("head.json")["weights"]["boosted trees on facts"]
    assert ["boosted trees on facts", f"{weights['all inputs']:.2f}", "-"] in [
        row[:3] for row in learners.rows
    ]


def test_a_run_that_was_killed_before_its_test_is_not_fitted_again(
    run, data, tmp_path, monkeypatch
):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "results.json").unlink()
    monkeypatch.delattr(stack_method, "fit_on")
    results = mmprompt_jax.train(config(data), copy)
    assert results["test"] == json.loads((run / "results.json").read_text())["test"]
    assert out_of_fold.load(RunFolder(copy)) is not None


def test_a_new_run_keeps_what_the_earlier_one_knew_under_the_same_class_names(run, data, tmp_path):
    """The new class "0" sorts first, so every earlier class has another number now."""
    for split in ("train", "val", "test"):
        frame = pd.read_csv(data / "test.csv" if split == "train" else data / "val.csv")
        frame.loc[20:, "label"] = "0"
        frame["words"] += " " + frame["words"].str.split().str[1]  # The earlier run saw none.
        frame.assign(id=frame["id"] + split).to_csv(tmp_path / f"{split}.csv", index=False)
    setup = mmprompt_jax.Setup(config(tmp_path, **{"train.init_from": str(run)}))
    earlier = stack_method.earlier_learners(setup)
    name = stack_method.model.LearnerName("words", 0, age=1)
    assert {learner.input for learner in earlier} == {0}  # Those that read the table are left out.
    former = np.load(run / "memories.npz")["stack/memory/learners/words_0_0/arrays/weights"]
    np.testing.assert_array_equal(earlier[name]["weights"], np.pad(former, [(0, 0), (1, 0)]))
    assert str(name) in setup.fitted_stack.arrays["learners"]


def test_a_run_that_has_seen_the_new_rows_is_not_taken_over(run, data):
    setup = mmprompt_jax.Setup(config(data, **{"train.init_from": str(run)}))
    assert stack_method.earlier_learners(setup) == {}


@pytest.mark.parametrize("val_shares_texts", [False, True])
def test_rows_that_share_a_text_are_held_out_together_unless_new_rows_share_them_too(
    val_shares_texts, data, tmp_path
):
    for split in ("train", "val", "test"):
        frame = pd.read_csv(data / f"{split}.csv")
        if split == "train":
            texts = frame["words"]
        elif val_shares_texts:
            frame["words"] = texts[:24]
        else:
            frame["words"] += " " + frame["words"].str.split().str[1]
        frame.to_csv(tmp_path / f"{split}.csv", index=False)
    groups = folds.groups_of(mmprompt_jax.Setup(config(tmp_path)).dataset)
    assert texts.nunique() < 120
    assert len(set(groups)) == (120 if val_shares_texts else texts.nunique())
    assert len(set(zip(texts, groups, strict=True))) == len(set(groups))


def test_two_absurd_targets_are_named_and_do_no_harm(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in {"train": 300, "val": 30, "test": 300}.items():
        area = rng.uniform(20, 200, count)
        price = (10 * area + rng.normal(0, 35, count)).round(1)
        if split == "train":
            price[[16, 139]] = 999999
        pd.DataFrame({"area": area, "label": price}).to_csv(tmp_path / f"{split}.csv", index=False)
    with pytest.warns(UserWarning, match=r"train:17 \(999999\), train:140 \(999999\)"):
        results = mmprompt_jax.train(
            config(tmp_path, **{"data.inputs": "facts=table:area"}), tmp_path / "run"
        )
    assert results["test"]["all"] < 31  # The noise alone gives a mean absolute error of 28.


@pytest.mark.parametrize("class_count", [2, pytest.param(500, marks=pytest.mark.slow)])
def test_thirty_columns_of_many_categories_make_a_small_run_that_exports(class_count, tmp_path):
    rng = np.random.default_rng(0)
    codes = (1000 * rng.random((2400, 30)) ** 3).astype(int)
    codes[:, 0] = np.arange(2400) % class_count
    frame = pd.DataFrame(np.char.add("c", codes.astype(str))).add_prefix("x")
    inputs = {"data.inputs": f"facts=table:{'+'.join(frame)}"}
    frame.assign(label="is " + frame["x0"]).to_csv(tmp_path / "train.csv", index=False)
    mmprompt_jax.train(config(tmp_path, **inputs), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "export")  # It raises if its own check fails.
    size = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert size < (10e6 if class_count == 2 else 25e6)  # Kernel experts take 140 MB.
