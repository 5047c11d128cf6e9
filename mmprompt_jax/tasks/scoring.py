"""Scores for all examples and for each case, as they are stored and printed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from data_pipelines.formats import text_table
from mmprompt_jax.tasks import metrics


def summarize(
    task: Task,
    modalities: Sequence[str],
    logits: Float[np.ndarray, "N C"],
    labels: Shaped[np.ndarray, "N ..."],
    cases: Int[np.ndarray, "N"],
) -> dict[str, Any]:
    """Returns the main "scores", all "metrics" and the "counts", each by "all" and by case."""
    if not np.isfinite(logits).all():
        raise UserError(
            "The model's outputs are not finite. Try a lower optimizer.*.learning_rate."
        )
    members = {"all": np.ones(len(cases), bool), **missing.members(cases, modalities)}
    found = {
        name: metrics.scores(task, logits[rows], labels[rows]) if rows.any() else None
        for name, rows in members.items()
    }
    return {
        "scores": {name: scores and scores[task.metric] for name, scores in found.items()},
        "metrics": found,
        "counts": {name: int(rows.sum()) for name, rows in members.items()},
    }


def as_results(split: str, summary: dict[str, Any]) -> dict[str, Any]:
    """Files one split's summary as results.json does: scores on top, the rest by kind."""
    details = {kind: {split: value} for kind, value in summary.items() if kind != "scores"}
    return {split: summary["scores"], **details}


def table(results: dict[str, Any], split: str) -> str:
    """Lays out one split of results.json for the console."""
    metric, found = results["metric"], results["metrics"][split]
    shown = [metric, *(name for name in found["all"] if name not in (metric, "loss"))][:3]
    columns = {name: {case: x and x[name] for case, x in found.items()} for name in shown}
    for title, kind in ("calibrated", "calibrated"), ("simulated", "every_case"):
        if scores := results.get(kind, {}).get(split):
            columns[title] = scores
    rows = [[split, "examples", *columns]]
    for case, count in results["counts"][split].items():
        name = case + "*" * (case in results["untrained_cases"])
        rows.append([name, str(count), *(_number(x.get(case)) for x in columns.values())])
    lines = [text_table.plain(rows)]
    if "calibrated" in columns and "micro_f1" in found["all"] and metric != "macro_f1":
        lines.append("calibrated: the macro_f1 of the decisions that predict makes.")
    if "simulated" in columns:
        lines.append(f"simulated: the {metric} with every complete example put in that case.")
    if any(case.startswith("without_") for case in found):
        lines.append("without_: all examples that lack this input, whatever else they lack.")
    if found.keys() & results["untrained_cases"]:
        lines.append("* Training never saw this case.")
    lines += caveats(results, split)
    if kinds := results.get("by_type", {}).get(split):
        rows = [[kind, str(x["count"]), _number(x["score"])] for kind, x in kinds.items()]
        lines += ["", text_table.plain([["type of question", "examples", metric], *rows])]
    return "\n".join(lines)


def caveats(results: dict[str, Any], split: str) -> list[str]:
    """Returns what a reader of a split's score has to know, a sentence for each thing."""
    lines, total = [], results["counts"][split]["all"]
    seen = results.get("seen_in_training", {}).get(split, 0)
    if seen is None:
        lines.append("The run has no record of its training rows, so it may have seen these.")
    elif seen:
        lines.append(
            f"Training saw {seen:,} of these {total:,} {split} rows, or rows with the same "
            "content, which can flatter the score."
        )
    if alone := results.get("case_alone", {}).get(split):
        lines.append(
            "The missing case alone predicts the label: knowing only what a row lacks in the "
            f"data gives {results['metric']} {alone['score']:.4f}, and knowing nothing "
            f"{alone['baseline']:.4f}."
        )
    if cut := [f"{n:,} in {name}" for name, n in results.get("cut_texts", {}).items() if n]:
        lines.append(f"Texts cut to data.max_text_length: {', '.join(cut)}.")
    return lines


def _number(score: float | None) -> str:
    return "-" if score is None else f"{score:.4f}"
