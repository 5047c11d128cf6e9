"""Turns inputs into predictions, in the same way for a run and an export. It needs no JAX."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from data_pipelines import missing, parallel
from data_pipelines.batching.collate import Batch
from data_pipelines.batching.memory import MemorySplit
from data_pipelines.batching.shaping import CostModel, Shape, Sizes
from data_pipelines.dataset import Example
from data_pipelines.formats import files
from data_pipelines.modalities.images import ImageSource
from data_pipelines.modalities.preprocess import EncodedRow
from data_pipelines.sources.row_reader import InputCells
from mmprompt_jax.prediction import chunks, encoding, from_logits, plain_tables, samples, shapley
from mmprompt_jax.prediction.chunks import MicroBatches
from mmprompt_jax.prediction.description import ModelDescription, shapes_of
from mmprompt_jax.prediction.from_logits import RowOutputs
from mmprompt_jax.prediction.predictions import Explanations, Predictions
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.prediction.tower_reuse import TowerOutputs, TowerReuse
from mmprompt_jax.tasks import objectives

if TYPE_CHECKING:
    from mmprompt_jax.config import Settings
    from mmprompt_jax.prediction.tower_runner import TowerRunner

logger = logging.getLogger(__name__)

# The rows of a micro-batch in which only the head runs, which costs little more than one row does.
HEAD_ROWS = (1, 64)
# A row of more tokens, such as a sound of over a minute, takes a CPU gigabytes, and ten times as
# long to run as to compile.
MAX_TRIAL_TOKENS = 4096

# The "logits", the "features" that the head reads, and the "tower_outputs" by input.
Outputs = dict[str, Any]


class Predictor:
    """Predicts and explains with a trained model. A subclass supplies the forward pass.

    Inputs are padded to a fixed set of `shapes`, so that only so many programs are ever compiled.
    """

    settings: "Settings | None" = None  # A run has its settings here, and an export has none.

    def __init__(self, description: ModelDescription, budget: CostModel, accelerated: bool):
        self.description = description
        self.preprocessor = description.preprocessor
        self.classes = objectives.class_names(description.task)
        self.shapes = shapes_of(description.lengths, budget, accelerated)
        self.cases_to_warn_of = set(description.untrained_cases)
        self._cost_model = budget
        self._accelerated = accelerated
        self._has_explained = False
        self._is_warm = False

    @functools.cached_property
    def statistics(self) -> RowStatistics:
        """What sets, intervals and explanations need to know of the run's rows."""
        return RowStatistics()

    @functools.cached_property
    def tower_reuse(self) -> TowerReuse | None:
        """How explaining avoids running towers again, or None if it runs the whole model."""
        return None

    @functools.cached_property
    def reuse_shapes(self) -> list[Shape]:
        """The shapes of the forward pass that reuses the towers' outputs."""
        lengths = self.tower_reuse.lengths if self.tower_reuse else ()
        if not self._reuses_every_encoder:
            return shapes_of(lengths, self._cost_model, self._accelerated)
        return [Shape(group, rows, length) for group, length in lengths for rows in HEAD_ROWS]

    @functools.cached_property
    def towers(self) -> "TowerRunner | None":
        """What runs each tower apart from the head, or None if the model runs as a whole."""
        return None

    @property
    def _reuses_every_encoder(self) -> bool:
        """Whether only the head is left to run once the towers' outputs are reused."""
        return self.tower_reuse is not None and self.tower_reuse.leaves_only_head(self.description)

    @property
    def highest_coverage(self) -> float:
        """The most that `check_coverage` accepts, or 0 if it accepts none."""
        return self.statistics.conformal.highest_coverage if self.statistics.conformal else 0.0

    def predict(
        self,
        images: Sequence[ImageSource | None] | ImageSource | None = None,
        texts: Sequence[str | None] | str | None = None,
        features: Mapping[str, Sequence[ArrayLike | None] | ArrayLike | None] | None = None,
        choices: Sequence[Sequence[str]] | Sequence[str] | None = None,
        subtitles: Sequence[str | None] | str | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        folder: files.Location = ".",
        coverage: float | None = None,
    ) -> Predictions:
        """Returns the predictions for a frame, for one example, or for lists of examples.

        Values are read as a table's cells are: None, NaN, a blank text and any of
        `data.missing_markers` are missing. So is whatever the model cannot read, and the example's
        notes then say so. An example without any input is skipped.

        Args:
            images: A table, given alone: a frame, a dict, records or a Series. Or the values of
                the model's one image input: paths, files' bytes, Pillow images or uint8
                [height, width, 3].
            texts: The values of the model's one text input.
            features: Arrays [frames, width], by input.
            choices: The candidates of a multiple-choice question.
            subtitles: The subtitles, for a template that has them.
            inputs: The values of any inputs, by name. A sound or a video is a path or a file's
                bytes, and a table input is a dict by column.
            folder: Where the relative paths in a frame start.
            coverage: Adds a set of classes, or a regression's interval, that holds the truth this
                often in each missing case, such as 0.9.

        Raises:
            UserError: If the arguments do not fit the model, if an example is a bad row and
                `data.bad_rows` is "error", or if `check_coverage` refuses the coverage.
        """
        with encoding.encode_arguments(
            self.description, images, texts, features, choices, subtitles, inputs, folder
        ) as rows:
            predictions = self.predict_rows(rows, coverage)
        index = plain_tables.index_of(images, self.description)
        return dataclasses.replace(predictions, index=index)

    def explain(
        self, images: Any = None, *args: Any, coverage: float | None = None, **kwargs: Any
    ) -> Explanations:
        """Returns predictions with each input's effect, and the gain from each that is absent.

        It takes the arguments of `predict`, such as a frame. docs/explaining.md has examples.
        """
        with encoding.encode_arguments(self.description, images, *args, **kwargs) as rows:
            explanations = self.explain_rows(rows, coverage)
        index = plain_tables.index_of(images, self.description)
        predictions = dataclasses.replace(explanations.predictions, index=index)
        return dataclasses.replace(explanations, predictions=predictions, index=index)

    def embed(self, *args: Any, **kwargs: Any) -> Float[np.ndarray, "N D"]:
        """Returns the features that the head reads. It takes the arguments of `predict`."""
        with encoding.encode_arguments(self.description, *args, **kwargs) as rows:
            return self.embed_examples(row.example for row in rows)

    def check_coverage(self, coverage: float | None) -> None:
        """Raises a `UserError` if a coverage is not between 0 and 1, or has too few rows."""
        if coverage is not None:
            self.statistics.conformal_for(coverage)

    def predict_rows(
        self, rows: Iterable[EncodedRow], coverage: float | None = None
    ) -> Predictions:
        """Returns the predictions for encoded rows, with the rows' notes."""
        self.check_coverage(coverage)
        class_count = len(self.description.task.classes)
        logits_of = functools.partial(self._output, "logits")
        logits = chunks.run(logits_of, rows, self.description, (class_count,))
        return self._predictions(logits, coverage)

    def explain_rows(
        self, rows: Iterable[EncodedRow], coverage: float | None = None
    ) -> Explanations:
        """Returns the explanations for encoded rows. No row's depends on the other rows."""
        self.check_coverage(coverage)
        self._warn_of_limited_explanations()
        shape = 1 + len(self.preprocessor.names), len(self.description.task.classes)
        outputs = chunks.run(self._logits_and_effects, rows, self.description, shape)
        logits = outputs._replace(values=outputs.values[:, 0])
        predictions = self._predictions(logits, coverage)
        return from_logits.explanations(
            self.description, logits, predictions, outputs.values[:, 1:], self.statistics
        )

    def predict_examples(self, examples: Iterable[Example | None]) -> Predictions:
        """Returns the predictions for encoded examples. None is a row that was skipped."""
        return self.predict_rows(map(EncodedRow, examples))

    def embed_examples(self, examples: Iterable[Example | None]) -> Float[np.ndarray, "N D"]:
        """Returns the features that the head reads for encoded examples, and NaN for a None."""
        rows = map(EncodedRow, examples)
        features_of = functools.partial(self._output, "features")
        features = chunks.run(features_of, rows, self.description, (0,))
        return features.values.astype(np.float32)

    def encode_cells(
        self, cells_by_input: InputCells, choices: Any = None, subtitles: Any = None
    ) -> EncodedRow:
        """Reads one row's cells, and returns the arrays that the model takes, with the notes.

        Raises:
            UserError: If it is a bad row and `data.bad_rows` is "error", or its choices or
                subtitles do not fit the model. The message is a clause without a full stop, for
                the caller to say which row it is about.
        """
        return encoding.encode_cells(self.description, cells_by_input, choices, subtitles)

    def warm_up(self) -> None:
        """Compiles and runs every shape that `is_worth_trying`, so that later calls do not wait."""
        description = self.description
        threads = 1 if self._accelerated else parallel.cores()
        list(parallel.ordered_map(lambda run: np.asarray(run()), self._blank_passes(), threads))
        self._is_warm = True
        # One whole prediction also loads the tokenizers and the decoders.
        example = encoding.encode_made_up(description, samples.random_row(description, size=2))
        self._output("logits", MemorySplit.of([example], self.preprocessor.names))

    def is_worth_trying(self, group: int, length: int) -> bool:
        """Returns whether a row of this size is cheap enough to run before anyone asks for it."""
        row_tokens = self.description.layout.row_tokens(group, length)
        return self._accelerated or row_tokens <= MAX_TRIAL_TOKENS

    def first_pass(self, split: MemorySplit) -> tuple[Float[np.ndarray, "N C"], TowerOutputs]:
        """Returns the examples' logits, and the towers' outputs that later passes can reuse."""
        if reused := self._run_towers(split):
            return self._output_reusing(split, "logits", reused), reused
        if not self.tower_reuse:
            return self.outputs(split, ["logits"])["logits"], {}
        outputs = self.outputs(split, ["logits", "tower_outputs"])
        reused = {name: outputs["tower_outputs"][name] for name in self.tower_reuse.inputs}
        return outputs["logits"], reused

    def logits_in_cases(
        self,
        split: MemorySplit,
        positions: Int[np.ndarray, "n"],
        cases: Int[np.ndarray, "n"],
        reused: TowerOutputs,
    ) -> Float[np.ndarray, "n C"]:
        """Returns the logits of examples from which inputs are hidden.

        Args:
            split: The examples.
            positions: Which of them to predict. They may repeat.
            cases: The missing case to put each in.
            reused: The towers' outputs from `first_pass` on the split. With none, the towers run.
        """
        requests = zip(positions.tolist(), cases.tolist(), strict=True)
        hidden = MemorySplit.of(list(split.read(requests)), split.modalities)
        if not (reused and self.tower_reuse):
            return self.outputs(hidden, ["logits"])["logits"]
        reused = {name: output[positions] for name, output in reused.items()}
        return self._output_reusing(hidden, "logits", reused)

    def outputs(self, split: MemorySplit, names: Sequence[str]) -> Outputs:
        """Runs the whole model, and returns the named outputs with a flat row for each example."""
        groups, lengths = self.description.layout.sizes(split.index, split.index.cases)
        # The complete case's shapes can hold any row, and mask what it lacks.
        has_shapes = np.isin(groups, [shape.group for shape in self.shapes])
        groups = np.where(has_shapes, groups, missing.COMPLETE)
        return self._run_micro_batches(split, Sizes(groups, lengths), names, reused={})

    def _output(self, name: str, split: MemorySplit) -> Float[np.ndarray, "N D"]:
        """Returns the examples' "logits" or "features"."""
        if reused := self._run_towers(split):
            return self._output_reusing(split, name, reused)
        return self.outputs(split, [name])[name]

    def _run_towers(self, split: MemorySplit) -> TowerOutputs:
        """Returns the towers' outputs if they run apart from the head, and otherwise none."""
        return self.towers.outputs(split.examples, self._is_warm) if self.towers else {}

    def _output_reusing(
        self, split: MemorySplit, name: str, reused: TowerOutputs
    ) -> Float[np.ndarray, "N D"]:
        """Returns one of the model's outputs, given the towers' outputs for these examples."""
        assert self.tower_reuse
        sizes = self.tower_reuse.sizes(self.description.layout, split.index)
        return self._run_micro_batches(split, sizes, [name], reused)[name]

    def _blank_passes(self) -> list[Callable[[], ArrayLike]]:
        """Returns, for each shape that warming up compiles, a function that runs it on padding."""
        passes: list[tuple[Callable[[Shape], ArrayLike], Shape]]
        if self.towers:
            passes = [(self.towers.run_blank, shape) for shape in self.towers.shapes]
        else:
            passes = [(self._run_blank, shape) for shape in self.shapes]
        run_blank_reusing = functools.partial(self._run_blank, reuse=self.tower_reuse)
        passes += [(run_blank_reusing, shape) for shape in self.reuse_shapes]
        return [
            functools.partial(run, shape)
            for run, shape in passes
            if self.is_worth_trying(shape.group, shape.length)
        ]

    def _run_blank(self, shape: Shape, reuse: TowerReuse | None = None) -> ArrayLike:
        """Starts the forward pass on a micro-batch of padding, and returns its logits."""
        batch = self.description.blank(shape)
        return self._forward(shape, reuse.with_outputs(batch) if reuse else batch)["logits"]

    def _logits_and_effects(self, split: MemorySplit) -> Float[np.ndarray, "N 1+M C"]:
        """Returns for each example its logits, followed by each input's Shapley values."""
        description = self.description
        logits, reused = self.first_pass(split)

        def predict_in_cases(positions: np.ndarray, cases: np.ndarray) -> np.ndarray:
            partial_logits = self.logits_in_cases(split, positions, cases, reused)
            return from_logits.explained_values(description, partial_logits, cases)

        effects = shapley.shapley_values(
            predict_in_cases,
            split.index.cases,
            from_logits.explained_values(description, logits, split.index.cases),
            from_logits.prior_values(description.task, self.statistics),
            len(split.modalities),
        )
        return np.concatenate([logits[:, None], effects], axis=1)

    def _predictions(self, logits: RowOutputs, coverage: float | None) -> Predictions:
        """Returns the predictions for rows' logits, with sets or intervals given a coverage."""
        cases = np.unique(logits.cases[~logits.is_skipped])
        self._warn_of_untrained_cases([self.description.case_names[case] for case in cases])
        if coverage is None:
            return from_logits.predictions(self.description, logits)
        conformal = self.statistics.conformal_for(coverage)
        return from_logits.covering_predictions(self.description, logits, conformal, coverage)

    def _warn_of_untrained_cases(self, cases: Sequence[str]) -> None:
        """Logs a warning the first time that a case comes up which training never saw."""
        for case in sorted(self.cases_to_warn_of.intersection(cases)):
            logger.warning(
                "Training never saw the case %s, so expect poor predictions there.", case
            )
        self.cases_to_warn_of.difference_update(cases)

    def _warn_of_limited_explanations(self) -> None:
        """Logs, before the first explanation, whatever this model's explanations fall short in."""
        if self._has_explained:
            return
        self._has_explained = True
        if self.statistics.prior_logits is None:
            logger.warning(
                "This model did not record its prior, so the effects count from equal odds, or "
                "from the centre of a regression's labels. Their differences are unaffected."
            )
        if self.statistics.gain_model is None:
            logger.warning("The gains are left empty. %s", self.statistics.why_not_fitted)
        if untrained := self.description.untrained_cases:
            logger.warning(
                "The effects rest on predictions without some inputs, and so on cases that "
                "training never saw, such as %s. Expect them to be poor there.",
                untrained[0],
            )

    def _run_micro_batches(
        self, split: MemorySplit, sizes: Sizes, names: Sequence[str], reused: TowerOutputs
    ) -> Outputs:
        """Runs the examples, with any towers' outputs to reuse, and returns outputs in order."""

        def start(shape: Shape, members: Int[np.ndarray, "n"]) -> Outputs:
            batch = self.description.collate(shape, split, members)
            if reused and self.tower_reuse:
                members_outputs = {name: output[members] for name, output in reused.items()}
                batch = self.tower_reuse.with_outputs(batch, members_outputs)
            outputs = self._forward(shape, batch)
            return {name: outputs[name] for name in names}

        work = chunks.Pass(self._micro_batches(sizes, reuses_towers=bool(reused)), start)
        # Only a server warms up, and nobody watches it answer.
        (outputs,) = chunks.run_passes([work], shows_progress=not self._is_warm)
        return outputs

    def _micro_batches(self, sizes: Sizes, reuses_towers: bool) -> MicroBatches:
        """Returns the micro-batches in which examples of these sizes go through the model."""
        if not reuses_towers:
            return chunks.plan(sizes, self.shapes, self._cost_model, self._is_warm)
        if not self._reuses_every_encoder:
            return chunks.plan(sizes, self.reuse_shapes, self._cost_model, self._is_warm)
        # The head computes none of its inputs' tokens, so launching it is nearly all that it costs.
        cost_model = dataclasses.replace(self._cost_model, row_tokens=lambda group, length: 1)
        return chunks.plan(sizes, self.reuse_shapes, cost_model, self._is_warm)

    def _forward(self, shape: Shape, batch: Batch) -> Outputs:
        """Starts the forward pass on one micro-batch, reusing its "tower_outputs" if it has any."""
        raise NotImplementedError
