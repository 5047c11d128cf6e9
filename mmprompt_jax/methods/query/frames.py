"""What the methods under `query.*` share, which show a language model other modalities' frames."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import jax.numpy as jnp

from data_pipelines.batching.collate import Layout
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import needs_standardizing
from mmprompt_jax.config.settings import Range, Settings
from mmprompt_jax.methods.query.blocks import Rows
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.tokens import NewLinear, Tokens


def has_language_model(settings: Settings, is_asked_for: bool) -> bool:
    if is_asked_for and not settings.data.template:
        raise UserError("query.* needs a data.template. Start from --config=qap/table.")
    return bool(settings.data.template)


class FrameReader(Method):
    """Its `added_tokens` are the rows that go before the text."""

    kind: str = ""
    frame_positions: bool = False  # Lets the model see the order of the frames.
    standardize: Literal["auto", "always", "never"] = "auto"  # auto: where the scale needs it.

    tree: ClassVar[str] = "fusion"

    def group(self, path: Path) -> str:
        """Matrices want a lower rate than prompts and gates."""
        return "prompts" if path[0] in ("prompts", "gates") else "adapters"

    def layout(self, layout: Any, problem: Problem) -> Layout:
        rows, longest = self.added_tokens("text", problem), problem.encoders["text"].longest
        if longest and rows + layout.max_text_length > longest:
            raise UserError(
                f"The backbone has {longest} positions, too few for the {rows} rows of the "
                f"features and {layout.max_text_length} of text. Lower data.max_text_length or "
                "data.frames."
            )
        wanted = {"auto": needs_standardizing, "always": bool}.get(self.standardize)
        names = tuple(x.name for x in problem.features if wanted and wanted(x))
        return dataclasses.replace(layout, standardized=names)

    def in_order(self, name: str, frames: Tokens) -> Tokens:
        positions = self.param(f"{name}_positions", normal, frames.states.shape[1:])
        return frames.replace(states=frames.states + positions)

    def projected(self, name: str, frames: Tokens, width: int) -> Tokens:
        linear = NewLinear(name=f"{name}_input")(frames.states.shape[-1], width)
        return frames.replace(states=linear(frames.states))


class LatentReader(FrameReader):
    """Has a small transformer for each modality, whose learned rows sum up its frames."""

    latents: Annotated[int, Range(1, 256)] = 32  # Learned rows for each modality.
    depth: Annotated[int, Range(1, 48)] = 6  # The layers of that transformer.

    def applies(self, settings: Settings) -> bool:
        return has_language_model(settings, is_asked_for=True)

    def inputs(self, context: Context) -> Iterator[tuple[str, Rows, Tokens]]:
        """Yields each modality's name, learned rows and frames, at the language model's width."""
        problem, dtype = context.problem, context.mode.dtype
        names, width = [x.name for x in problem.features], problem.encoders["text"].width
        if not names:
            return
        table = self.param("prompts", normal, (len(names), self.latents, width))
        for name, rows in zip(names, table, strict=True):
            frames = context.tokens[name]
            frames = self.in_order(name, frames) if self.frame_positions else frames
            frames = self.projected(name, frames.replace(states=frames.states.astype(dtype)), width)
            rows = jnp.broadcast_to(rows.astype(dtype), (len(context.case), *rows.shape))
            yield name, rows, frames


def shown(rows: Rows, frames: Tokens) -> Tokens:
    """Returns the rows as tokens, which are padding where there is no frame to sum up."""
    return Tokens(rows, jnp.broadcast_to(frames.mask.any(-1, keepdims=True), rows.shape[:2]))
