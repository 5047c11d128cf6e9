"""Experts that are solved exactly: a kernel ridge regression and a vote of neighbours.

Both give every training row the opinion that they would have of it had it been left out. Training
learns from those how far to trust each, so the probabilities suit rows that were never seen.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float
from scipy import linalg, special

from data_pipelines.dataset import Task
from data_pipelines.modalities.table import Table
from mmprompt_jax.config.settings import Range, Settings
from mmprompt_jax.methods.experts import Experts, are_kernels
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.tokens import Tokens
from mmprompt_jax.tasks import objectives

SOFTNESS = 0.06  # A neighbour's vote falls by a factor of e for so much less cosine.
PRIOR_VOTE = 1e-3  # The prior's share of the votes, which keeps their logarithm finite.
JITTER = 1e-4  # Equal anchors would otherwise leave the equations without one solution.
PACE = 5  # The weights have further to go than a linear head's, at the same learning rate.
SAME = 0.999  # The kernel of a row and itself, as another device may round it.
CHUNK = 2048  # Rows whose kernel values are held at once.

Expert = dict[str, Any]  # See `fit`.


class KernelExperts(Method):
    kernel: bool = False
    penalty: Annotated[float, Range(1e-3)] = 1.0
    anchors: Annotated[int, Range(3, 16384)] = 4096  # The most rows that are kept of each input.

    title = "Kernel experts"
    tree: ClassVar[str] = "kernel"

    def applies(self, settings: Settings) -> bool:
        return are_kernels(settings)

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        Experts().check(encoders, settings)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return KernelHead()

    def remember(self, setup: Any) -> dict[str, Any]:
        """Fits on the first training row of each item, with only the inputs that it shows."""
        task, index = setup.dataset.task, setup.dataset.splits["train"].index
        positions = np.sort(np.unique(index.items, return_index=True)[1])
        seen, labels = vectors_of(setup, positions), index.labels[positions]
        if task.kind == "regression":
            targets = (labels[:, None] - task.centre) / task.spread
        else:
            targets = labels if labels.ndim > 1 else labels[:, None] == np.arange(len(task.classes))
        targets = targets.astype(np.float32)
        prior = _logits(_mean(targets, task.kind), task.kind)
        weighted = prior + np.log(setup.manifest.class_weights or 1)
        memory = {"item": seen["item"], "label": weighted.astype(np.float32)}  # No input's names.
        for name, shows in zip(setup.dataset.modalities, seen["case"].T, strict=True):
            x, y = seen[name][shows], targets[shows]
            if setup.origin:
                x, y = _with_earlier(setup, name, x, y)
            if len(x) > 2:
                expert = fit(x, y, task.kind, self.penalty, self.anchors)
                held_out = np.zeros((*targets.shape, 2), np.float32)
                held_out[shows] = expert["held_out"][: shows.sum()]
                offset = _offset(expert, prior, task)
                memory[name] = expert | {"held_out": held_out, "offset": offset}
        return memory


class KernelHead(nn.Module):
    """Adds the present inputs' weighted opinions to the prior."""

    @nn.compact
    def __call__(self, x: Float[Array, "B D"], context: Context) -> Float[Array, "B C"]:
        task, names, zeros = context.problem.task, context.problem.modalities, nn.initializers.zeros
        weights = PACE * self.param("weights", zeros, (len(names), 2))
        weights += _first_weights(task)
        offsets = self.param("offsets", zeros, (len(names), len(task.classes)))
        power = 0.5 + self.param("power", zeros, ())  # At 0 opinions add up; at 1 it is their mean.
        # The regression is linear in a label's probability, so it overstates high log-odds.
        bend = PACE * self.param("bend", zeros, ()) if task.kind == "multi_label" else 0.0
        total = jnp.zeros((len(x), len(task.classes)))
        memory = next(x.memory for x in context.methods if isinstance(x, KernelExperts))
        if memory is None:
            return total
        for number, name in enumerate(names):
            if name not in memory or name not in context.batch:
                continue
            expert = memory[name]
            if "weight" in context.batch:  # Training.
                rows = (context.batch["item"][:, None] == memory["item"]).argmax(1)
                found = jnp.asarray(expert["held_out"])[rows]
            else:
                with jax.default_matmul_precision("highest"):
                    found = opinions(expert, _vector(context, name, len(expert["mean"])), task.kind)
            own = (found * weights[number]).sum(-1) + expert["offset"] + offsets[number]
            total += jnp.where(context.has(name)[:, None], own, 0)
        logits = memory["label"] + total / context.present.sum(1, keepdims=True).clip(1) ** power
        return logits + jnp.tanh(bend) * (nn.softplus(logits) - nn.softplus(memory["label"]))


