import numpy as np
import pytest
from sklearn import metrics as reference

from data_pipelines.dataset import UNKNOWN_ANSWER, Task
from mmprompt_jax.tasks import metrics, objectives
from mmprompt_jax.tasks.scoring_rules import with_rules_of


def test_sentiment_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.integers(-3, 4, 200).astype(float)
    said = np.round(truth + rng.normal(0, 2, 200))  # Rounded, so that some are exactly 0.
    task = with_rules_of("mosei", Task("regression", ("value",), "mae", centre=1.0, spread=2.0))
    found = metrics.scores(task, (said[:, None] - 1) / 2, truth)
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(truth, said))
    assert found["r2"] == pytest.approx(reference.r2_score(truth, said))
    covariance = np.mean(truth * said) - truth.mean() * said.mean()
    assert found["correlation"] == pytest.approx(covariance / truth.std() / said.std())
    for name, pair in {
        "nonnegative": (truth >= 0, said >= 0),
        "positive": (truth > 0, said > 0),
        "nonzero": (truth[truth != 0] > 0, said[truth != 0] > 0),
    }.items():
        assert found[f"{name}_accuracy"] == pytest.approx(reference.accuracy_score(*pair))
        assert found[f"{name}_f1"] == pytest.approx(reference.f1_score(*pair))
        weighted = reference.f1_score(*pair, average="weighted")
        assert found[f"{name}_weighted_f1"] == pytest.approx(weighted)
    neutral = metrics.scores(task, np.ones((2, 1)), np.zeros(2))
    assert neutral["correlation"] is neutral["nonzero_accuracy"] is None


def test_the_reported_loss_of_multiple_choice_is_the_trained_one():
    task = Task("multiple_choice", ("a0", "a1", "a2"), "accuracy")
    logits, labels = np.random.default_rng(0).standard_normal((9, 3), np.float32), np.arange(9) % 3
    trained = float(objectives.loss(task, logits, labels).mean())
    assert metrics.scores(task, logits, labels)["loss"] == pytest.approx(trained, rel=1e-5)


def test_accuracy_by_type_counts_an_unknown_answer_as_wrong():
    task = Task("single_label", ("no", "yes"), "accuracy")
    kinds = np.array(["Audio/Counting", "Audio/Counting", "Audio/Location", "Visual", ""])
    labels = np.array([1, UNKNOWN_ANSWER, 1, 0, 1])
    assert metrics.scores_by_question_type(task, np.tile([0.0, 1.0], (5, 1)), labels, kinds) == {
        "Audio": {"score": 2 / 3, "count": 3},
        "Audio/Counting": {"score": 0.5, "count": 2},
        "Audio/Location": {"score": 1.0, "count": 1},
        "Visual": {"score": 0.0, "count": 1},
    }
