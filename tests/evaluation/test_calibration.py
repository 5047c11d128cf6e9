import csv
import dataclasses
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.metrics import f1_score, precision_recall_curve

import mmprompt_jax
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import IMAGE_TEXT, Task
from mmprompt_jax.config.settings import CalibrationSettings
from mmprompt_jax.runs import calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder
from tests import tiny
from tests.reporting import made_up


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), max_size=30))
def test_the_threshold_reaches_the_best_f1_on_scikit_learns_curve(pairs):
    logits, truth = np.array([*pairs, (0, True)], float).T
    precision, recall, _ = precision_recall_curve(truth, logits)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    threshold = calibration.best_threshold(logits, truth > 0)
    assert f1_score(truth, logits >= threshold) == pytest.approx(best)


def test_temperatures_undo_each_cases_overconfidence_without_seeing_hidden_modalities():
    rng = np.random.default_rng(0)
    true = 2 * rng.normal(size=(3000, 3))
    labels, cases = (true + rng.gumbel(size=true.shape)).argmax(-1), np.arange(3000) % 3
    logits = true[:, None] * np.array([1, 3, 0.5])[:, None]
    logits[cases == 1, 0] = logits[cases == 1, 2] = logits[cases == 2, :2] = np.nan
    index = MemorySplit.of([{}] * 3000, IMAGE_TEXT, labels).index
    val = CaseLogits(dataclasses.replace(index, cases=np.zeros(3000, int)), logits, "")
    task = Task("single_label", ("a", "b", "c"), "accuracy")
    fitted = calibration.fit(CalibrationSettings(temperatures=True), task, val, cases)
    assert fitted.temperatures == pytest.approx([1, 3, 0.5], rel=0.12)


@pytest.mark.parametrize("temperatures", [False, True])
@pytest.mark.parametrize("weights", [(), (2.0, 5.0, 0.5)])
def test_priors_decide_on_the_true_probabilities_and_leave_them(weights, temperatures, tmp_path):
    task, priors = made_up.TASKS["mmimdb"], np.array([0.6, 0.1, 0.02])
    val = made_up.case_logits(task, np.random.default_rng(0))
    cases, logits = val.index.cases, val.select(val.index.cases)
    plain, fitted = (
        calibration.fit(asked, task, val, cases, weights, special.logit(priors))
        for asked in (CalibrationSettings(temperatures=temperatures, priors=x) for x in (0, 1))
    )
    dataclasses.replace(fitted, checkpoint="").save(RunFolder(tmp_path))
    fitted, unweighted = (
        calibration.Calibration.load(RunFolder(tmp_path)),
        logits - np.log(weights or 1),
    )
    true = plain.temper(unweighted, cases)
    np.testing.assert_array_equal(fitted.temper(unweighted, cases), true)
    expected = true + 0.5 * np.log((1 - priors) / priors)
    np.testing.assert_allclose(fitted.margins(logits, cases), expected, atol=1e-6)


def test_priors_are_idle_with_one_label():
    asked = CalibrationSettings(priors=True)
    assert [calibration.applies(asked, x) for x in made_up.TASKS.values()] == [1, 0, 0, 0]


def test_a_calibrated_run_predicts_what_it_reports_and_keeps_the_fixed_score(table, tmp_path):
    data = shutil.copytree(table, tmp_path / "data")
    for path in data.glob("*.csv"):
        path.write_text(path.read_text().replace(",farm\n", ",farm|rain\n"))
    switches = {"calibration__thresholds": True, "calibration__temperatures": True}
    config = tiny.config(data, missing__test__rate=0.0, prompt__sharing="modality", **switches)
    results = mmprompt_jax.train(config, tmp_path / "run")
    assert results["calibrated"]["val"]["all"] > results["val"]["all"]

    with open(data / "test.csv") as file:
        rows = list(csv.DictReader(file))
    model = mmprompt_jax.load(tmp_path / "run")
    found = model.predict([data / row["image"] for row in rows], [row["text"] for row in rows])
    truth = [[name in row["label"] for name in model.classes] for row in rows]
    said = [[name in labels for name in model.classes] for labels in found.labels]
    logits = np.load(tmp_path / "run/logits/test.npz")["logits"][:, 0]
    for decisions, reported in (
        (said, results["calibrated"]["test"]),
        (logits >= 0, results["test"]),
    ):
        assert f1_score(truth, decisions, average="macro") == pytest.approx(reported["all"])
    expected = special.expit(logits / model.run.calibration.temperatures[0])
    np.testing.assert_allclose(found.probabilities, expected, atol=1e-5)

    config.calibration.update(thresholds=False, temperatures=False, priors=True)
    assert mmprompt_jax.train(config, tmp_path / "run")["resumed_from_step"] == results["steps"]
    with open(data / "train.csv") as file:
        seen = [[x in row["label"] for x in model.classes] for row in csv.DictReader(file)]
    model, priors = mmprompt_jax.load(tmp_path / "run"), np.mean(seen, 0)
    found = model.predict([data / row["image"] for row in rows], [row["text"] for row in rows])
    np.testing.assert_allclose(found.probabilities, special.expit(logits), atol=1e-5)
    assert model.run.calibration.thresholds == pytest.approx(special.logit(priors) / 2)
    said = [[name in labels for name in model.classes] for labels in found.labels]
    assert said == (logits + 0.5 * np.log((1 - priors) / priors) > 0).tolist()


@pytest.mark.parametrize(("metric", "best_step"), [("auto", 2), ("macro_f1", 1)])
def test_with_priors_the_loss_chooses_the_checkpoint(metric, best_step, tmp_path, monkeypatch):
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}.csv").write_text(f"id,size,label\n{split}1,1.5,a|b\n{split}2,2.5,b\n")
    found, summarize = iter([(0.9, 0.5), (0.7, 0.3), (0.8, 0.4)]), mmprompt_jax.Setup.summarize

    def scripted(*arguments):
        summary = summarize(*arguments)
        summary["metrics"]["all"].update(zip(("macro_f1", "loss"), next(found), strict=True))
        return summary

    monkeypatch.setattr(mmprompt_jax.Setup, "summarize", scripted)
    data = {"data.path": str(tmp_path), "data.inputs": "facts=table:size"}
    config = mmprompt_jax.load_config(
        "recipes/fast", data | {"train.epochs": 3, "head.stack": False}
    )
    config.train.update(metric=metric, test=False)
    assert mmprompt_jax.train(config, tmp_path / "run")["best_step"] == best_step
