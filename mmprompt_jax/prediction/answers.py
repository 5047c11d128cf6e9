"""What `/predict` gives: from encoded rows to an answer for each, ready to be sent as JSON."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from data_pipelines import missing
from data_pipelines.modalities.preprocess import EncodedRow
from mmprompt_jax.prediction.predictions import Explanations, Predictions
from mmprompt_jax.prediction.predictor import Predictor

Answer = dict[str, Any]  # For one row. `schema.reply_model` describes its fields.


class Options(NamedTuple):
    """Holds what a request asks for besides the predictions."""

    coverage: float | None = None
    explain: bool = False


def answer_rows(predictor: Predictor, rows: Iterable[EncodedRow], options: Options) -> list[Answer]:
    """Runs the model, and returns the answer for each row, in order."""
    if not options.explain:
        return _answers(predictor.predict_rows(rows, options.coverage))
    explanations = predictor.explain_rows(rows, options.coverage)
    answers = _answers(explanations.predictions)
    for number, answer in enumerate(answers):
        answer |= _explanation(explanations, number, predictor.description.case_names)
    return answers


def _answers(predictions: Predictions) -> list[Answer]:
    """Returns each row's prediction, with its set or its interval if there are any."""
    answers = []
    for number, label in enumerate(predictions.labels):
        probabilities = predictions.probabilities[number].tolist()
        by_class = dict(zip(predictions.classes, probabilities, strict=True))
        answer = {
            "case": predictions.cases[number],
            "prediction": label,
            "probabilities": {} if label is None else by_class,  # A skipped row has none.
            "notes": predictions.notes[number],
        }
        if predictions.sets is not None:
            answer["set"] = predictions.sets[number]
        if predictions.intervals is not None:
            low, high = predictions.intervals[number]
            answer |= {"low": _finite_or_none(low), "high": _finite_or_none(high)}
        answers.append(answer)
    return answers


def _explanation(explanations: Explanations, number: int, case_names: list[str]) -> Answer:
    """Returns the fields that say why one row got its prediction, and what to collect for it."""
    predictions = explanations.predictions
    effects = {}
    gains = {}
    if predictions.labels[number] is not None:
        absent = missing.absent_in(case_names.index(predictions.cases[number]), explanations.inputs)
        for position, name in enumerate(explanations.inputs):
            effects[name] = _finite_or_none(explanations.effects[number, position])
            if name in absent:
                gains[name] = _finite_or_none(explanations.gains[number, position])
    explained = {"explained": explanations.explained[number]} if predictions.classes else {}
    return explained | {
        "prior": _finite_or_none(explanations.priors[number]),
        "effects": effects,
        "gains": gains,
        "collect": explanations.collect[number],
    }


def _finite_or_none(number: float) -> float | None:
    """Returns a number as JSON can hold it, which has neither NaN nor infinity."""
    return float(number) if math.isfinite(number) else None
