"""Fits gradient-boosted trees on a table, which find the few columns that matter among many.

scikit-learn grows the trees, once for each fold, and the model is the mean of the folds' models. It
is stored as plain arrays, so predicting needs no scikit-learn.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl
from jaxtyping import Bool, Float, Int

from data_pipelines import parallel
from data_pipelines.dataset import MIN_ROWS
from mmprompt_jax.methods.stack.learner import AnyArray, Arrays, Fit, Labels, Reading, in_chunks

MAX_CLASSES = 30  # Each class has its own trees, so more would take minutes.
MAX_DEPTH = 6
MAX_ROUNDS = 400  # A round grows one tree for each class.
MAX_TREES = 900  # For each fold. With many classes there are thus fewer rounds, with larger steps.
PATIENCE = 10  # Boosting stops once so many trees have not lowered the held-out loss.
# A column matters if its splits gain this many times what those of the median column do.
GAIN_OVER_MEDIAN = 5
MIN_CELLS_FOR_THREADS = 200_000  # On a smaller table, threads cost more than they save.


class _Tree(NamedTuple):
    """Holds one tree: scikit-learn's nodes, the table's column for each feature, and its class."""

    nodes: np.ndarray
    columns: Int[np.ndarray, "d"]
    output: int


def fit(reading: Reading, labels: Labels, rng: np.random.Generator) -> Fit | None:
    """Fits the trees, or returns None if no fold has anything to learn."""
    class_count = labels.values.shape[1]
    held_out = np.zeros((len(labels), class_count), np.float32)
    all_trees: list[_Tree] = []
    trees_by_fold = _fit_folds(reading.vectors, labels, int(rng.integers(2**31)))
    for rows, trees in zip(labels.held_out_sets, trees_by_fold, strict=True):
        if trees:
            held_out[rows] = _scores(trees, class_count, reading.take(rows))
        all_trees += trees
    if not all_trees:
        return None
    arrays = _arrays(all_trees, class_count)
    arrays["value"] /= len(labels.held_out_sets)
    return Fit(arrays, held_out)


def predict(arrays: Arrays, reading: Reading) -> Float[AnyArray, "N C"]:
    """Returns each row's score for each class: the sum of the leaves that it reaches."""
    vectors = reading.vectors
    xp = vectors.__array_namespace__()
    rows = xp.arange(len(vectors))[:, None, None]
    nodes = arrays["roots"][None]  # [rows, classes, trees]
    for _ in range(MAX_DEPTH):  # A leaf is its own child, so that every path has this length.
        goes_left = vectors[rows, arrays["column"][nodes]] <= arrays["threshold"][nodes]
        nodes = xp.where(goes_left, arrays["left"][nodes], arrays["right"][nodes])
    return arrays["value"][nodes].sum(-1)


def _scores(trees: list[_Tree], class_count: int, reading: Reading) -> Float[np.ndarray, "N C"]:
    arrays = _arrays(trees, class_count)
    return in_chunks(lambda rows: predict(arrays, reading.take(rows)), len(reading.vectors))


