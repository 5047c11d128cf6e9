import jax
import numpy as np
import pytest

from benchmarks.random_vilt import RandomVilt
from benchmarks.workload import VILT, WORKLOADS
from mmprompt_jax import UserError
from mmprompt_jax.config.keys import keys_of
from mmprompt_jax.engine import assemble
from mmprompt_jax.methods.prompt_pool import PromptPool
from mmprompt_jax.methods.prompts import MissingAwarePrompts
from mmprompt_jax.models.encoder import EncoderSpec


def spec(depth):
    return EncoderSpec(64, depth, 1, 1, 1e-6, pre_norm=True)


def start(**settings):
    method = MissingAwarePrompts(**settings)
    return np.asarray(method.initial_values(jax.random.key(0), (3, *method.shape(spec(12)))))


@pytest.mark.parametrize(
    ("kind", "length", "rows_of_ones"),
    [
        ("input", 16, [[0], [2], [1]]),
        ("attention", 16, [[0, 8], [2, 10], [1, 9]]),
        ("attention", 5, [[0, 3], [2, 5], [1, 4]]),
        ("input", 1, [[0], [0], [0]]),
        ("attention", 1, [[0, 1], [0, 1], [0, 1]]),
    ],
)
def test_the_papers_start_values(kind, length, rows_of_ones):
    values = start(kind=kind, length=length)
    expected = np.zeros_like(values)
    for case, rows in enumerate(rows_of_ones):
        expected[case, :, rows] = 1
    np.testing.assert_array_equal(values, expected)


def test_normal_start_values():
    assert start(start="normal").std() == pytest.approx(0.02, rel=0.03)


def test_layers_default_to_the_first_half_and_must_exist():
    assert [MissingAwarePrompts().layers(spec(depth)) for depth in (12, 5, 1)] == [
        range(6),
        range(2),
        range(1),
    ]
    with pytest.raises(UserError, match="run from 0 to 5"):
        MissingAwarePrompts(last_layer=6).layers(spec(6))


def full_size_counts(**overrides):
    model = RandomVilt(WORKLOADS["mmimdb"], VILT, overrides).model
    shapes = jax.eval_shape(model.initialise, jax.random.key(0))
    return {name: assemble.count_params(tree) for name, tree in shapes.items()}


def test_the_full_size_model_has_the_papers_parameters():
    counts = full_size_counts()
    assert counts["prompts"] == 221_184
    # The paper's 113.04M has 40 text positions, and two token types that we fold into them.
    assert round((sum(counts.values()) + (40 - 1024 + 2) * 768) / 1e6, 2) == 113.04

    enlarged = full_size_counts(**{"prompt.kind": "none", "head.enlarged": True})
    assert enlarged.keys() == {"backbone", "head"}
    assert abs(enlarged["head"] - counts["head"] - 221_184) <= (768 + 23 + 3) / 2


def test_the_pool_has_the_papers_settings_in_their_order():
    names = ["kind", "length", "first_layer", "last_layer", "start", "scale", "sharing"]
    assert list(keys_of(MissingAwarePrompts, "")) == names
    assert list(keys_of(PromptPool, "")) == [*names, "pool_size", "pool_picks"]
