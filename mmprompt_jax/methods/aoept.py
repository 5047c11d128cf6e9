"""AOEPT (Lang et al., ICML 2026) on ViLT. docs/methods.md lists our departures.

Prompts for text, image and both are read from banks of what each layer sees in training, and are
gated by the example. A contrastive loss ties each to the modality that it stands for.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float, PyTree
from scipy import sparse

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Amount, Count, Range, Settings
from mmprompt_jax.methods.prompts import layer_count, unit
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec, layer_norm
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.tokens import NewLinear, Tokens, Tuning

HEADS = 4
RESTARTS, ITERATIONS = 10, 300  # Of k-means.


class Aoept(Method):
    enabled: bool = False
    length: Annotated[int, Range(1, 256)] = 16  # Of the shared prompt, and of the other.
    layers: Count | None = None  # The first so many; by default half of them.
    reduction: Count = 16  # The width over that of a gate's hidden layer.
    centres: Count = 256  # In the bank of each layer and modality.
    consistency: Amount = 0.05  # The weight of the contrastive loss.

    title = "AOEPT"

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        if "joint" not in encoders or encoders["joint"].width % HEADS:
            raise UserError(
                f"AOEPT needs a ViLT as backbone.name, with a width that {HEADS} divides."
            )
        layer_count("aoept", self.layers, encoders, share=2)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return 2 * self.length

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return head.clone(uniform=True)

    def remember(self, setup: Any) -> dict[str, Any]:
        """Returns each modality's banks: [layers, centres, width]."""
        problem, rng = setup.module.problem, np.random.default_rng(setup.settings.seed)
        layers = layer_count("aoept", self.layers, problem.encoders, share=2)
        present, means = setup.observe(LayerMeans(layers))
        return {
            name: np.stack([k_means(x[present[:, m], m], self.centres, rng) for x in means])
            for m, name in enumerate(problem.modalities)
        }

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        layers = layer_count("aoept", self.layers, context.problem.encoders, share=2)
        width, has_text, has_image = tokens.states.shape[-1], *context.present.T[..., None, None]
        blank = jnp.zeros((layers, 1, width))
        banks = [blank if self.is_initializing() else self.memory[x] for x in ("text", "image")]
        text, image, shared = (
            _Kind(self.length, self.reduction, name=name)(bank)
            for name, bank in zip(
                ("text", "image", "shared"), [*banks, jnp.concatenate(banks, axis=1)], strict=True
            )
        )
        scale = jnp.exp(self.param("log_scale", nn.initializers.constant(np.log(100)), ()))
        parts = _parts(tokens, context.tokens["text"], context)
        length, anchors, targets = parts.shape[-1], [], []

        def before(layer: int, x: Tokens) -> Tokens:
            t, v = _means(x, parts).swapaxes(0, 1)
            of_text, of_image = text(layer, v, has_image), image(layer, t, has_text)
            anchors.append(jnp.stack([of_text.mean(1), of_image.mean(1)], axis=1))
            # The prompt of the absent modality, or else the mean of both.
            own = (of_text * has_image + of_image * has_text) / (1.0 * has_image + has_text)
            rows = jnp.concatenate([shared(layer, (t + v) / 2, True), own], axis=1)
            new = Tokens.of(rows.astype(x.states.dtype))
            return Tokens.join([_cut(x, None, -length), new, _cut(x, -length, None)])

        def after(layer: int, x: Tokens) -> Tokens:
            targets.append(jax.lax.stop_gradient(_means(x, parts)))
            if layer < layers - 1:
                others = _cut(x, None, -length - 2 * self.length)
                return Tokens.join([others, _cut(x, -length, None)])
            pairs = scale * unit(jnp.stack(anchors, axis=2)), unit(jnp.stack(targets, axis=2))
            context.compare(self, (*pairs, context.present.astype(jnp.float32)))
            return x

        return {
            n: Tuning(before=functools.partial(before, n), after=functools.partial(after, n))
            for n in range(layers)
        }

    def batch_loss(self, rows: PyTree, real: Bool[Array, "N"]) -> Float[Array, ""]:
        """Each prompt is to pick its own example's modality among all in the batch."""
        anchors, targets, present = rows
        takes_part = ((present > 0) & real[:, None]).T[:, None]  # [modalities, 1, N]
        scores = jnp.einsum("imld,jmld->mlij", anchors, targets, precision="highest")
        chances = jax.nn.log_softmax(jnp.where(takes_part[:, :, None], scores, -1e30))
        own = jnp.where(takes_part, jnp.diagonal(chances, axis1=2, axis2=3), 0)
        counts = takes_part.sum(-1)
        terms = -(own.sum(-1) / jnp.maximum(counts, 1)).mean(-1)  # 0 for fewer than two rows.
        return self.consistency * terms.sum() / jnp.maximum((counts > 1).sum(), 1)


