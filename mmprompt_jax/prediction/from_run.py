"""Predicts with a run and its backbone, without TensorFlow or the training data."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array, Float

from data_pipelines.batching.collate import Batch
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from mmprompt_jax.engine import auxiliary, named_outputs
from mmprompt_jax.engine.inference import forward
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.evaluation.gains import GainModel
from mmprompt_jax.evaluation.held_out import HeldOut
from mmprompt_jax.prediction.description import ModelDescription, shapes_of, standard_lengths
from mmprompt_jax.prediction.predictor import Outputs, Predictor
from mmprompt_jax.prediction.row_statistics import RowStatistics
from mmprompt_jax.prediction.tower_reuse import TowerReuse
from mmprompt_jax.prediction.tower_runner import TowerRunner
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runs.training_rows import TrainingRows
from mmprompt_jax.runtime import processes

logger = logging.getLogger(__name__)

# The most lengths for a tower whose shapes are compiled only as they are needed. A sound's lengths
# span three powers of ten, so that with fewer, much of the work would be padding.
MAX_LENGTHS_ON_DEMAND = 32


class RunPredictor(Predictor):
    """Predicts with the Flax model and the parameters of a trained run."""

    def __init__(self, run: trained.TrainedRun):
        """Describes an opened run's model from its manifest, preprocessor and calibration."""
        manifest = run.manifest
        layout = auxiliary.layout_for_prediction(run.engine)
        specs = {spec.name: spec for spec in manifest.features}
        description = ModelDescription(
            task=Task(**vars(manifest.task)),  # This drops a benchmark's rules for scoring.
            data=manifest.settings.data,
            preprocessor=run.preprocessor.with_features(specs, manifest.settings.data.frames),
            layout=layout,
            lengths=standard_lengths(layout, manifest.modalities),
            features=manifest.features,
            class_weights=manifest.class_weights,
            calibration=run.calibration,
            untrained_cases=tuple(manifest.untrained_cases),
        )
        super().__init__(description, run.engine.cost_model, run.engine.accelerated)
        self.run = run
        self.settings = manifest.settings
        _warn_of_unrecorded_class_weights(run)

    @functools.cached_property
    def statistics(self) -> RowStatistics:
        """The prior of the run's training rows, and what is fitted on its held-out rows."""
        training_rows = TrainingRows.load(self.run.folder)
        prior_logits = training_rows.guesses[-1].tolist() if training_rows else None
        try:
            held_out = HeldOut.load(self.run.folder, self.run.manifest)
        except UserError as error:
            return RowStatistics(prior_logits, why_not_fitted=str(error))
        return RowStatistics(prior_logits, Conformal.fit(held_out), GainModel.fit(held_out))

    @functools.cached_property
    def tower_reuse(self) -> TowerReuse | None:
        """Which towers need run only once for a row, whatever else of it is hidden."""
        towers = named_outputs.reusable_towers(self.run.engine.model, self.run.params)
        if not towers:
            return None
        runs_encoder = bool(named_outputs.encoder_names(self.run.engine.model) - towers.keys())
        return TowerReuse.of(self.description, towers, runs_encoder)

    @functools.cached_property
    def towers(self) -> TowerRunner | None:
        """What runs each tower apart from the head, or None if the model must run as a whole."""
        reuse = self.tower_reuse
        if not (reuse and reuse.tower_lengths):
            return None
        lengths_on_demand = reuse.lengths_of_towers(self.description, MAX_LENGTHS_ON_DEMAND)
        return TowerRunner(
            self.description,
            dict(zip(reuse.inputs, reuse.widths, strict=True)),
            self._forward_tower,
            self._cost_model,
            shapes_of(reuse.tower_lengths, self._cost_model, self._accelerated),
            shapes_of(lengths_on_demand, self._cost_model, self._accelerated),
        )

    def _forward_tower(self, name: str, shape: Shape, batch: Batch) -> Float[Array, "B 1 width"]:
        """Starts one input's tower on a micro-batch.

        Its program keeps only the parameters that it reads. So it is the same for every head, and
        runs share it through JAX's cache of programs.
        """
        return forward(self.run.params, batch, self.run.engine, named_outputs.OneTower(name))

    def _forward(self, shape: Shape, batch: Batch) -> Outputs:
        """Starts the forward pass on one micro-batch, reusing its "tower_outputs" if it has any."""
        engine = self.run.engine
        function = named_outputs.function_for(engine.model, batch)
        return forward(self.run.params, batch, engine, function)


def open_run(folder: RunFolder, overrides: Mapping[str, Any], trust_code: bool) -> RunPredictor:
    """Opens a run for predicting on one device. The arguments are those of `opening.load`."""
    manifest = trained.read_manifest(folder, overrides, trust_code)
    processes.use_compilation_cache(manifest.settings.runtime)
    return RunPredictor(trained.open_run(folder, manifest, Resources(), jax.local_devices()[:1]))


def _warn_of_unrecorded_class_weights(run: trained.TrainedRun) -> None:
    """Warns if a run balanced its classes, but stored too little to undo that in probabilities."""
    settings = run.manifest.settings
    # Temperatures that name no checkpoint were fitted by an earlier release.
    has_old_temperatures = (
        settings.calibration.temperatures and run.calibration and not run.calibration.checkpoint
    )
    if settings.loss.balance and (has_old_temperatures or not run.manifest.class_weights):
        logger.warning(
            "This run did not record its class weights, so its probabilities are skewed. "
            "Repeat its train command, which mends that and trains nothing."
        )
