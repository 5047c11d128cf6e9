"""Shapley values of made-up games, against the average over every order of the inputs."""

import itertools

import numpy as np
import pytest

from mmprompt_jax.prediction import shapley


def by_every_order(value_of, inputs):
    """The definition. `value_of` takes a frozenset of the inputs."""
    orders = list(itertools.permutations(inputs))
    totals = dict.fromkeys(inputs, 0.0)
    for order in orders:
        for place, name in enumerate(order):
            before = frozenset(order[:place])
            totals[name] = totals[name] + value_of(before | {name}) - value_of(before)
    return {name: total / len(orders) for name, total in totals.items()}


def values_of(game, cases, count):
    """`game[row, case]` is a row's prediction, and its last case has no input."""
    rows = np.arange(len(cases))
    return shapley.shapley_values(
        lambda rows, hidden: game[rows, hidden], cases, game[rows, cases], game[0, -1], count
    )


def presence(count):
    return 1 - (np.arange(2**count)[:, None] >> np.arange(count) & 1)


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_the_values_of_a_few_inputs_are_the_average_over_all_orders(count, monkeypatch):
    monkeypatch.setattr(shapley, "_SUBSETS_AT_ONCE", 100)
    cases = np.arange(2**count - 1)
    game = np.random.default_rng(count).normal(size=(len(cases), 2**count, 2))
    game[:, -1] = game[0, -1]
    found = values_of(game, cases, count)
    for case in cases:
        expected = by_every_order(
            lambda shown, case=case: game[case, 2**count - 1 - sum(1 << bit for bit in shown)],
            [bit for bit in range(count) if not case >> bit & 1],
        )
        for bit in range(count):
            np.testing.assert_allclose(found[case, bit], expected.get(bit, 0), atol=1e-12)


@pytest.mark.parametrize("count", range(8, 13))
def test_a_sample_is_exact_for_pairs_of_inputs_and_stays_within_the_budget(count):
    rng, has = np.random.default_rng(count), presence(count)
    alone, pairs = rng.normal(size=count), np.triu(rng.normal(size=(count, count)), 1)
    game = has @ alone + np.einsum("si,ij,sj->s", has, pairs, has)
    found = values_of(game[None, :, None], np.array([0]), count)[0, :, 0]
    np.testing.assert_allclose(found, alone + (pairs + pairs.T).sum(1) / 2, atol=1e-12)
    assert len(shapley.subsets_of(count).members) <= shapley.MAX_SUBSETS


def test_a_sample_adds_up_ignores_a_useless_input_and_is_near_the_exact_values(monkeypatch):
    rng = np.random.default_rng(0)
    evidence = rng.normal(size=(50, 12))
    evidence[:, 4] = 0
    game = 1 / (1 + np.exp(-evidence @ presence(12).T))[..., None]
    cases = np.zeros(50, int)
    sampled = values_of(game, cases, 12)
    np.testing.assert_allclose(sampled.sum(1), game[:, 0] - 0.5, atol=1e-12)
    assert np.abs(sampled[:, 4]).max() < 1e-12

    monkeypatch.setattr(shapley, "MAX_EXACT_INPUTS", 12)
    exact_weights = shapley.subsets_of.__wrapped__(12).weights
    errors = sampled[..., 0] - game[:, ::-1, 0] @ exact_weights.T
    assert 0 < np.abs(errors).mean() < 0.01
