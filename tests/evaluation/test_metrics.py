import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics as sk

from data_pipelines.dataset import UNKNOWN_ANSWER, Task
from data_pipelines.errors import UserError
from mmprompt_jax.config import to_settings
from mmprompt_jax.runs.folder import Manifest
from mmprompt_jax.tasks import metrics
from mmprompt_jax.tasks.scoring_rules import with_rules_of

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
    expected = sk.f1_score(labels, chances.argmax(-1), average="macro", zero_division=0)
    assert found["macro_f1"] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["single_label", "multi_label"])
@pytest.mark.parametrize("seed", range(4))
def test_the_choosable_metrics_match_scikit_learn_on_any_selection(kind, seed):
    """With ties, a class that never occurs, one that a selection lacks, and unknown answers."""
    rng, several = np.random.default_rng(seed), kind == "multi_label"
    logits = rng.integers(-2, 3, (4, 4))[rng.integers(4, size=30)] / 2
    labels = rng.random((30, 4)) < [0.4, 0.3, 0.1, 0] if several else rng.integers(-1, 3, 30)
    truth = labels if several else labels[:, None] == range(4)
    chances = special.expit(logits) if several else special.softmax(logits, -1)
    said = logits >= 0 if several else logits.argmax(1)[:, None] == range(4)
    counts = np.stack([np.ones(30, np.uint8), rng.integers(3, size=30) * ~truth[:, 2]])

    def expected(rows):
        y, p = truth[rows], chances[rows]
        known = truth[rows].any(1) | several
        present = np.flatnonzero(y.any(0))
        pairs = (y.ravel(), p.ravel()) if several else (labels[rows][known], p[known])
        return {
            "macro_ap": np.mean([sk.average_precision_score(y[:, c], p[:, c]) for c in present]),
            "auroc": np.mean([sk.roc_auc_score(y[:, c], p[:, c]) for c in present]),
            "macro_f1": sk.f1_score(y, said[rows], average="macro", zero_division=np.nan),
            "loss": sk.log_loss(*pairs, labels=range(2 if several else 4)),
        }

    wanted = [expected(np.repeat(np.arange(30), row)) for row in counts]
    for metric in wanted[0]:
        task = Task(kind, tuple("abcd"), metric)
        assert metrics.scores(task, logits, labels)[metric] == pytest.approx(wanted[0][metric])
        found = metrics.scorer(task, logits, labels)(counts)
        assert found == pytest.approx([x[metric] for x in wanted])


def test_scores_that_no_example_defines_are_none():
    task = Task("single_label", tuple("abc"), "macro_ap")
    found = metrics.scores(task, np.eye(3), np.full(3, UNKNOWN_ANSWER))
    assert (found["macro_ap"], found["loss"], found["accuracy"]) == (None, None, 0)


@pytest.mark.parametrize(
    ("kind", "suitable"),
    [
        ("single_label", {"accuracy", "macro_f1", "macro_ap", "auroc"}),
        ("multi_label", {"macro_f1", "macro_ap", "auroc"}),
        ("multiple_choice", {"accuracy"}),
        ("regression", {"mae"}),
    ],
)
def test_a_run_takes_the_chosen_metric_only_if_its_task_has_it(kind, suitable):
    def chosen(metric):
        task = Task(kind, tuple("abc"), "its own")
        return Manifest(to_settings({"train.metric": metric}), task, (), "", "", None).task.metric

    assert chosen("auto") == "its own"
    for metric in ("accuracy", "macro_f1", "macro_ap", "auroc", "mae", "loss"):
        if metric in suitable | {"loss"}:
            assert chosen(metric) == metric
        else:
            with pytest.raises(UserError, match=f"train.metric={metric} does not suit a {kind}"):
                chosen(metric)


