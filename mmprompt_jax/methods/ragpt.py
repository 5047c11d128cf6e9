"""RAGPT (Lang et al., AAAI 2025) on ViLT. docs/methods.md lists our departures.

Each example retrieves its nearest training rows. Their embeddings stand in for an absent modality
and give the prompts, and their labels give the token that the head reads.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from data_pipelines.batching.collate import Layout
from data_pipelines.batching.square_layout import SquareLayout
from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Count, Natural, Range, Settings
from mmprompt_jax.methods.prompts import unit
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec, layer_norm
from mmprompt_jax.models.heads import Head
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Linear, NewLinear, Tokens, Tuning, prepend, resized

# The rows of the memory that each example found, and which of them count: a memory can be small.
Found = tuple[Int[Array, "B K"], Bool[Array, "B K"]]


class Ragpt(Method):
    enabled: bool = False
    retriever: str = "openai/clip-vit-large-patch14-336"  # A CLIP or a SigLIP.
    neighbours: Annotated[int, Range(1, 64)] = 5
    label_neighbours: Count | None = None  # Those whose labels are read; by default the same.
    length: Annotated[int, Range(1, 128)] = 6  # Of each modality's prompt.
    layer: Natural = 1  # The one that the prompts and the label token join at.
    dropout: Annotated[float, Range(0, 0.9)] = 0.2  # In the generators.

    title = "RAGPT"

    @property
    def consults(self) -> str:
        return self.retriever

    def applies(self, settings: Settings) -> bool:
        if self.enabled and settings.backbone.trainable:
            raise UserError("RAGPT remembers embeddings, so not with backbone.trainable.")
        if self.enabled and not self.retriever:
            raise UserError("RAGPT needs a CLIP or a SigLIP as ragpt.retriever.")
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        if "joint" not in encoders:
            raise UserError("RAGPT needs a ViLT as backbone.name.")
        if self.layer >= (depth := encoders["joint"].depth):
            raise UserError(f"ragpt.layer is {self.layer}, but the layers are 0 to {depth - 1}.")

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return math.ceil((1 + 2 * self.length) * (1 - self.layer / problem.encoders[encoder].depth))

    def layout(self, layout: Any, problem: Problem) -> Layout:
        """An absent modality keeps room for all the tokens that its generator makes."""
        changes = {
            "image_rule": dataclasses.replace(layout.image_rule, kind="square"),
            "empty_text": (0,) * layout.max_text_length,
            "absent_image": "white",
        }
        return SquareLayout(**vars(layout) | changes)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        if problem.task.kind == "regression":
            raise UserError("RAGPT reads its neighbours' classes, so it cannot do a regression.")
        return _LabelHead()

    def remember(self, setup: Any) -> dict[str, Any]:
        """Keeps the first training row of each item, with only the modalities that it shows."""
        index = setup.dataset.splits["train"].index
        positions = np.sort(np.unique(index.items, return_index=True)[1])
        memory = setup.observe(_Rows(), positions) | {"labels": index.labels[positions]}
        # Images are by far the largest part. One that is never found keeps their table from empty.
        kept = memory["shows"][:, 1] | (np.arange(len(positions)) == 0)
        images = setup.observe(_Images(), positions[kept])
        return memory | {"images": images, "image_row": (np.cumsum(kept) - 1).astype(np.int32)}

    def search(self, context: Context) -> dict[str, Found]:
        """Returns the neighbours that give the "text", the "image" and the "labels"."""
        memory, batch, scores = self.memory, context.batch, {}
        for name, shows in zip(context.problem.modalities, memory["shows"].T, strict=True):
            query = unit(batch["consulted"][name])
            cosines = jnp.matmul(query, memory["keys"][name].T, precision="highest")
            allowed = shows & (batch["item"][:, None] != memory["item"])
            scores[name] = jnp.where(allowed, cosines, -jnp.inf)

        def nearest(name: str, other: str, count: int, needed: Array | bool) -> Found:
            own = jnp.where(context.has(name)[:, None], scores[name], scores[other])
            best, rows = jax.lax.top_k(jnp.where(needed, own, -jnp.inf), min(count, own.shape[1]))
            return rows, best > -jnp.inf

        return {
            "text": nearest("text", "image", self.neighbours, memory["shows"][:, 0]),
            "image": nearest("image", "text", self.neighbours, memory["shows"][:, 1]),
            "labels": nearest("image", "text", self.label_neighbours or self.neighbours, True),
        }

    def retrieve(self, context: Context) -> tuple[dict[str, Tokens], Float[Array, "B C"]]:
        """Returns the neighbours' embeddings, as [B, K, n, D], and the mean of their labels."""
        classes, embed = len(context.problem.task.classes), context.embed["text"]
        if self.is_initializing():  # Only the shapes matter.
            text = context.batch["text"]
            own = {"text": embed(text["tokens"], text["length"]), "image": context.tokens["image"]}
            return jax.tree.map(lambda x: x[:, None], own), jnp.zeros((len(context.case), classes))
        memory, found = jax.tree.map(jnp.asarray, self.memory), self.search(context)

        rows, real = found["text"]
        texts = embed(memory["tokens"][rows.ravel()], (memory["length"][rows] * real).ravel())
        texts = jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), texts)
        rows, real = found["image"]
        states = memory["images"][memory["image_row"][rows]].astype(jnp.float32)
        images = Tokens(states, jnp.broadcast_to(real[..., None], states.shape[:3]))
        rows, real = found["labels"]
        labels = memory["labels"][rows]
        labels = labels if labels.ndim == 3 else jax.nn.one_hot(labels, classes)
        return {"text": texts, "image": images}, Tokens(labels.astype(jnp.float32), real).mean()

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        neighbours, labels = self.retrieve(context)
        width, mode = tokens["text"].states.shape[-1], context.mode
        table = self.param("label_table", nn.initializers.normal(1), (labels.shape[-1], width))
        maps = [NewLinear(uniform=True, name=x)(width, width) for x in ("query", "key", "value")]
        completed, prompts = {}, []
        for name, near in neighbours.items():
            means = jax.vmap(Tokens.mean, in_axes=2, out_axes=1)(near)
            generator = _Generator(name=f"{name}_generator")
            made = generator(means, mode.replace(dropout_rate=self.dropout))
            own, has = tokens[name].states, context.has(name)[:, None, None]
            own = jnp.where(has, own, resized(made, own.shape[1]))
            completed[name] = tokens[name].replace(states=own)
            prompts.append(_prompt(maps, completed[name], near, self.length))
        context.shared.update(labels=table, label=labels @ table, retrieved=prompts)
        return tokens | completed

    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        first = -context.entered(tokens).mask.shape[1]

        def join(x: Tokens) -> Tokens:
            """The label token takes the place of [CLS], which is read. Attention has no order."""
            rows = jnp.concatenate([x.states[:, first, None], *context.shared["retrieved"]], axis=1)
            states = x.states.at[:, first].set(context.shared["label"].astype(x.states.dtype))
            return prepend(rows, x.replace(states=states))

        return {self.layer: Tuning(before=join)}


