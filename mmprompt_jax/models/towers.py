"""Defines towers, which each encode one input, and the backbone that joins their outputs."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.inputs import TOWERS, Input
from mmprompt_jax.models.activations import ACTIVATIONS, layer_norm
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.embeddings import (
    ImageEmbeddings,
    ImageSpec,
    TextEmbeddings,
    TextSpec,
    normal,
)
from mmprompt_jax.models.encoder import Encoder, EncoderSpec
from mmprompt_jax.models.method import Path
from mmprompt_jax.models.network import Child, Fusion
from mmprompt_jax.models.parts import encode_sound, encode_video
from mmprompt_jax.models.tokens import Tokens

Pooling = Literal["mean", "weighted_mean", "max", "first", "last"]


class Tower(nn.Module):
    """The base class of the encoders of one input, ours and the user's.

    A tower is a Flax module that defines `width` and `__call__`. The fields of a user's tower are
    its section of the config. All the inputs of one kind share a tower.

    Attributes:
        pretrained: Whether it is frozen, with the parameters that `read_weights` returns.
            Otherwise it trains, in the group `optimizer.adapters`.
        patch: For images, the side of a patch in pixels. With 0 the whole image is one patch.
    """

    pretrained: ClassVar[bool] = False
    patch: ClassVar[int] = 0

    @property
    def width(self) -> int:
        """The width of the tokens that it returns."""
        raise NotImplementedError

    @property
    def layers(self) -> EncoderSpec | None:
        """The architecture of its layers, or None if methods cannot adapt them.

        A tower that has one calls `context.tune`, and applies each `Tuning` to its layer.
        """
        return None

    @nn.nowrap
    def read_weights(self) -> dict[str, Any]:
        """Returns the parameters that do not start at random: all, if it is `pretrained`."""
        return {}

    @nn.nowrap
    def scale_output(self, pooled: Float[Array, "B D"]) -> Float[Array, "B D"]:
        """Returns each row's mean token at unit mean square, so that all towers weigh alike."""
        return pooled * jax.lax.rsqrt(jnp.square(pooled).mean(-1, keepdims=True) + 1e-12)

    def __call__(self, modality: str, context: Context) -> Tokens:
        """Returns the tokens [B, any length, width] of an input, whose mean is to stand for it.

        The input's arrays are in `context.batch[modality]`:
            text: "tokens" [B, T], the ids, and "length" [B], how many are not padding.
            image: "patches" [B, P, pixels * 3], as bytes. Each frame of a video is a row.
            audio: "waveform" [B, samples] at 16 kHz, and "length" [B].

        Some rows may lack the input. The result for those must be finite, but is not used.
        """
        raise NotImplementedError


class Transformer(Tower):
    """The base class of our pretrained towers, each of which runs one `Encoder`."""

    spec: EncoderSpec
    pretrained: ClassVar[bool] = True

    @property
    def width(self) -> int:
        return self.projection or self.spec.width

    @property
    def layers(self) -> EncoderSpec:
        return self.spec

    @nn.nowrap
    def _output_token(self, pooled: Float[Array, "B D"], bias: bool = False) -> Tokens:
        """Returns a pooled state as one token, after the model's final projection if it has one."""
        if self.projection:
            pooled = nn.Dense(self.projection, use_bias=bias, name="projection")(pooled)
        return Tokens.of(pooled[:, None])


class TextTower(Transformer):
    """Encodes a text with a pretrained transformer, such as BERT or the text half of a CLIP."""

    text_spec: TextSpec
    pooling: Pooling  # How the final states become one vector.
    projection: int = 0  # The output width of CLIP and SigLIP; 0 for no projection.
    projection_bias: bool = False

    @nn.compact
    def __call__(self, modality: str, context: Context) -> Tokens:
        """Returns one token for each text: its pooled and projected final states."""
        text = context.inputs[modality]
        embed = TextEmbeddings(self.text_spec, self.spec.width, name="embeddings")
        tokens = embed(text["tokens"], text["length"], context.mode)
        context.share_text_embeddings(modality, embed)
        lengths = tokens.mask.sum(-1)[:, None]
        read_at = {"first": lengths * 0, "last": lengths - 1}.get(self.pooling)
        encoder = Encoder(self.spec, left_aligned=True, name="encoder")
        states = encoder(tokens, context.tune(modality, tokens), context.mode_of(modality), read_at)
        if read_at is not None:
            return self._output_token(states[:, 0], self.projection_bias)
        if self.pooling == "max":
            return self._output_token(jnp.where(tokens.mask[..., None], states, -1e9).max(1))
        if self.pooling == "weighted_mean":  # Each token counts by its position, from 1.
            states *= (2 * (tokens.positions + 1) / (lengths + 1))[..., None]
        return self._output_token(Tokens(states, tokens.mask).mean())


