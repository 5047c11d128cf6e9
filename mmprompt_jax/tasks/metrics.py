"""The metrics by which predictions are scored, with scikit-learn's definitions.

A metric that can be a run's main one is written as a `Scorer`, which takes a weight for each
example. The ordinary score is that with every weight at 1. The bootstrap and the robustness curves
pass other weights, and so score thousands of selections of the examples without sorting again.

Every score is a fraction, except for the errors, R² and the correlation. In the shapes, N counts
examples and C classes.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from data_pipelines.dataset import UNKNOWN_ANSWER, Task
from mmprompt_jax.tasks import objectives
from mmprompt_jax.tasks.scoring_rules import EveryClassTask, SentimentTask, main_metrics

# Scores by the metric's name. One that the examples do not define is None.
Scores = dict[str, float | None]

# How many times each selection holds each example, as a bootstrap resample may hold one twice.
Counts = Int[np.ndarray, "selections N"]
SelectionScores = Float[np.ndarray, "selections"]  # NaN where a selection defines no score.
Scorer = Callable[[Counts], SelectionScores]

LOWER_IS_BETTER = ("mae", "rmse", "loss")


def scores(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Scores:
    """Returns every metric of the task, and last the mean loss."""

    def score(metric: str) -> float | None:
        return _unweighted(scorer(task, logits, labels, metric), len(labels))

    predicted = objectives.decide(task, logits)
    by_metric: Scores
    if isinstance(task, SentimentTask):  # The console shows the first few, as papers list them.
        by_metric = {"mae": score("mae"), "correlation": _correlation(predicted, labels)}
        by_metric |= _sentiment_scores(predicted, labels)
        by_metric |= {"rmse": score("rmse"), "r2": score("r2")}
    elif task.kind == "regression":
        by_metric = {metric: score(metric) for metric in main_metrics(task)}
        by_metric["correlation"] = _correlation(predicted, labels)
    elif task.kind == "multi_label":
        truth = flags(task, labels)
        by_metric = {
            "macro_f1": score("macro_f1"),
            "micro_f1": float(f1(predicted, truth, axis=None)),
            "weighted_f1": _weighted_f1(predicted, truth),
            "samples_f1": _samples_f1(predicted, truth, isinstance(task, EveryClassTask)),
            "macro_ap": score("macro_ap"),
            "auroc": score("auroc"),
        }
    else:
        by_metric = {metric: score(metric) for metric in main_metrics(task)}
    return by_metric | {"loss": score("loss")}


def scorer(
    task: Task,
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    metric: str | None = None,
) -> Scorer:
    """Returns a function that scores any selections of these examples by one metric.

    Args:
      task: What the logits predict.
      logits: The model's output for each example.
      labels: Class numbers, flags of shape [N, C], or the values of a regression.
      metric: "loss" or one of `main_metrics(task)`. The default is the task's main metric.
    """
    match metric or task.metric:
        case "accuracy":
            return _mean(objectives.decide(task, logits) == labels)
        case "mae":
            return _mean(np.abs(objectives.decide(task, logits) - labels))
        case "rmse":
            mean_square = _mean((objectives.decide(task, logits) - labels) ** 2)
            return lambda counts: np.sqrt(mean_square(counts))
        case "r2":
            return _r2(objectives.decide(task, logits), labels)
        case "loss":
            return _mean(losses(task, logits, labels))
        case "macro_f1":
            predicted = flags(task, objectives.decide(task, logits))
            return _macro_f1(predicted, flags(task, labels), isinstance(task, EveryClassTask))
        case "macro_ap":
            return _mean_over_classes(_average_precision, task, logits, labels)
        case "auroc" if task.kind == "single_label" and len(task.classes) == 2:
            # Examples are ranked by their margins, since probabilities tie once they round to 1.
            return _auroc(logits[:, 1] - logits[:, 0], labels == 1)
        case "auroc":
            return _mean_over_classes(_auroc, task, logits, labels)
        case unknown:
            raise ValueError(f"{unknown!r} cannot be a main metric.")


def scores_by_question_type(
    task: Task,
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    kinds: Shaped[np.ndarray, "N"],
) -> dict[str, dict[str, float | None]]:
    """Returns the main "score" and the "count" of examples for each type of question.

    `kinds` holds each example's type, or "". "Audio/Counting" counts towards "Audio" as well.
    """
    families = np.char.partition(kinds, "/")[:, 0]
    by_kind: dict[str, dict[str, float | None]] = {}
    for kind in filter(None, np.union1d(kinds, families)):
        rows = (kinds == kind) | (families == kind)
        count = int(rows.sum())
        score = _unweighted(scorer(task, logits[rows], labels[rows]), count)
        by_kind[str(kind)] = {"score": score, "count": count}
    return by_kind


def selection_score(task: Task, validation_scores: Scores) -> float:
    """Returns the number by which the best checkpoint is selected. Higher is better.

    It comes from the main metric, or from the loss if the examples do not define that metric.
    """
    main_score = validation_scores[task.metric]
    if main_score is not None:
        return -main_score if task.metric in LOWER_IS_BETTER else main_score
    loss = validation_scores["loss"]
    assert loss is not None
    return -loss


def losses(
    task: Task, logits: Float[np.ndarray, "N C"], labels: Shaped[np.ndarray, "N ..."]
) -> Float[np.ndarray, "N"]:
    """Returns each example's loss, as `objectives.loss` does, in float64 and without class weights.

    An example whose answer is not among the classes has the loss NaN.
    """
    if task.kind == "regression":
        return np.abs(objectives.decide(task, logits) - labels) / task.spread
    if task.kind == "single_label":
        log_p = objectives.log_probabilities(task, logits)[np.arange(len(labels)), labels]
        return np.where(labels == UNKNOWN_ANSWER, np.nan, -log_p)
    truth = flags(task, labels)
    cross_entropies = np.logaddexp(0, np.where(truth, -logits, logits).astype(np.float64))
    if task.kind == "multi_label":
        return cross_entropies.mean(1)
    # In multiple choice, the right candidate weighs as much as all the wrong ones together.
    weights = np.where(truth, 1, 1 / (len(task.classes) - 1))
    return (cross_entropies * weights).sum(1) / 2


def flags(task: Task, decisions: Shaped[np.ndarray, "N ..."]) -> Bool[np.ndarray, "N C"]:
    """Returns labels or predictions as booleans, with a column for each class."""
    if decisions.ndim > 1:
        return decisions.astype(bool)
    return decisions[:, None] == np.arange(len(task.classes))


def f1(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], axis: int | None
) -> Float[np.ndarray, "..."]:
    """Returns the F1 of each class (axis 0), of each example (axis 1), or of all at once (None)."""
    return _f1_of_counts((predicted & truth).sum(axis), predicted.sum(axis) + truth.sum(axis))


def _f1_of_counts(
    true_positives: Shaped[np.ndarray, "..."], predicted_plus_true: Shaped[np.ndarray, "..."]
) -> Float[np.ndarray, "..."]:
    """Returns the F1. With nothing predicted and nothing true it is 0, as in scikit-learn."""
    return 2 * true_positives / np.maximum(predicted_plus_true, 1)


def _mean(values: Shaped[np.ndarray, "N"]) -> Scorer:
    """Returns the scorer of the mean of one value for each example, leaving out any NaN."""
    is_defined = ~np.isnan(values)
    # One matrix product then gives both the sum of the values and their number.
    terms = np.stack([np.where(is_defined, values, 0), is_defined], axis=1, dtype=float)

    def score(counts: Counts) -> SelectionScores:
        total, examples = (counts @ terms).T
        return _divide_or_nan(total, examples)

    return score


def _r2(predicted: Float[np.ndarray, "N"], truth: Float[np.ndarray, "N"]) -> Scorer:
    """Returns the scorer of R², which is 1 less the squared error over the labels' variance.

    A selection whose labels are all equal has no R².
    """
    # Labels far from 0, such as years, would lose their variance to rounding in the squares.
    centred = truth.astype(np.float64) - np.median(truth)
    mean_label = _mean(centred)
    mean_squared_label = _mean(centred**2)
    mean_squared_error = _mean((predicted - truth) ** 2)

    def score(counts: Counts) -> SelectionScores:
        """Returns each selection's R², given how often it has each example."""
        mean_square = mean_squared_label(counts)
        variance = mean_square - mean_label(counts) ** 2
        is_constant = variance <= 1e-12 * mean_square  # Only rounding errors are left.
        return 1 - _divide_or_nan(mean_squared_error(counts), np.where(is_constant, 0, variance))

    return score


