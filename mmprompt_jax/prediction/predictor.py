"""Predictions from a trained run, without TensorFlow or the training data."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Float
from numpy.typing import ArrayLike

from data_pipelines import missing
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Budget, Shape, Sizes
from data_pipelines.dataset import Example
from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.modalities import features as arrays
from data_pipelines.modalities.images import ImageSource
from data_pipelines.sources import table_rows
from mmprompt_jax.assembly.resources import Resources
from mmprompt_jax.evaluation.forward import Scorer
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import processes
from mmprompt_jax.tasks import balance, objectives

logger = logging.getLogger(__name__)

CHUNK = 512  # Examples in memory at once.
# Inputs are padded to one of these lengths, so that a server soon stops compiling.
LENGTHS = np.array([0, 32, 64, *(base << n for n in range(16) for base in (128, 192))])


@dataclasses.dataclass(frozen=True)
class Predictions:
    classes: tuple[str, ...]
    cases: list[str]  # Such as "complete" or "missing_text".
    labels: list[Any]  # For each example a class name, a list of them, or a regression's number.
    probabilities: Float[np.ndarray, "N C"]


def load(
    workdir: epath.PathLike, overrides: Mapping[str, Any] | None = None, trust_code: bool = False
) -> "Predictor":
    """Opens a run. `overrides` are dotted config keys, such as a moved "backbone.name".

    A run that names the user's own code needs `trust_code`, since importing that runs it.
    """
    folder = RunFolder(workdir)
    manifest = trained.read_manifest(folder, overrides or {}, trust_code)
    processes.use_compilation_cache(manifest.settings.runtime)
    return Predictor(trained.open_run(folder, manifest, Resources(), jax.local_devices()[:1]))


class Predictor:
    def __init__(self, run: trained.TrainedRun):
        self.run = run
        self.classes = objectives.class_names(run.manifest.task)
        self._unwarned = set(run.manifest.untrained_cases)
        fitted, settings = run.calibration, run.manifest.settings
        is_misfit = settings.calibration.temperatures and fitted and not fitted.checkpoint
        if settings.loss.balance and (is_misfit or not run.manifest.class_weights):
            logger.warning(
                "This run did not record its class weights, so its probabilities are skewed. "
                "Repeat its train command, which mends that and trains nothing."
            )

    def predict(
        self,
        images: Sequence[ImageSource | None] | ImageSource | None = None,
        texts: Sequence[str | None] | str | None = None,
        features: Mapping[str, Sequence[ArrayLike | None] | ArrayLike | None] | None = None,
        choices: Sequence[Sequence[str]] | Sequence[str] | None = None,
        subtitles: Sequence[str | None] | str | None = None,
    ) -> Predictions:
        """Takes one example or lists of them. None, NaN or blank text is a missing modality.

        An image is a path, a file's bytes, a Pillow image or a uint8 array [height, width, 3].
        A language model takes `features` in its place: by modality, an array [frames, width] or a
        list of them. `choices` are the candidates of a multiple-choice question.
        """
        given = {"images": images, "texts": texts, "subtitles": subtitles}
        columns = {name: _as_list(x) for name, x in given.items() if x is not None}
        if choices is not None:
            columns["choices"] = (
                [choices] if all(isinstance(x, str) for x in choices) else list(choices)
            )
        known = [spec.name for spec in self.run.manifest.features]
        if not isinstance(features, Mapping | None):
            raise UserError(f"Give features as a dict by modality. This run has {known or 'none'}.")
        for name, values in (features or {}).items():
            if name not in known:
                raise UserError(f"This run has no {name!r} features, only {known or 'none'}.")
            if values is not None:
                columns[f"{name} features"] = _as_feature_list(values)
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) != 1:
            other = "features" if known else "images"
            raise UserError(f"Give {other}, texts, or as many of each; got {counts or 'neither'}.")
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return self.predict_examples(itertools.starmap(self._encode, enumerate(rows)))

    def predict_examples(self, examples: Iterator[Example]) -> Predictions:
        manifest = self.run.manifest
        logits, cases = [np.zeros((0, len(manifest.task.classes)))], []
        names = missing.case_names(manifest.modalities)
        while chunk := list(itertools.islice(examples, CHUNK)):
            split = MemorySplit.of(chunk, manifest.modalities)
            logits.append(self._logits(split))
            cases += [names[case] for case in split.index.cases]
        for case in sorted(self._unwarned.intersection(cases)):
            logger.warning(
                "Training never saw the case %s, so expect poor predictions there.", case
            )
        self._unwarned.difference_update(cases)
        margins = np.concatenate(logits)
        true = balance.unweighted(margins, manifest.class_weights)
        if fitted := self.run.calibration:
            numbers = np.array([names.index(case) for case in cases], int)
            true, margins = fitted.temper(true, numbers), fitted.margins(margins, numbers)
        labels = objectives.name_decisions(manifest.task, objectives.decide(manifest.task, margins))
        return Predictions(
            self.classes, cases, labels, objectives.probabilities(manifest.task, true)
        )

    def _encode(self, number: int, row: dict[str, Any]) -> Example:
        preprocessor = self.run.preprocessor
        try:
            text, subtitles = _text(row.get("texts")), _text(row.get("subtitles"))
            if subtitles and "subtitles" not in self.run.manifest.settings.data.slots:
                raise UserError("this model takes no subtitles")
            choices = self._choices(row.get("choices"))
            example = Example(
                tokens=preprocessor.tokenize(text, choices, subtitles)[0],
                image=preprocessor.pixels(row.get("images")),
                features=dict(self._features(row)),
                bare_tokens=preprocessor.bare_tokens(choices),
            )
            if example.tokens is None and example.image is None and not example.features:
                other = "features" if preprocessor.template else "an image"
                raise UserError(f"it has neither {other} nor a text")
        except UserError as error:
            raise UserError(f"Example {number}: {error}.") from None
        return example

    def _choices(self, given: Any) -> list[str]:
        count = len(self.classes) * (self.run.manifest.task.kind == "multiple_choice")
        choices = [] if given is None else _as_list(given)
        if len(choices) != count or not all(isinstance(x, str) and x.strip() for x in choices):
            raise UserError(f"this model takes {count} choices, each a text, not {choices!r:.200}")
        return list(map(_text, choices))

    def _features(self, row: dict[str, Any]) -> Iterator[tuple[str, arrays.Frames]]:
        for spec in self.run.manifest.features:
            values = row.get(f"{spec.name} features")
            try:
                frames = arrays.checked([] if values is None else values, spec.width)
            except UserError as error:
                raise UserError(f"the {spec.name} features {error}") from None
            if len(frames):
                yield spec.name, arrays.sample(frames, self.run.manifest.settings.data.frames)

    def _logits(self, split: MemorySplit) -> Float[np.ndarray, "N C"]:
        engine, cases = self.run.engine, split.index.cases
        shapes = _standard_shapes(engine.model.layout.sizes(split.index, cases), engine.budget)
        return Scorer(engine, shapes).run(self.run.params, split, cases)


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise UserError(f"the text is of type {type(value).__name__}, not str")
    return table_rows.text_in(value, "text")


def _standard_shapes(sizes: Sizes, budget: Budget) -> list[Shape]:
    lengths = LENGTHS[np.searchsorted(LENGTHS, sizes.lengths)]
    return [
        Shape(group, rows, length)
        for group, length in set(zip(sizes.groups.tolist(), lengths.tolist(), strict=True))
        for rows in (1, max(1, budget.tokens // budget.row_tokens(group, length)))
    ]


def _as_feature_list(values: Any) -> list[Any]:
    """An array of frames, of any library, is one example. A list has one in each entry."""
    if hasattr(values, "__array__"):
        is_empty_column = hasattr(values, "isna") and values.ndim == 1 and values.isna().all()
        values = np.asarray(values)
        if values.ndim < 3 and values.dtype != object and not is_empty_column:
            return [values]
    return _as_list(list(values) if isinstance(values, Iterable) else [values])


def _as_list(values: Any) -> list[Any]:
    is_pixels = isinstance(values, np.ndarray) and values.dtype.kind in "uif" and values.ndim <= 3
    if (
        is_pixels
        or isinstance(values, str | bytes | os.PathLike)
        or not hasattr(values, "__iter__")
    ):
        values = [values]
    return [None if tables.is_blank(x) else x for x in values]
