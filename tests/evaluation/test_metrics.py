import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk

from data_pipelines.dataset import Task
from mmprompt_jax.config import to_settings
from mmprompt_jax.runs.folder import Manifest
from mmprompt_jax.tasks import metrics, weighted
from mmprompt_jax.tasks.published import with_rules_of

cases = given(st.integers(0, 2**32), st.integers(2, 40), st.integers(2, 6))


@settings(max_examples=25)
@cases
def test_multi_label_scores_match_scikit_learn(seed, count, classes):
    rng = np.random.default_rng(seed)
    logits, labels = rng.integers(-3, 2, (count, classes)) / 2, rng.random((count, classes)) < 0.3
    task, chances = Task("multi_label", ("",) * classes, "macro_f1"), special.expit(logits)
    labels[0, 0] = True
    for dataset, absent in ("table", np.nan), ("mmimdb", 0):
        found = metrics.scores(with_rules_of(dataset, task), logits, labels)
        for average in ("macro", "micro", "weighted", "samples"):
            expected = sk.f1_score(labels, chances >= 0.5, average=average, zero_division=absent)
            assert found[f"{average}_f1"] == pytest.approx(expected)
    assert found["loss"] == pytest.approx(
        sk.log_loss(labels.ravel(), chances.ravel(), labels=[0, 1])
    )


@settings(max_examples=25)
@cases
def test_single_label_scores_match_scikit_learn(seed, count, classes):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=(count, classes)), rng.integers(classes, size=count)
    found = metrics.scores(Task("single_label", ("",) * classes, "accuracy"), logits, labels)
    chances = special.softmax(logits, -1)
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(labels, chances.argmax(-1)))
    assert found["loss"] == pytest.approx(sk.log_loss(labels, chances, labels=range(classes)))
    assert ("auroc" in found) == (classes == 2)


@settings(max_examples=25)
@cases
def test_auroc_matches_scikit_learn_with_ties(seed, count, levels):
    rng = np.random.default_rng(seed)
    margins, labels = rng.integers(levels, size=count) * 50.0, rng.permutation(count) % 2
    logits = np.stack([np.zeros(count), margins], -1)
    found = metrics.scores(Task("single_label", ("no", "yes"), "auroc"), logits, labels)
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(labels, margins))


@pytest.mark.parametrize(("dataset", "expected"), [("table", [1, 1]), ("mmimdb", [0.5, 0.25])])
def test_perfect_predictions_score_one_though_a_selection_lacks_a_class(dataset, expected):
    task = Task("multi_label", tuple("abcd"), "macro_f1")
    task = Manifest(to_settings({"data.name": dataset}), task, (), "", "", None).task
    labels = np.eye(4, dtype=bool)[:2]
    logits, selections = labels - 0.5, np.array([[1, 1], [2, 0]])
    assert weighted.scoring(task, logits, labels)(selections).tolist() == expected
    assert weighted.plain_scores(task, logits, labels, selections).tolist() == expected


def test_with_one_class_auroc_is_undefined_and_the_loss_picks_the_checkpoint():
    task = Task("single_label", ("no", "yes"), "auroc")
    good, bad = (metrics.scores(task, np.array([[0.0, x]]), np.array([1])) for x in (2, -2))
    assert good["auroc"] is None
    assert metrics.merit(task, good) > metrics.merit(task, bad)
