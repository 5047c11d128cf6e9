"""Measures the mean token that enters each of some layers of the pretrained encoders."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mmprompt_jax.models.context import Batch, Context
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Network
from mmprompt_jax.models.tokens import Tokens, Tuning

ROWS_PER_INPUT = 64  # Their thousands of tokens are plenty for a mean.

# For each example, the sum of its parts' mean tokens at each layer, and the number of its parts.
# A part is a frame of a video or a window of a sound. Any other input has one, or none if absent.
Sums = tuple[Float[Array, "B layers D"], Float[Array, "B"]]


def sample_rows(cases: Int[np.ndarray, "N"], inputs: int, seed: int) -> Int[np.ndarray, "n"]:
    """Returns the positions of some random rows, among which even a rare input is present."""
    shuffled = np.random.default_rng(seed).permutation(len(cases))
    with_input = [shuffled[(cases[shuffled] >> bit) & 1 == 0] for bit in range(inputs)]
    return np.unique(np.concatenate([rows[:ROWS_PER_INPUT] for rows in with_input]))


class Recorder(Method):
    """Records each row's mean token at the input of some layers, and changes nothing."""

    layers: tuple[tuple[str, range], ...]  # Pairs of an encoder and its layers.

    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        is_real = jnp.broadcast_to(context.counted, len(tokens.mask))

        def record(layer_input: Tokens) -> Tokens:
            # Unlike `context.shared`, this list also gets what is added for a video's frames.
            context.recorded.append((encoder, layer_input.mean(), is_real))
            return layer_input

        return dict.fromkeys(dict(self.layers)[encoder], Tuning(before=record))


@dataclasses.dataclass(frozen=True)
class SumByExample:
    """An output function that runs the backbone, and returns what a `Recorder` has recorded."""

    recorder: Recorder

    def __call__(self, network: Network, batch: Batch, mode: Mode) -> tuple[dict[str, Sums]]:
        context = network.context(batch, mode)
        network.backbone(context)
        examples = len(context.case)
        sums = {}
        for encoder, layers in self.recorder.layers:
            shape = len(layers), context.problem.encoders[encoder].width
            records = [record for record in context.recorded if record[0] == encoder]
            if not records:  # No row of this micro-batch has the encoder's input.
                sums[encoder] = jnp.zeros((examples, *shape)), jnp.zeros(examples)
                continue
            means = jnp.stack([mean for _, mean, _ in records], axis=1)
            is_real = records[0][2]
            means = jnp.where(is_real[:, None, None], means, 0).reshape(examples, -1, *shape)
            sums[encoder] = means.sum(1), is_real.reshape(examples, -1).sum(1, dtype=jnp.float32)
        return (sums,)


def means_of(sums: Mapping[str, Sums]) -> dict[str, Float[np.ndarray, "layers D"]]:
    """Returns each encoder's mean over the examples' parts, or zeros if none had its input."""
    return {
        encoder: np.sum(totals, axis=0) / max(float(np.sum(parts)), 1)
        for encoder, (totals, parts) in sums.items()
    }
