"""Measures what quantising does to a run's validation score."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import Dataset
from data_pipelines.errors import UserError
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.evaluation import evaluate
from mmprompt_jax.prediction.predictor import Predictor
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.calibration import task_for_decisions
from mmprompt_jax.runs.trained import TrainedRun
from mmprompt_jax.tasks import scoring

ROWS_AT_ONCE = 64  # So that a large split's decoded images need not fit in memory.


class Int8Score(NamedTuple):
    """Holds the main metric of a run and of its quantised export, on the same rows."""

    metric: str
    rows: int
    of_run: float
    in_int8: float

    def __str__(self) -> str:
        return (
            f"On the {self.rows:,} validation rows, {self.metric} is {self.in_int8:.4f} in int8 "
            f"and {self.of_run:.4f} in the run ({self.in_int8 - self.of_run:+.4f})."
        )


def validation_data(run: TrainedRun, resources: Resources) -> Dataset:
    """Returns the run's dataset.

    Raises:
        UserError: If it cannot be read, or is other data than the run was trained on.
    """
    remedy = (
        "--int8 scores the export on the run's validation rows. If the data has moved, give "
        "--config.data.path."
    )
    try:
        dataset = resources.dataset(run.manifest.settings.data, run.preprocessor)
    except UserError as error:
        raise UserError(f"{remedy} {error}") from error
    if not evaluate.is_data_of(run, dataset):
        raise UserError(f"{remedy} This is not the data that the run was trained on.")
    return dataset


def measure(run: TrainedRun, dataset: Dataset, quantised: Predictor) -> Int8Score:
    """Scores the run and its export on the validation split, under the run's missing rule."""
    manifest = run.manifest
    settings = manifest.settings
    stored = evaluate.case_logits(run, dataset, "val", save_logits=lambda *_: None)
    cases = masks.cases_of(settings, stored.index, manifest.modalities, "val", settings.seed)
    examples = dataset.splits["val"].read(enumerate(cases.tolist()))
    parts = []
    while chunk := list(itertools.islice(examples, ROWS_AT_ONCE)):
        split = MemorySplit.of(chunk, manifest.modalities)
        parts.append(quantised.outputs(split, ["logits"])["logits"])

    task = manifest.task
    metric = task.metric
    # With several labels, the export decides by the calibrated thresholds and not by 0.5.
    calibration = run.calibration if task.kind == "multi_label" else None
    if calibration:
        task = task_for_decisions(task)
        metric = f"the calibrated {task.metric}"

    def score(logits: Float[np.ndarray, "N C"]) -> float:
        if calibration:
            logits = calibration.margins(logits, cases)
        labels = np.asarray(stored.index.labels)
        return scoring.summarize(task, manifest.modalities, logits, labels, cases)["scores"]["all"]

    of_run = score(stored.select(cases))
    return Int8Score(metric, len(cases), of_run, score(np.concatenate(parts)))