class LayerMeans(Method):
    """Notes each modality's mean at the input of the first layers, without the stand-ins."""

    layers: int

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        text, image = tokens["text"], tokens["image"]
        kept = context.has("text")[:, None] | (text.places == 0)  # An image keeps the [CLS].
        context.shared["text"] = text.replace(mask=text.mask & kept)
        image = image.replace(mask=image.mask & context.has("image")[:, None])
        return {"text": context.shared["text"], "image": image}

    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        parts = _parts(tokens, context.shared["text"], context)
        means: list[Float[Array, "B 2 D"]] = []
        context.shared["seen"] = context.present, means

        def note(x: Tokens) -> Tokens:
            means.append(_means(x, parts))
            return x

        return dict.fromkeys(range(self.layers), Tuning(before=note))


class _Kind(nn.Module):
    """The prompts of the text, of the image or of both."""

    length: int
    reduction: int

    @nn.compact
    def __call__(self, bank: Float[Array, "layers centres D"]) -> Any:
        """Returns the function from a layer and what gates its prompt to that prompt."""
        layers, centres, width = bank.shape
        query = self.param("query", normal, (layers, self.length, width))
        q, c = (x.reshape(*x.shape[:2], HEADS, -1) for x in (query, bank))
        found = plain_attention(q, c, c, jnp.ones((layers, 1, centres), bool))
        prompts = layer_norm(1e-5, jnp.float32, "norm")(query + found.reshape(query.shape))
        hidden = max(width // self.reduction, 1)
        gate_in = NewLinear(uniform=True, name="gate_in")(width, hidden)
        gate_out = NewLinear(uniform=True, name="gate_out")(hidden, width)

        def gated(layer: int, x: Float[Array, "B D"], is_gated: Any) -> Float[Array, "B L D"]:
            gate = jax.nn.sigmoid(gate_out(jax.nn.relu(gate_in(x))))[:, None]
            return prompts[layer] * jnp.where(is_gated, gate, 1)

        return gated


def _parts(tokens: Tokens, text: Tokens, context: Context) -> Bool[Array, "B 2 S"]:
    """Marks the text's and the image's tokens in the encoder's input."""
    tokens = context.entered(tokens)
    is_text = tokens.places < text.mask.sum(-1, keepdims=True)
    return jnp.stack([is_text, ~is_text], axis=1) & tokens.mask[:, None]


def _means(tokens: Tokens, parts: Bool[Array, "B 2 S"]) -> Float[Array, "B 2 D"]:
    states = tokens.states[:, -parts.shape[-1] :]
    return jnp.stack([Tokens(states, mask).mean() for mask in parts.swapaxes(0, 1)], axis=1)


def _cut(tokens: Tokens, start: int | None, stop: int | None) -> Tokens:
    return jax.tree.map(lambda x: x[:, start:stop], tokens)


def k_means(
    points: Float[np.ndarray, "N D"], count: int, rng: np.random.Generator
) -> Float[np.ndarray, "K D"]:
    """Returns the best centres of several starts by k-means++; one zero row if there are none."""
    if len(points) <= count:
        return points if len(points) else np.zeros((1, points.shape[1]), np.float32)
    middle = points.mean(0)
    points = points - middle  # Or the squares below would cancel badly.
    squares, rows = np.square(points).sum(1), np.arange(len(points))

    def distances(centres: Float[np.ndarray, "K D"]) -> Float[np.ndarray, "N K"]:
        return (squares[:, None] - points @ (2 * centres.T) + np.square(centres).sum(1)).clip(0)

    def attempt() -> tuple[float, np.ndarray]:
        picks = [rng.choice(rows)]
        gaps = distances(points[picks])[:, 0]
        while len(picks) < count:  # Each is the best of a few draws, as in scikit-learn.
            chances = gaps.astype(float) + 1e-30
            drawn = rng.choice(rows, 2 + int(np.log(count)), p=chances / chances.sum())
            options = np.minimum(gaps[:, None], distances(points[drawn]))
            best = options.sum(0).argmin()
            picks, gaps = [*picks, drawn[best]], options[:, best]
        centres, nearest = points[picks], np.full(len(points), -1)
        for _ in range(ITERATIONS):
            table = distances(centres)
            former, nearest = nearest, table.argmin(1)
            if (former == nearest).all():
                break
            members = sparse.csr_array((np.ones_like(squares), (nearest, rows)), table.shape[::-1])
            sizes = members.sum(1)[:, None]
            centres = np.where(sizes > 0, members @ points / sizes.clip(1), centres)
        return table.min(1).sum(), centres

    return min((attempt() for _ in range(RESTARTS)), key=lambda x: x[0])[1] + middle
