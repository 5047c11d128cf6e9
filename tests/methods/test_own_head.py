"""A head of the user's: what it is told of its features, and whose parameters it has."""

import jax
import numpy as np
import pytest

import mmprompt_jax
from data_pipelines.dataset import IMAGE_TEXT
from mmprompt_jax.engine.optimizer import split_params
from mmprompt_jax.engine.parameter_counts import trainable_by_part
from mmprompt_jax.models.context import Context, Problem
from tests import harness, tiny

HEADS = """
from flax import linen as nn
from mmprompt_jax import Method

class TextHead(nn.Module):
    usual: nn.Module | None

    @nn.compact
    def __call__(self, features, context):
        logits = nn.Dense(3, name="own")(context.split_features(features)["text"])
        return logits + self.usual(features, context) if self.usual else logits

class Heads(Method):
    kind: str = "clone"

    def head(self, head, problem, settings):
        linear = head.clone(hidden=0)
        return {"clone": linear, "wrap": TextHead(linear), "replace": TextHead(None)}[self.kind]
"""
LINEAR = (28 + 1) * 3  # The tiny CLIP's towers have 14 outputs each.
ON_TEXT = (14 + 1) * 3


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("clone", {"head": LINEAR}),
        ("wrap", {"head": LINEAR, "mine": ON_TEXT}),
        ("replace", {"head": 0, "mine": ON_TEXT}),
    ],
)
def test_the_head_that_a_method_makes_is_counted_as_the_methods(
    kind, expected, tmp_path, monkeypatch
):
    (tmp_path / "own_heads.py").write_text(HEADS)
    monkeypatch.syspath_prepend(tmp_path)
    config = mmprompt_jax.default_config()
    config.backbone.name = str(tiny.ROOT / "tests/reference/methods/clip")
    config.prompt.kind = "none"
    mmprompt_jax.use(config, "mine", "own_heads:Heads")
    config.mine.kind = kind
    model = harness.build(config)[0].model
    trainable, _ = split_params(model, jax.eval_shape(model.initialise, jax.random.key(0)))
    assert trainable_by_part(model, trainable) == expected


def test_features_are_split_in_the_order_of_their_parts():
    context = Context(Problem(None, IMAGE_TEXT, {}), {}, feature_widths={"text": 1, "image": 3})
    parts = context.split_features(np.arange(4)[None])
    assert {name: part.tolist() for name, part in parts.items()} == {
        "text": [[0]],
        "image": [[1, 2, 3]],
    }