def _macro_f1(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], every_class: bool
) -> Scorer:
    """Returns the scorer of the mean F1 over the classes.

    A class that is neither predicted nor true anywhere in a selection is left out of the mean,
    unless `every_class` is set. It then counts as 0.
    """
    true_positives = (predicted & truth).astype(float)
    predicted_plus_true = np.add(predicted, truth, dtype=float)

    def score(counts: Counts) -> SelectionScores:
        """Returns each selection's macro-F1, given how often it has each example."""
        occurrences = counts @ predicted_plus_true
        f1_by_class = _f1_of_counts(counts @ true_positives, occurrences)
        is_counted = (occurrences > 0) | every_class
        return _divide_or_nan(f1_by_class.sum(1), is_counted.sum(1))

    return score


def _mean_over_classes(
    scorer_of_class: Callable[[Float[np.ndarray, "N"], Bool[np.ndarray, "N"]], Scorer],
    task: Task,
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
) -> Scorer:
    """Returns the scorer of a ranking metric's mean, with each class set against the rest.

    A class for which a selection does not define the metric, as when it lacks it, is left out.
    """
    truth = flags(task, labels)
    is_multi_label = task.kind == "multi_label"
    confidences = logits if is_multi_label else objectives.log_probabilities(task, logits)
    class_scorers = [
        scorer_of_class(confidences[:, column], truth[:, column])
        for column in np.flatnonzero(truth.any(0))
    ]

    def score(counts: Counts) -> SelectionScores:
        by_class = np.array([class_scorer(counts) for class_scorer in class_scorers])
        by_class = by_class.reshape(-1, len(counts))  # There may be no class at all.
        return _divide_or_nan(np.nansum(by_class, axis=0), (~np.isnan(by_class)).sum(0))

    return score


