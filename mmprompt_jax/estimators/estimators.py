"""`Classifier` and `Regressor`, which give `train` and `predict` scikit-learn's interface.

In the shapes, N counts rows and C classes.
"""

import copy
import functools
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped
from ml_collections import ConfigDict
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from data_pipelines.errors import UserError
from data_pipelines.modalities.data_frames import PlainFrame
from mmprompt_jax.config import files as config_files
from mmprompt_jax.config import to_settings
from mmprompt_jax.estimators import columns, fitting, labels, training_table
from mmprompt_jax.estimators.errors import as_scikit_learn_raises, reworded
from mmprompt_jax.estimators.fitted_run import FittedRun
from mmprompt_jax.methods.experts import kind_of_experts
from mmprompt_jax.prediction.predictor import Predictions, Predictor


class _Estimator(BaseEstimator):
    """Holds what a classifier and a regressor share: all but the form of y."""

    def __init__(
        self,
        recipe: str | os.PathLike[str] | ConfigDict = "recipes/fast",
        *,
        settings: Mapping[str, Any] | None = None,
        kinds: Mapping[Any, str] | None = None,
        folder: str | os.PathLike[str] | None = None,
        random_state: int | None = None,
        verbose: bool = True,
    ):
        """Keeps the parameters as they are given. `fit` checks them.

        Args:
            recipe: A config, or what `load_config` takes.
            settings: Changes to the recipe by dotted key, as in `{"data.max_text_length": 256}`.
            kinds: The kind of any of X's columns, by its name. The others are inferred.
            folder: Where relative paths in X start. The default is the working directory.
            random_state: The run's `seed`. The default is the recipe's.
            verbose: Whether to print the columns' kinds, once for all fits that find the same.
        """
        self.recipe = recipe
        self.settings = settings
        self.kinds = kinds
        self.folder = folder
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        """Tells scikit-learn that X may have gaps, texts and categories."""
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        """Returns whether the latest `fit` got to its end."""
        return getattr(self, "_run", None) is not None

    @property
    def model_(self) -> Predictor:
        """Returns the fitted model as `mmprompt_jax.load` would, for embeddings and notes."""
        return self._fitted_run().model

    def save(self, workdir: str | os.PathLike[str]) -> None:
        """Writes the fitted model into a new folder, as a run without the rows' inputs."""
        self._fitted_run().save(workdir)

    def export(
        self, output: str | os.PathLike[str], keep_rows: bool = False, format: str = "jax"
    ) -> None:
        """Writes the fitted model with its backbone, as an export for "jax" or for "onnx".

        It cannot quantise, since that is scored on validation rows, whose inputs it does not keep.
        """
        self._fitted_run().export(output, keep_rows, format)

    def _fitted_run(self) -> FittedRun:
        """Returns the run that `fit` trained, or raises scikit-learn's `NotFittedError`."""
        check_is_fitted(self)
        assert self._run is not None
        return self._run

    def _start_fit(self, X: Any, y: Any) -> Any:
        """Forgets any earlier fit, records the columns of X, and returns X as a table."""
        self._run: FittedRun | None = None
        table = columns.as_table(X)
        validate_data(self, table, y, skip_check_array=True)
        return table

    def _fit(
        self, table: Any, y: Any, label_cells: list[Any], task: str, weights: Any, groups: Any
    ) -> None:
        """Trains the run.

        Args:
            table: X, as `_start_fit` returned it.
            y: The targets as the user gave them.
            label_cells: The targets as a table has them.
            task: The value for `data.task`.
            weights: The rows' checked weights, or None.
            groups: The rows' groups, or None.
        """
        check_consistent_length(table, np.empty(len(label_cells)), groups)
        config = self._config(task)
        settings = to_settings(config)
        cells = columns.cells_by_column(table)
        kinds = columns.kinds_of(table, cells, self.kinds or {}, settings.data)
        training_table.refuse_target_among_inputs(y, cells, kinds)
        if self.verbose and not settings.data.inputs:
            _print_once(f"The columns' kinds are {columns.describe(kinds)}. See kinds=.")

        new_names = columns.names_in_run(list(cells))
        run_kinds = {new_names[name]: kind for name, kind in kinds.items() if kind != "ignore"}
        run_cells = {new_names[name]: cells[name] for name in cells if kinds[name] != "ignore"}
        run_kinds, run_cells, notes = training_table.with_targets(
            run_kinds, run_cells, label_cells, weights, groups, settings.data.markers
        )
        config_files.override(config, columns.settings_for(run_kinds, run_cells, settings.data))
        # The stacked head needs no validation rows. Other models choose their checkpoint on them.
        holds_out = (
            kind_of_experts(settings) != "stack"
            or settings.calibration.thresholds
            or "data.val_share" in (self.settings or {})
        )
        self._run, data_notes = fitting.fit(config, run_cells, holds_out)

        self.kinds_ = kinds
        self.inputs_ = config.data.inputs
        self._folder_of_fit = config.data.path
        # By position, since scikit-learn lets an array take the place of a frame in `predict`.
        self._input_names = {
            position: new_names[name]
            for position, name in enumerate(cells)
            if kinds[name] not in (*columns.ROLES, "ignore")
        }
        for note in (*notes, *data_notes):
            warnings.warn(reworded(note), stacklevel=3)

    def _config(self, task: str) -> ConfigDict:
        """Returns the recipe with the user's settings, and those that every estimator needs."""
        if isinstance(self.recipe, ConfigDict):
            config = copy.deepcopy(self.recipe)
        else:
            config = config_files.load_config(self.recipe)
        config_files.override(config, self.settings or {})
        overrides: dict[str, Any] = {
            "data.name": "table",
            "data.task": task,
            "data.allow_similar_labels": True,
            "train.test": False,
        }
        if self.folder is not None:
            overrides["data.path"] = self.folder
        if self.random_state is not None:
            overrides["seed"] = self.random_state
        return config_files.override(config, overrides)

    def _predict(self, X: Any) -> tuple[Predictions, Bool[np.ndarray, "N"]]:
        """Returns the model's predictions for X, and flags for the rows that it skipped."""
        check_is_fitted(self)
        with as_scikit_learn_raises():
            table = columns.as_table(X)
            validate_data(self, table, skip_check_array=True, reset=False)
            cells = list(columns.cells_by_column(table).values())
            inputs = {name: cells[position] for position, name in self._input_names.items()}
            frame: Any = PlainFrame(inputs)
            folder = self.folder or self._folder_of_fit or "."
            predictions = self._fitted_run().model_for(len(cells[0])).predict(frame, folder=folder)
        is_skipped = np.array([label is None for label in predictions.labels])
        if is_skipped.any():
            warnings.warn(
                f"{is_skipped.sum():,} of {len(is_skipped):,} rows, first row "
                f"{is_skipped.argmax() + 1}, have no input that the model can read. They are "
                "predicted from the mean of the training targets.",
                stacklevel=3,
            )
        return predictions, is_skipped


