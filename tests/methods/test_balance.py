import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import log_loss
from sklearn.utils.class_weight import compute_class_weight

import mmprompt_jax
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import IMAGE_TEXT, Task
from mmprompt_jax import UserError
from mmprompt_jax.config.settings import CalibrationSettings
from mmprompt_jax.prediction.chunks import CHUNK
from mmprompt_jax.prediction.from_run import RunPredictor
from mmprompt_jax.runs import calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.tasks import objectives
from mmprompt_jax.tasks.balance import class_weights
from tests import tiny
from tests.harness import THREE_CLASSES

SEVERAL = Task("multi_label", ("a", "b", "c"), "macro_f1")


@settings(max_examples=20)
@given(st.lists(st.integers(0, 2), max_size=30), st.floats(0.1, 1))
def test_weights_follow_scikit_learns_balanced_ones_and_average_one(some, power):
    labels = np.array([0, 1, 2, *some])
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels) ** power
    found = np.array(class_weights(THREE_CLASSES, labels, power))
    np.testing.assert_allclose(found / found[0], expected / expected[0])
    assert found[labels].mean() == pytest.approx(1)


def test_with_several_labels_each_classs_positives_weigh_as_much_as_its_negatives():
    rng = np.random.default_rng(0)
    labels = (rng.random((600, 3)) < [0.1, 0.5, 0.8]).astype(np.uint8)
    logits = rng.normal(size=labels.shape).astype(np.float32)
    found = objectives.loss(SEVERAL, logits, labels, class_weights(SEVERAL, labels, 1.0)).mean()
    expected = []
    for truth, p in zip(labels.T, special.expit(logits.T), strict=True):
        weights = compute_class_weight("balanced", classes=np.arange(2), y=truth)
        scaled = weights[truth] / weights[0]
        expected.append(log_loss(truth, p, sample_weight=scaled, normalize=False) / len(truth))
    assert found == pytest.approx(np.mean(expected), rel=1e-5)


def test_a_class_that_no_example_or_every_example_has_gets_a_finite_weight():
    labels = np.array([[0, 1, 1], [0, 1, 0], [0, 1, 0], [0, 1, 0]], np.uint8)
    assert class_weights(SEVERAL, labels, 0.5) == pytest.approx([2, 0.5, 3**0.5])


def test_a_task_without_classes_is_refused():
    with pytest.raises(UserError, match="does not apply to a regression"):
        class_weights(Task("regression", ("value",), "mae"), np.ones(3), 0.5)


def test_training_takes_the_weighted_loss_and_validation_the_plain_one(table, tmp_path):
    data = shutil.copytree(table, tmp_path / "data")
    header, *rows = (data / "train.csv").read_text().splitlines()
    farms = [row for row in rows if row.endswith(",farm")]
    rows = [row for row in rows if row not in farms[2:]]
    (data / "train.csv").write_text("\n".join([header, *rows]))
    # One step over all rows that changes nothing, on a validation split of the same rows.
    shutil.copy(data / "train.csv", data / "val.csv")
    still = {"prompt.kind": "none", "backbone.dropout": 0.0, "optimizer.head.learning_rate": 0.0}
    still |= {"missing.train.rate": 0.0, "missing.val.rate": 0.0, "missing.resample": False}
    still |= {"train.epochs": 1, "train.batch_size": len(rows), "train.test": False}
    mmprompt_jax.train(tiny.config(data, loss__balance=1.0, **still), tmp_path / "run")
    plain = mmprompt_jax.evaluate(tmp_path / "run", "val")["metrics"]["val"]["all"]["loss"]

    stored = np.load(tmp_path / "run/logits/val.npz")
    labels, own = stored["labels"], stored["logits"][np.arange(len(rows)), stored["cases"]]
    losses = -special.log_softmax(own, axis=1)[np.arange(len(rows)), labels]
    by_class = np.mean([losses[labels == label].mean() for label in np.unique(labels)])
    (trained,) = json.loads((tmp_path / "run/history.json").read_text())["losses"]
    assert (trained, plain) == pytest.approx((by_class, losses.mean()), rel=1e-5)
    assert abs(trained - plain) > 1e-3

    # The weights are with the run, and one that lacks them finds or regains them.
    weights = class_weights(THREE_CLASSES, labels, 1.0)
    manifest = json.loads((tmp_path / "run/config.json").read_text())
    assert manifest.pop("class_weights") == list(weights)
    (tmp_path / "run/config.json").write_text(json.dumps(manifest))
    assert mmprompt_jax.load(tmp_path / "run").run.manifest.class_weights == weights
    mmprompt_jax.train(tiny.config(data, loss__balance=1.0, **still), tmp_path / "run")
    assert RunFolder(tmp_path / "run").read_manifest().class_weights == weights


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("task", [THREE_CLASSES, SEVERAL], ids=["one label", "several"])
def test_probabilities_are_true_and_decisions_stay_those_of_the_weighted_model(
    finished_run, task, calibrated
):
    rng, count, several = np.random.default_rng(0), 3000, task is SEVERAL
    odds = rng.normal([0, -1.5, -3], 1.5, (count, 3))
    true = special.expit(odds) if several else special.softmax(odds, -1)
    noisy = odds + (rng.logistic if several else rng.gumbel)(size=odds.shape)
    labels = noisy > 0 if several else noisy.argmax(-1)
    weights = class_weights(task, labels, 1.0)
    logits = odds * (1 + calibrated) + np.log(weights)  # Overconfident, if it will be calibrated.
    slope = jax.grad(
        lambda x: objectives.loss(task, odds + np.log(weights) + x, labels, weights).mean()
    )
    assert np.abs(slope(np.zeros(3))).max() < 0.02  # So this is what training would learn.

    examples, cases = [{"text": np.ones(3, int)}] * count, np.full(count, 2)
    val = CaseLogits(
        MemorySplit.of(examples, IMAGE_TEXT, labels).index, logits[:, None].repeat(3, 1), ""
    )
    switches = CalibrationSettings(temperatures=True, thresholds=several)
    run = mmprompt_jax.load(finished_run).run

    def predict(weights):
        manifest = dataclasses.replace(run.manifest, task=task, class_weights=weights)
        fitted = calibration.fit(switches, task, val, cases, weights) if calibrated else None
        model = RunPredictor(dataclasses.replace(run, manifest=manifest, calibration=fitted))
        chunks = iter(np.split(logits, range(CHUNK, count, CHUNK)))
        model.outputs = lambda split, names: {"logits": next(chunks)}
        return model.predict_examples(iter(examples))

    found, raw = predict(weights), predict(())
    np.testing.assert_allclose(found.probabilities, true, atol=0.03 if calibrated else 1e-9)
    assert np.abs(raw.probabilities - true).max() > 0.2
    assert found.labels == raw.labels
