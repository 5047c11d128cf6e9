"""Ranks the training rows by how much their out-of-fold predictions doubt their labels."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.formats import spreadsheet
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import LABELS_TO_CHECK, Manifest, RunFolder
from mmprompt_jax.tasks import balance, metrics, objectives

_HEADER = ("id", "case", "label", "suggestion", "doubt")


def doubts(
    task: Task, logits: Float[np.ndarray, "N C"], labels: np.ndarray
) -> Float[np.ndarray, "N"]:
    """Returns how unlikely each row's label is, given its out-of-fold logits.

    For one label, that is the likeliest other class's probability less the label's, from -1 to 1.
    With several labels it is the same for the label that is most in doubt. For a regression it is
    the size of the error.
    """
    if task.kind == "regression":
        return abs(objectives.decide(task, logits) - labels)
    probabilities = objectives.probabilities(task, logits)
    if task.kind == "multi_label":
        return (2 * abs(probabilities - labels) - 1).max(1)
    is_label = metrics.flags(task, labels)
    return np.where(is_label, 0, probabilities).max(1) - probabilities[is_label]


def save(
    folder: RunFolder, manifest: Manifest, out_of_fold: CaseLogits, absurd: Mapping[str, float]
) -> None:
    """Writes every training row to a CSV file, the most doubted first.

    Args:
        folder: The run's folder.
        manifest: The run's manifest.
        out_of_fold: The logits of the rows that were fitted on.
        absurd: A regression's labels that were left out, by the rows' ids. They head the list.
    """
    task = manifest.task
    index = out_of_fold.index
    assert index.labels is not None
    logits = balance.unweighted(out_of_fold.select(index.cases), manifest.class_weights)
    row_doubts = doubts(task, logits, index.labels)

    def cells(decisions: np.ndarray) -> list:
        """Returns labels or predictions as a table of the user's would have them."""
        if task.kind == "regression":
            return [float(f"{value:.7g}") for value in decisions]
        if task.kind == "single_label":
            return objectives.name_decisions(task, decisions)
        separator = manifest.settings.data.label_separator
        return [separator.join(names) for names in objectives.name_decisions(task, decisions > 0)]

    labels = cells(index.labels)
    suggestions = cells(objectives.decide(task, logits))
    case_names = missing.case_names(manifest.modalities)
    rows: list[tuple] = [(row_id, "", label, "", "") for row_id, label in absurd.items()]
    for row in np.argsort(-row_doubts, kind="stable"):
        doubt = float(f"{row_doubts[row]:.4g}")
        rows.append(
            (index.ids[row], case_names[index.cases[row]], labels[row], suggestions[row], doubt)
        )
    spreadsheet.write_csv(folder.path / LABELS_TO_CHECK, _HEADER, rows)