class _Rows(Method):
    """Notes all that the memory has of a row, but its image and its labels."""

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        batch, text = context.batch, context.batch["text"]
        limit = context.embed["text"](text["tokens"], text["length"]).mask.shape[1]
        context.shared["seen"] = {
            "item": batch["item"],
            "shows": context.present,
            "keys": jax.tree.map(unit, batch["consulted"]),
            "tokens": resized(text["tokens"], limit),
            "length": text["length"] * context.has("text"),
        }
        return tokens


class _Images(Method):
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        context.shared["seen"] = tokens["image"].states.astype(jnp.float16)
        return tokens


class _Generator(nn.Module):
    """Filters the neighbours' mean along its tokens, by a weight for each frequency and channel."""

    @nn.compact
    def __call__(self, x: Float[Array, "B n D"], mode: Mode) -> Float[Array, "B n D"]:
        _, count, width = x.shape
        start = nn.initializers.normal(0.5**0.5)
        real, imag = (self.param(f"filter_{p}", start, (count, width)) for p in ("real", "imag"))
        # The Fourier transform as products, which unlike an FFT split over devices.
        angles = 2 * np.pi / count * np.outer(range(count), range(count))
        cos, sin = (jnp.asarray(f(angles), jnp.float32) for f in (np.cos, np.sin))
        even, odd = cos @ x, -sin @ x
        filtered = (cos @ (real * even - imag * odd) - sin @ (real * odd + imag * even)) / count
        x += mode.dropout(filtered, "/".join(self.path), jnp.arange(count)[None])
        x = layer_norm(1e-5, jnp.float32, "norm")(x)
        return NewLinear(uniform=True, name="out")(width, width)(x)


class _LabelHead(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        width = x.shape[-1]
        pooled = jnp.tanh(NewLinear(name="pooler")(width, width)(x))
        joined = jnp.concatenate([pooled, context.shared["label"]], axis=-1)
        return Head(width, 2 * width, name="mlp")(joined, context) @ context.shared["labels"].T


def _prompt(maps: list[Linear], own: Tokens, near: Tokens, length: int) -> Float[Array, "B L D"]:
    """Each token attends to all of the neighbours', and the results are pooled to `length` rows."""
    near = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), near)
    inputs = own.states, near.states, near.states
    q, k, v = (linear(x)[:, :, None] for linear, x in zip(maps, inputs, strict=True))
    found = plain_attention(q, k, v, near.mask[:, None])[:, :, 0]
    edges = own.mask.sum(-1)[:, None, None] * jnp.arange(length + 1)[:, None]
    places = jnp.arange(own.mask.shape[1])
    inside = (places >= edges[:, :-1] // length) & (places * length < edges[:, 1:])
    weights = inside * near.mask.any(-1)[:, None, None] / inside.sum(-1, keepdims=True).clip(1)
    return weights @ found
