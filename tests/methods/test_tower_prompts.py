"""The prompts' defaults on towers: their layers, their neutral start and their scale."""

import types

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import mmprompt_jax
from mmprompt_jax.config import schema, to_settings
from mmprompt_jax.methods.prompts import MissingAwarePrompts
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.training import mean_tokens
from tests import tiny

TOWERS = tiny.ROOT / "tests/reference/towers"
PAIR = {
    "backbone.text": str(TOWERS / "bert"),
    "backbone.image": str(TOWERS / "dinov2"),
    "data.image_size": 12,
    "data.max_unknown_share": 1.0,
}


def spec(depth):
    return EncoderSpec(4, depth, 1, 1, 1e-6, pre_norm=True)


@pytest.mark.parametrize(
    ("config", "changes", "expected"),
    [
        ("mmimdb", {}, (range(6), "paper", 1)),
        ("demo", {"backbone.name": "dandelin/vilt-b32-mlm"}, (range(6), "paper", 1)),
        ("demo", {}, (range(8, 12), "neutral", 10)),
        ("mmimdb", PAIR, (range(8, 12), "neutral", 10)),
        ("demo", {"prompt.last_layer": 3}, (range(4), "neutral", 10)),
        ("demo", {"prompt.first_layer": 0, "prompt.start": "normal"}, (range(6), "normal", 1)),
        ("demo", {"prompt.scale": 2.0}, (range(8, 12), "neutral", 2)),
        ("recipes/fast", {}, (range(6), "paper", 1)),  # As its released runs have stored them.
    ],
)
def test_defaults_follow_the_backbone_and_give_way_to_the_config(config, changes, expected):
    settings = to_settings(mmprompt_jax.load_config(config, changes))
    prompt = settings.prompt
    layers = MissingAwarePrompts(
        first_layer=prompt.first_layer, last_layer=prompt.last_layer
    ).layers
    assert (layers(spec(12)), prompt.start, prompt.scale) == expected
    assert to_settings(settings.to_dict()) == settings


def test_a_released_run_on_towers_keeps_its_layers_and_its_scale():
    stored = schema.values_of(to_settings(mmprompt_jax.load_config("demo")))
    del stored["prompt.scale"]
    prompt = to_settings(stored | {"prompt.first_layer": 0, "prompt.start": "normal"}).prompt
    assert (prompt.first_layer, prompt.last_layer, prompt.scale) == (0, None, 1)


def test_the_last_third_is_at_least_one_layer():
    layers = MissingAwarePrompts(first_layer=None).layers
    assert [layers(spec(depth)) for depth in (6, 4, 1)] == [range(4, 6), range(3, 4), range(1)]


def test_a_prompt_is_its_parameters_times_the_scale():
    parameters = np.random.default_rng(0).normal(size=(2, 1, 2, 4)).astype(np.float32)
    tuning = MissingAwarePrompts("attention", scale=10.0).attach(parameters, spec(2))[0]
    np.testing.assert_allclose(tuning.keys, 10 * parameters[:, 0, :1])
    np.testing.assert_allclose(tuning.values, 10 * parameters[:, 0, 1:])


def mean_embedded_token(setup):
    """The mean input of BERT's first layer over the training texts, from its file in NumPy."""
    weights = load_file(TOWERS / "bert/model.safetensors")

    def weight(name):
        return next(array for key, array in weights.items() if key.endswith(f"embeddings.{name}"))

    means = []
    for batch in setup.batches():
        rows = zip(batch["text"]["tokens"], batch["text"]["length"], batch["weight"], strict=True)
        for ids in [np.asarray(ids)[:length] for ids, length, counts in rows if counts]:
            x = weight("word_embeddings.weight")[ids] + weight("token_type_embeddings.weight")[0]
            x = x + weight("position_embeddings.weight")[: len(ids)]
            x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
            means.append((x * weight("LayerNorm.weight") + weight("LayerNorm.bias")).mean(0))
    return np.mean(means, axis=0)


@pytest.mark.parametrize(
    ("changes", "moved"),
    [
        ({}, [1, 1, 1]),
        ({"data.inputs": "text=text,image=image"}, [1, 0, 0]),
        ({"prompt.sharing": "modality"}, [1, 0]),
        ({"prompt.sharing": "pool", "prompt.pool_size": 2, "prompt.pool_picks": 1}, [1, 1]),
        ({"prompt.kind": "attention"}, [0, 0, 0]),
    ],
)
def test_neutral_prompts_start_at_the_layers_mean_token(table, changes, moved):
    values = tiny.overrides(table, prompt__kind="input", prompt__last_layer=0)
    del values["backbone.name"]
    values |= PAIR | {"missing.resample": False, "missing.train.rate": 0.0} | changes
    setup = mmprompt_jax.Setup(mmprompt_jax.load_config("table", values))
    shift = 10 * (setup.trainable["prompts"]["text"] - setup.unprepared["prompts"]["text"])
    expected = np.multiply.outer(moved, mean_embedded_token(setup))[:, None, None]
    np.testing.assert_allclose(shift, np.broadcast_to(expected, shift.shape), atol=1e-5)


def test_only_real_frames_count_in_a_mean_token():
    frames = np.arange(16.0).reshape(4, 4)  # Two videos of two frames. The last is padding.
    encoders = {"video": spec(1), "absent": spec(1)}
    context = types.SimpleNamespace(
        case=np.zeros(2),
        problem=types.SimpleNamespace(encoders=encoders),
        recorded=[("video", jnp.array(frames), jnp.array([True, True, True, False]))],
    )
    network = types.SimpleNamespace(context=lambda *_: context, backbone=lambda _: None)
    recorder = mean_tokens.Recorder((("video", range(1)), ("absent", range(1))))
    means = mean_tokens.means_of(*mean_tokens.SumByExample(recorder)(network, {}, None))
    np.testing.assert_allclose(means["video"], [frames[:3].mean(0)])
    np.testing.assert_array_equal(means["absent"], np.zeros((1, 4)))


def test_the_sample_of_rows_has_even_a_rare_input():
    cases = np.full(10_000, 0b10)
    cases[[17, 9_000]] = 0
    rows = mean_tokens.sample_rows(cases, inputs=2, seed=0)
    assert {17, 9_000} <= set(rows) and len(rows) <= mean_tokens.ROWS_PER_INPUT + 2
