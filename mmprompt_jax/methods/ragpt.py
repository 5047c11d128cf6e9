"""RAGPT (Lang et al., AAAI 2025, arXiv 2501.01120) on ViLT, as its code behaves.

It has three parts. For each modality, R holds the embeddings of an example's K neighbours:

    Retriever:  finds the nearest training rows by the cosine between CLIP's outputs.
    Generator:  replaces an absent modality by Dense(LN(F + IDFT(W DFT(F)))), with F the mean of R.
    Prompter:   makes a modality's prompt by pooling Attention(X, R), with X the example's tokens.

The mean of the neighbours' labels, times a table E, is a label token. It joins the sequence with
the prompts, and the head reads its final state and scores the classes against the rows of E.

docs/methods.md lists our departures from the authors' code.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, Int

from data_pipelines.batching.collate import Collator
from data_pipelines.batching.square_collator import SquareImageCollator
from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Count, Natural, Range, Settings
from mmprompt_jax.methods.vectors import l2_normalize
from mmprompt_jax.models.activations import layer_norm
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.heads import Head
from mmprompt_jax.models.method import Method, is_vilt
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Linear, NewLinear, Tokens, Tuning, prepend, resized


class Neighbours(NamedTuple):
    """Holds the rows of the memory that are nearest to each example."""

    rows: Int[Array, "B K"]
    is_real: Bool[Array, "B K"]  # False where the memory has fewer than K rows that qualify.


class Ragpt(Method):
    """Completes and prompts each example with the training rows that are most similar to it."""

    enabled: bool = False
    retriever: str = "openai/clip-vit-large-patch14-336"  # A CLIP or a SigLIP.
    neighbours: Annotated[int, Range(1, 64)] = 5
    label_neighbours: Count | None = None  # How many give their labels; by default as many.
    length: Annotated[int, Range(1, 128)] = 6  # The rows in each modality's prompt.
    layer: Natural = 1  # The layer at which the prompts and the label token join the sequence.
    dropout: Annotated[float, Range(0, 0.9)] = 0.2  # In the generators.

    title = "RAGPT"
    held_rows = "the tokens of each row's text, the embedded patches of its picture, and its label"
    without_rows = "--config.ragpt.enabled=false"

    @property
    def consults(self) -> str:
        """Names the retriever, whose outputs then arrive in `context.batch["consulted"]`."""
        return self.retriever

    def applies(self, settings: Settings) -> bool:
        """Returns whether it is on, and refuses it with fine-tuning or without a retriever."""
        if self.enabled and settings.backbone.trainable:
            raise UserError("RAGPT remembers embeddings, so not with backbone.trainable.")
        if self.enabled and not self.retriever:
            raise UserError("RAGPT needs a CLIP or a SigLIP as ragpt.retriever.")
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` unless the backbone is a ViLT that has the chosen layer."""
        if not is_vilt(encoders, settings):
            raise UserError("RAGPT needs a ViLT as backbone.name.")
        depth = encoders["joint"].depth
        if self.layer >= depth:
            raise UserError(f"ragpt.layer is {self.layer}, but the layers are 0 to {depth - 1}.")

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        """Returns the label token and both prompts, as a mean over all the layers."""
        share_of_layers = 1 - self.layer / problem.encoders[encoder].depth
        return math.ceil((1 + 2 * self.length) * share_of_layers)

    def layout(self, layout: Any, problem: Problem) -> Collator:
        """Returns a layout with square images, and full-length placeholders for the generators."""
        changes = {
            "image_rule": dataclasses.replace(layout.image_rule, kind="square"),
            "empty_text": (0,) * layout.max_text_length,
            "absent_image": "white",
        }
        return SquareImageCollator(**vars(layout) | changes)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        """Returns the head that reads the label token, and refuses a regression."""
        if problem.task.kind == "regression":
            raise UserError("RAGPT reads its neighbours' classes, so it cannot do a regression.")
        return _LabelHead()

    def remember(self, setup: Any) -> dict[str, Any]:
        """Returns the retrieval memory: the present inputs of each item's first training row.

        An input that the missing rule hides counts as absent. Beside the arrays of `_MemoryRows`,
        the memory has the "labels", the "images" as ViLT embeds them, and in "image_row" each row's
        index among those images.
        """
        index = setup.dataset.splits["train"].index
        _, first_of_each_item = np.unique(index.items, return_index=True)
        positions = np.sort(first_of_each_item)
        memory = setup.observe(_MemoryRows(), positions) | {"labels": index.labels[positions]}
        # Images are by far the largest part, so placeholders are left out. The first row's is
        # always stored, so that the array is never empty.
        stores_image = memory["shows"][:, 1] | (np.arange(len(positions)) == 0)
        images = setup.observe(_MemoryImages(), positions[stores_image])
        image_row = (np.cumsum(stores_image) - 1).astype(np.int32)
        return memory | {"images": images, "image_row": image_row}

    def search(self, context: Context) -> dict[str, Neighbours]:
        """Returns each example's nearest memory rows, to take a "text", "image" and "labels" from.

        An example never retrieves its own item. It is compared with a memory row only by a modality
        that is present in both.
        """
        memory = self.memory
        is_other_item = context.micro_batch["item"][:, None] != memory["item"]
        shows = dict(zip(context.problem.modalities, memory["shows"].T, strict=True))
        similarities = {}
        for name in context.problem.modalities:
            query = l2_normalize(context.micro_batch["consulted"][name])
            cosines = jnp.matmul(query, memory["keys"][name].T, precision="highest")
            similarities[name] = jnp.where(shows[name] & is_other_item, cosines, -jnp.inf)

        def nearest(by: str, or_else_by: str, count: int, qualifies: Array | bool) -> Neighbours:
            scores = jnp.where(context.has(by)[:, None], similarities[by], similarities[or_else_by])
            scores = jnp.where(qualifies, scores, -jnp.inf)
            best_scores, rows = jax.lax.top_k(scores, min(count, scores.shape[1]))
            return Neighbours(rows, best_scores > -jnp.inf)

        return {
            "text": nearest("text", "image", self.neighbours, shows["text"]),
            "image": nearest("image", "text", self.neighbours, shows["image"]),
            "labels": nearest("image", "text", self.label_neighbours or self.neighbours, True),
        }

    def retrieve(self, context: Context) -> tuple[dict[str, Tokens], Float[Array, "B C"]]:
        """Returns the neighbours' embeddings by modality, as [B, K, S, D], and their mean label."""
        classes = len(context.problem.task.classes)
        embed_text = context.embed["text"]
        if self.is_initializing():
            # There is no memory yet, and only shapes matter, so each example is its own neighbour.
            text = context.inputs["text"]
            embeddings = {
                "text": embed_text(text["tokens"], text["length"]),
                "image": context.tokens["image"],
            }
            no_labels = jnp.zeros((len(context.case), classes))
            return jax.tree.map(lambda array: array[:, None], embeddings), no_labels
        memory = jax.tree.map(jnp.asarray, self.memory)
        neighbours = self.search(context)

        rows, is_real = neighbours["text"]
        lengths = memory["length"][rows] * is_real
        texts = embed_text(memory["tokens"][rows.ravel()], lengths.ravel())
        texts = jax.tree.map(lambda array: array.reshape(*rows.shape, *array.shape[1:]), texts)

        rows, is_real = neighbours["image"]
        states = memory["images"][memory["image_row"][rows]].astype(jnp.float32)
        images = Tokens(states, jnp.broadcast_to(is_real[..., None], states.shape[:3]))

        rows, is_real = neighbours["labels"]
        labels = memory["labels"][rows]
        if labels.ndim == 2:  # A single-label task stores the classes' numbers.
            labels = jax.nn.one_hot(labels, classes)
        mean_label = Tokens(labels.astype(jnp.float32), is_real).mean()
        return {"text": texts, "image": images}, mean_label

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Returns the embeddings with absent modalities generated from the neighbours'.

        It leaves the prompts and the label token in `context.shared`, for `tune` and the head.
        """
        neighbours, mean_label = self.retrieve(context)
        width = tokens["text"].states.shape[-1]
        classes = mean_label.shape[-1]
        label_table = self.param("label_table", nn.initializers.normal(1), (classes, width))
        projections = [
            NewLinear(uniform=True, name=name)(width, width) for name in ("query", "key", "value")
        ]
        mode = context.mode.replace(dropout_rate=self.dropout)
        completed = {}
        prompts = []
        for name, retrieved in neighbours.items():
            # At each position, the mean is over the neighbours that are long enough to reach it.
            means = jax.vmap(Tokens.mean, in_axes=2, out_axes=1)(retrieved)
            generated = _Generator(name=f"{name}_generator")(means, mode)
            states = tokens[name].states
            is_present = context.has(name)[:, None, None]
            states = jnp.where(is_present, states, resized(generated, states.shape[1]))
            completed[name] = tokens[name].replace(states=states)
            prompts.append(_context_prompt(projections, completed[name], retrieved, self.length))
        context.shared["label_table"] = label_table
        context.shared["label_token"] = mean_label @ label_table
        context.shared["retrieved_prompts"] = prompts
        return tokens | completed

    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        """Returns the function that adds the label token and the prompts before one layer."""
        own_length = context.entered(tokens).mask.shape[1]

        def add_tokens(x: Tokens) -> Tokens:
            # Other methods' prompts may have joined the sequence in front.
            cls_position = x.mask.shape[1] - own_length
            # The head reads the position of [CLS], so the label token goes there and [CLS] moves
            # to the front with the prompts. Attention does not depend on the order.
            cls_token = x.states[:, cls_position, None]
            in_front = jnp.concatenate([cls_token, *context.shared["retrieved_prompts"]], axis=1)
            label_token = context.shared["label_token"].astype(x.states.dtype)
            return prepend(
                in_front, x.replace(states=x.states.at[:, cls_position].set(label_token))
            )

        return {self.layer: Tuning(before=add_tokens)}


class _MemoryRows(Method):
    """Records all that the memory keeps of a training row, apart from its image and labels."""

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Leaves the arrays in `shared["seen"]`, which `setup.observe` collects."""
        text = context.inputs["text"]
        longest_text = context.embed["text"](text["tokens"], text["length"]).mask.shape[1]
        context.shared["seen"] = {
            "item": context.micro_batch["item"],
            "shows": context.present,
            "keys": jax.tree.map(l2_normalize, context.micro_batch["consulted"]),
            "tokens": resized(text["tokens"], longest_text),
            "length": text["length"] * context.has("text"),
        }
        return tokens