def _average_precision(
    confidences: Float[np.ndarray, "N"], is_positive: Bool[np.ndarray, "N"]
) -> Scorer:
    """Returns the scorer of one class's mean precision, with each positive as the threshold."""
    sort_keys = -confidences  # The most confident example comes first.
    ranking = np.argsort(sort_keys)
    positives = ranking[is_positive[ranking]]
    # Examples that tie pass a threshold together, so each threshold reaches to the last of them.
    last_passing = np.searchsorted(sort_keys[ranking], sort_keys[positives], "right") - 1
    last_positive = np.searchsorted(sort_keys[positives], sort_keys[positives], "right") - 1
    ranking = ranking[: last_passing[-1] + 1]  # Those below every positive pass no threshold.

    def score(counts: Counts) -> SelectionScores:
        """Returns each selection's average precision, given how often it has each example."""
        positive_counts = counts.take(positives, axis=1)
        passing = counts.take(ranking, axis=1).cumsum(1)[:, last_passing]
        true_positives = positive_counts.cumsum(1)[:, last_positive]
        precisions = true_positives / np.maximum(passing, 1)
        return _divide_or_nan((positive_counts * precisions).sum(1), true_positives[:, -1])

    return score


def _auroc(margins: Float[np.ndarray, "N"], is_positive: Bool[np.ndarray, "N"]) -> Scorer:
    """Returns the scorer of the chance that a positive outranks a negative. A tie counts half."""
    negatives = np.flatnonzero(~is_positive)[np.argsort(margins[~is_positive])]
    # For each positive, how many negatives are below it, and how many are below it or tied.
    below = np.searchsorted(margins[negatives], margins[is_positive], "left")
    below_or_tied = np.searchsorted(margins[negatives], margins[is_positive], "right")

    def score(counts: Counts) -> SelectionScores:
        """Returns each selection's AUROC, given how often it has each example."""
        # Column k says how many times a selection holds one of the k lowest negatives.
        lowest = np.pad(counts[:, negatives].cumsum(1, dtype=float), ((0, 0), (1, 0)))
        outranked = (lowest[:, below] + lowest[:, below_or_tied]) / 2
        positive_counts = counts[:, is_positive]
        pairs = positive_counts.sum(1) * lowest[:, -1]
        return _divide_or_nan((positive_counts * outranked).sum(1), pairs)

    return score


