"""Missing-aware prompts (Lee et al., CVPR 2023), and what all prompts under `prompt.*` share."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Natural, Range, Settings
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.tokens import Tokens, Tuning


def layer_range(section: str, first: int, last: int | None, depth: int, highest: int) -> range:
    last = max(depth // 2 - 1, 0) if last is None else last
    if not first <= last <= highest:
        raise UserError(
            f"{section}.first_layer={first} to {section}.last_layer={last} is not a range "
            f"of this backbone's usable layers, which run from 0 to {highest}."
        )
    return range(first, last + 1)


def layer_count(
    section: str, wanted: int | None, encoders: Mapping[str, EncoderSpec], share: int
) -> int:
    """Returns how many layers to adapt: by default one in `share` of the shallowest encoder's."""
    depth = min(spec.depth for spec in encoders.values())
    if wanted and wanted > depth:
        raise UserError(f"{section}.layers is {wanted}, but an encoder here has only {depth}.")
    return wanted or max(depth // share, 1)


class Prompts(Method):
    kind: Literal["input", "attention", "none"] = "input"
    length: Annotated[int, Range(1, 512), "Prompt length"] = 16
    # Layers count from 0, and both ends are included. By default they are the first half.
    first_layer: Annotated[Natural, "First prompted layer"] = 0
    last_layer: Annotated[Natural | None, "Last prompted layer"] = None

    tree: ClassVar[str] = "prompts"

    @property
    def title(self) -> str:
        return f"{self.kind.capitalize()}-level"

    def applies(self, settings: Settings) -> bool:
        return self.kind != "none"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        for spec in encoders.values():
            self.layers(spec)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        """Input-level prompts stay in the sequence, so this is a mean over the layers."""
        spec = problem.encoders[encoder]
        rows = sum(spec.depth - n for n in self.layers(spec)) * self.length
        return math.ceil(rows / spec.depth) * (self.kind == "input")

    def layers(self, spec: EncoderSpec) -> range:
        return layer_range("prompt", self.first_layer, self.last_layer, spec.depth, spec.depth - 1)

    def shape(self, spec: EncoderSpec) -> tuple[int, int, int]:
        """Returns layers, rows and width. An odd attention-level length gains a row, to halve."""
        rows = self.length + self.length % 2 * (self.kind == "attention")
        return len(self.layers(spec)), rows, spec.width

    def attach(self, prompts: Float[Array, "B layers L D"], spec: EncoderSpec) -> dict[int, Tuning]:
        """Hands each prompted layer its prompt: as tokens, or half as keys and half as values."""

        def tuning(prompt: Float[Array, "B L D"]) -> Tuning:
            if self.kind == "input":
                return Tuning(tokens=prompt)
            keys, values = jnp.split(prompt, 2, axis=1)
            return Tuning(keys=keys, values=values)

        return dict(zip(self.layers(spec), map(tuning, prompts.swapaxes(0, 1)), strict=True))


class PromptTable(Prompts):
    """Prompts that are rows of one table."""

    start: Literal["paper", "normal"] = "paper"  # Zeros with a row of ones, or normal(0, 0.02).

    def start_values(self, key: Array, shape: tuple[int, ...]) -> Float[Array, "K layers L D"]:
        if self.start == "normal":
            return normal(key, shape)
        count, _, rows, _ = shape
        halves = 2 if self.kind == "attention" else 1
        # The authors mark row 1 for a missing image (case 2) and row 2 for missing text (case 1).
        # A prompt too short to have that row wraps round.
        marked = jnp.array([0, 2, 1, *range(3, count)][:count]) % (rows // halves)
        ones = jnp.tile(jax.nn.one_hot(marked, rows // halves), halves)
        return jnp.broadcast_to(ones[:, None, :, None], shape)


class MissingAwarePrompts(PromptTable):
    """One learned prompt for each case and layer."""

    sharing: Annotated[Literal["case"], "Prompt sharing"] = "case"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        spec, cases = context.problem.encoders[encoder], context.problem.cases

        def start(key: Array, shape: tuple[int, ...]) -> Array:
            # An absence that training never reaches then leaves the trained prompt as it is.
            values = self.start_values(key, shape)
            return values.at[1:].set(0) if context.problem.adds_absences else values

        table = self.param(encoder, start, (cases, *self.shape(spec)))
        return self.attach(mix(context.case_code, table), spec)


def mix(weights: Float[Array, "B K"], table: Float[Array, "K layers L D"]) -> Array:
    """Selects prompts by a product, whose gradient, unlike a scatter's, sums in a fixed order."""
    return jnp.einsum("bk,knld->bnld", weights, table, precision="highest")


def unit(x: Float[Array, "... D"]) -> Float[Array, "... D"]:
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-12)
