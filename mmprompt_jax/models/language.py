"""Defines the backbone that is a masked language model: BERT, RoBERTa or DeBERTa-v2.

It reads a text that a template has worded, such as "Question: ... Answer: [MASK]". Other inputs
reach it only as the tokens that a method's `fuse` puts in front of that text.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.models.activations import gelu, layer_norm
from mmprompt_jax.models.context import Batch, Context
from mmprompt_jax.models.deberta import DebertaEncoder, DebertaSpec
from mmprompt_jax.models.embeddings import TextSpec, normal
from mmprompt_jax.models.encoder import Encoder, EncoderSpec
from mmprompt_jax.models.method import Path
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Child, Fusion
from mmprompt_jax.models.tokens import Tokens, take
from mmprompt_jax.models.towers import Towers


class LanguageModel(Fusion):
    """Encodes a text, after any tokens that methods have made of the other inputs.

    Attributes:
        spec: The transformer's architecture.
        text_spec: The sizes of its embeddings.
        deberta: The settings of DeBERTa's relative attention, or None for BERT and RoBERTa.
        fills_mask: Whether it ends with the pretrained transform from a state to a word's vector.
        towers: The encoders of the inputs that are neither its text nor ready-made features.
    """

    spec: EncoderSpec
    text_spec: TextSpec
    deberta: DebertaSpec | None
    fills_mask: bool
    towers: Towers | None = None

    @property
    def encoders(self) -> dict[str, EncoderSpec]:
        return {"text": self.spec}

    @property
    def packable(self) -> dict[str, EncoderSpec]:
        towers = self.towers or Towers()
        return self.encoders | towers.packable if towers.are_ours else {}

    @property
    def width(self) -> int:
        return self.spec.width

    @nn.nowrap
    def with_towers(self, towers: tuple[Child, ...]) -> "LanguageModel":
        return self.clone(towers=self.towers.with_towers(towers) if self.towers else None)

    @nn.nowrap
    def unfreezes(self, path: Path) -> str | None:
        """Returns "adapters" for its LayerNorms, which train as in FrozenBiLM, and new towers."""
        if self.towers and path[0] == "towers":
            return self.towers.unfreezes(path[1:])
        is_layer_norm = len(path) > 1 and path[-2].endswith("_norm")
        return "adapters" if is_layer_norm else None

    @nn.nowrap
    def expand_candidates(self, batch: Batch, mode: Mode) -> tuple[Batch, Mode]:
        """Returns the batch and the mode with a row for each candidate answer of each example.

        The text's arrays come as [B, candidates, ...], with one candidate unless the task is
        multiple choice. Every other array is repeated for each candidate.
        """
        inputs = batch["inputs"]
        if "text" not in inputs:
            return batch, mode
        candidates = inputs["text"]["tokens"].shape[1]
        if mode.dropout_keys is not None:
            keys = mode.dropout_keys[:, None] + jnp.arange(candidates, dtype=jnp.uint32)
            mode = mode.replace(dropout_keys=keys.reshape(-1))
        text = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), inputs["text"])
        repeat = functools.partial(jnp.repeat, repeats=candidates, axis=0)
        unfolded = jax.tree.map(repeat, {**batch, "inputs": {**inputs, "text": None}})
        unfolded["inputs"]["text"] = text
        return unfolded, mode

    @nn.compact
    def __call__(self, context: Context) -> Float[Array, "B D"]:
        """Returns the final state at the text's [MASK], or at its [CLS] if it has none."""
        spec = self.spec
        mode = context.mode
        text = context.inputs["text"]
        text_length = text["tokens"].shape[1]
        with jax.named_scope("embeddings"):
            inputs = {"text": self._embed_text(context)}
        inputs |= self._frames(context)

        parts = context.fuse(inputs)
        added_parts = [part for name, part in parts.items() if name not in inputs]
        tokens = Tokens.join([*added_parts, parts["text"]])
        with jax.named_scope("embeddings"):
            states = layer_norm(spec.epsilon, jnp.float32, "embedding_norm")(tokens.states)
            tokens = tokens.replace(states=mode.dropout(states, "embeddings", tokens.positions))
        added_length = tokens.mask.shape[1] - text_length
        read_at: Int[Array, "B 1"] = added_length + text["read_at"][:, None]

        encoder: nn.Module
        if self.deberta:
            encoder = DebertaEncoder(spec, self.deberta, name="encoder")
        else:
            encoder = Encoder(spec, left_aligned=not mode.padded, name="encoder")
            if not mode.padded:
                read_at = take(tokens.positions, read_at)
                tokens = tokens.left_aligned(tokens.mask.shape[1])
        tunings = context.tune("text", tokens)
        # No more padding is added, since methods find their tokens by counting from the end.
        mode = context.mode_of("text", added_length).replace(multiple=1)
        state = encoder(tokens, tunings, mode, read_at)[:, 0]
        if self.fills_mask:
            state = gelu(nn.Dense(spec.width, dtype=jnp.float32, name="transform")(state))
            state = layer_norm(spec.epsilon, jnp.float32, "transform_norm")(state)
        context.feature_widths["text"] = self.width
        return state

    @nn.nowrap
    def _embed_text(self, context: Context) -> Tokens:
        """Returns the text's word vectors, and leaves their table in `shared` for `AnswerHead`."""
        text = context.inputs["text"]
        length = text["tokens"].shape[1]
        words = self.param("words", normal, (self.text_spec.vocabulary, self.width))
        context.shared["words"] = words
        x = jnp.take(words, text["tokens"], axis=0, mode="clip")
        if not self.deberta:  # The text keeps its pretrained positions, and added tokens get none.
            x += self.param("positions", normal, (self.text_spec.positions, self.width))[:length]
        return Tokens(x, jnp.arange(length) < text["length"][:, None])

    @nn.nowrap
    def _frames(self, context: Context) -> dict[str, Tokens]:
        """Returns a fixed number of vectors, or frames, for each input other than the text.

        They are the input's own features, or its tower's output. Towers take the place of features
        that were computed beforehand, so they run without dropout and without methods.
        """
        encode_by_input = self.towers.bound() if self.towers else {}
        tower_encoders = self.towers.encoders if self.towers else {}
        tower_context = Context(
            dataclasses.replace(context.problem, encoders=tower_encoders),
            context.micro_batch,
            context.mode.replace(dropout_keys=None),
            cached_activations=context.cached_activations,
            activation_to_record=context.activation_to_record,
            recorded=context.recorded,
        )
        frames = {}
        for spec in context.problem.features:
            name = spec.name
            if name not in context.inputs:  # No row of this micro-batch has it.
                shape = len(context.case), spec.frames, spec.width
                frames[name] = Tokens(jnp.zeros(shape), jnp.zeros(shape[:2], bool))
            elif name in encode_by_input:
                encoded = _encode_frames(encode_by_input[name], name, spec.frames, tower_context)
                frames[name] = encoded.replace(mask=encoded.mask & context.has(name)[:, None])
            else:
                frames[name] = Tokens(context.inputs[name]["values"], context.inputs[name]["mask"])
        return frames


def _encode_frames(
    encode: Callable[[Context], Tokens], name: str, count: int, context: Context
) -> Tokens:
    """Returns a tower's output for an input as `count` frames, from the cache if that has it."""
    return context.encoded(name, lambda: _average_spans(encode(context), count))


def _average_spans(tokens: Tokens, count: int) -> Tokens:
    """Returns the means of `count` equal spans of each row's real tokens.

    A row with fewer tokens keeps them as they are, followed by padding.
    """
    positions = tokens.positions
    span_of_token = positions * count // jnp.maximum(tokens.mask.sum(-1, keepdims=True), count)
    in_span = (span_of_token[:, None] == jnp.arange(count)[:, None]) & tokens.mask[:, None]
    weights = in_span / jnp.maximum(in_span.sum(-1, keepdims=True), 1)  # [B, count, S]
    return Tokens(weights @ tokens.states, in_span.any(-1))
