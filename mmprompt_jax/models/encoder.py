"""The one transformer encoder behind every backbone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from mmprompt_jax.models.attention import fused_attention, plain_attention
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.runtime import mesh


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    epsilon: float
    pre_norm: bool
    activation: Literal["gelu", "quick_gelu"] = "gelu"
    causal: bool = False
    # Both residual branches always have dropout; these are the further sites.
    mlp_dropout: bool = False
    attention_dropout: bool = False


class Tokens(struct.PyTreeNode):
    states: Float[Array, "B S D"]
    mask: Bool[Array, "B S"]  # False on padding.

    @property
    def places(self) -> Int[Array, "B S"]:
        """Each token's place among the real tokens of its example."""
        return jnp.cumsum(self.mask, -1) - 1

    def mean(self) -> Float[Array, "B D"]:
        total = jnp.where(self.mask[..., None], self.states, 0).sum(1, dtype=jnp.float32)
        return total / jnp.maximum(self.mask.sum(1, keepdims=True), 1)


class Tuning(struct.PyTreeNode):
    """What a method adds to one layer. Functions are `Partial`s, so that this stays a pytree."""

    tokens: Float[Array, "B L D"] | None = None  # Join the sequence, in front, for good.
    keys: Float[Array, "B L D"] | None = None  # Go in front of the projected keys and values.
    values: Float[Array, "B L D"] | None = None
    # By the name of a projection: a function of its input that is added to its output.
    deltas: dict[str, Partial] = struct.field(default_factory=dict)
    after_attention: Partial | None = None  # states -> states, between the two halves of a layer.
    after_mlp: Partial | None = None  # (branch, places) -> branch, before the residual sum.

    def adapt(self, projection: str, x: Array, y: Array) -> Array:
        return y + self.deltas[projection](x) if projection in self.deltas else y


# Called by a backbone with the name of an encoder and the embedded tokens that will enter it.
Tune = Callable[[str, Tokens], Sequence[Tuning]]


def layer_norm(epsilon: float, dtype: jnp.dtype, name: str) -> nn.LayerNorm:
    # The fast variance cancels badly on near-constant rows, which is how prompts start.
    return nn.LayerNorm(epsilon, dtype=dtype, use_fast_variance=False, name=name)


def gelu(x: Array) -> Array:
    """The exact form that the backbones were trained with, not JAX's default."""
    return x * 0.5 * (1 + jax.lax.erf(x * 0.5**0.5))


def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


