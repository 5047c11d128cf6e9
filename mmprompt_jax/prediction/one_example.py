"""Puts the prediction or the explanation of a single example into lines for a person to read."""

import math

from data_pipelines import missing
from mmprompt_jax.evaluation import gains
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.prediction_files import Answers, as_written
from mmprompt_jax.prediction.predictions import Explanations, Predictions

SHOWN_CLASSES = 5


def describe(description: ModelDescription, answers: Answers, coverage: float | None) -> str:
    """Returns the prediction, the likeliest classes, whatever else was asked for, and the notes."""
    predictions = answers.predictions if isinstance(answers, Explanations) else answers
    (case,) = predictions.cases
    (label,) = predictions.labels
    (notes,) = predictions.notes
    if label is None:
        lines = [f"No prediction ({case})"]
    else:
        written_label = as_written(label, description)
        lines = [f"{'No class reaches its threshold' if label == [] else written_label} ({case})"]
        probabilities = predictions.probabilities[0].tolist()
        ranked = sorted(zip(probabilities, predictions.classes, strict=True), reverse=True)
        lines += [f"  {probability:.4f}  {name}" for probability, name in ranked[:SHOWN_CLASSES]]
        if coverage is not None:
            lines.append(f"At {100 * coverage:g}% coverage: {_covered(description, predictions)}")
        if isinstance(answers, Explanations):
            lines += _effect_lines(description, answers)
            lines += _gain_lines(description, answers)
    if notes:
        lines.append(f"Notes: {notes}.")
    return "\n".join(lines)


def _covered(description: ModelDescription, predictions: Predictions) -> str:
    """Returns the example's interval, or the classes in its set."""
    if predictions.intervals is not None:
        low, high = predictions.intervals[0]
        return f"{low:.7g} to {high:.7g}"
    assert predictions.sets
    return ", ".join(as_written(label, description) for label in predictions.sets[0] or [])


def _effect_lines(description: ModelDescription, explanations: Explanations) -> list[str]:
    """Returns a heading with the prior, and a line for each input that the example has."""
    number_format = _number_format(description)
    subject = "the value"
    if explanations.predictions.classes:
        subject = f"the probability of {as_written(explanations.explained[0], description)}"
    lines = [f"Effects on {subject}, from a prior of {explanations.priors[0]:{number_format}}:"]
    case = description.case_names.index(explanations.predictions.cases[0])
    absent = missing.absent_in(case, explanations.inputs)
    effects = dict(zip(explanations.inputs, explanations.effects[0].tolist(), strict=True))
    for name in sorted(effects, key=lambda name: -abs(effects[name])):
        if name not in absent:
            lines.append(f"  {effects[name]:+{number_format}}  {name}")
    return lines


def _gain_lines(description: ModelDescription, explanations: Explanations) -> list[str]:
    """Returns a heading and a line for each absent input whose gain is known, the best first."""
    pairs = zip(explanations.gains[0].tolist(), explanations.inputs, strict=True)
    known = [(gain, name) for gain, name in pairs if not math.isnan(gain)]
    if not known:
        return []
    lines = [f"Gain from collecting an input ({gains.MEANING[description.task.kind]}):"]
    for gain, name in sorted(known, key=lambda pair: -pair[0]):
        lines.append(f"  {gain:{_number_format(description)}}  {name}")
    return lines


def _number_format(description: ModelDescription) -> str:
    """Returns the format of a probability, or of a regression's values, which have any size."""
    return ".6g" if description.task.kind == "regression" else ".4f"
