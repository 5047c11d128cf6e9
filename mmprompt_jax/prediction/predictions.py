"""Defines what `predict` and `explain` return, and their columns as a table."""

import dataclasses
import importlib
from typing import Any

import numpy as np
from jaxtyping import Float

from data_pipelines.formats import tables


class _Columns:
    """Turns the columns of a subclass's `to_dict` into frames."""

    index: Any

    def to_dict(self) -> dict[str, Any]:
        """Returns the columns that the command of the same name writes, without the ids."""
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """Returns the columns of `to_dict` as a pandas frame, with the index of the input."""
        pandas = importlib.import_module("pandas")
        columns = self.to_dict()
        for name in columns.keys() & {"prediction", "explained"}:
            labels = columns[name]
            if None in labels and any(isinstance(label, int) for label in labels):
                columns[name] = pandas.array(labels)  # A list would turn into floats.
        return pandas.DataFrame(columns, index=self.index)

    def to_polars(self) -> Any:
        """Returns the columns of `to_dict` as a Polars frame."""
        return importlib.import_module("polars").from_arrow(self.to_arrow())

    def to_arrow(self) -> Any:
        """Returns the columns of `to_dict` as an Arrow table."""
        return tables.import_arrow("to_arrow").table(self.to_dict())


@dataclasses.dataclass(frozen=True)
class Predictions(_Columns):
    """Holds the predictions for N examples, in the order in which they were given.

    Attributes:
        classes: The names of the C classes. A regression has none.
        cases: Each example's missing case, such as "complete" or "missing_text".
        labels: For each example a label of the type that training had, a list of them, or a
            regression's number. An example that was skipped has None.
        probabilities: Each example's probability of each class.
        notes: For each example, what was cut, unseen, unreadable or far out of range, or "".
        index: The index of the pandas frame that was predicted, if it was one.
        sets: Given a coverage, each example's set of labels, the likeliest first. It holds the
            truth that often. A skipped example has None, and a regression has no sets.
        intervals: Given a coverage, the low and the high end of a regression's interval.
    """

    classes: tuple[str, ...]
    cases: list[str]
    labels: list[Any]
    probabilities: Float[np.ndarray, "N C"]
    notes: list[str]
    index: Any = None
    sets: list[list[Any] | None] | None = None
    intervals: Float[np.ndarray, "N 2"] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the columns that the `predict` command writes, without the ids."""
        columns: dict[str, Any] = {"case": self.cases, "prediction": self.labels}
        if self.sets is not None:
            columns["set"] = self.sets
        if self.intervals is not None:
            columns["low"] = self.intervals[:, 0]
            columns["high"] = self.intervals[:, 1]
        for name, probabilities in zip(self.classes, self.probabilities.T, strict=True):
            columns[f"p_{name}"] = probabilities
        return columns | {"notes": self.notes}


@dataclasses.dataclass(frozen=True)
class Explanations(_Columns):
    """Holds, for N examples, what each of M inputs did to the prediction, or might do.

    What is explained is the probability of one class, or a regression's value. An example's prior
    and its effects add up to that. A skipped example has None and NaN throughout.

    Attributes:
        predictions: What `predict` returns for the examples.
        inputs: The inputs' names.
        explained: The label of each example's predicted class. Of several labels, it is the one
            that is furthest above its threshold. A regression has None.
        priors: What would be predicted without any input: the class's share of the training rows,
            or their mean value.
        effects: Each input's Shapley value. It is 0 for an absent input.
        effects_by_class: The same for the probability of every class. A regression has one column.
        gains: The expected gain from collecting each absent input. It is NaN for a present input,
            and where no held-out row shows what the input adds.
        collect: The name of the absent input with the most gain, or None.
    """

    predictions: Predictions
    inputs: tuple[str, ...]
    explained: list[Any]
    priors: Float[np.ndarray, "N"]
    effects: Float[np.ndarray, "N M"]
    effects_by_class: Float[np.ndarray, "N M C"]
    gains: Float[np.ndarray, "N M"]
    collect: list[str | None]
    index: Any = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the columns that the `explain` command writes, without the ids."""
        columns = self.predictions.to_dict()
        notes = columns.pop("notes")
        if self.predictions.classes:
            columns["explained"] = self.explained
        columns["prior"] = self.priors
        for name, effects in zip(self.inputs, self.effects.T, strict=True):
            columns[f"effect_{name}"] = effects
        for name, gains in zip(self.inputs, self.gains.T, strict=True):
            columns[f"gain_{name}"] = gains
        return columns | {"collect": self.collect, "notes": notes}