def _weighted_f1(predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"]) -> float:
    """Returns the mean F1 over the classes, each weighted by its number of true examples."""
    support = truth.sum(0)
    return float(f1(predicted, truth, axis=0) @ support / max(support.sum(), 1))


def _samples_f1(
    predicted: Bool[np.ndarray, "N C"], truth: Bool[np.ndarray, "N C"], every_example: bool
) -> float | None:
    """Returns the mean F1 over the examples.

    An example with no label predicted and none true is left out, unless `every_example` is set.
    """
    is_counted = (predicted | truth).any(1) | every_example
    return float(f1(predicted, truth, axis=1)[is_counted].mean()) if is_counted.any() else None


def _correlation(predicted: Float[np.ndarray, "N"], truth: Float[np.ndarray, "N"]) -> float | None:
    """Returns Pearson's correlation, or None if either side is constant."""
    if np.ptp(predicted) == 0 or np.ptp(truth) == 0:
        return None
    return float(np.corrcoef(predicted, truth)[0, 1])


def _sentiment_scores(predicted: Float[np.ndarray, "N"], truth: Float[np.ndarray, "N"]) -> Scores:
    """Returns the accuracy and the F1s of a regression's sign, as work on sentiment reports them.

    Papers leave a neutral label of 0 out, or count it as positive, or as negative. All three are
    scored here, under the prefixes "nonzero", "nonnegative" and "positive".
    """
    conventions = {
        "nonzero": (predicted[truth != 0] > 0, truth[truth != 0] > 0),
        "nonnegative": (predicted >= 0, truth >= 0),
        "positive": (predicted > 0, truth > 0),
    }
    by_metric: Scores = {}
    for name, (predicted_sign, true_sign) in conventions.items():
        accuracy = positive_f1 = weighted_f1 = None
        if len(true_sign):
            predicted_flags = np.stack([~predicted_sign, predicted_sign], axis=1)
            true_flags = np.stack([~true_sign, true_sign], axis=1)
            accuracy = _unweighted(_mean(predicted_sign == true_sign), len(true_sign))
            positive_f1 = float(f1(predicted_flags, true_flags, axis=0)[1])
            weighted_f1 = _weighted_f1(predicted_flags, true_flags)
        by_metric[f"{name}_accuracy"] = accuracy
        by_metric[f"{name}_f1"] = positive_f1
        by_metric[f"{name}_weighted_f1"] = weighted_f1
    return by_metric


def _unweighted(score: Scorer, examples: int) -> float | None:
    """Returns the score of the selection that holds each example once, or None if undefined."""
    (value,) = score(np.ones((1, examples), int))
    return None if np.isnan(value) else float(value)


def _divide_or_nan(
    numerators: Shaped[np.ndarray, "selections"], denominators: Shaped[np.ndarray, "selections"]
) -> SelectionScores:
    """Returns the quotients, with NaN and no warning where a denominator is 0."""
    return numerators / np.where(denominators, denominators, np.nan)
