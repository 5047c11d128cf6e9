import jax
import numpy as np
import pytest

from data_pipelines.batching.shaping import Shape
from mmprompt_jax.models.embeddings import TextEmbeddings
from mmprompt_jax.models.encoder import Encoder
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning
from tests import harness


def build(table, **values):
    small = {"backbone.name": str(table / "backbone"), "data.image_size": 64}
    return harness.build({**small, "data.max_text_length": 16, **values})


@pytest.mark.parametrize(
    ("kind", "length", "layer", "absent_image"),
    [("input", 1, 1, "omit"), ("attention", 3, 0, "original_size")],
)
def test_the_fast_path_equals_the_padded_twin_with_dropout(
    table, kind, length, layer, absent_image
):
    prompt = {"kind": kind, "length": length, "first_layer": layer, "last_layer": layer}
    engine, pretrained = build(table, prompt=prompt, **{"backbone.absent_image": absent_image})
    arguments = engine, *harness.random_parameters(engine, pretrained)
    split = harness.random_split(pretrained)
    fast = harness.fast(*arguments, split, remat=kind == "input")
    harness.assert_close(fast, harness.padded(*arguments, split))
    assert fast[2]["prompts"]["joint"].any((1, 2, 3)).all()


@pytest.mark.parametrize(
    ("absent_image", "tokens"), [("white", 1 + 2 * 2), ("original_size", 1 + 2 * 3), ("omit", 0)]
)
def test_what_stands_in_for_a_hidden_image(table, absent_image, tokens):
    engine, pretrained = build(table, **{"backbone.absent_image": absent_image})
    index = harness.random_split(pretrained).index.take(np.array([0]))
    index.sizes["image"][0] = 64, 96
    assert (
        engine.model.layout.sizes(index, np.array([2])).lengths
        == index.sizes["text"][:, 0] + tokens
    )


def test_training_has_dropout_and_scoring_has_none(table):
    engine, pretrained = build(table, **{"prompt.kind": "none"})
    params, frozen = harness.random_parameters(engine, pretrained)
    batch = harness.arrays(
        engine, harness.random_split(pretrained), Shape(0, 2, 20), np.array([0, 0])
    )
    apply = jax.jit(lambda batch: engine.apply({**params, **frozen}, batch).logits)
    training = apply({**batch, "dropout_key": np.array([1, 2], np.uint32)})
    scoring = apply({name: x for name, x in batch.items() if name != "dropout_key"})
    assert np.abs(training[0] - training[1]).max() > 1e-3
    np.testing.assert_allclose(scoring[0], scoring[1], atol=1e-6)


def standardise(x, epsilon):
    x = x.astype(np.float64) - x.astype(np.float64).mean(-1, keepdims=True)
    return x / np.sqrt(x.var(-1, keepdims=True) + epsilon)


# Their variance is near 1e-6, so epsilons of 1e-12, 1e-6 and 1e-5 give far different results.
NEAR_CONSTANT = np.random.default_rng(0).normal(0.01, 1e-3, (1, 3, 24)).astype(np.float32)


def test_blocks_and_the_final_norm_use_epsilon_1e_6(table):
    _, pretrained = build(table)
    spec, weights = pretrained.backbone.module.spec, pretrained.weights["backbone"]["encoder"]
    # With the branches silenced, every LayerNorm sees the input itself.
    weights = jax.tree.map_with_path(
        lambda path, x: np.full_like(x, path[-1].key == "scale"), weights
    )
    tokens = Tokens(NEAR_CONSTANT, np.ones((1, 3), bool))
    _, seen = Encoder(spec).apply(
        {"params": weights},
        *(tokens, [Tuning()] * 2, Mode(padded=True)),
        capture_intermediates=lambda module, _: (
            module.name.endswith("norm") if module.name else False
        ),
    )
    outputs = jax.tree.leaves(seen)
    assert len(outputs) == 5
    for output in outputs:
        np.testing.assert_allclose(output, standardise(NEAR_CONSTANT, 1e-6), atol=1e-4)


def test_text_embeddings_use_epsilon_1e_12(table):
    _, pretrained = build(table)
    words = np.resize(NEAR_CONSTANT, (47, 24))
    norm = {"scale": np.ones(24), "bias": np.zeros(24)}
    params = {"words": words, "positions": np.zeros((16, 24)), "norm": norm}
    embed = TextEmbeddings(pretrained.backbone.text_spec, 24)
    tokens = embed.apply({"params": params}, np.arange(3)[None], np.array([3]), Mode())
    np.testing.assert_allclose(tokens.states, standardise(NEAR_CONSTANT, 1e-12), atol=1e-4)