class ImageTower(Transformer):
    """Encodes an image with a pretrained ViT, such as the image half of a CLIP or a SigLIP."""

    image_spec: ImageSpec
    embedding_norm: bool = False  # Whether a LayerNorm follows the embeddings, as in CLIP.
    projection: int = 0  # The output width of CLIP; 0 for no projection.

    @nn.compact
    def __call__(self, modality: str, context: Context) -> Tokens:
        """Returns one token for each image: its class token, or else its pooled patches."""
        embed = ImageEmbeddings(self.image_spec, self.spec.width, name="embeddings")
        tokens = embed(context.inputs[modality]["patches"], context.mode)
        if self.embedding_norm:
            norm = layer_norm(self.spec.epsilon, jnp.float32, "embedding_norm")
            tokens = tokens.replace(states=norm(tokens.states))
        encoder = Encoder(self.spec, left_aligned=True, name="encoder")
        tunings = context.tune(modality, tokens)
        mode = context.mode_of(modality)
        if not self.image_spec.class_token:
            pool = AttentionPool(self.spec, mode.dtype, name="pool")
            return self._output_token(pool(encoder(tokens, tunings, mode)))
        class_index = jnp.zeros((len(tokens.mask), 1), jnp.int32)
        return self._output_token(encoder(tokens, tunings, mode, class_index)[:, 0])


class AttentionPool(nn.Module):
    """Pools an image's patches as SigLIP does: one learned query attends to all of them."""

    spec: EncoderSpec
    dtype: Any

    @nn.compact
    def __call__(self, states: Float[Array, "B P D"]) -> Float[Array, "B D"]:
        """Returns what the query reads from the states, plus an MLP of that."""
        spec = self.spec
        rows, patch_count, _ = states.shape

        def dense(name: str, x: Array, width: int = spec.width) -> Array:
            return nn.Dense(width, dtype=self.dtype, name=name)(x)

        def by_head(x: Array) -> Array:
            return x.reshape(*x.shape[:2], spec.heads, -1)

        probe = jnp.broadcast_to(self.param("probe", normal, (spec.width,)), (rows, 1, spec.width))
        q = by_head(dense("query", probe))
        k = by_head(dense("key", states))
        v = by_head(dense("value", states))
        attended = plain_attention(q, k, v, jnp.ones((rows, 1, patch_count), bool))
        x = dense("output", attended.reshape(rows, -1)).astype(jnp.float32)
        hidden = dense("mlp_in", layer_norm(spec.epsilon, x.dtype, "mlp_norm")(x), spec.mlp_width)
        return x + dense("mlp_out", ACTIVATIONS[spec.activation](hidden.astype(x.dtype)))


class Identity(Tower):
    """Passes on the vectors of an input of the kind "features", which were computed elsewhere."""

    features: int  # Their width.

    @property
    def width(self) -> int:
        return self.features

    def __call__(self, modality: str, context: Context) -> Tokens:
        return Tokens(context.inputs[modality]["values"], context.inputs[modality]["mask"])


class CentredIdentity(Identity):
    """Passes on features whose magnitude counts, as that of a sensor's readings does."""

    centre: tuple[float, ...]
    spread: float

    @nn.nowrap
    def scale_output(self, pooled: Float[Array, "B D"]) -> Float[Array, "B D"]:
        """Returns all rows shifted and scaled alike, to unit mean square over the training rows.

        Without the shift, a head that normalises its hidden layer would lose the magnitude again.
        """
        return (pooled - jnp.array(self.centre)) / self.spread


