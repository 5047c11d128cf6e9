import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmprompt_jax.models import attention
from tests import harness

rng = np.random.default_rng(0)
QUERY, COTANGENT = rng.normal(size=(2, 2, 131, 2, 16)).astype(np.float32)
KEY, VALUE = rng.normal(size=(2, 2, 139, 2, 16)).astype(np.float32)  # With 8 prompt keys.
MASK = np.arange(139) < np.array([[139], [41]])


def plain(q, k, v, mask):
    return attention.plain_attention(q, k, v, mask[:, None])


def output_and_gradients(kernel, dtype=jnp.float32):
    @jax.jit
    def run(*inputs):
        output, backward = jax.vjp(lambda *x: kernel(*x, MASK), *inputs)
        return output, *backward(COTANGENT.astype(dtype))

    return [np.float32(x) for x in run(*(x.astype(dtype) for x in (QUERY, KEY, VALUE)))]


def test_plain_attention_matches_the_one_in_jax():
    def reference(q, k, v, mask):
        return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None, None])

    harness.assert_close(output_and_gradients(plain), output_and_gradients(reference), 1e-5)


def test_splash_attention_matches_the_plain_twin():
    splash = functools.partial(attention.splash_attention, interpret=True)
    harness.assert_close(output_and_gradients(splash), output_and_gradients(plain), 1e-5)


def test_cudnn_is_given_even_sizes_and_the_lengths_that_the_mask_means(monkeypatch):
    """cuDNN itself runs in benchmarks/accelerator_check.py; XLA takes the same arguments."""
    call = jax.nn.dot_product_attention

    def with_xla(*arrays, implementation, **options):
        assert implementation == "cudnn"
        assert [x.shape[1] for x in arrays] == [136, 144, 144]
        return call(*arrays, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", with_xla)
    found = output_and_gradients(attention.cudnn_attention)
    harness.assert_close(found, output_and_gradients(plain), 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_row_without_keys_stays_finite(dtype):
    def keyless(q, k, v, mask):
        return plain(q, k, v, mask & False)

    assert all(np.isfinite(x).all() for x in output_and_gradients(keyless, dtype))
