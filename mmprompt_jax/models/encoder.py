"""The one transformer encoder behind every backbone."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.models import attention, packing
from mmprompt_jax.models.mode import Mode, Site, site_key
from mmprompt_jax.models.packing import Arrangement, States
from mmprompt_jax.models.tokens import Projection, Tokens, Tuning, prepend, resized, take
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


SITES = ("attention", "hidden", "mlp", "weights")  # Of dropout, in each layer.


class Layer(nn.Module):
    spec: EncoderSpec
    normed: bool  # Whether its attention begins with a LayerNorm.
    rotary: float
    window: int
    prompts: int  # How many rows methods have put in front of the encoder's input.

    @nn.compact
    def __call__(
        self,
        x: States,
        rows: Arrangement,
        tuning: Tuning,
        sites: Mapping[str, Site],
        mode: Mode,
        wanted: Int[Array, "B Q"] | None,
        biases: Float[Array, "buckets H"] | None,
    ) -> tuple[Arrangement, States]:
        """Returns the new states at the `wanted` positions, or at all of them."""
        spec = self.spec
        attention_norm = layer_norm(spec.epsilon, mode.dtype, "attention_norm")
        mlp_norm = layer_norm(spec.epsilon, mode.dtype, "mlp_norm")
        rows = rows if wanted is None else rows.in_one_block()
        asking, select = rows.select(wanted)
        places, dropout = asking.places, asking.by_token(mode).dropout
        own = packing.within(tuning, asking)

        def project(name: str, x: Array, width: int = spec.width) -> Array:
            dense = Projection(width, mode.dtype, name=name)
            if name in ("key", "value"):
                return dense(x, packing.within(tuning, rows), rows.places)
            return dense(x, own, places)

        x = mesh.keep_rows(x)
        source = attention_norm(x) if self.normed else x
        projected = (
            project("query", select(source)),
            project("key", source),
            project("value", source),
        )
        blocks = attention_blocks(*projected, asking, rows, tuning, mode)
        attended = asking.join([self._attend(block, sites["weights"], biases) for block in blocks])
        x = select(x) + dropout(project("output", attended), sites["attention"], places)
        x = x if spec.pre_norm else attention_norm(x)
        if own.after_attention:
            x = own.after_attention(x)

        @jax.checkpoint  # Cheaper to compute again than to store.
        def activate(hidden: Array) -> Array:
            hidden, *gate = jnp.split(hidden.astype(jnp.float32), 1 + spec.gated, axis=-1)
            hidden = math.prod(gate, start=ACTIVATIONS[spec.activation](hidden))
            if spec.mlp_dropout:
                hidden = dropout(hidden, sites["hidden"], places)
            return hidden.astype(mode.dtype)

        source = mlp_norm(x) if spec.pre_norm else x
        hidden = project("mlp_in", source, spec.mlp_width * (1 + spec.gated))
        branch = project("mlp_out", activate(hidden))
        if own.after_mlp:
            branch = own.after_mlp(branch, places)
        x = x + dropout(branch, sites["mlp"], places)
        return asking, x if spec.pre_norm else mlp_norm(x)

    @nn.nowrap
    def _attend(
        self, block: "AttentionBlock", site: Site, biases: Float[Array, "buckets H"] | None
    ) -> Float[Array, "B Q D"]:
        spec, (query, keys, values, places, prompt_keys, mode) = self.spec, block
        q, k, v = (x.reshape(*x.shape[:2], spec.heads, -1) for x in (query, keys.states, values))
        # The input keeps the positions that it was pretrained with, so prompts have negative ones.
        here, there = places - self.prompts, keys.places - self.prompts - prompt_keys
        if self.rotary:
            q, k = attention.rotate(q, here, self.rotary), attention.rotate(k, there, self.rotary)
        drops = spec.attention_dropout and mode.dropout_keys is not None and mode.dropout_rate
        # The kernels have none of these features, and nothing to gain on a single query.
        special = spec.causal or drops or self.window or spec.relative_bias
        if mode.attention != "plain" and not special and q.shape[1] > 1:
            attended = attention.fused_attention(mode.attention, q, k, v, keys.mask)
            return attended.reshape(query.shape)

        mask, ahead = keys.mask[:, None], there[:, None] - here[..., None]
        if spec.causal:
            mask &= ahead <= 0
        if self.window:  # Prompts see and are seen from afar, or they would miss most of a text.
            mask &= (jnp.abs(ahead) <= self.window) | (there[:, None] < 0) | (here[..., None] < 0)
        bias = 0.0 if biases is None else attention.relative_bias(biases, ahead)

        def drop_weights(weights: Array) -> Array:
            heads = jnp.arange(spec.heads)[:, None, None]
            coordinates = heads, places[:, None, :, None], keys.places[:, None, None]
            return mode.dropout_at(weights, site, *coordinates)

        attended = attention.plain_attention(q, k, v, mask, drop_weights if drops else None, bias)
        return attended.reshape(query.shape)


class AttentionBlock(NamedTuple):
    """Padded rows, each of one example."""

    query: Float[Array, "B Q D"]
    keys: Tokens
    values: Float[Array, "B S D"]
    places: Int[Array, "B Q"]  # Of the queries.
    prompt_keys: int  # How many of the keys a method has put in front.
    mode: Mode


def attention_blocks(
    query: States,
    key: States,
    value: States,
    asking: Arrangement,
    rows: Arrangement,
    tuning: Tuning,
    mode: Mode,
) -> Iterator[AttentionBlock]:
    """The queries are arranged as `asking`, and the rest as `rows`."""
    prompts = rows.by_block((tuning.keys, tuning.values, mode))
    parts = asking.split(query), rows.split(key), rows.split(value), asking.blocks, rows.blocks
    for q, k, v, asks, block, (keys, values, own) in zip(*parts, prompts, strict=True):
        k, v = prepend(keys, Tokens(k, block.mask)), prepend(values, Tokens(v, block.mask))
        yield AttentionBlock(q, k, v.states, asks.places, k.mask.shape[1] - block.length, own)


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
        real, tokens = tokens.mask.shape[1], tokens.replace(states=tokens.states.astype(mode.dtype))
        length, biases = real + -real % mode.multiple, None
        rows, x = packing.arrange(jax.tree.map(lambda x: resized(x, length), tokens), mode)
        if spec.relative_bias:
            shape = attention.BUCKETS, spec.heads
            biases = jnp.asarray(self.param("relative_bias", nn.initializers.zeros, shape))
        # No later layer reads the last one's other tokens, so it skips their queries and MLP.
        skips = wanted is not None and not (mode.padded or tunings[-1].after)
        inner = [x.replace(before=None, tokens=None, after=None) for x in tunings]
        for run in self._runs(tunings, inner, mode, skips):
            rows, x = packing.enter(tunings[run[0]], rows, x)
            prompts = rows.length - length
            settings = spec, *self._kind(run[0]), prompts
            names = [f"layer_{number}" for number in run]
            sites = [{x: site_key("/".join((*self.path, y, x))) for x in SITES} for y in names]
            if len(run) > 1:
                params: list[Any] = [self.get_variable("params", name) for name in names]
                each = zip(params, inner[run[0] : run[-1] + 1], sites, strict=True)
                alike = Layer(*settings, parent=None)
                x = _repeat(alike, x, list(each), mode, rows=rows, biases=biases)
            else:
                is_last = skips and run[0] == spec.depth - 1
                only = wanted + prompts if is_last and wanted is not None else None
                layer = (nn.remat(Layer) if mode.remat else Layer)(*settings, name=names[0])
                rows, x = layer(x, rows, inner[run[0]], sites[0], mode, only, biases)
            rows, x = packing.leave(tunings[run[-1]], rows, x)
        if spec.pre_norm:
            x = layer_norm(spec.epsilon, jnp.float32, "final_norm")(x)
        states = rows.result(x).astype(jnp.float32)
        return states if skips else take(states[:, -length:][:, :real], wanted)

    @nn.nowrap
    def _kind(self, number: int) -> tuple[bool, float, int]:
        spec = self.spec
        normed = spec.pre_norm and bool(number or spec.first_norm)
        return (
            normed,
            spec.rotary[number] if spec.rotary else 0,
            spec.windows[number] if spec.windows else 0,
        )

    @nn.nowrap
    def _runs(
        self, tunings: Sequence[Tuning], inner: Sequence[Tuning], mode: Mode, skips: bool
    ) -> list[list[int]]:
        """Returns the numbers of the layers, with neighbours together if they are alike."""

        def likeness(number: int) -> Any:
            leaves, structure = jax.tree.flatten(inner[number])
            return self._kind(number), structure, [(x.shape, x.dtype) for x in leaves]

        runs = [[0]]
        for number, (former, own) in enumerate(itertools.pairwise(tunings), 1):
            is_apart = mode.padded or former.after or own.before or own.tokens is not None
            is_apart = is_apart or (skips and number == self.spec.depth - 1)
            # Any other function may close over one layer's values, or have effects.
            is_pure = all(x.tokenwise or not x.has_functions for x in (former, own))
            is_made = all(self.has_variable("params", f"layer_{n}") for n in (number - 1, number))
            if is_made and is_pure and not is_apart and likeness(number) == likeness(number - 1):
                runs[-1].append(number)
            else:
                runs.append([number])
        return runs


@jax.jit(static_argnames="layer")
def _apply(
    layer: Layer, x: States, own: tuple, rows: Arrangement, mode: Mode, biases: Array | None
) -> tuple[States, None]:
    """Is traced once for all alike layers. Takes one's `own` parameters, tuning and sites."""
    result: Any = layer.apply({"params": own[0]}, x, rows, *own[1:], mode, None, biases)
    return result[1], None


def _repeat(layer: Layer, x: States, each: Sequence[tuple], mode: Mode, **shared: Any) -> States:
    step: Any = functools.partial(_apply, layer, mode=mode, **shared)
    step = jax.checkpoint(step) if mode.remat else step
    if mode.scan:
        return jax.lax.scan(step, x, jax.tree.map(lambda *x: jnp.stack(x), *each))[0]
    return functools.reduce(lambda x, own: step(x, own)[0], each, x)
