"""Kernel experts: for each input, a model that is solved exactly before training (our design).

`kernel_fit.py` fits each expert, which predicts in two ways: by a kernel ridge regression and by a
vote of neighbours. The head combines the experts of the n inputs that an example has:

    logits = prior + sum over those inputs of (w_1 regression + w_2 vote + offset) / n^power

Training learns only these few numbers. It learns them from each training row's prediction
with that row left out, and with it the rest of its item and its group. So the probabilities suit
rows that were never seen.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from flax import linen as nn
from jaxtyping import Array, Float, Int, Shaped

from data_pipelines.dataset import Dataset, Task
from data_pipelines.modalities.table import TableModality
from data_pipelines.store import duplicates, equal_rows
from mmprompt_jax.config.settings import Range, Settings
from mmprompt_jax.methods import kernel_fit
from mmprompt_jax.methods.experts import Experts, kind_of_experts
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.tokens import Tokens
from mmprompt_jax.tasks import objectives

# Multiplies the weights, which have further to go than a linear head's at the same learning rate.
WEIGHT_SCALE = 5
# Two vectors with at least this kernel value are one row, as another device may round it.
SAME_ROW_KERNEL = 0.999
OFFSET_ITERATIONS = 20


class KernelExperts(Method):
    """Fits an expert on each frozen encoder's outputs, and combines them in a `KernelHead`."""

    kernel: bool = False
    penalty: Annotated[float, Range(1e-3)] = 1.0  # The ridge penalty.
    anchors: Annotated[int, Range(3, 16384)] = 4096  # The most rows that are kept of each input.

    title = "Kernel experts"
    tree: ClassVar[str] = "kernel"
    held_rows: ClassVar[str] = "each input's vector and the label of up to head.anchors rows"
    without_rows: ClassVar[str] = "--config.head.kernel=false --config.head.stack=true"

    def applies(self, settings: Settings) -> bool:
        return kind_of_experts(settings) == "kernel"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` if the backbone has no separate output for each modality."""
        Experts().check(encoders, settings)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return KernelHead()

    def remember(self, setup: Any) -> dict[str, Any]:
        """Fits an expert for each input, on the training rows that have that input.

        An input that the missing rule hides counts as absent. An expert keeps up to `anchors` of
        its rows, called anchors, and predicts by comparing a new row with them.

        Returns:
            The arrays that the head reads: the prior's logits ("label"), and under `_expert_key` an
            expert for each input that at least three rows have. Before version 3 of the data rules,
            also the identities of the items ("item").
        """
        task = setup.dataset.task
        index = setup.dataset.splits["train"].index
        is_by_item = setup.dataset.rules.version < 3
        if is_by_item:
            # Runs under the older rules were fitted on one row of each item, such as one plot of a
            # film, and must give the same again. A fold is the rows that are left out together.
            _, first_of_each_item = np.unique(index.items, return_index=True)
            positions = np.sort(first_of_each_item)
            folds = np.arange(len(positions))
        else:
            positions = np.arange(len(index))
            folds = _folds(setup.dataset)
        observed = vectors_of(setup, positions)
        targets = _targets(task, index.labels[positions])
        prior_logits = _to_logits(kernel_fit.smoothed_mean(targets, task.kind), task.kind)
        weighted_prior = prior_logits + np.log(setup.manifest.class_weights or 1)
        memory: dict[str, Any] = {"label": weighted_prior.astype(np.float32)}
        if is_by_item:
            memory["item"] = observed["item"]
        for name, has_input in zip(setup.dataset.modalities, observed["present"].T, strict=True):
            vectors = observed["vectors"][name][has_input]
            labels = targets[has_input]
            if setup.warm_start:
                vectors, labels = _with_earlier_anchors(setup, name, vectors, labels)
            if len(vectors) < 3:
                continue
            # Each anchor of an earlier run is a fold by itself.
            earlier_folds = -1 - np.arange(len(vectors) - has_input.sum())
            all_folds = np.concatenate([folds[has_input], earlier_folds])
            expert = kernel_fit.fit(
                vectors, labels, task.kind, self.penalty, self.anchors, all_folds
            )
            # Training looks these up by row, so the rows without the input get zeros. The last axis
            # has an expert's two predictions: its regression's and its neighbours' vote.
            held_out = np.zeros((*targets.shape, 2), np.float32)
            held_out[has_input] = expert["held_out"][: has_input.sum()]
            offset = _calibrating_offset(expert, prior_logits, task)
            memory[_expert_key(name)] = expert | {"held_out": held_out, "offset": offset}
        return memory


class KernelHead(nn.Module):
    """Adds the weighted predictions of the present inputs' experts to the prior's logits."""

    @nn.compact
    def __call__(self, features: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        """Returns the logits. Each expert reads its input from `context`, not from `features`."""
        task = context.problem.task
        modalities = context.problem.modalities
        zeros = nn.initializers.zeros
        weights = WEIGHT_SCALE * self.param("weights", zeros, (len(modalities), 2))
        weights += _initial_weights(task)
        offsets = self.param("offsets", zeros, (len(modalities), len(task.classes)))
        power = 0.5 + self.param("power", zeros, ())  # At 0 the experts add up; at 1 they average.
        # The regression is linear in a label's probability, so as log-odds its high values are too
        # high. A negative `bend` lowers the slope of the positive logits, and leaves the others.
        bend = WEIGHT_SCALE * self.param("bend", zeros, ()) if task.kind == "multi_label" else 0.0

        evidence = jnp.zeros((len(features), len(task.classes)))
        (method,) = (method for method in context.methods if isinstance(method, KernelExperts))
        memory = method.memory
        if memory is None:  # The parameters are being initialised.
            return evidence
        for index, name in enumerate(modalities):
            expert = memory.get(_expert_key(name))
            if expert is None or name not in context.inputs:
                continue
            predictions = _expert_predictions(memory, name, context)
            logits = (predictions * weights[index]).sum(-1) + expert["offset"] + offsets[index]
            evidence += jnp.where(context.has(name)[:, None], logits, 0)
        prior_logits = memory["label"]
        present_count = context.present.sum(1, keepdims=True).clip(1)
        logits = prior_logits + evidence / present_count**power
        return logits + jnp.tanh(bend) * (nn.softplus(logits) - nn.softplus(prior_logits))


def _folds(dataset: Dataset) -> Int[np.ndarray, "N"]:
    """Returns each training row's fold: a number shared by the rows that are left out together.

    Those are the rows of one item or one group, and copies of a row.
    """
    index = dataset.splits["train"].index
    row_keys = dataset.content_keys("train").get(equal_rows.WHOLE_ROW)
    ties = [index.item_keys, index.groups, row_keys]
    return duplicates.linked_by([keys for keys in ties if keys is not None])


def _expert_key(name: str) -> str:
    """Returns the key of an input's expert in the method's memory.

    It is the input's name, with a suffix if the memory uses that name for something else.
    """
    return f"{name}:expert" if name in ("item", "label") else name


def _expert_predictions(
    memory: Mapping[str, Any], name: str, context: Context
) -> Float[Array, "B C 2"]:
    """Returns one expert's regression and vote for each example and class.

    In training, these are the stored predictions that were made without the row's own fold.
    """
    expert = memory[_expert_key(name)]
    is_training = "weight" in context.micro_batch
    if is_training:
        rows = context.micro_batch["row position"]
        if "item" in memory:  # It has only one row of each item.
            rows = (context.micro_batch["item"][:, None] == memory["item"]).argmax(1)
        return jnp.asarray(expert["held_out"])[rows]
    with jax.default_matmul_precision("highest"):
        vectors = _input_vectors(context, name, len(expert["mean"]))
        return kernel_fit.predict(expert, vectors, context.problem.task.kind)


def vectors_of(setup: Any, positions: Any = None, split: str = "train") -> dict[str, Any]:
    """Runs the frozen encoders over some rows of a split, by default all of them.

    Returns:
        Under "vectors", each input's [N, D] by its name; under "item", the rows' identities; and
        under "present", which inputs each row has, [N, inputs].
    """
    fitted = dict(setup.dataset.rules.fitted)
    category_counts = tuple(
        (modality.name, TableModality.category_count(fitted[modality.name]))
        for modality in setup.settings.data.modalities
        if modality.kind == "table"
    )
    return setup.observe(_VectorRecorder(category_counts), positions, split)


class _VectorRecorder(Method):
    """Records the vector that each input's expert reads."""

    category_counts: tuple[tuple[str, int], ...] = ()  # By the name of each table input.

    sees_encoders: ClassVar[bool] = False  # type: ignore[misc]

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Leaves the vectors in `shared["seen"]`, which `setup.observe` collects."""
        table_widths = {
            name: context.inputs[name]["codes"].shape[1] + categories
            for name, categories in self.category_counts
        }
        vectors = {
            name: _input_vectors(context, name, table_widths.get(name, 0)) for name in tokens
        }
        context.shared["seen"] = {
            "vectors": vectors,
            "item": context.micro_batch["item"],
            "present": context.present,
        }
        return tokens


def _input_vectors(context: Context, name: str, table_width: int) -> Float[Array, "B D"]:
    """Returns what an input's expert reads: its tower's mean output, or a table's cells.

    A table's tower is not pretrained, so its vector is a number for each column and then a flag
    for each category, `table_width` values in all.
    """
    arrays = context.inputs.get(name, {})
    if "codes" not in arrays:
        return context.tokens[name].mean().astype(jnp.float32)
    categories = table_width - arrays["codes"].shape[1]
    flags = jax.nn.one_hot(arrays["codes"] - 1, categories).sum(1)  # Code 0 is no category.
    return jnp.concatenate([arrays["numbers"], flags], -1)


def _targets(task: Task, labels: Shaped[np.ndarray, "N ..."]) -> Float[np.ndarray, "N C"]:
    """Returns the labels as one-hot or multi-hot rows, or a regression's as standardised values."""
    if task.kind == "regression":
        targets = (labels[:, None] - task.centre) / task.spread
    elif labels.ndim == 1:
        targets = labels[:, None] == np.arange(len(task.classes))
    else:
        targets = labels
    return targets.astype(np.float32)


def _with_earlier_anchors(
    setup: Any, name: str, vectors: Float[np.ndarray, "N D"], labels: Float[np.ndarray, "N C"]
) -> tuple[Float[np.ndarray, "M D"], Float[np.ndarray, "M C"]]:
    """Appends the anchors of the run in `train.init_from` to an input's vectors and labels.

    It leaves out an anchor that is among the new rows too, or whose one class no longer exists.
    """
    earlier_run = setup.warm_start
    manifest = setup.manifest
    expert = earlier_run.memory(setup.engine.model, KernelExperts.tree).get(_expert_key(name))
    if not expert:
        return vectors, labels
    unstandardized = expert["anchors"] * expert["scale"] + expert["mean"]
    earlier_vectors = earlier_run.vectors_for(manifest, name, unstandardized)
    earlier_labels = earlier_run.targets_for(manifest.task, expert["labels"])

    def standardized(rows: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N D"]:
        return (rows - vectors[0]).astype(float) / expert["scale"]

    is_kept = np.ones(len(earlier_vectors), bool)
    for start in range(0, len(vectors), kernel_fit.CHUNK):
        chunk = standardized(vectors[start : start + kernel_fit.CHUNK])
        kernel, _ = kernel_fit.kernel_and_cosines(standardized(earlier_vectors), chunk)
        is_kept &= kernel.max(1) < SAME_ROW_KERNEL
    if manifest.task.kind == "single_label":
        is_kept &= earlier_labels.any(1)
    return (
        np.concatenate([vectors, earlier_vectors[is_kept]]),
        np.concatenate([labels, earlier_labels[is_kept]]),
    )


def _initial_weights(task: Task) -> Float[np.ndarray, "2"]:
    """Returns the weights of an expert's regression and of its vote before training."""
    return np.array([1, 0] if task.kind == "regression" else [2, 0.25], np.float32)


def _calibrating_offset(
    expert: kernel_fit.Expert, prior_logits: Float[np.ndarray, "C"], task: Task
) -> Float[np.ndarray, "C"]:
    """Returns the offset with which each class's mean probability starts at its rate in training.

    An F1 at 0.5 would otherwise choose an early checkpoint, for overrating the rare classes.
    """
    offset = np.zeros_like(prior_logits)
    if task.kind != "regression":
        logits = prior_logits + expert["held_out"] @ _initial_weights(task)
        for _ in range(OFFSET_ITERATIONS):
            probabilities = objectives.probabilities(task, logits + offset)
            rates = kernel_fit.smoothed_mean(probabilities, task.kind)
            offset += _to_logits(expert["prior"], task.kind) - _to_logits(rates, task.kind)
    return offset.astype(np.float32)


def _to_logits(means: Float[np.ndarray, "C"], task_kind: str) -> Float[np.ndarray, "C"]:
    """Returns the logits that predict these mean labels. A regression's are the means."""
    if task_kind == "regression":
        return means
    return scipy.special.logit(means) if task_kind == "multi_label" else np.log(means)
