"""Ranks a run's inputs, and its tables' columns, by what the test score loses without them."""

from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float

from data_pipelines import missing
from data_pipelines.dataset import Index, Task
from data_pipelines.errors import UserError
from mmprompt_jax.evaluation import without_columns
from mmprompt_jax.reporting import bootstrap
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.reporting.wording import MetricFormat
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import Manifest, RunFolder
from mmprompt_jax.tasks import metrics

_MOST_ROWS = 50


def parts(
    folder: RunFolder, manifest: Manifest, test_logits: CaseLogits, trust_code: bool
) -> Iterator[ReportTable]:
    """Yields the table of the inputs, if there are several, and one of each table's columns."""
    index = test_logits.index
    complete = np.flatnonzero(index.cases == missing.COMPLETE)
    if len(manifest.modalities) > 1 and len(complete):
        logits = test_logits.logits[complete]
        without = {
            name: logits[:, test_logits.columns(np.array(1 << bit))]
            for bit, name in enumerate(manifest.modalities)
        }
        header, rows, scores = _ranking(manifest.task, index.take(complete), logits[:, 0], without)
        caption = (
            f"Each input is hidden in turn from the {len(complete):,} test examples that are "
            f"complete in the data. {scores}"
        )
        yield ReportTable(
            "inputs", "What each input is worth", caption, ["Input", *header], rows, 1
        )

    for table, columns in without_columns.columns_by_table(manifest).items():
        bit = manifest.modalities.index(table)
        if (index.cases >> bit & 1).all():
            continue
        name = f"columns_of_input_{bit}"
        title = f"What each column of {table} is worth"
        try:
            found = without_columns.column_logits(folder, manifest, test_logits, table, trust_code)
        except UserError as error:
            yield ReportTable(name, title, "The columns are not ranked.", [], [], 0, [str(error)])
            continue
        without = dict(zip(columns, found.without, strict=True))
        scored = index.take(found.positions)
        header, rows, scores = _ranking(manifest.task, scored, found.whole, without)
        caption = (
            f"Each column is left empty in turn in {len(scored):,} test examples, from which "
            f"nothing else is hidden. {scores}"
        )
        yield ReportTable(name, title, caption, ["Column", *header], rows, 1)


def _ranking(
    task: Task,
    index: Index,
    whole: Float[np.ndarray, "N C"],
    without: Mapping[str, Float[np.ndarray, "N C"]],
) -> tuple[list[str], list[list[str]], str]:
    """Returns the headings of the numbers, the ranked rows, and sentences for the caption.

    Args:
        task: What the logits predict.
        index: The scored examples.
        whole: Their logits with nothing taken away.
        without: Their logits without each input or column, by its name.
    """
    labels = index.labels
    assert labels is not None
    metric = MetricFormat(task.metric)
    each_once = np.ones((1, len(index)), int)
    lower_is_better = task.metric in metrics.LOWER_IS_BETTER
    whole_scorer = metrics.scorer(task, whole, labels)
    scores = {
        name: metrics.scorer(task, logits, labels)(each_once)[0] for name, logits in without.items()
    }
    ranked = sorted(scores, key=scores.__getitem__, reverse=lower_is_better)

    rows = []
    for name in ranked[:_MOST_ROWS]:
        scorer = metrics.scorer(task, without[name], labels)
        pair = (scorer, whole_scorer) if lower_is_better else (whole_scorer, scorer)
        lost = bootstrap.paired_difference([pair], index.items)
        interval = metric.interval(lost.low, lost.high)
        rows.append([name, metric.number(scores[name]), metric.number(lost.mean), interval])
    sentences = (
        f"With everything, the score is {metric.number(whole_scorer(each_once)[0])}. The interval "
        "is a bootstrap over the examples. Two that say the same may each seem worth little."
    )
    if len(ranked) > _MOST_ROWS:
        sentences += f" Of all {len(ranked):,}, the first {_MOST_ROWS} are shown."
    return [f"Test {metric.title} without it", "Lost", "95% interval"], rows, sentences