def tower_name(modality: Input) -> str:
    """Returns the name of an input's tower among the parameters.

    Inputs share the pretrained tower of their kind. A table, or features, has a tower to itself.
    """
    return TOWERS.get(modality.kind) or f"{modality.name}_{modality.kind}"


class Towers(Fusion):
    """Encodes each input with a tower, and puts the pooled outputs side by side (late fusion)."""

    towers: tuple[Child, ...] = ()  # Named by `tower_name`.
    inputs: tuple[Input, ...] = ()
    window: int = 30 * 16_000  # The most samples that the audio tower encodes at once.

    @property
    def by_input(self) -> dict[str, Any]:
        """Each input's tower by the input's name, once `with_towers` has added the new ones."""
        towers = {child.name: child.module for child in self.towers}
        return {
            modality.name: towers[tower_name(modality)]
            for modality in self.inputs
            if tower_name(modality) in towers
        }

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        return {name: tower.layers for name, tower in self.by_input.items() if tower.layers}

    @property
    def are_ours(self) -> bool:
        """Whether all the towers are this package's. A user's tower cannot take packed rows."""
        modules = [type(child.module).__module__ for child in self.towers]
        return all(module.startswith("mmprompt_jax.") for module in modules)

    @property
    def packable(self) -> dict[str, EncoderSpec]:
        return self.encoders if self.are_ours else {}

    @property
    def width(self) -> int:
        return sum(tower.width for tower in self.by_input.values())

    @nn.nowrap
    def with_towers(self, towers: tuple[Child, ...]) -> "Towers":
        return self.clone(towers=(*self.towers, *towers))

    @nn.nowrap
    def unfreezes(self, path: Path) -> str | None:
        """Returns "adapters" for a parameter of a tower that is not pretrained, or else None."""
        new_towers = [child.name for child in self.towers if not child.module.pretrained]
        return "adapters" if path[0] in new_towers else None

    @nn.compact
    def bound(self) -> dict[str, Callable[[Context], Tokens]]:
        """Returns, by the name of each input, a function that runs its tower on it."""
        towers = {child.name: child.bind(self) for child in self.towers}

        def encode(modality: Input, context: Context) -> Tokens:
            """Runs an input's tower: on each window of a sound, each frame of a video, or once."""
            tower = towers[tower_name(modality)]
            mode = context.mode
            if modality.name != tower_name(modality) and mode.dropout_keys is not None:
                # Otherwise the inputs of one tower would all drop the same channels.
                keys = mode.dropout_keys ^ jnp.uint32(zlib.crc32(modality.name.encode()))
                context = dataclasses.replace(context, mode=mode.replace(dropout_keys=keys))
            if modality.kind == "audio":
                return encode_sound(tower, modality.name, context, self.window)
            if modality.kind == "video":
                return encode_video(tower, modality.name, context)
            return tower(modality.name, context)

        return {modality.name: functools.partial(encode, modality) for modality in self.inputs}

    def __call__(self, context: Context) -> Float[Array, "B D"]:
        """Returns the towers' outputs side by side: each scaled by its tower, or zero if absent."""
        for name, encode in self.bound().items():
            present = context.has(name)
            pooled = jnp.zeros((len(present), self.by_input[name].width))
            if name in context.inputs:  # A micro-batch in which no row has it may leave it out.
                pooled = _mean_output(encode, name, dataclasses.replace(context, counted=present))
                context.unscaled[name] = pooled
                pooled = self.by_input[name].scale_output(pooled)
            context.tokens[name] = Tokens(pooled[:, None], present[:, None])
        fused = context.fuse(dict(context.tokens))
        for name, tokens in fused.items():
            context.feature_widths[name] = tokens.states.shape[-1]
        return jnp.concatenate([tokens.mean() for tokens in fused.values()], -1)


def _mean_output(
    encode: Callable[[Context], Tokens], name: str, context: Context
) -> Float[Array, "B D"]:
    """Returns the mean of a tower's tokens for an input, from the cache if that has it."""
    return context.encoded(name, lambda: encode(context).mean())
