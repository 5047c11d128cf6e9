"""Records the stacked head, which is fitted directly and takes no steps.

The fit is saved as the checkpoint of step 1, so that the run opens as any other does.
"""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from data_pipelines import missing
from data_pipelines.formats import text_table
from mmprompt_jax.evaluation.every_case import every_case
from mmprompt_jax.methods.stack import mixture
from mmprompt_jax.methods.stack.model import ALL_INPUTS, LearnerName
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runs import doubted_labels, out_of_fold
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.checkpoints import Checkpoints, Progress, checkpoint_id
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.runtime import processes
from mmprompt_jax.tasks import metrics
from mmprompt_jax.training.setup import Setup

logger = logging.getLogger(__name__)

SUMMARY = "head.json"
_STEP = 1
_NAMED_ROWS = 10
_LEARNER_TITLES = {
    "kernel": "kernel regression on {}",
    "words": "word counts of {}",
    "categories": "categories of {}",
    "trees": "boosted trees on {}",
    "network": "network on all inputs",
}


def record(
    setup: Setup,
    params: Params,
    seconds: float,
    folder: RunFolder,
    checkpoints: Checkpoints,
    check_lock: Callable[[], None],
) -> Progress:
    """Stores what the fit has shown, and then the checkpoint that marks the run as trained.

    Args:
        setup: The run, whose memories are the fitted stack.
        params: The run's trainable parameters, on the devices.
        seconds: How long encoding and fitting took.
        folder: The run's folder.
        checkpoints: Its checkpoints, of which there are none yet.
        check_lock: Raises if another job has taken the folder over.
    """
    logits = _out_of_fold_logits(setup, checkpoint_id(_STEP, params))
    summary = _summary(setup, logits)
    logger.info("%s", _describe(summary))

    def write() -> None:
        check_lock()
        folder.remove_derived()
        folder.write_json(SUMMARY, summary)
        out_of_fold.save(folder, logits)
        doubted_labels.save(folder, setup.manifest, logits, _absurd_labels(setup))

    processes.on_leader(write)
    progress = Progress(step=_STEP, best_step=_STEP, seconds=seconds)
    checkpoints.save(params, None, progress)
    return progress


def read_summary(folder: RunFolder) -> dict | None:
    """Returns a run's head.json, or None if its head is not stacked."""
    return folder.read_json(SUMMARY) if folder.has(SUMMARY) else None


def weights_table(summary: dict) -> list[list[str]]:
    """Returns a header, and a row for each learner with its weight in some missing cases."""
    weights = summary["weights"]
    rows = [["The head's weights, for rows with", *next(iter(weights.values()), ())]]
    for title, by_case in weights.items():
        rows.append([title, *(f"{weight:.2f}" if weight else "-" for weight in by_case.values())])
    return rows


def caveats(folder: RunFolder) -> list[str]:
    """Returns a sentence on each part of the training data that the run's head had to leave out."""
    summary = read_summary(folder)
    return summary["caveats"] if summary else []


def _out_of_fold_logits(setup: Setup, checkpoint: str) -> CaseLogits:
    """Returns the out-of-fold logits of the rows that were fitted on, in every case of each."""
    stack = setup.fitted_stack
    index = setup.dataset.splits["train"].index
    index = dataclasses.replace(index, cases=setup.cases("train", setup.settings.seed))
    index = index.take(np.flatnonzero(~stack.is_absurd))
    cases, is_filled = every_case(setup.engine, index)
    columns = [
        stack.held_out_logits(missing.present(column, setup.dataset.modalities))
        for column in cases.T
    ]
    logits = np.stack(columns, axis=1) + np.log(setup.manifest.class_weights or 1)
    table = np.where(is_filled[..., None], logits, np.nan).astype(np.float32)
    return CaseLogits(index, table, "out of fold", checkpoint, setup.engine.model.leave_one_out)


