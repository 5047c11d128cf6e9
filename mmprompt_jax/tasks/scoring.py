"""Scores a split as a whole and by missing case, and lays the scores out for files and consoles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from data_pipelines.formats import text_table
from mmprompt_jax.tasks import metrics

_METRICS_ON_CONSOLE = 3


def summarize(
    task: Task,
    modalities: Sequence[str],
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    cases: Int[np.ndarray, "N"],
) -> dict[str, Any]:
    """Scores all the examples together, and those of each missing case apart.

    Args:
      task: What the logits predict.
      modalities: The names of the inputs, from which the cases get their names.
      logits: The model's output for each example.
      labels: Each example's label.
      cases: The missing case in which each example was given to the model.

    Returns:
      The main metric under "scores", every metric under "metrics", and the number of examples
      under "counts". Each is a dict by "all" and by the name of the case. A case without examples
      has None for its scores.
    """
    if not np.isfinite(logits).all():
        raise UserError(
            "The model's outputs are not finite. Try a lower optimizer.*.learning_rate."
        )
    rows_by_case = {"all": np.ones(len(cases), bool), **missing.examples_by_case(cases, modalities)}
    summary: dict[str, Any] = {"scores": {}, "metrics": {}, "counts": {}}
    for case, rows in rows_by_case.items():
        scores = metrics.scores(task, logits[rows], labels[rows]) if rows.any() else None
        summary["scores"][case] = scores[task.metric] if scores else None
        summary["metrics"][case] = scores
        summary["counts"][case] = int(rows.sum())
    return summary


def as_results(split: str, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns one split's summary in the layout of results.json.

    There the main scores are at `results[split]`, and all else at `results[kind][split]`.
    """
    details = {kind: {split: value} for kind, value in summary.items() if kind != "scores"}
    return {split: summary["scores"], **details}


def table(results: dict[str, Any], split: str) -> str:
    """Returns one split of results.json as text for the console: a row for each case, and notes."""
    columns = _score_columns(results, split)
    rows = [[split, "examples", *columns]]
    for case in _shown_cases(results, split, columns):
        name = f"{case}*" if case in results["untrained_cases"] else case
        count = results["counts"][split][case]
        scores = [_format_score(by_case.get(case)) for by_case in columns.values()]
        rows.append([name, str(count), *scores])
    lines = [text_table.plain(rows), *_legend(results, split, columns), *caveats(results, split)]

    if by_type := results.get("by_type", {}).get(split):
        rows = [["type of question", "examples", results["metric"]]]
        for kind, entry in by_type.items():
            rows.append([kind, str(entry["count"]), _format_score(entry["score"])])
        lines += ["", text_table.plain(rows)]
    return "\n".join(lines)


def caveats(results: dict[str, Any], split: str) -> list[str]:
    """Returns a sentence for each thing in results.json that may distort the split's score."""
    sentences = _caveats_on_content(results, split) + _caveats_on_groups_and_times(results, split)
    if absent := results.get("absent_classes", {}).get(split):
        sentences.append(
            f"No {split} row has {text_table.name_classes(absent)}, so the score does not show "
            f"how well the model finds {'it' if len(absent) == 1 else 'them'}."
        )
    if case_alone := results.get("case_alone", {}).get(split):
        sentences.append(
            "The missing case alone predicts the label: knowing only which inputs a row lacks in "
            f"the data gives {results['metric']} {case_alone['score']:.4f}, and knowing nothing "
            f"{case_alone['baseline']:.4f}."
        )
    truncated = [
        f"{count:,} in {name}" for name, count in results.get("cut_texts", {}).items() if count
    ]
    if truncated:
        sentences.append(f"Texts cut to data.max_text_length: {', '.join(truncated)}.")
    return sentences


def _caveats_on_content(results: dict[str, Any], split: str) -> list[str]:
    """Returns sentences on the split's rows that training saw, as a whole or in some inputs."""
    seen = results.get("seen_in_training", {}).get(split, 0)
    if seen is None:
        return [
            f"The run has no record of its training rows, so it may have seen these {split} rows."
        ]
    these_rows = f"these {results['counts'][split]['all']:,} {split} rows"
    partial = results.get("seen_in_part", {}).get(split, {"rows": 0})
    sentences = []
    if whole := seen - partial["rows"]:
        sentences.append(
            f"Training saw {whole:,} of {these_rows}, or rows with the same content, which can "
            "flatter the score."
        )
    if partial["rows"]:
        inputs = " and ".join(
            f"the {name} of {count:,}" for name, count in partial["inputs"].items()
        )
        sentences.append(
            f"Training saw {inputs} of {these_rows}, in rows that differ otherwise. That flatters "
            "the score unless new rows will repeat as much."
        )
    return sentences


def _caveats_on_groups_and_times(results: dict[str, Any], split: str) -> list[str]:
    """Returns sentences on how the split breaks `data.columns.group` or `data.columns.time`."""
    these_rows = f"these {results['counts'][split]['all']:,} {split} rows"
    sentences = []
    if shared := results.get("shared_groups", {}).get(split):
        groups = "1 group" if shared["groups"] == 1 else f"{shared['groups']:,} groups"
        sentences.append(
            f"{shared['rows']:,} of {these_rows} are in {groups} that training also saw "
            "(data.columns.group), which can flatter the score."
        )
    if ungrouped := results.get("without_group", {}).get(split):
        sentences.append(
            f"{ungrouped:,} of {these_rows} have no group (data.columns.group), so training may "
            "have seen their relatives."
        )
    if early := results.get("before_training", {}).get(split):
        sentences.append(
            f"{early:,} of {these_rows} are earlier than some training rows (data.columns.time), "
            "which can flatter the score."
        )
    return sentences


def _score_columns(results: dict[str, Any], split: str) -> dict[str, metrics.Scores]:
    """Returns the console table's columns by heading, each with a score for each case."""
    main_metric = results["metric"]
    metrics_by_case = results["metrics"][split]
    other_metrics = [name for name in metrics_by_case["all"] if name not in (main_metric, "loss")]
    columns = {}
    for metric in [main_metric, *other_metrics][:_METRICS_ON_CONSOLE]:
        columns[metric] = {
            case: scores[metric] for case, scores in metrics_by_case.items() if scores
        }
    for heading, key in {"calibrated": "calibrated", "simulated": "every_case"}.items():
        if by_case := results.get(key, {}).get(split):
            columns[heading] = by_case
    return columns


def _shown_cases(
    results: dict[str, Any], split: str, columns: dict[str, metrics.Scores]
) -> list[str]:
    """Returns the cases that get a row in the console table: those with examples or any score."""
    return [
        case
        for case, count in results["counts"][split].items()
        if count or any(by_case.get(case) is not None for by_case in columns.values())
    ]


def _legend(results: dict[str, Any], split: str, columns: dict[str, metrics.Scores]) -> list[str]:
    """Returns the lines that explain the console table's less obvious columns and rows."""
    main_metric = results["metric"]
    metrics_by_case = results["metrics"][split]
    is_multi_label = "micro_f1" in metrics_by_case["all"]
    lines = []
    if "calibrated" in columns and is_multi_label and main_metric != "macro_f1":
        lines.append("calibrated: the macro_f1 of the decisions that predict makes.")
    if "simulated" in columns:
        lines.append(f"simulated: the {main_metric} with every complete example put in that case.")
    cases = _shown_cases(results, split, columns)
    if any(case.startswith("without_") for case in cases):
        lines.append("without_: all examples that lack this input, whatever else they lack.")
    if set(cases).intersection(results["untrained_cases"]):
        lines.append("* Training never saw this case.")
    return lines


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.4f}"
