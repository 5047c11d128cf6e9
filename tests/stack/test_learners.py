"""Compares each part of the stack with scikit-learn, or with a known answer."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from scipy import special
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

from data_pipelines import target_values
from mmprompt_jax.methods.stack import counts, folds, kernel_ridge, mixture, trees
from mmprompt_jax.methods.stack.learner import NO_TERM, Reading, mean_and_scale
from tests.stack.making import labels_of

seeds = st.integers(0, 2**32 - 1)


def test_the_kernel_learner_is_a_weighted_ridge_on_nystroem_and_linear_features(monkeypatch):
    monkeypatch.setattr(kernel_ridge, "PENALTIES", np.float32([0.5]))
    rng = np.random.default_rng(0)
    vectors, new = rng.normal(2, 3, (2, 60, 8)).astype(np.float32)
    labels = labels_of(rng.integers(3, size=60), weights=rng.uniform(0.5, 1.5, 60))
    arrays, held_out = kernel_ridge.fit(Reading(vectors), labels, rng)

    landmarks = arrays["landmarks"]
    nystroem = Nystroem(gamma=1, n_components=len(landmarks)).fit(landmarks)

    def features(rows):
        scaled = (rows - arrays["mean"]) / np.sqrt(vectors.var(0).sum())
        return np.hstack([nystroem.transform(scaled), kernel_ridge.LINEAR_SHARE * scaled])

    def reference(known, rows):
        centre = features(vectors).mean(0)
        ridge = Ridge(0.5, fit_intercept=False)
        ridge.fit(
            features(vectors[known]) - centre, labels.standardized[known], labels.weights[known]
        )
        return ridge.predict(features(rows) - centre)

    found = kernel_ridge.predict(arrays, Reading(new))
    np.testing.assert_allclose(found, reference(slice(None), new), atol=1e-3)
    fold = labels.folds == 1
    np.testing.assert_allclose(held_out[fold], reference(~fold, vectors[fold]), atol=1e-3)


@hypothesis.settings(max_examples=10)
@hypothesis.given(seeds, st.integers(2, 40), st.integers(1, 60))
def test_one_decomposition_solves_every_penalty_even_with_few_rows(seed, width, count):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, width)) / width**0.5
    gram, moments = features.T @ features, features.T @ rng.normal(size=(count, 3))
    found = kernel_ridge._solutions(gram.astype(np.float32), moments.astype(np.float32))
    for penalty, solution in zip(kernel_ridge.PENALTIES, found, strict=True):
        expected = np.linalg.solve(gram + penalty * np.eye(width), moments)
        assert np.linalg.norm(solution - expected) < 1e-2 * np.linalg.norm(expected)


@hypothesis.settings(max_examples=10)
@hypothesis.given(seeds, st.integers(5, 40), st.integers(1, 6))
def test_a_landmark_is_the_mean_of_five_different_rows_that_no_other_has(seed, count, copies):
    """Each row is an axis of its own, so a landmark shows which rows it was made of."""
    rng = np.random.default_rng(seed)
    rows = np.eye(count, dtype=np.float32).repeat(copies, axis=0)
    members = kernel_ridge._landmarks(rows, rng)[1:] * 5
    np.testing.assert_allclose(np.sort(members, 1)[:, -5:], np.ones((count // 5 - 1, 5)))
    assert members.sum(0).max() <= 1
    assert (members.sum(0) == 0).sum() >= 5


def test_word_counts_are_a_ridge_on_scikit_learns_tf_idf(monkeypatch):
    monkeypatch.setattr(counts, "PENALTIES", (1.0,))
    monkeypatch.setattr(counts, "TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    tokens = (rng.zipf(1.5, (150, 9)) * 7919 % 250_000).astype(np.int32)
    tokens[np.arange(9) >= rng.integers(1, 10, (150, 1))] = NO_TERM
    tokens = rng.permutation(np.unique(tokens, axis=0))  # We count copies of a text once.
    texts = [" ".join(f"w{token}" for token in row if token != NO_TERM) for row in tokens]
    labels = labels_of(rng.integers(3, size=90))
    arrays, _ = counts.fit(Reading(None, tokens[:90]), labels, is_text=True)

    vectorizer = TfidfVectorizer(binary=True, ngram_range=(1, 2), min_df=5, smooth_idf=False)
    ridge = Ridge(1.0, fit_intercept=False, tol=1e-8)
    ridge.fit(vectorizer.fit_transform(texts[:90]), labels.standardized)
    assert len(arrays["pairs"]) > 3 and len(arrays["idf"]) == len(vectorizer.vocabulary_)
    expected = ridge.predict(vectorizer.transform(texts[90:]))
    np.testing.assert_allclose(
        counts.predict(arrays, Reading(None, tokens[90:])), expected, atol=1e-4
    )


def test_a_text_that_five_rows_share_is_not_spelled_out():
    tokens = np.array([[7, 8, 9]] * 5 + [[1, 2, number] for number in range(10, 20)], np.int32)
    arrays, _ = counts.fit(Reading(None, tokens), labels_of(np.arange(15) % 2), is_text=True)
    assert arrays["terms"].tolist() == [1, 2]


def test_the_stored_means_of_two_fits_do_not_give_away_the_row_that_one_lacks():
    vectors = np.random.default_rng(0).normal(3, 1, (201, 50)).astype(np.float32)
    fewer, _ = mean_and_scale(vectors[:200])
    more, _ = mean_and_scale(vectors)
    error = np.linalg.norm(201 * more - 200 * fewer - vectors[200])
    error_of_guessing_the_mean = np.linalg.norm(vectors[200] - 3)
    assert error > 0.9 * error_of_guessing_the_mean  # With exact means it is under 0.001.
    np.testing.assert_allclose(more, vectors.mean(0), atol=0.13)


@pytest.mark.parametrize("classes", [(), (0, 1), (0, 2, 3)])
def test_stored_trees_predict_as_scikit_learn_does(classes):
    rng = np.random.default_rng(0)
    vectors, new = rng.normal(size=(2, 150, 4)).astype(np.float32)
    signal = vectors[:, 1] + vectors[:, 3] ** 2
    target = (
        np.take(classes, signal.argsort().argsort() * len(classes) // 150) if classes else signal
    )
    labels = labels_of(target)
    columns = np.array([3, 1])
    booster = trees._unfitted_model(labels, seed=0).set_params(max_iter=12, max_leaf_nodes=14)
    grown, _ = trees._boost(booster, vectors, columns, labels, labels.folds == 0)
    found = trees.predict(trees._arrays(grown, labels.values.shape[1]), Reading(new))

    staged = booster.staged_decision_function if classes else booster.staged_predict
    expected = list(staged(new[:, columns]))[booster.validation_score_.argmax() - 1]
    expected = expected.reshape(len(new), -1)
    found = found[:, classes[-expected.shape[1] :] or [0]]
    assert expected.std(0).min() > 0.3
    np.testing.assert_allclose(found - found[0], expected - expected[0], atol=1e-5)


def test_folds_that_are_boosted_side_by_side_get_the_same_trees(monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
    arguments = Reading(vectors), labels_of(vectors[:, 0] ** 2)
    monkeypatch.setattr(trees, "MAX_ROUNDS", 8)
    in_turn = trees.fit(*arguments, np.random.default_rng(0))
    monkeypatch.setattr(trees, "MIN_CELLS_FOR_THREADS", 0)
    monkeypatch.setattr(trees.parallel, "cores", lambda: 3)
    side_by_side = trees.fit(*arguments, np.random.default_rng(0))
    assert in_turn.held_out.std() > 0.1
    np.testing.assert_equal(side_by_side, in_turn)


def test_the_mixture_finds_the_weights_that_made_the_labels():
    """The first learner counts twice as much where the second input is absent."""
    rng = np.random.default_rng(0)
    present = np.stack([np.ones(8000, bool), rng.random(8000) < 0.5], 1)
    evidences = rng.normal(size=(8000, 3, 2))
    evidences[:, 1] *= present[:, 1:]
    true_weights = np.where(present[:, 1:], [0.6, 1.0, 0], [1.2, 0, 0])
    probabilities = special.expit(np.einsum("nl,nlc->nc", true_weights, evidences))
    labels = labels_of(rng.random((8000, 2)) < probabilities)
    fitted = mixture.fit_weights(evidences, present, labels, np.zeros(2))
    found = mixture.weights(fitted, np.array([[True, True], [True, False]]))
    np.testing.assert_allclose(found[0], [0.6, 1.0, 0], atol=0.08)
    np.testing.assert_allclose(found[1, [0, 2]], [1.2, 0], atol=0.08)


def test_calibration_turns_scaled_scores_into_true_log_odds():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-1, 1.5, (8000, 2))
    labels = labels_of(rng.random((8000, 2)) < special.expit(log_odds))
    scores = 0.03 * log_odds
    calibration = mixture.fit_calibration(scores, labels, labels.prior)
    assert abs(labels.prior + mixture.evidence(calibration, scores) - log_odds).mean() < 0.06


@hypothesis.settings(max_examples=30)
@hypothesis.given(seeds, st.integers(2, 40), st.booleans())
def test_folds_keep_groups_whole_and_spread_sorted_classes(seed, group_count, has_times):
    rng = np.random.default_rng(seed)
    groups = np.arange(group_count).repeat(rng.integers(1, 4, group_count))
    classes = groups * 2 // group_count
    drawn = folds.draw_folds(groups, classes, groups * 1.0 if has_times else None, rng)
    assert len(set(zip(groups, drawn, strict=True))) == group_count
    assert len(set(drawn)) == min(5, group_count)
    if has_times:
        assert (np.diff(drawn) >= 0).all()
    else:
        groups_by_fold = [len(set(groups[(drawn == fold) & (classes == 0)])) for fold in range(5)]
        assert np.ptp(groups_by_fold) <= 1


RNG = np.random.default_rng(0)
USUAL_LABELS = {
    "normal": (RNG.normal(0, 1, 300), False),
    "heights": (RNG.normal(170, 10, 300), False),
    "prices": (RNG.lognormal(5, 0.5, 300), True),
    "counts": (RNG.negative_binomial(1, 0.05, 300) * 1.0, True),
    "dear and cheap": (RNG.lognormal(4.6, 1, 300), True),
    "claims": (RNG.lognormal(7, 1.5, 2000) * (RNG.random(2000) < 0.1), False),
    "mostly zero": (RNG.exponential(9, 300) * (RNG.random(300) < 0.02), False),
}


@pytest.mark.parametrize("name", USUAL_LABELS)
def test_usual_labels_are_never_absurd_and_only_skewed_ones_get_a_logarithm(name):
    values, is_skewed = USUAL_LABELS[name]
    assert not target_values.are_absurd(values).any()
    assert (target_values.log_shift(values) is not None) == is_skewed


@pytest.mark.parametrize("name", ["normal", "heights", "prices", "dear and cheap"])
@pytest.mark.parametrize("code", [999999, -999, 1e15])
def test_a_code_for_an_unknown_label_is_absurd(name, code):
    values = np.append(USUAL_LABELS[name][0], [code, code])
    assert np.flatnonzero(target_values.are_absurd(values)).tolist() == [300, 301]