def _absurd_labels(setup: Setup) -> dict[str, float]:
    """Returns the labels of the training rows that were left out as absurd, by the rows' ids."""
    index = setup.dataset.splits["train"].index
    assert index.labels is not None
    is_absurd = setup.fitted_stack.is_absurd
    return dict(zip(index.ids[is_absurd].tolist(), index.labels[is_absurd].tolist(), strict=True))


def _summary(setup: Setup, logits: CaseLogits) -> dict:
    """Returns the content of head.json: the learners' weights, and the out-of-fold score."""
    task = setup.manifest.task
    modalities = setup.dataset.modalities
    stack = setup.fitted_stack.arrays
    shown = {"all inputs": np.ones(len(modalities), bool)}
    if len(modalities) > 1:
        alone = np.eye(len(modalities), dtype=bool)
        shown |= {f"only {name}": flags for name, flags in zip(modalities, alone, strict=True)}
    present = np.array(list(shown.values())) & stack["is_known"]

    weights = {}
    for number, key in enumerate(sorted(stack.get("learners", ()))):
        name = LearnerName.parse(key)
        by_case = mixture.weights(stack["mixture"], present)[:, number] * name.can_read(present)
        rounded = by_case.astype(float).round(2).tolist()
        weights[_title(name, modalities)] = dict(zip(shown, rounded, strict=True))
    assert logits.index.labels is not None
    scores = metrics.scores(task, logits.select(logits.index.cases), logits.index.labels)
    return {
        "weights": weights,
        "metric": task.metric,
        "out_of_fold": scores[task.metric],
        "learns_logarithm": "log_limit" in stack.get("scale", ()),
        "caveats": _caveats(setup),
    }


def _title(name: LearnerName, modalities: tuple[str, ...]) -> str:
    """Returns what the output calls a learner."""
    input_name = "" if name.input == ALL_INPUTS else modalities[name.input]
    title = _LEARNER_TITLES[name.kind].format(input_name)
    return f"{title}, from run -{name.age}" if name.age else title


def _caveats(setup: Setup) -> list[str]:
    """Returns sentences on the labels, classes and inputs from which nothing was learned."""
    stack = setup.fitted_stack
    sentences = []
    if absurd := _absurd_labels(setup):
        named = [f"{row} ({label:g})" for row, label in absurd.items()][:_NAMED_ROWS]
        sentences.append(
            f"The head leaves out {len(absurd):,} training rows whose labels lie far from all the "
            f"others: {', '.join(named)}{', ...' if len(absurd) > _NAMED_ROWS else ''}."
        )
    if stack.unlearned_classes:
        sentences.append(
            "The head learns nothing of a class with fewer than two training rows: "
            f"{text_table.name_classes(stack.unlearned_classes)}."
        )
    unknown = np.array(setup.dataset.modalities)[~stack.arrays["is_known"]]
    if len(unknown):
        sentences.append(
            f"The head ignores {', '.join(unknown)}, which too few training rows have."
        )
    if "learners" not in stack.arrays:
        sentences.append("No input predicts the label out of fold, so every row gets one answer.")
    if setup.warm_start and not any(
        LearnerName.parse(key).age for key in stack.arrays.get("learners", ())
    ):
        sentences.append(
            "Nothing of the run in train.init_from is used. Either it has seen many of these rows, "
            "or its learners read tables or features, or they add nothing to the new ones."
        )
    return sentences


def _describe(summary: dict) -> str:
    """Returns the summary in words, with a table of the weights."""
    lines = []
    if summary["weights"]:
        lines.append(text_table.plain(weights_table(summary)))
    if summary["learns_logarithm"]:
        lines.append("The labels are skewed, so the head learns their logarithm.")
    if summary["out_of_fold"] is not None:
        lines.append(f"Out of fold on train, {summary['metric']} is {summary['out_of_fold']:.4f}.")
    return "\n".join([*lines, *summary["caveats"]])
