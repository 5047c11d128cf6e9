"""Fits the stack on labels that defeat simpler heads. x0, x1, ... are standard normal columns."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from mmprompt_jax.methods.stack import fitting, model
from mmprompt_jax.methods.stack.learner import Reading
from tests.stack.making import examples, fit_and_test, table

TRAIN = 2000
ROWS = 4000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_word_xor_the_sign_of_a_number(rng):
    """A text's vector is the mean of its words' vectors, of which one is "buy" or "sell"."""
    is_buy = rng.integers(2, size=ROWS)
    tokens = np.column_stack([rng.integers(2, 30, (ROWS, 6)), is_buy]).astype(np.int32)
    text = Reading(rng.normal(size=(30, 128)).astype(np.float32)[tokens].mean(1), tokens)
    number = rng.normal(size=(ROWS, 1))
    labels = is_buy ^ (number[:, 0] > 0)
    _, predicted = fit_and_test(["text", "table"], [text, table(number)], labels, TRAIN)
    assert (predicted == labels[TRAIN:]).mean() >= 0.95


def test_four_columns_that_matter_among_sixty(rng):
    x = rng.normal(size=(ROWS, 60))
    signal = x[:, 0] + 2 * x[:, 1] * x[:, 2] + 1.5 * (x[:, 3] > 0.5) - 0.45
    labels = (signal + 0.3 * rng.normal(size=ROWS) > 0).astype(int)
    _, predicted = fit_and_test(["table"], [table(x)], labels, TRAIN)
    assert (predicted == labels[TRAIN:]).mean() >= 0.902


def test_a_threshold_on_one_column_among_three_hundred(rng):
    x = rng.normal(size=(ROWS, 300))
    labels = (x[:, 0] > 0.3).astype(int)
    _, predicted = fit_and_test(["table"], [table(x)], labels, TRAIN)
    assert (predicted == labels[TRAIN:]).mean() >= 0.997


def test_a_skewed_target_is_predicted_as_well_as_by_boosting_and_never_negative(rng):
    x = rng.normal(size=(ROWS, 8))
    exponent = 10 + 1.2 * x[:, 0] + 0.6 * x[:, 1] + 0.4 * x[:, 2] * x[:, 3]
    labels = np.exp(exponent + 0.2 * rng.normal(size=ROWS))
    _, predicted = fit_and_test(["table"], [table(x)], labels, TRAIN)
    boosted = HistGradientBoostingRegressor().fit(x[:TRAIN], labels[:TRAIN]).predict(x[TRAIN:])
    assert abs(predicted - labels[TRAIN:]).mean() <= abs(boosted - labels[TRAIN:]).mean()
    assert predicted.min() > 0


def test_one_mistyped_price_does_not_inflate_the_others(rng):
    x = rng.normal(size=(700, 1)).astype(np.float32)
    labels = np.exp(5 + x[:, 0] + 0.2 * rng.normal(size=700))
    labels[x[:500, 0].argmin()] *= 2000  # It is still within the range of the others.
    fitted, predicted = fit_and_test(["image"], [Reading(x)], labels, 500)
    assert not fitted.is_absurd.any()
    assert np.median(predicted / labels[500:]) == pytest.approx(1, abs=0.1)


def test_the_only_row_of_a_class_changes_nothing_in_the_model(rng):
    vectors = rng.normal(size=(41, 3)).astype(np.float32)
    labels = np.append(vectors[:40, 0] > 0, 2)
    other_vectors = np.vstack([vectors[:40], -vectors[40]])
    first, second = (
        fitting.fit(examples(["table"], [table(each)], labels), seed=0).arrays
        for each in (vectors, other_vectors)
    )
    assert first["learners"]
    np.testing.assert_equal(first, second)


def test_rare_large_labels_that_the_inputs_explain_are_kept(rng):
    x = rng.normal(size=(800, 2))
    is_luxury = np.arange(800) % 40 == 0
    x[is_luxury, 1] += 6
    labels = 5 * x[:, 0] + rng.normal(size=800) + 1000 * is_luxury
    fitted, predicted = fit_and_test(["image"], [Reading(x.astype(np.float32))], labels, 600)
    assert not fitted.is_absurd.any()
    assert np.median(predicted[is_luxury[600:]]) == pytest.approx(1000, rel=0.1)


def test_copies_within_a_group_do_not_make_noise_look_learned(rng):
    vectors = rng.normal(size=(60, 40)).astype(np.float32).repeat(4, axis=0)
    labels = rng.integers(2, size=60).repeat(4)

    def held_out_accuracy(**more):
        training = examples(["image"], [Reading(vectors)], labels, **more)
        logits = fitting.fit(training, seed=0).held_out_logits(training.present)
        return (logits.argmax(1) == labels).mean()

    assert held_out_accuracy() > 0.9
    assert held_out_accuracy(groups=np.arange(240) // 4) < 0.7


def test_weights_decide_between_rows_that_disagree(rng):
    vectors = np.tile(rng.normal(size=(100, 2)).astype(np.float32), (2, 1))
    labels = (vectors[:, 0] > 0) ^ (np.arange(200) >= 100)
    for favoured in (0, 1):
        weights = np.where(np.arange(200) // 100 == favoured, 1.9, 0.1)
        more = {"weights": weights, "groups": np.arange(200) % 100}
        training = examples(["image"], [Reading(vectors)], labels.astype(int), **more)
        logits = model.logits(fitting.fit(training, 0).arrays, training.readings, training.present)
        assert (logits.argmax(1) == labels)[weights > 1].mean() > 0.9


@pytest.mark.parametrize("count", [2, 4, 7, 12])
def test_a_few_rows_with_a_constant_input_and_an_absent_class_give_finite_logits(count, rng):
    labels = np.arange(count) % 2 * 2
    readings = [table(np.zeros((count, 2))), table(rng.normal(size=(count, 2)))]
    present = np.stack([np.ones(count, bool), np.arange(count) < 4], 1)
    fitted = fitting.fit(examples(["table"] * 2, readings, labels, present=present), seed=0)
    logits = model.logits(fitted.arrays, readings, np.ones_like(present))
    assert "1" in fitted.unlearned_classes
    assert np.isfinite(logits).all() and (logits.argmax(1) != 1).all()
    assert np.ptp(logits, axis=0).max() == 0  # Four rows of an input are too few to use it.
