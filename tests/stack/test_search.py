"""The search that JAX runs for the word counts is NumPy's."""

import jax
import numpy as np
import pytest

from mmprompt_jax.methods.stack.search import search_sorted


@pytest.mark.parametrize("count", [1, 15, 16, 200])
def test_it_finds_the_places_of_values_below_among_and_above_the_known(count):
    known = np.sort(np.random.default_rng(count).choice(300, count, replace=False))
    values = np.arange(-2, 302).reshape(4, -1)
    found = jax.jit(search_sorted)(known, values)
    np.testing.assert_array_equal(found, np.searchsorted(known, values))
