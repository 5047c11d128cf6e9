"""What the methods under `query.*` share, which show a language model other modalities' frames."""

import dataclasses
from typing import Any, ClassVar, Literal

from data_pipelines.batching.collate import Layout
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import needs_standardizing
from mmprompt_jax.config.settings import Settings
from mmprompt_jax.models.context import Problem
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
