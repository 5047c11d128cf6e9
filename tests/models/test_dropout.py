import jax
import numpy as np

from mmprompt_jax.models.mode import Mode


@jax.jit(static_argnums=(1, 2))
def dropped(keys, site="site", length=64):
    return Mode(keys, 0.1).dropout(np.ones((len(keys), length, 256)), site, np.arange(length)[None])


KEYS = np.arange(32, dtype=np.uint32)  # Neighbours, which a weak hash would correlate.


def test_it_drops_a_tenth_and_keeps_the_mean():
    x = np.asarray(dropped(KEYS))
    np.testing.assert_allclose(np.unique(x), [0, 1 / 0.9], rtol=1e-6)
    assert abs((x == 0).mean() - 0.1) < 4 * (0.09 / x.size) ** 0.5


def test_masks_are_independent_across_examples_places_channels_and_sites():
    x = np.asarray(dropped(KEYS))
    others = [np.roll(x, 1, axis) for axis in range(3)] + [np.asarray(dropped(KEYS, "other"))]
    for other in others:
        assert abs(np.corrcoef(x.ravel(), other.ravel())[0, 1]) < 4 / x.size**0.5


def test_an_example_has_the_same_mask_in_any_batch_and_shape():
    np.testing.assert_array_equal(dropped(KEYS[5:7], "site", 10), dropped(KEYS)[5:7, :10])
