"""Scores for all examples and for each case, as they are stored and printed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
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
    members = {"all": np.ones(len(cases), bool)}
    members |= {name: cases == case for case, name in enumerate(missing.case_names(modalities))}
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
    metric, found, forced = results["metric"], results["metrics"][split], {}
    shown = [metric, *(name for name in found["all"] if name not in (metric, "loss"))][:3]
    rows = [[split, "examples", *shown]]
    calibrated = results.get("calibrated", {}).get(split, {})
    rows[0] += ["calibrated"] * bool(calibrated)
    if split in results.get("every_case", {}):
        forced = results["every_case"][split]
        rows[0].append("if all were")
    for case, count in results["counts"][split].items():
        row = [case + "*" * (case in results["untrained_cases"]), str(count)]
        row += [_number((found[case] or {}).get(name)) for name in shown]
        row += [_number(calibrated.get(case))] * bool(calibrated)
        rows.append(row + [_number(forced.get(case))] * bool(forced))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    if forced:
        lines.append(
            f"The last column is the {metric} with every complete example put in that case."
        )
    if results["untrained_cases"]:
        lines.append("* Training never saw this case.")
    if kinds := results.get("by_type", {}).get(split):
        width = max(map(len, kinds))
        lines += ["", f"{metric} by type of question:"]
        lines += [f"{k:{width}}  {x['count']:8}  {_number(x['score'])}" for k, x in kinds.items()]
    return "\n".join(lines)


def _number(score: float | None) -> str:
    return "-" if score is None else f"{score:.4f}"
