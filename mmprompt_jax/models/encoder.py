"""The one transformer encoder behind every backbone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.models import attention
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning, prepend, take
from mmprompt_jax.runtime import mesh


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    epsilon: float
    pre_norm: bool
    activation: Literal["gelu", "quick_gelu", "gelu_pytorch_tanh"] = "gelu"
    causal: bool = False
    # Both residual branches always have dropout; these are the further sites.
    mlp_dropout: bool = False
    attention_dropout: bool = False
    longest: int = 0  # With relative positions, the limit of the whole sequence.
    gated: bool = False  # Half of the MLP's first product gates the other half.
    first_norm: bool = True  # False where the embeddings' LayerNorm serves the first attention.
    relative_bias: bool = False
    rotary: tuple[float, ...] = ()  # Each layer's base of rotary positions.
    windows: tuple[int, ...] = ()  # How far each layer looks to either side; 0 for no limit.


def layer_norm(epsilon: float, dtype: jnp.dtype, name: str) -> nn.LayerNorm:
    # The fast variance cancels badly on near-constant rows, which is how prompts start.
    return nn.LayerNorm(epsilon, dtype=dtype, use_fast_variance=False, name=name)


def gelu(x: Array) -> Array:
    """The exact form that the backbones were trained with, not JAX's default."""
    return x * 0.5 * (1 + jax.lax.erf(x * 0.5**0.5))


def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


ACTIVATIONS = {"gelu": gelu, "quick_gelu": quick_gelu, "gelu_pytorch_tanh": jax.nn.gelu}


class Layer(nn.Module):
    spec: EncoderSpec
    number: int
    prompts: int  # How many rows methods have put in front of the encoder's input.

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        tuning: Tuning,
        mode: Mode,
        wanted: Int[Array, "B Q"] | None,
        biases: Float[Array, "buckets H"] | None,
    ) -> Float[Array, "B Q D"]:
        """Returns the new states at the `wanted` positions, or at all of them."""
        spec, site = self.spec, "/".join(self.path)
        attention_norm = layer_norm(spec.epsilon, mode.dtype, "attention_norm")
        mlp_norm = layer_norm(spec.epsilon, mode.dtype, "mlp_norm")

        def project(name: str, x: Array, width: int = spec.width) -> Array:
            own = tokens.places if name in ("key", "value") else places
            return tuning.projection(name, width, mode.dtype, own)(x)

        x = mesh.keep_rows(tokens.states)
        source = attention_norm(x) if spec.pre_norm and (self.number or spec.first_norm) else x
        x, places = take(x, wanted), take(tokens.places, wanted)
        query = project("query", take(source, wanted))
        keys = prepend(tuning.keys, Tokens(project("key", source), tokens.mask))
        values = prepend(tuning.values, Tokens(project("value", source), tokens.mask))
        attended = self._attend(query, keys, values.states, places, tokens, mode, biases)
        x = x + mode.dropout(project("output", attended), f"{site}/attention", places)
        x = x if spec.pre_norm else attention_norm(x)
        if tuning.after_attention:
            x = tuning.after_attention(x)

        @jax.checkpoint  # Cheaper to compute again than to store.
        def activate(hidden: Array) -> Array:
            hidden, *gate = jnp.split(hidden.astype(jnp.float32), 1 + spec.gated, axis=-1)
            hidden = math.prod(gate, start=ACTIVATIONS[spec.activation](hidden))
            if spec.mlp_dropout:
                hidden = mode.dropout(hidden, f"{site}/hidden", places)
            return hidden.astype(mode.dtype)

        source = mlp_norm(x) if spec.pre_norm else x
        hidden = project("mlp_in", source, spec.mlp_width * (1 + spec.gated))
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
        biases: Float[Array, "buckets H"] | None,
    ) -> Float[Array, "B Q D"]:
        spec = self.spec
        q, k, v = (x.reshape(*x.shape[:2], spec.heads, -1) for x in (query, keys.states, values))
        # The input keeps the positions that it was pretrained with, so prompts have negative ones.
        prompt_keys = keys.mask.shape[1] - tokens.mask.shape[1]
        here, there = places - self.prompts, keys.places - self.prompts - prompt_keys
        if spec.rotary:
            base = spec.rotary[self.number]
            q, k = attention.rotate(q, here, base), attention.rotate(k, there, base)
        window = spec.windows[self.number] if spec.windows else 0
        drops = spec.attention_dropout and mode.dropout_keys is not None
        # The kernels have none of these features, and nothing to gain on a single query.
        special = spec.causal or drops or window or spec.relative_bias
        if mode.attention != "plain" and not special and q.shape[1] > 1:
            attended = attention.fused_attention(mode.attention, q, k, v, keys.mask)
            return attended.reshape(query.shape)

        mask, ahead = keys.mask[:, None], there[:, None] - here[..., None]
        if spec.causal:
            mask &= ahead <= 0
        if window:  # Prompts see and are seen from any distance, or they would miss most of a text.
            mask &= (jnp.abs(ahead) <= window) | (there[:, None] < 0) | (here[..., None] < 0)
        bias = 0.0 if biases is None else attention.relative_bias(biases, ahead)

        def drop_weights(weights: Array) -> Array:
            heads = jnp.arange(spec.heads)[:, None, None]
            coordinates = heads, places[:, None, :, None], keys.places[:, None, None]
            return mode.dropout_at(weights, "/".join((*self.path, "weights")), *coordinates)

        attended = attention.plain_attention(q, k, v, mask, drop_weights if drops else None, bias)
        return attended.reshape(query.shape)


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
        real, tokens = tokens.mask.shape[1], tokens.replace(states=tokens.states.astype(mode.dtype))
        ends = [(0, 0), (0, -real % mode.multiple), (0, 0)]
        tokens = jax.tree.map(lambda x: jnp.pad(x, ends[: x.ndim]), tokens)
        length, biases = tokens.mask.shape[1], None
        if spec.relative_bias:
            shape = attention.BUCKETS, spec.heads
            biases = jnp.asarray(self.param("relative_bias", nn.initializers.zeros, shape))
        for number, tuning in zip(range(spec.depth), tunings, strict=True):
            tokens = tuning.enter(tokens)
            prompts = tokens.mask.shape[1] - length
            # No later layer reads the last one's other tokens, so it skips their queries and MLP.
            only = None
            if (
                number == spec.depth - 1
                and wanted is not None
                and not (mode.padded or tuning.after)
            ):
                only = wanted + prompts
            run = layer(spec, number, prompts, name=f"layer_{number}")
            states = run(tokens, tuning, mode, only, biases)
            tokens = tuning.leave(tokens.replace(states=states))
        if only is None:
            states = take(tokens.states[:, -length:][:, :real], wanted)
        if spec.pre_norm:
            states = layer_norm(spec.epsilon, jnp.float32, "final_norm")(states)
        return states.astype(jnp.float32)