@settings(max_examples=25)
@cases
def test_auroc_matches_scikit_learn_with_ties(seed, count, levels):
    rng = np.random.default_rng(seed)
    margins, labels = rng.integers(levels, size=count) * 50.0, rng.permutation(count) % 2
    logits = np.stack([np.zeros(count), margins], -1)
    found = metrics.scores(Task("single_label", ("no", "yes"), "auroc"), logits, labels)
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(labels, margins))


@settings(max_examples=10)
@cases
def test_auroc_of_many_classes_is_scikit_learns_one_against_the_rest(seed, count, classes):
    rng, classes = np.random.default_rng(seed), classes + 1
    labels = rng.permutation(count + classes) % classes
    logits = rng.normal(size=(len(labels), classes))
    found = metrics.scores(Task("single_label", ("",) * classes, "auroc"), logits, labels)
    expected = sk.roc_auc_score(labels, special.softmax(logits, -1), multi_class="ovr")
    assert found["auroc"] == pytest.approx(expected)


@pytest.mark.parametrize("centre", [0.0, 1e9])
def test_regression_scores_match_scikit_learn_on_any_selection(centre):
    rng = np.random.default_rng(0)
    task = Task("regression", ("value",), "mae", centre, spread=2.0)
    logits = rng.normal(size=(30, 1))
    said = centre + 2 * logits[:, 0]
    truth, counts = said + rng.normal(size=30), rng.integers(3, size=(4, 30), dtype=np.uint8)
    found = metrics.scores(with_rules_of("table", task), logits, truth)
    assert list(found) == ["mae", "rmse", "r2", "correlation", "loss"]
    for metric, reference in {"rmse": sk.root_mean_squared_error, "r2": sk.r2_score}.items():
        assert found[metric] == pytest.approx(reference(truth, said))
        expected = [reference(truth, said, sample_weight=row) for row in counts]
        assert metrics.scorer(task, logits, truth, metric)(counts) == pytest.approx(expected)


def test_equal_labels_have_no_r2():
    task, labels = Task("regression", ("value",), "r2"), np.array([0.1, 0.1, 0.1, 7, 8, 9, 10])
    assert metrics.scores(task, np.ones((3, 1)), labels[:3])["r2"] is None
    only_equal = np.array([[1, 3, 2, 0, 0, 0, 0], [0] * 7])
    assert np.isnan(metrics.scorer(task, np.ones((7, 1)), labels)(only_equal)).all()


@pytest.mark.parametrize("metric", ["rmse", "r2"])
def test_the_nearer_prediction_is_selected(metric):
    task, labels = Task("regression", ("value",), metric), np.arange(3.0)
    near, far = (metrics.scores(task, labels[:, None] + error, labels) for error in (1, 2))
    assert metrics.selection_score(task, near) > metrics.selection_score(task, far)


@pytest.mark.parametrize(("dataset", "expected"), [("table", [1, 1]), ("mmimdb", [0.5, 0.25])])
def test_perfect_predictions_score_one_though_a_selection_lacks_a_class(dataset, expected):
    task = Task("multi_label", tuple("abcd"), "macro_f1")
    task = Manifest(to_settings({"data.name": dataset}), task, (), "", "", None).task
    labels = np.eye(4, dtype=bool)[:2]
    logits, selections = labels - 0.5, np.array([[1, 1], [2, 0]])
    assert metrics.scorer(task, logits, labels)(selections).tolist() == expected
    for row, score in zip(selections, expected, strict=True):
        repeated = metrics.scores(task, logits.repeat(row, 0), labels.repeat(row, 0))
        assert repeated["macro_f1"] == score


def test_with_one_class_auroc_is_undefined_and_the_loss_picks_the_checkpoint():
    task = Task("single_label", ("no", "yes"), "auroc")
    good, bad = (metrics.scores(task, np.array([[0.0, x]]), np.array([1])) for x in (2, -2))
    assert good["auroc"] is None
    assert metrics.selection_score(task, good) > metrics.selection_score(task, bad)