@functools.cache
def _print_once(line: str) -> None:
    """Prints a line unless this process has done so before, as it would for every fold."""
    print(line, file=sys.stderr)


class Classifier(ClassifierMixin, _Estimator):
    """Classifies rows of texts, images, sounds, videos, vectors and table cells, with any gaps.

    See docs/python.md.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba`.
        kinds_: The kind of each column of X, by its name.
        inputs_: The value of `data.inputs` that the columns made.
    """

    def __sklearn_tags__(self) -> Tags:
        """Tells scikit-learn that a row may have several labels."""
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Trains on the rows of X, and returns this estimator.

        Args:
            X: A frame, or an array [rows, columns].
            y: A label for each row, a list of labels for each row, or a matrix of 0 and 1.
            sample_weight: Each row's weight in training.
            groups: Rows with the same value stay together wherever rows are held out.
        """
        with as_scikit_learn_raises():
            table = self._start_fit(X, y)
            coding, flags = labels.encode(y)
            weights = training_table.checked_weights(sample_weight, len(flags))
            task = "multi_label" if coding.is_multi_label else "single_label"
            self.classes_ = coding.classes
            self._coding = coding
            self._class_shares = np.average(flags, axis=0, weights=weights)
            self._fit(table, y, coding.to_cells(flags), task, weights, groups)
        return self

    def predict(self, X: Any) -> Shaped[np.ndarray, "N ..."]:
        """Returns each row's class or classes, in the form and the type that y had."""
        flags = self._decide(X)
        return self._coding.to_y(flags)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "N C"]:
        """Returns each row's probability of each of `classes_`."""
        predictions, is_skipped = self._predict(X)
        # A class that no training row had is unknown to the run, and keeps the probability 0.
        probabilities = np.zeros((len(is_skipped), len(self.classes_)))
        probabilities[:, self._class_numbers()] = predictions.probabilities
        probabilities[is_skipped] = self._class_shares
        return probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy. With several labels, a row is right if all of them are."""
        predicted = self.predict(X)
        if predicted.ndim == 2 or not self._coding.is_multi_label:
            return metrics.accuracy_score(y, predicted, sample_weight=sample_weight)
        # scikit-learn's metrics take no lists of labels.
        is_right = [set(truth) == set(row) for truth, row in zip(y, predicted, strict=True)]
        return float(np.average(is_right, weights=sample_weight))

    def _decide(self, X: Any) -> Bool[np.ndarray, "N C"]:
        """Returns flags for the classes that the model predicts, with any thresholds of its own."""
        predictions, is_skipped = self._predict(X)
        run_labels = self.model_.description.labels.values()
        number_of_label = dict(zip(run_labels, self._class_numbers(), strict=True))
        flags = np.zeros((len(is_skipped), len(self.classes_)), bool)
        for row in np.flatnonzero(~is_skipped):
            predicted = predictions.labels[row]
            for label in predicted if self._coding.is_multi_label else [predicted]:
                flags[row, number_of_label[label]] = True
        if self._coding.is_multi_label:
            flags[is_skipped] = self._class_shares >= 0.5
        else:
            flags[is_skipped, self._class_shares.argmax()] = True
        return flags

    def _class_numbers(self) -> list[int]:
        """Returns where in `classes_` each of the run's classes is, which it sorts differently."""
        number_of_name = {name: number for number, name in enumerate(self._coding.names)}
        return [number_of_name[name] for name in self.model_.classes]


class Regressor(RegressorMixin, _Estimator):
    """Predicts a number for rows of texts, images, sounds, videos, vectors and table cells.

    See docs/python.md.

    Attributes:
        kinds_: The kind of each column of X, by its name.
        inputs_: The value of `data.inputs` that the columns made.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Trains on the rows of X, and returns this estimator.

        y has a number for each row. The other arguments are those of `Classifier.fit`.
        """
        with as_scikit_learn_raises():
            table = self._start_fit(X, y)
            targets = column_or_1d(y, warn=True)
            labels.refuse_gaps(targets)
            targets = check_array(targets, dtype=np.float64, ensure_2d=False, input_name="y")
            if len(targets) == 1:
                raise UserError("A regression needs more than 1 sample.")
            weights = training_table.checked_weights(sample_weight, len(targets))
            self._mean = float(np.average(targets, weights=weights))
            self._fit(table, y, targets.tolist(), "regression", weights, groups)
        return self

    def predict(self, X: Any) -> Float[np.ndarray, "N"]:
        """Returns each row's predicted number."""
        predictions, is_skipped = self._predict(X)
        return np.where(is_skipped, self._mean, np.array(predictions.labels, float))