class _MemoryImages(Method):
    """Records a training row's image embeddings, in half precision."""

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Leaves the embeddings in `shared["seen"]`, which `setup.observe` collects."""
        context.shared["seen"] = tokens["image"].states.astype(jnp.float16)
        return tokens


class _Generator(nn.Module):
    """Generates an absent modality's embeddings from the mean of the neighbours'.

    It filters that mean along the sequence, with a complex weight for each frequency and channel.
    """

    @nn.compact
    def __call__(self, x: Float[Array, "B S D"], mode: Mode) -> Float[Array, "B S D"]:
        """Returns the generated embeddings, given the neighbours' mean `x`.

        It multiplies the Fourier transform of `x` by a learned filter, adds the inverse transform
        of that to `x`, and applies a LayerNorm and a linear map.
        """
        _, length, width = x.shape
        normal = nn.initializers.normal(0.5**0.5)
        filter_real = self.param("filter_real", normal, (length, width))
        filter_imag = self.param("filter_imag", normal, (length, width))
        # The Fourier transforms are matrix products, which unlike an FFT can be split over devices.
        angles = 2 * np.pi / length * np.outer(range(length), range(length))
        cos = jnp.asarray(np.cos(angles), jnp.float32)
        sin = jnp.asarray(np.sin(angles), jnp.float32)
        spectrum_real = cos @ x
        spectrum_imag = -sin @ x
        product_real = filter_real * spectrum_real - filter_imag * spectrum_imag
        product_imag = filter_real * spectrum_imag + filter_imag * spectrum_real
        filtered = (cos @ product_real - sin @ product_imag) / length
        x += mode.dropout(filtered, "/".join(self.path), jnp.arange(length)[None])
        x = layer_norm(1e-5, jnp.float32, "norm")(x)
        return NewLinear(uniform=True, name="out")(width, width)(x)


class _LabelHead(nn.Module):
    """Classifies from the label token's final and initial states, against the label table."""

    @nn.compact
    def __call__(self, x: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        """Returns the logits: the products of an MLP's output with each class's label embedding."""
        width = x.shape[-1]
        pooled = jnp.tanh(NewLinear(name="pooler")(width, width)(x))
        joined = jnp.concatenate([pooled, context.shared["label_token"]], axis=-1)
        return Head(width, 2 * width, name="mlp")(joined, context) @ context.shared["label_table"].T


def _context_prompt(
    projections: list[Linear], tokens: Tokens, neighbours: Tokens, length: int
) -> Float[Array, "B L D"]:
    """Returns a modality's prompt: its tokens attend to the neighbours', and the result is pooled.

    Args:
        projections: The query, key and value projections of one attention head.
        tokens: The example's own embeddings, [B, S, D].
        neighbours: The retrieved embeddings, [B, K, S, D].
        length: The number of rows to pool to.
    """
    neighbours = jax.tree.map(lambda array: jax.lax.collapse(array, 1, 3), neighbours)
    query, key, value = projections
    attended = plain_attention(
        query(tokens.states)[:, :, None],
        key(neighbours.states)[:, :, None],
        value(neighbours.states)[:, :, None],
        neighbours.mask[:, None],
    )[:, :, 0]
    # Adaptive average pooling: of n real tokens, row i takes those from floor(i n / length) up to
    # but not including ceil((i + 1) n / length).
    edges = tokens.mask.sum(-1)[:, None, None] * jnp.arange(length + 1)[:, None]
    positions = jnp.arange(tokens.mask.shape[1])
    in_window = (positions >= edges[:, :-1] // length) & (positions * length < edges[:, 1:])
    has_neighbours = neighbours.mask.any(-1)[:, None, None]
    weights = in_window * has_neighbours / in_window.sum(-1, keepdims=True).clip(1)
    return weights @ attended