def fit(
    x: Float[np.ndarray, "N D"], y: Float[np.ndarray, "N C"], kind: str, penalty: float, most: int
) -> Expert:
    """Every row counts in the regression, but its function is made of `most` rows' kernels."""
    mean, prior = x.mean(0, dtype=float), _mean(y, kind)
    scale = np.sqrt(x.var(0, dtype=float).sum()) + 1e-6
    chosen = np.random.default_rng(0).permutation(len(x))[:most]
    anchors = (x[chosen] - mean) / scale
    expert = {"mean": mean, "scale": scale, "anchors": anchors, "labels": y[chosen], "prior": prior}
    targets = (y - prior) / (1 if kind == "regression" else np.sqrt(prior * (1 - prior)))

    def chunks() -> Iterator[tuple[np.ndarray, ...]]:
        for rows in np.split(np.arange(len(x)), range(CHUNK, len(x), CHUNK)):
            yield rows, *_compare((x[rows] - mean) / scale, anchors)

    left, right = penalty * (_compare(anchors, anchors)[0] + JITTER * np.eye(len(anchors))), 0
    for rows, kernel, _ in chunks():
        left += kernel.T @ kernel
        right += kernel.T @ targets[rows]
    root = linalg.cholesky(left, lower=True)
    expert["solution"], held_out = linalg.cho_solve((root, True), right), []
    for rows, kernel, cosines in chunks():
        # The share that a row's own target has in its fitted value.
        own = np.square(linalg.solve_triangular(root, kernel.T, lower=True)).sum(0)[:, None]
        ridge = (kernel @ expert["solution"] - own * targets[rows]) / (1 - own)
        cosines[rows[:, None] == chosen] = -np.inf
        # Nor does the nearest vote. It is often a near copy, which a new row will not have.
        cosines[np.arange(len(rows)), cosines.argmax(1)] = -np.inf
        held_out.append(np.stack([ridge, _votes(expert, cosines, kind)], -1))
    expert["held_out"] = np.concatenate(held_out)
    return {name: np.asarray(values, np.float32) for name, values in expert.items()}


def opinions(expert: Expert, x: Float[Array, "B D"], kind: str) -> Float[Array, "B C 2"]:
    """Returns the regression's and the neighbours'. Each is 0 where it knows only the prior."""
    kernel, cosines = _compare((x - expert["mean"]) / expert["scale"], expert["anchors"])
    return jnp.stack([kernel @ expert["solution"], _votes(expert, cosines, kind)], -1)


def vectors_of(setup: Any, positions: Any = None, split: str = "train") -> dict[str, np.ndarray]:
    """Returns each input's vectors by its name, the rows' "item", and as "case" what they show."""
    tables = (x.name for x in setup.settings.data.modalities if x.kind == "table")
    fitted = dict(setup.dataset.rules.fitted)
    counts = tuple((name, Table.category_count(fitted[name])) for name in tables)
    return setup.observe(_Vectors(counts), positions, split)


class _Vectors(Method):
    categories: tuple[tuple[str, int], ...] = ()  # Of each table.

    sees_encoders: ClassVar[bool] = False  # type: ignore[misc]

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        widths = {x: context.batch[x]["codes"].shape[1] + count for x, count in self.categories}
        seen = {name: _vector(context, name, widths.get(name, 0)) for name in tokens}
        context.shared["seen"] = seen | {"item": context.batch["item"], "case": context.present}
        return tokens


