import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import mmprompt_jax
from data_pipelines.dataset import Task
from mmprompt_jax.cli import main
from mmprompt_jax.config import sections, to_settings
from mmprompt_jax.methods import kernel, kernel_fit
from tests.data_pipelines.samples import write_csv

RNG = np.random.default_rng(0)
X, NEW = (RNG.normal(3, 2, (rows, 5)).astype(np.float32) for rows in (24, 4))
TARGETS = {
    "single_label": np.eye(3)[RNG.integers(3, size=24)],
    "multi_label": RNG.integers(2, size=(24, 3)) * [1.0, 1.0, 0.0],  # No row has the last.
    "regression": RNG.normal(size=(24, 1)),
}


def standardized(x):
    return (x - X.mean(0)) / np.sqrt(X.var(0).sum())


def reference(kind, known, x, silent=0):
    """What scikit-learn makes of the `known` rows, of which the nearest may have no vote."""
    y, rows = TARGETS[kind], standardized(X[known])
    prior = (y.sum(0) + 0.5 * (kind != "regression")) / 25
    spread = 1 if kind == "regression" else np.sqrt(prior * (1 - prior))
    ridge = KernelRidge(2.0, kernel="rbf", gamma=0.5).fit(rows, (y[known] - prior) / spread)
    has_vote = np.arange(len(rows)) >= silent
    voters = KNeighborsRegressor(
        len(rows), weights=lambda distances: np.exp(-distances / 0.06) * has_vote, metric="cosine"
    )
    shares = voters.fit(rows, y[known]).predict(standardized(x))
    link = {"single_label": np.log, "multi_label": special.logit}.get(kind)
    votes = link(0.999 * shares + 0.001 * prior) - link(prior) if link else shares - prior
    return np.stack([ridge.predict(standardized(x)), votes], -1)


@pytest.mark.parametrize("kind", TARGETS)
def test_predictions_are_scikit_learns_and_no_row_has_a_say_on_itself(kind, monkeypatch):
    monkeypatch.setattr(kernel_fit, "CHUNK", 10)
    expert, rows = kernel_fit.fit(X, TARGETS[kind], kind, 2.0, 100), np.arange(24)
    np.testing.assert_allclose(
        kernel_fit.predict(expert, NEW, kind), reference(kind, rows, NEW), atol=5e-4
    )
    refitted = [reference(kind, rows != row, X[[row]], silent=1)[0] for row in rows]
    np.testing.assert_allclose(expert["held_out"], refitted, atol=5e-4)


@pytest.mark.parametrize("chunk", [5, 100])
def test_a_fold_is_left_out_as_a_whole_however_large(chunk, monkeypatch):
    monkeypatch.setattr(kernel_fit, "CHUNK", chunk)
    folds = np.random.default_rng(1).permutation([0] * 9 + [1] * 5 + [2, 2, 3, 3, 3, 4, 5, 6, 7, 8])
    expert = kernel_fit.fit(X, TARGETS["single_label"], "single_label", 2.0, 100, folds)
    refitted = [
        reference("single_label", folds != fold, X[[row]], silent=1)[0]
        for row, fold in enumerate(folds)
    ]
    np.testing.assert_allclose(expert["held_out"], refitted, atol=5e-4)


def test_the_only_fold_says_nothing_about_itself():
    expert = kernel_fit.fit(X, TARGETS["regression"], "regression", 2.0, 100, np.zeros(24, int))
    np.testing.assert_allclose(expert["held_out"], 0, atol=1e-6)


def test_with_few_anchors_every_row_still_counts():
    y = TARGETS["regression"]
    expert = kernel_fit.fit(X, y, "regression", 2.0, 6)
    features = Nystroem(gamma=0.5, n_components=6).fit(expert["anchors"]).transform
    ridge = Ridge(2.0, fit_intercept=False).fit(features(standardized(X)), y - y.sum() / 25)
    found = kernel_fit.predict(expert, NEW, "regression")[:, 0, 0]
    np.testing.assert_allclose(found, ridge.predict(features(standardized(NEW))).ravel(), atol=5e-4)


def test_the_first_probabilities_average_to_the_labels_rates():
    y = TARGETS["multi_label"]
    expert, task = (
        kernel_fit.fit(X, y, "multi_label", 2.0, 100),
        Task("multi_label", tuple("abc"), ""),
    )
    logits = expert["held_out"] @ [2, 0.25] + kernel._calibrating_offset(expert, np.zeros(3), task)
    *rates, absent = special.expit(logits).mean(0)
    np.testing.assert_allclose(rates, y.mean(0)[:2], atol=1e-5)
    assert absent < 1 / len(y)


def test_equal_rows_have_finite_predictions():
    expert = kernel_fit.fit(X[[0] * 24], TARGETS["multi_label"], "multi_label", 2.0, 100)
    assert np.isfinite(expert["held_out"]).all()
    assert np.isfinite(kernel_fit.predict(expert, NEW, "multi_label")).all()


