"""Decoupled Prototype Learning (Lu et al., CVPR 2026, arXiv 2505.08283), as its code behaves.

DPL is a head for two towers, so it combines with any prompts. Each class has two prototypes for
each input: one for complete examples, and one for when that input comes alone.

    Logits:     The cosine of an input's vector and a class's prototype for the example's case. A
                complete example takes the mean of its two inputs' cosines.
    Margin:     Training widens the angle to each true class by a margin, and then scales all the
                logits, as ArcFace does. Both numbers depend on the case.
    Contrast:   A further loss draws a class's prototypes together, and away from the others'.

docs/methods.md lists our departures from the authors' code.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Bool, Float

from data_pipelines.errors import UserError
from mmprompt_jax.config import Range, Settings, sections
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method, Path, is_vilt
from mmprompt_jax.models.tokens import Tokens

Scale = Annotated[float, Range(0)]
Margin = Annotated[float, Range(0, 1.5)]  # In radians.
Temperature = Annotated[float, Range(0.001)]

# The key, in the method's parameters and in `context.shared`, of a flag for each input. It says
# whether any training example has only that input.
SEEN_ALONE = "seen_alone"


class Dpl(Method):
    """Replaces the head with a `PrototypeHead`. The defaults are the authors' for MM-IMDb.

    There is a scale and a margin for each case. The first input is the text and the second the
    image, unless `data.inputs` names others.
    """

    enabled: bool = False
    scale_complete: Scale = 32.0
    scale_missing_first: Scale = 32.0
    scale_missing_second: Scale = 32.0
    margin_complete: Margin = 0.1
    margin_missing_first: Margin = 0.15
    margin_missing_second: Margin = 0.15
    contrast_weight: Annotated[float, Range(0)] = 0.9
    temperature: Temperature = 1.0  # Of the contrast.
    base_temperature: Temperature = 1.0  # The contrast is multiplied by temperature over this.
    # Whether scoring scales the cosines too. The authors' does not, so its probabilities are flat.
    scale_scores: bool = False
    train_final_layers: bool = True  # See `unfreezes`.

    title = "DPL"
    sees_encoders = False

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` unless there are two towers, and no other head is asked for."""
        has_towers = not (is_vilt(encoders, settings) or settings.data.template)
        if not has_towers or len(settings.data.modalities) != 2:
            raise UserError(
                "DPL needs exactly two inputs with a tower each: a CLIP as backbone.name, or "
                "backbone.text and backbone.image."
            )
        if other_heads := sections.methods(settings, among=["head"]):
            _, other_head = other_heads[0]
            raise UserError(
                f"DPL and {other_head.title} are two different heads. Turn off dpl.enabled, or "
                "the head.* setting of the other."
            )

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        """Returns the prototypes' head, and refuses a task or a calibration that needs another."""
        if problem.task.kind not in ("single_label", "multi_label"):
            raise UserError("DPL has prototypes for each class, so it cannot do a regression.")
        uses_priors = problem.task.kind == "multi_label" and settings.calibration.priors
        if uses_priors and not self.scale_scores:
            raise UserError(
                "calibration.priors needs log-odds, and DPL's scores are cosines. Set "
                "dpl.scale_scores=true, or calibration.priors=false."
            )
        if settings.loss.balance and not self.scale_scores:
            raise UserError(
                "The class weights of loss.balance are undone in log-odds, and DPL's scores are "
                "cosines. Set dpl.scale_scores=true, or loss.balance=0."
            )
        return PrototypeHead(
            scales=(self.scale_complete, self.scale_missing_first, self.scale_missing_second),
            margins=(self.margin_complete, self.margin_missing_first, self.margin_missing_second),
            contrast_weight=self.contrast_weight * self.temperature / self.base_temperature,
            temperature=self.temperature,
            scale_scores=self.scale_scores,
        )

    def unfreezes(self, path: Path) -> str | None:
        """Returns "backbone" for the final LayerNorms and the image projection, so they train.

        The authors' code trains these even without prompts, though their paper calls CLIP frozen.
        """
        is_final_norm = path[1:3] == ("encoder", "final_norm")
        is_image_projection = path[:2] == ("image", "projection")
        trains = self.train_final_layers and (is_final_norm or is_image_projection)
        return "backbone" if trains else None

    def group(self, path: Path) -> str:
        return "fixed"  # Its tree has only the flags. The prototypes are in the head's.

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Returns the flags for the inputs that training shows alone.

        They are parameters so that a checkpoint and an export keep them, whatever is hidden later.
        """
        first, second = setup.manifest.modalities
        trained_cases = setup.manifest.trained_cases
        flags = [f"missing_{second}" in trained_cases, f"missing_{first}" in trained_cases]
        return {SEEN_ALONE: np.array(flags, np.float32)}

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Leaves the flags for the head, and returns the towers' outputs as they are."""
        context.shared[SEEN_ALONE] = self.param(SEEN_ALONE, nn.initializers.ones, (2,)) > 0
        return tokens


