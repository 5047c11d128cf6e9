"""Predictions from a trained run, without TensorFlow or the training data."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Float
from numpy.typing import ArrayLike

from data_pipelines import missing
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import Budget, Shape, Sizes
from data_pipelines.dataset import Example, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import tables
from data_pipelines.formats.cells import text_in
from data_pipelines.modalities.images import ImageSource
from data_pipelines.modalities.kind import Modality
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
        specs = {spec.name: spec for spec in run.manifest.features}
        self.preprocessor = run.preprocessor.with_features(specs, run.manifest.settings.data.frames)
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
        *,
        inputs: Mapping[str, Any] | None = None,
    ) -> Predictions:
        """Takes one example or lists of them. None, NaN or blank text is a missing modality.

        `inputs` go by modality; `images` and `texts` will do for a run's one input of that kind.
        A sound or a video is a path or a file's bytes, and a table a dict by column.
        An image is a path, a file's bytes, a Pillow image or a uint8 array [height, width, 3].
        `features` are arrays [frames, width] by modality, and `choices` a question's candidates.
        """
        known = {x.name: x for x in self.preprocessor.modalities if x.is_input}
        if not all(isinstance(x, Mapping | None) for x in (features, inputs)):
            raise UserError(f"Give inputs and features as a dict by modality, of {list(known)}.")
        columns = {}
        named = (
            (self.only("image"), images),
            (self.only("text"), texts),
            *(features or {}).items(),
            *(inputs or {}).items(),
        )
        for name, values in named:
            if values is None:
                continue
            listed = known.get(name, Modality(name)).listed(values)
            if name in columns or (name not in known and not all(map(tables.is_blank, listed))):
                raise UserError(f"This run takes {', '.join(known)}, each once, and not {name!r}.")
            columns[name] = listed
        if subtitles is not None:
            columns["subtitles"] = Modality("subtitles").listed(subtitles)
        if choices is not None:
            is_one = all(isinstance(x, str) for x in choices)
            columns["choices"] = [choices] if is_one else list(choices)
        counts = {name: len(column) for name, column in columns.items()}
        if len(set(counts.values())) != 1:
            raise UserError(
                f"Give any of {', '.join(known)}, as many of each; got {counts or 'none'}."
            )
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return self.predict_examples(itertools.starmap(self._encode, enumerate(rows)))

    def only(self, kind: str) -> str:
        """Returns the name of the run's one input of this kind, or else the kind."""
        names = [x.name for x in self.run.manifest.settings.data.modalities if x.kind == kind]
        return names[0] if len(names) == 1 else kind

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

    def _encode(self, number: int, inputs: dict[str, Any]) -> Example:
        manifest = self.run.manifest
        subtitles, given = (inputs.get(key) for key in ("subtitles", "choices"))
        choices = [] if tables.is_blank(given) else Modality("choices").listed(given)
        slots, count = manifest.settings.data.slots, manifest.task.choices
        if not (
            tables.is_blank(subtitles) or (isinstance(subtitles, str) and "subtitles" in slots)
        ):
            problem = "this model takes no such subtitles"
        elif len(choices) != count or not all(isinstance(x, str) and x.strip() for x in choices):
            problem = f"this model takes {count} choices, each a text, not {choices!r:.200}"
        else:
            subtitles, *choices = (text_in(x, "text") for x in (subtitles, *choices))
            row = Row("", inputs, choices=tuple(choices), subtitles=subtitles)
            _, example, _, problem = self.preprocessor.encode(row)
            if example:
                return example
        raise UserError(f"Example {number}: {problem}.")

    def _logits(self, split: MemorySplit) -> Float[np.ndarray, "N C"]:
        engine, cases = self.run.engine, split.index.cases
        shapes = _standard_shapes(engine.model.layout.sizes(split.index, cases), engine.budget)
        return Scorer(engine, shapes).run(self.run.params, split, cases)


def _standard_shapes(sizes: Sizes, budget: Budget) -> list[Shape]:
    lengths = LENGTHS[np.searchsorted(LENGTHS, sizes.lengths)]
    return [
        Shape(group, rows, length)
        for group, length in set(zip(sizes.groups.tolist(), lengths.tolist(), strict=True))
        for rows in (1, max(1, budget.tokens // budget.row_tokens(group, length)))
    ]
