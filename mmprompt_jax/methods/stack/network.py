"""Fits small networks on all the inputs together, for labels that no input shows alone.

Each fold trains a network of one hidden layer, with inputs hidden at random so that it suits every
missing case. Its weights are a moving average over the steps. Training stops when the held-out
loss no longer falls, and the model is the mean of the folds' networks.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from data_pipelines import parallel
from mmprompt_jax.methods.stack.learner import (
    AnyArray,
    Arrays,
    HeldOutScores,
    Labels,
    Presence,
    Reading,
    mean_and_scale,
)

HIDDEN_WIDTH = 128
BATCH_SIZE = 128
OPTIMIZER = optax.adamw(learning_rate=3e-3, weight_decay=0.3)
AVERAGING = 0.05  # The newest weights' share of the moving average.
HIDING_RATE = 0.25  # How often an input is hidden from a training row that has others.
# An encoder's channels repeat one another, so dropping some is a mild noise. A narrow input's may
# each be essential.
DROPOUT = 0.5
MIN_WIDTH_FOR_DROPOUT = 128
# The held-out loss is measured after each round, which is an epoch but within these many steps.
STEPS_PER_ROUND = (25, 200)
MAX_ROUNDS = 40
PATIENCE = 5


class _State(NamedTuple):
    """Holds one network in training."""

    params: Arrays
    averaged: Arrays
    optimizer: optax.OptState


class _Rows(NamedTuple):
    """Holds all the training rows, on the device."""

    vectors: Float[Array, "N D"]  # The inputs' standardised vectors, side by side.
    labels: Float[Array, "N C"]
    weights: Float[Array, "N"]
    prior: Float[Array, "C"]
    input_of_channel: Int[Array, "D"]
    dropout_of_channel: Float[Array, "D"]


def fit(
    readings: Sequence[Reading], present: Presence, labels: Labels, rng: np.random.Generator
) -> tuple[Arrays, HeldOutScores]:
    """Trains the networks, and returns their arrays and what gives their held-out scores."""
    arrays = _standardization(readings, present)
    vectors = _standardized(arrays, readings)
    widths = np.array([reading.vectors.shape[1] for reading in readings])
    rows = _Rows(
        vectors=jnp.asarray(vectors),
        labels=jnp.asarray(labels.values),
        weights=jnp.asarray(labels.weights),
        prior=jnp.asarray(labels.prior),
        input_of_channel=jnp.asarray(arrays["input_of_channel"]),
        dropout_of_channel=jnp.asarray(
            (DROPOUT * (widths >= MIN_WIDTH_FOR_DROPOUT)).repeat(widths)
        ),
    )
    held_out_sets = labels.held_out_sets

    def held_out_scores(networks: list[Arrays], shown: Presence) -> Float[np.ndarray, "N C"]:
        scores = np.zeros_like(labels.values)
        for params, is_held_out in zip(networks, held_out_sets, strict=True):
            features = _features(
                vectors[is_held_out], shown[is_held_out], arrays["input_of_channel"]
            )
            scores[is_held_out] = _scores(params, features)
        return scores

    input_width = vectors.shape[1] + len(readings)
    states = [_initial_state(input_width, labels.values.shape[1], rng) for _ in held_out_sets]
    steps = int(np.clip(len(labels) // BATCH_SIZE, *STEPS_PER_ROUND))
    best_networks = [state.averaged for state in states]
    best_loss = np.inf
    best_round = 0
    for round_number in range(MAX_ROUNDS):
        calls = []
        for state, is_held_out in zip(states, held_out_sets, strict=True):
            batches = _draw_batches(np.flatnonzero(~is_held_out), steps, rng)
            shown = _hide_at_random(present[batches], rng)
            seed = rng.integers(2**31, dtype=np.int32)
            calls.append((state, rows, batches, shown, seed, labels.task.kind))
        if round_number == 0:  # Otherwise each thread would compile the same program.
            _train.lower(*calls[0]).compile()
        # A step is too small to share out among cores, so the folds train side by side.
        states = list(parallel.ordered_map(lambda call: _train(*call), calls, len(calls)))
        networks = jax.device_get([state.averaged for state in states])
        loss, _ = labels.loss_and_gradient(labels.prior + held_out_scores(networks, present))
        if loss < best_loss:
            best_networks = networks
            best_loss = loss
            best_round = round_number
        elif round_number - best_round >= PATIENCE:
            break
    return arrays | _mean_network(best_networks), functools.partial(held_out_scores, best_networks)


def predict(
    arrays: Arrays, readings: Sequence[Reading], present: Bool[AnyArray, "N M"]
) -> Float[AnyArray, "N C"]:
    """Returns each row's score for each class, from the inputs that it shows."""
    vectors = _standardized(arrays, readings)
    return _scores(arrays, _features(vectors, present, arrays["input_of_channel"]))


def _standardization(readings: Sequence[Reading], present: Presence) -> Arrays:
    """Returns each channel's "mean", "scale" and "input_of_channel"."""
    widths = np.array([reading.vectors.shape[1] for reading in readings])
    # An input's squared length lies between its width and an equal share of all the widths, so
    # that a wide input does not drown a narrow one.
    lengths = (widths * widths.mean()) ** 0.25
    means = []
    scales = []
    for reading, has_input, length in zip(readings, present.T, lengths, strict=True):
        shown = reading.vectors[has_input] if has_input.any() else 0 * reading.vectors[:1]
        mean, scale = mean_and_scale(shown)
        means.append(mean)
        scales.append(scale / length)
    return {
        "mean": np.concatenate(means),
        "scale": np.repeat(scales, widths).astype(np.float32),
        "input_of_channel": np.arange(len(widths), dtype=np.int32).repeat(widths),
    }