class PrototypeHead(nn.Module):
    """Scores each class by the cosines of the inputs' vectors and its prototypes for the case."""

    # Both are by case: complete, without the first input, and without the second.
    scales: tuple[float, float, float]
    margins: tuple[float, float, float]
    contrast_weight: float
    temperature: float
    scale_scores: bool

    @nn.compact
    def __call__(self, features: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        """Returns the cosines, which in training have their margin and scale."""
        vectors = context.split_features(features)
        classes = len(context.problem.task.classes)
        is_complete = context.present.all(axis=1, keepdims=True)

        cosines = jnp.zeros((len(features), classes))
        tables = []
        is_in_use = []
        for number, name in enumerate(context.problem.modalities):
            width = vectors[name].shape[-1]
            complete = self._prototypes(f"{name}_complete", classes, width)
            alone = self._prototypes(f"{name}_alone", classes, width)
            is_seen_alone = context.shared[SEEN_ALONE][number]
            tables += [complete, alone]
            is_in_use += [True, is_seen_alone]

            # Prototypes that no example has trained are random, so the others take their place.
            alone = jnp.where(is_seen_alone, alone, complete)
            vector = normalize(vectors[name])
            cosine = jnp.where(is_complete, vector @ complete.T / 2, vector @ alone.T)
            cosines += jnp.where(context.has(name)[:, None], cosine, 0)

        scale = jnp.array(self.scales)[context.case, None]
        labels = context.micro_batch.get("label")
        if labels is None:
            return scale * cosines if self.scale_scores else cosines
        contrast = contrast_loss(tables, jnp.array(is_in_use), self.temperature)
        context.add_loss(self.contrast_weight * contrast)
        is_true_class = labels if labels.ndim == 2 else labels[:, None] == jnp.arange(classes)
        margin = jnp.array(self.margins)[context.case, None]
        return scale * jnp.where(is_true_class, with_margin(cosines, margin), cosines)

    def _prototypes(self, name: str, classes: int, width: int) -> Float[Array, "C width"]:
        """Returns one table of prototypes, each scaled to a length of 1."""
        initializer = nn.initializers.normal((2 / (width + classes)) ** 0.5)
        return normalize(self.param(name, initializer, (classes, width)))


def normalize(vectors: Float[Array, "N D"]) -> Float[Array, "N D"]:
    """Returns each row over its length, with a finite gradient even for a row of zeros."""
    squared_lengths = jnp.square(vectors).sum(axis=-1, keepdims=True)
    return vectors * jax.lax.rsqrt(jnp.maximum(squared_lengths, 1e-24))


def with_margin(cosines: Float[Array, "B C"], margin: Float[Array, "B 1"]) -> Float[Array, "B C"]:
    """Returns cos(θ + margin) for each cos θ.

    Beyond an angle of π that would rise again, so there a fixed amount is subtracted instead.
    """
    sines = jnp.sqrt(jnp.maximum(1 - cosines**2, 1e-12))  # At 0 the root has no finite gradient.
    widened = cosines * jnp.cos(margin) - sines * jnp.sin(margin)
    return jnp.where(cosines > -jnp.cos(margin), widened, cosines - margin * jnp.sin(margin))


def contrast_loss(
    tables: list[Float[Array, "C _"]], is_in_use: Bool[Array, "tables"], temperature: float
) -> Float[Array, ""]:
    """Returns the supervised contrastive loss of the prototypes in the tables that are in use.

    A prototype's positives are its class's other prototypes, those of the other input included.
    If the towers differ in width, the narrower prototypes are padded with zeros.
    """
    classes = len(tables[0])
    width = max(table.shape[1] for table in tables)
    padded_tables = [jnp.pad(table, [(0, 0), (0, width - table.shape[1])]) for table in tables]
    prototypes = jnp.concatenate(padded_tables)
    class_numbers = jnp.tile(jnp.arange(classes), len(tables))
    is_counted = jnp.repeat(is_in_use, classes)

    similarities = prototypes @ prototypes.T / temperature
    is_other = is_counted & ~jnp.eye(len(prototypes), dtype=bool)
    is_positive = is_other & (class_numbers[:, None] == class_numbers)
    log_sums = jax.nn.logsumexp(similarities, axis=1, where=is_other)
    losses = log_sums - similarities.mean(axis=1, where=is_positive)
    return losses.mean(where=is_counted)