def _fit_folds(vectors: Float[np.ndarray, "N D"], labels: Labels, seed: int) -> list[list[_Tree]]:
    """Returns each fold's trees. Whole folds share the cores better than a tree's nodes do."""
    folds = [(_unfitted_model(labels, seed), rows) for rows in labels.held_out_sets]
    cores = parallel.cores() if vectors.size >= MIN_CELLS_FOR_THREADS else 1
    folds_at_once = min(cores, len(folds))
    # Made after the models, since it finds only the libraries that have been loaded.
    thread_pools = threadpoolctl.ThreadpoolController().select(user_api="openmp")

    def fit_one(fold: tuple[Any, Bool[np.ndarray, "N"]]) -> list[_Tree]:
        model, is_held_out = fold
        with thread_pools.limit(limits=cores // folds_at_once):  # It holds for this thread alone.
            return _fit_fold(model, vectors, labels, is_held_out)

    # scikit-learn saves and restores the filters of warnings, which threads may do out of turn.
    with warnings.catch_warnings():
        return list(parallel.ordered_map(fit_one, folds, folds_at_once))


def _fit_fold(
    model: Any,
    vectors: Float[np.ndarray, "N D"],
    labels: Labels,
    is_held_out: Bool[np.ndarray, "N"],
) -> list[_Tree]:
    """Boosts on all columns, and again on those that mattered if that lowers the held-out loss."""
    every_column = np.arange(vectors.shape[1])
    trees, loss = _boost(model, vectors, every_column, labels, is_held_out)

    gains = np.zeros(len(every_column))
    for tree in trees:
        splits = tree.nodes[tree.nodes["is_leaf"] == 0]
        np.add.at(gains, splits["feature_idx"], splits["gain"])
    important = np.flatnonzero(gains > GAIN_OVER_MEDIAN * np.median(gains))
    if 0 < len(important) < len(every_column) / 3:
        narrow_trees, narrow_loss = _boost(model, vectors, important, labels, is_held_out)
        if narrow_loss < loss:
            return narrow_trees
    return trees


def _boost(
    model: Any,
    vectors: Float[np.ndarray, "N D"],
    columns: Int[np.ndarray, "d"],
    labels: Labels,
    is_held_out: Bool[np.ndarray, "N"],
) -> tuple[list[_Tree], float]:
    """Returns the trees up to the lowest held-out loss on some columns, and that loss."""
    kind = labels.task.kind
    features = vectors[:, columns]
    targets = labels.values.argmax(1)[None] if kind == "single_label" else labels.values.T
    trees = []
    loss = 0.0
    for number, target in enumerate(targets):  # With several labels, each has its own model.
        trained_values = np.unique(target[~is_held_out])
        is_scored = is_held_out & (np.isin(target, trained_values) | (kind == "regression"))
        if len(trained_values) < 2 or not is_scored.any():
            continue
        model.fit(
            features[~is_held_out],
            target[~is_held_out],
            _unless_uniform(labels.weights[~is_held_out]),
            X_val=features[is_scored],
            y_val=target[is_scored],
            sample_weight_val=_unless_uniform(labels.weights[is_scored]),
        )
        loss -= model.validation_score_.max()
        outputs = [number]
        if kind == "single_label":  # Of two classes, only the second has trees.
            outputs = trained_values[-model.n_trees_per_iteration_ :].tolist()
        # scikit-learn has no public name for its trees. A test compares them with its predictions.
        for predictors in model._predictors[: model.validation_score_.argmax()]:
            pairs = zip(predictors, outputs, strict=True)
            trees += [_Tree(predictor.nodes, columns, output) for predictor, output in pairs]
    return trees, loss


def _unless_uniform(weights: Float[np.ndarray, "N"]) -> Float[np.ndarray, "N"] | None:
    """Returns None for equal weights, since scikit-learn bins weighted columns far more slowly."""
    return weights if np.ptp(weights) else None


def _unfitted_model(labels: Labels, seed: int) -> Any:
    """Returns a boosting model whose trees are larger the more rows there are."""
    from sklearn import ensemble  # Predicting need not wait for it to load.

    model_class = ensemble.HistGradientBoostingClassifier
    if labels.task.kind == "regression":
        model_class = ensemble.HistGradientBoostingRegressor
    row_count = len(labels)
    rounds = min(MAX_ROUNDS, MAX_TREES // len(labels.task.classes))
    return model_class(
        learning_rate=max(0.15, 9 / rounds),
        max_iter=rounds,
        max_depth=MAX_DEPTH,
        max_leaf_nodes=int(np.clip(np.sqrt(row_count) / 4, 4, 48)),
        min_samples_leaf=int(np.clip(row_count // 100, MIN_ROWS, 20)),
        l2_regularization=1.0,
        early_stopping=True,
        n_iter_no_change=PATIENCE,
        tol=1e-4,
        random_state=seed,
    )


def _arrays(trees: list[_Tree], class_count: int) -> Arrays:
    """Returns the trees' nodes in one table, with the "roots" [classes, trees] of each class.

    Node 0 is a leaf of value 0, which pads the roots.
    """
    nodes = np.concatenate([np.zeros(1, trees[0].nodes.dtype), *(tree.nodes for tree in trees)])
    nodes["is_leaf"][0] = 1
    is_leaf = nodes["is_leaf"] == 1
    sizes = [1, *(len(tree.nodes) for tree in trees)]
    starts = np.cumsum(sizes) - sizes
    start_of_tree = np.repeat(starts, sizes)

    outputs = np.array([tree.output for tree in trees])
    roots = np.zeros((class_count, np.bincount(outputs).max()), np.int32)
    for output in np.unique(outputs):
        class_roots = starts[1:][outputs == output]
        roots[output, : len(class_roots)] = class_roots

    def children(side: str) -> Int[np.ndarray, "nodes"]:
        itself = np.arange(len(nodes))
        return np.where(is_leaf, itself, start_of_tree + nodes[side]).astype(np.int32)

    columns = np.concatenate([[0], *(tree.columns[tree.nodes["feature_idx"]] for tree in trees)])
    # A threshold may equal a common value, which rounding could then send the other way.
    thresholds = nodes["num_threshold"] + 1e-5
    return {
        "roots": roots,
        "column": columns.astype(np.int32),
        "threshold": thresholds.astype(np.float32),
        "left": children("left"),
        "right": children("right"),
        "value": np.where(is_leaf, nodes["value"], 0).astype(np.float32),
    }