def _standardized(arrays: Arrays, readings: Sequence[Reading]) -> Float[AnyArray, "N D"]:
    xp = readings[0].vectors.__array_namespace__()
    joined = xp.concatenate([reading.vectors for reading in readings], axis=1)
    return (joined - arrays["mean"]) / arrays["scale"]


def _features(
    vectors: Float[AnyArray, "N D"],
    shown: Bool[AnyArray, "N M"],
    input_of_channel: Int[AnyArray, "D"],
) -> Float[AnyArray, "N D+M"]:
    """Returns the vectors with zeros for each absent input, followed by a flag for each absence."""
    xp = vectors.__array_namespace__()
    masked = xp.where(shown[:, input_of_channel], vectors, 0)
    return xp.concatenate([masked, (~shown).astype(vectors.dtype)], axis=1)


def _scores(params: Arrays, features: Float[AnyArray, "N F"]) -> Float[AnyArray, "N C"]:
    xp = features.__array_namespace__()
    hidden = xp.maximum(features @ params["hidden_weights"] + params["hidden_bias"], 0)
    return hidden @ params["weights"] + params["bias"]


def _mean_network(networks: Sequence[Arrays]) -> Arrays:
    """Returns one wide network whose scores are the mean of these networks' scores."""
    return {
        "hidden_weights": np.hstack([params["hidden_weights"] for params in networks]),
        "hidden_bias": np.hstack([params["hidden_bias"] for params in networks]),
        "weights": np.vstack([params["weights"] for params in networks]) / len(networks),
        "bias": np.mean([params["bias"] for params in networks], axis=0),
    }


def _initial_state(input_width: int, class_count: int, rng: np.random.Generator) -> _State:
    """Returns a network that predicts the prior."""
    noise = rng.standard_normal((input_width, HIDDEN_WIDTH), np.float32)
    params = {
        "hidden_weights": noise * (0.5 / input_width**0.5),
        "hidden_bias": np.zeros(HIDDEN_WIDTH, np.float32),
        "weights": np.zeros((HIDDEN_WIDTH, class_count), np.float32),
        "bias": np.zeros(class_count, np.float32),
    }
    return _State(params, params, jax.jit(OPTIMIZER.init)(params))


def _draw_batches(
    rows: Int[np.ndarray, "n"], steps: int, rng: np.random.Generator
) -> Int[np.ndarray, "steps B"]:
    """Returns the rows of each step, which repeat only once all have been drawn."""
    needed = steps * BATCH_SIZE
    epochs = [rng.permutation(rows) for _ in range(needed // len(rows) + 1)]
    return np.concatenate(epochs)[:needed].reshape(steps, BATCH_SIZE)


def _hide_at_random(
    present: Bool[np.ndarray, "... M"], rng: np.random.Generator
) -> Bool[np.ndarray, "... M"]:
    """Returns which inputs the rows show in training. A row that would lose all keeps all."""
    shown = present & (rng.random(present.shape) >= HIDING_RATE)
    return np.where(shown.any(-1, keepdims=True), shown, present)


@functools.partial(jax.jit, static_argnames="task_kind")
def _train(
    state: _State,
    rows: _Rows,
    batches: Int[Array, "steps B"],
    shown: Bool[Array, "steps B M"],
    seed: Int[Array, ""],
    task_kind: str,
) -> _State:
    """Takes one step of AdamW on each batch."""
    # New dropout masks for each step would cost more than the network, so the steps share some.
    mask_key, order_key = jax.random.split(jax.random.key(seed))
    keep_rate = 1 - rows.dropout_of_channel
    masks = jax.random.bernoulli(mask_key, keep_rate, (2 * BATCH_SIZE, len(keep_rate))) / keep_rate
    mask_numbers = jax.random.randint(order_key, batches.shape, 0, len(masks))

    def loss(params: Arrays, batch: Array, shown: Array, mask_numbers: Array) -> Float[Array, ""]:
        vectors = rows.vectors[batch] * masks[mask_numbers]
        logits = rows.prior + _scores(params, _features(vectors, shown, rows.input_of_channel))
        if task_kind == "regression":
            losses = optax.l2_loss(logits, rows.labels[batch]).sum(1)
        elif task_kind == "multi_label":
            losses = optax.sigmoid_binary_cross_entropy(logits, rows.labels[batch]).sum(1)
        else:
            losses = optax.softmax_cross_entropy(logits, rows.labels[batch])
        return (losses * rows.weights[batch]).mean()

    def step(state: _State, arguments: tuple[Array, ...]) -> tuple[_State, None]:
        gradients = jax.grad(loss)(state.params, *arguments)
        updates, optimizer = OPTIMIZER.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        averaged = optax.incremental_update(params, state.averaged, AVERAGING)
        return _State(params, averaged, optimizer), None

    state, _ = jax.lax.scan(step, state, (batches, shown, mask_numbers))
    return state