@pytest.mark.parametrize(
    ("changes", "titles"),
    [
        ({}, ["Stacked head"]),
        ({"head.kernel": True}, ["Kernel experts"]),
        ({"head.stack": False}, ["Experts"]),
        ({"head.experts": False}, []),
        ({"lora.rank": 2}, ["LoRA", "Experts"]),
        ({"backbone.trainable": True}, ["Experts"]),
    ],
)
def test_the_experts_are_linear_where_the_encoders_outputs_can_change(changes, titles):
    assert sections.titles(to_settings(mmprompt_jax.load_config("recipes/best", changes))) == titles


def write_rows(folder, labels):
    """Each input tells the label. The rows of a label are the same in every table."""
    for split, count in ("train", 8), ("val", 2), ("test", 2):
        rows = []
        for label in labels:
            rng = np.random.default_rng([ord(label), len(split)])
            for n, point in enumerate(rng.normal(np.eye(3)[ord(label) % 3], 0.1, (count, 3))):
                cells = {"size": f"{rng.random():.3f}", "code": f"x{label}", "label": label}
                rows.append({"id": f"{split}{label}{n}", "point": json.dumps([*point]), **cells})
        write_csv(folder / f"{split}.csv", rows)


def config(folder, **changes):
    settings = {"data.path": str(folder), "data.inputs": "point=features,facts=table:size+code"}
    return mmprompt_jax.load_config(
        "recipes/fast", settings | {"train.epochs": 1, "head.kernel": True} | changes
    )


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    write_rows(folder / "data", "bc")
    assert mmprompt_jax.train(config(folder / "data"), folder / "run")["test"]["all"] == 1
    return folder


def test_hidden_inputs_are_not_remembered_and_training_reads_held_out_predictions(first):
    setup = mmprompt_jax.Setup(config(first / "data", **{"missing.train.rate": 0.5}))
    memory, cases = setup.frozen["kernel"]["memory"], setup.cases("train", 0)
    for bit, name in enumerate(("point", "facts")):
        assert len(memory[name]["anchors"]) == 12
        np.testing.assert_array_equal(np.any(memory[name]["held_out"], (1, 2)), ~cases >> bit & 1)

    (batch,), (rows,) = setup.batches(), setup.sampler.batches(0)
    shown = [~setup.sampler.cases(0)[rows, None] >> bit & 1 for bit in range(2)]
    experts = [jax.device_get(memory[x]) for x in ("point", "facts")]
    own = [x["held_out"][rows] @ [2, 0.25] + x["offset"] for x in experts]
    expected = np.log(0.5) + (own[0] * shown[0] + own[1] * shown[1]) / np.sqrt(sum(shown))
    logits = setup.apply(setup.trainable, setup.frozen, batch).logits
    np.testing.assert_allclose(logits[:16], expected, atol=1e-5)


def test_a_run_that_starts_from_another_remembers_its_rows_once(first, tmp_path):
    write_rows(tmp_path, "abc")  # A new class and a new category come before the others.
    lines = (tmp_path / "train.csv").read_text().splitlines(keepends=True)
    (tmp_path / "train.csv").write_text("".join(x for x in lines if x[5:7] not in ("c0", "c1")))
    setup = mmprompt_jax.Setup(config(tmp_path, **{"train.init_from": str(first / "run")}))
    point, facts = (setup.frozen["kernel"]["memory"][x] for x in ("point", "facts"))
    for expert in point, facts:  # The table's numbers have other ranks now.
        np.testing.assert_array_equal(expert["labels"].sum(0), [8, 8, 8])
    flags = (facts["anchors"] * facts["scale"] + facts["mean"])[:, 2:]
    np.testing.assert_allclose(flags, facts["labels"], atol=1e-5)


@pytest.mark.parametrize("task", ["regression", "multi_label"])
def test_kernel_experts_learn_other_tasks(task, tmp_path):
    labels = (lambda x: f"{100 + x / 8}") if task == "regression" else lambda x: "ab"[x > 20] + "|c"
    for split, sizes in ("train", range(41)), ("val", (5, 35)), ("test", (9, 31)):
        rows = [{"id": f"{split}{x}", "size": x + 0.5, "label": labels(x)} for x in sizes]
        write_csv(tmp_path / f"{split}.csv", rows)
    settings = config(tmp_path, **{"data.inputs": "facts=table:size"})
    score = mmprompt_jax.train(settings, tmp_path / "run")["test"]["all"]
    assert score < 0.2 if task == "regression" else score == 1  # The mean would be off by 1.4.


def test_an_export_predicts_as_its_run(first, tmp_path):
    run = shutil.copytree(first / "run", tmp_path / "run")
    assert (
        main.run(["export", "--keep-rows", f"--workdir={run}", f"--output={tmp_path / 'out'}"]) == 0
    )
    inputs = {"point": [np.array([1, 0.2, 0.4]), None], "facts": [None, {"code": "xb"}]}
    found, expected = (mmprompt_jax.load(x).predict(inputs=inputs) for x in (tmp_path / "out", run))
    assert found.labels == ["c", "b"]
    stored = {x.rpartition("/")[2] for x in load_file(tmp_path / "out/model.safetensors")}
    assert "anchors" in stored and not stored & {"held_out", "item"}
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-6)