def _vector(context: Context, name: str, width: int) -> Float[Array, "B D"]:
    """A table's is its numbers and a flag for each category, since its tower is not pretrained."""
    if "codes" not in (arrays := context.batch.get(name, {})):
        return context.tokens[name].mean().astype(jnp.float32)
    flags = jax.nn.one_hot(arrays["codes"] - 1, width - arrays["codes"].shape[1]).sum(1)
    return jnp.concatenate([arrays["numbers"], flags], -1)


def _with_earlier(setup: Any, name: str, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """Appends the anchors of the run that this one starts from, unless they are here again."""
    origin, now = setup.origin, setup.manifest
    if not (expert := origin.memory(setup.engine.model, KernelExperts.tree).get(name)):
        return x, y
    old = origin.vectors_for(now, name, expert["anchors"] * expert["scale"] + expert["mean"])
    is_new = np.ones(len(old), bool)
    for start in range(0, len(x), CHUNK):
        pair = ((z - x[0]).astype(float) / expert["scale"] for z in (old, x[start : start + CHUNK]))
        is_new &= _compare(*pair)[0].max(1) < SAME
    labels = origin.targets_for(now.task, expert["labels"])
    if now.task.kind == "single_label":
        is_new &= labels.any(1)  # Its class is gone.
    return np.concatenate([x, old[is_new]]), np.concatenate([y, labels[is_new]])


def _first_weights(task: Task) -> Float[np.ndarray, "2"]:
    return np.array([1, 0] if task.kind == "regression" else [2, 0.25], np.float32)


def _offset(expert: Expert, prior: Float[np.ndarray, "C"], task: Task) -> Float[np.ndarray, "C"]:
    """Makes each class as likely on average as it is common, from the first step on.

    An F1 at 0.5 would otherwise choose an early checkpoint, for overrating the rare classes.
    """
    logits, offset = prior + expert["held_out"] @ _first_weights(task), np.zeros_like(prior)
    for _ in range(20 * (task.kind != "regression")):
        rates = _mean(objectives.probabilities(task, logits + offset), task.kind)
        offset += _logits(expert["prior"], task.kind) - _logits(rates, task.kind)
    return offset.astype(np.float32)


def _logits(means: Float[np.ndarray, "C"], kind: str) -> Float[np.ndarray, "C"]:
    if kind == "regression":
        return means
    return special.logit(means) if kind == "multi_label" else np.log(means)


def _mean(y: Float[np.ndarray, "N C"], kind: str) -> Float[np.ndarray, "C"]:
    """A class's is never quite 0 or 1."""
    return (y.sum(0, dtype=float) + 0.5 * (kind != "regression")) / (len(y) + 1)


def _compare(x: Any, anchors: Any) -> tuple[Any, Any]:
    """Returns the Gaussian kernel and the cosines, both [B, anchors], in NumPy or JAX."""
    xp, products = x.__array_namespace__(), x @ anchors.T
    own, other = (x * x).sum(1)[:, None], (anchors * anchors).sum(1)
    return xp.exp(products - (own + other) / 2), products / xp.sqrt(own * other + 1e-12)


def _votes(expert: Expert, cosines: Any, kind: str) -> Any:
    xp, labels, prior = cosines.__array_namespace__(), expert["labels"], expert["prior"]
    shares = xp.exp((cosines - cosines.max(1, keepdims=True)) / SOFTNESS)
    shares /= shares.sum(1, keepdims=True)
    if kind == "regression":
        return shares @ labels - prior

    def lift(labels: Any, prior: Any) -> Any:
        return xp.log(PRIOR_VOTE + (1 - PRIOR_VOTE) * (shares @ labels) / prior)

    return lift(labels, prior) - (lift(1 - labels, 1 - prior) if kind == "multi_label" else 0)