class Layer(nn.Module):
    spec: EncoderSpec

    @nn.compact
    def __call__(
        self, tokens: Tokens, tuning: Tuning, mode: Mode, wanted: Int[Array, "B Q"] | None
    ) -> Float[Array, "B Q D"]:
        """Returns the new states at the `wanted` positions, or at all of them."""
        spec, site = self.spec, "/".join(self.path)
        attention_norm = layer_norm(spec.epsilon, mode.dtype, "attention_norm")
        mlp_norm = layer_norm(spec.epsilon, mode.dtype, "mlp_norm")

        def project(name: str, x: Array, width: int = spec.width) -> Array:
            return tuning.adapt(name, x, nn.Dense(width, dtype=mode.dtype, name=name)(x))

        x = mesh.keep_rows(tokens.states)
        source = attention_norm(x) if spec.pre_norm else x
        x, places = take(x, wanted), take(tokens.places, wanted)
        query = project("query", take(source, wanted))
        keys = prepend(tuning.keys, Tokens(project("key", source), tokens.mask))
        values = prepend(tuning.values, Tokens(project("value", source), tokens.mask))
        attended = self._attend(query, keys, values.states, places, tokens, mode)
        x = x + mode.dropout(project("output", attended), f"{site}/attention", places)
        x = x if spec.pre_norm else attention_norm(x)
        if tuning.after_attention:
            x = tuning.after_attention(x)

        @jax.checkpoint  # Cheaper to compute again than to store.
        def activate(hidden: Array) -> Array:
            activation = gelu if spec.activation == "gelu" else quick_gelu
            hidden = activation(hidden.astype(jnp.float32))
            if spec.mlp_dropout:
                hidden = mode.dropout(hidden, f"{site}/hidden", places)
            return hidden.astype(mode.dtype)

        hidden = project("mlp_in", mlp_norm(x) if spec.pre_norm else x, spec.mlp_width)
        branch = project("mlp_out", activate(hidden))
        if tuning.after_mlp:
            branch = tuning.after_mlp(branch, places)
        x = x + mode.dropout(branch, f"{site}/mlp", places)
        return x if spec.pre_norm else mlp_norm(x)

    @nn.nowrap
    def _attend(
        self,
        query: Float[Array, "B Q D"],
        keys: Tokens,
        values: Float[Array, "B S D"],
        places: Int[Array, "B Q"],
        tokens: Tokens,
        mode: Mode,
    ) -> Float[Array, "B Q D"]:
        spec = self.spec
        q, k, v = (x.reshape(*x.shape[:2], spec.heads, -1) for x in (query, keys.states, values))
        drops = spec.attention_dropout and mode.dropout_keys is not None
        # The kernels have neither of these features, and nothing to gain on a single query.
        if mode.attention != "plain" and not (spec.causal or drops) and q.shape[1] > 1:
            return fused_attention(mode.attention, q, k, v, keys.mask).reshape(query.shape)

        mask = keys.mask[:, None]
        if spec.causal:
            prompt_keys = keys.mask.shape[1] - tokens.mask.shape[1]
            mask &= keys.places[:, None] <= places[..., None] + prompt_keys

        def drop_weights(weights: Array) -> Array:
            heads = jnp.arange(spec.heads)[:, None, None]
            coordinates = heads, places[:, None, :, None], keys.places[:, None, None]
            return mode.dropout_at(weights, "/".join((*self.path, "weights")), *coordinates)

        return plain_attention(q, k, v, mask, drop_weights if drops else None).reshape(query.shape)


class Encoder(nn.Module):
    spec: EncoderSpec

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        tunings: Sequence[Tuning],
        mode: Mode,
        wanted: Int[Array, "B Q"] | None = None,
    ) -> Float[Array, "B Q D"]:
        """Returns the final states at the `wanted` positions of the input, or at all of them."""
        spec = self.spec
        layer = nn.remat(Layer) if mode.remat else Layer
        length = tokens.mask.shape[1]
        tokens = tokens.replace(states=tokens.states.astype(mode.dtype))
        for number, tuning in zip(range(spec.depth), tunings, strict=True):
            tokens = prepend(tuning.tokens, tokens)
            prompts = tokens.mask.shape[1] - length
            # No later layer reads the last one's other tokens, so it skips their queries and MLP.
            skips = number == spec.depth - 1 and wanted is not None and not mode.padded
            only = wanted + prompts if skips and wanted is not None else None
            states = layer(spec, name=f"layer_{number}")(tokens, tuning, mode, only)
            tokens = tokens.replace(states=states)
        if not skips:
            states = take(states[:, prompts:], wanted)
        if spec.pre_norm:
            states = layer_norm(spec.epsilon, jnp.float32, "final_norm")(states)
        return states.astype(jnp.float32)


def take(x: Array, positions: Int[Array, "B Q"] | None) -> Array:
    """Selects positions along the sequence axis, separately for each row; None selects all."""
    if positions is None:
        return x
    positions = positions.reshape(*positions.shape, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, positions, axis=1, mode="clip")


def prepend(prompt: Float[Array, "B L D"] | None, tokens: Tokens) -> Tokens:
    if prompt is None:
        return tokens
    return Tokens(
        jnp.concatenate([prompt.astype(tokens.states.dtype), tokens.states], axis=1),
        jnp.concatenate([jnp.ones(prompt.shape[:2], bool), tokens.mask], axis=1),
    )
