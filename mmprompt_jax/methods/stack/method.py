"""Defines the stack as a `Method`: it reads the frozen encoders, and is fitted before any step."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines import missing
from data_pipelines.inputs import Input
from data_pipelines.modalities.text import Text
from data_pipelines.store import duplicates
from mmprompt_jax.config.settings import Settings
from mmprompt_jax.methods.experts import Experts, kind_of_experts
from mmprompt_jax.methods.stack import earlier_run, fitting, folds, model
from mmprompt_jax.methods.stack.learner import NO_TERM, Arrays, Reading
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.tokens import Tokens


class Stack(Method):
    """Replaces the head with several learners on the frozen encoders, and their mixture."""

    stack: bool = False

    title = "Stacked head"
    tree: ClassVar[str] = "stack"
    held_rows: ClassVar[str] = ""

    def applies(self, settings: Settings) -> bool:
        return kind_of_experts(settings) == "stack"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` if the backbone has no separate output for each modality."""
        Experts().check(encoders, settings)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return StackHead(tuple(settings.data.modalities))

    def remember(self, setup: Any) -> dict[str, Any]:
        """Returns the arrays of the stack that `fit_on` fits."""
        arrays = setup.fitted_stack.arrays
        # As for any head, class weights multiply the odds, and probabilities have them taken out.
        weighted_prior = arrays["prior"] + np.log(setup.manifest.class_weights or 1)
        return arrays | {"prior": weighted_prior.astype(np.float32)}


class StackHead(nn.Module):
    """Applies the fitted stack to the inputs that each row has."""

    inputs: tuple[Input, ...]

    @nn.compact
    def __call__(self, features: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        """Returns the logits. The learners read their inputs from `context`, not `features`."""
        class_count = len(context.problem.task.classes)
        # They stay 0 unless a loop of the user's trains them. A checkpoint cannot be empty.
        offsets = self.param("offsets", nn.initializers.zeros, (class_count,))
        (method,) = (method for method in context.methods if isinstance(method, Stack))
        if method.memory is None:  # The parameters are being initialised.
            return jnp.zeros((len(features), class_count))
        readings = [_reading(context, entry) for entry in self.inputs]
        # A constant of a traced program may be a NumPy array, which no traced value can index.
        arguments = jax.tree.map(jnp.asarray, (method.memory, readings, context.present))
        with jax.default_matmul_precision("highest"):
            return offsets + model.logits(*arguments)


def fit_on(setup: Any) -> fitting.FittedStack:
    """Fits a stack on a run's training rows. What the missing rule hides counts as absent."""
    earlier = earlier_learners(setup) if setup.warm_start else None
    return fitting.fit(examples_of(setup), setup.settings.seed, earlier)


def earlier_learners(setup: Any) -> dict[model.LearnerName, Arrays]:
    """Returns the learners that a run takes over from the one in its `train.init_from`.

    There are none if that run has seen more than a few of the new rows, since its scores for those
    would not show how good it is.
    """
    earlier = setup.warm_start
    is_seen = duplicates.seen(earlier.training_rows().keys, setup.dataset.content_keys("train"))
    if is_seen.mean() > earlier_run.MAX_SEEN_SHARE:
        return {}
    stack = earlier.memory(setup.engine.model, Stack.tree)
    kinds = [entry.kind for entry in setup.settings.data.modalities]
    return earlier_run.learners_of(stack, earlier.manifest.task, setup.dataset.task, kinds)


def examples_of(setup: Any) -> fitting.Examples:
    """Runs the frozen encoders over the training rows, and returns all that fitting needs."""
    index = setup.dataset.splits["train"].index
    cases = setup.cases("train", setup.settings.seed)
    return fitting.Examples(
        task=setup.dataset.task,
        kinds=[entry.kind for entry in setup.settings.data.modalities],
        readings=readings_of(setup, "train"),
        present=missing.present(cases, setup.dataset.modalities),
        labels=index.labels,
        groups=folds.groups_of(setup.dataset),
        weights=index.weights,
        times=index.times,
    )


def readings_of(setup: Any, split: str) -> list[Reading]:
    """Returns what the learners read of each input, for all the rows of a split."""
    texts = [entry for entry in setup.preprocessor.modalities if isinstance(entry, Text)]
    longest_text = max((text.limit for text in texts), default=0)
    recorder = _Recorder(tuple(setup.settings.data.modalities), longest_text)
    return setup.observe(recorder, split=split)


class _Recorder(Method):
    """Records each input's `Reading`, with every text padded to one length."""

    inputs: tuple[Input, ...] = ()
    text_length: int = 0

    sees_encoders: ClassVar[bool] = False  # type: ignore[misc]

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Leaves the readings in `shared["seen"]`, which `setup.observe` collects."""
        context.shared["seen"] = []
        for entry in self.inputs:
            vectors, terms = _reading(context, entry)
            if entry.kind == "text":
                assert terms is not None
                padding = (0, 0), (0, self.text_length)
                terms = jnp.pad(terms, padding, constant_values=NO_TERM)[:, : self.text_length]
            context.shared["seen"].append(Reading(vectors, terms))
        return tokens


def _reading(context: Context, entry: Input) -> Reading:
    """Returns an input's pooled output and any token ids, or a table's own cells.

    A table's tower is not pretrained, so its output is of no use here.
    """
    rows = len(context.case)
    arrays = context.inputs.get(entry.name)  # A micro-batch in which no row has it may lack it.
    if entry.kind == "table":
        if arrays is None:
            shape = rows, len(entry.columns)
            return Reading(jnp.zeros(shape), jnp.full(shape, NO_TERM))
        return Reading(arrays["numbers"], jnp.where(arrays["codes"] > 0, arrays["codes"], NO_TERM))

    vectors = context.tokens[entry.name].mean().astype(jnp.float32)
    if entry.kind != "text":
        return Reading(vectors)
    if arrays is None:
        return Reading(vectors, jnp.full((rows, 2), NO_TERM))
    is_token = jnp.arange(arrays["tokens"].shape[1]) < arrays["length"][:, None]
    return Reading(vectors, jnp.where(is_token, arrays["tokens"], NO_TERM))
