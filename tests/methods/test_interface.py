"""The hooks that methods are made of, each against a plain computation."""

import jax
import numpy as np
import pytest

from mmprompt_jax.models.encoder import Encoder, EncoderSpec
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning
from tests import harness

rng = np.random.default_rng(0)
SPEC = EncoderSpec(width=4, depth=2, heads=2, mlp_width=8, epsilon=1e-6, pre_norm=False)
TOKENS = Tokens(rng.normal(size=(2, 3, 4)), np.array([[True, True, True], [True, True, False]]))
FIRST, SECOND = rng.normal(size=(2, 2, 1, 4))
NONE = Tuning()


@pytest.fixture(scope="module")
def params():
    shapes = jax.eval_shape(Encoder(SPEC).init, jax.random.key(0), TOKENS, [NONE] * 2, Mode())
    return jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape), shapes["params"])


def encode(params, *tunings, tokens=TOKENS, **mode):
    encoder = Encoder(EncoderSpec(**{**vars(SPEC), "depth": len(tunings)}))
    tunings = [NONE.then(tuning) for tuning in tunings]
    apply = jax.jit(lambda: encoder.apply({"params": params}, tokens, tunings, Mode(**mode)))
    return np.asarray(apply())


def test_a_second_method_adds_to_the_first():
    one = Tuning(FIRST, after_mlp=lambda x, places: x + places, deltas={"key": lambda x: 2 * x})
    two = Tuning(SECOND, after_mlp=lambda x, places: x * places, deltas={"key": lambda x: x**2})
    both = NONE.then(one).then(two).then(NONE)
    np.testing.assert_allclose(both.tokens, np.concatenate([SECOND, FIRST], 1), rtol=1e-6)
    assert (both.after_mlp(1, 10), both.deltas["key"](3), both.keys) == (110, 15, None)


def test_a_prompt_can_vanish_after_its_layer(params):
    vanishing = Tuning(FIRST, after=lambda tokens: jax.tree.map(lambda x: x[:, 1:], tokens))
    between = TOKENS.replace(states=encode(params, Tuning(FIRST)))
    expected = encode({"layer_0": params["layer_1"]}, NONE, tokens=between)
    harness.assert_close(encode(params, vanishing, NONE, remat=True), expected)


def test_a_prompt_can_be_replaced_and_padding_to_a_multiple_changes_nothing(params):
    replacing = Tuning(before=lambda x: x.replace(states=x.states.at[:, :1].set(SECOND)))
    between = TOKENS.replace(states=encode(params, Tuning(FIRST)))
    expected = encode({"layer_0": params["layer_1"]}, Tuning(SECOND), tokens=between)
    harness.assert_close(encode(params, Tuning(FIRST), replacing, multiple=8), expected)


def test_a_method_can_rewrite_a_frozen_matrix(params):
    changed = jax.tree.map(np.copy, params)
    changed["layer_0"]["value"]["kernel"] **= 2
    squared = Tuning(operands={"value": lambda x, kernel, places: (x, kernel**2)})
    harness.assert_close(encode(params, squared), encode(changed, NONE))
