"""Adjusts how a task is scored: to a benchmark's published rules, or to `train.metric`."""

import dataclasses

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError


class EveryClassTask(Task):
    """Marks a task whose mean F1s count every class and example, as MM-IMDb's published scores do.

    One with nothing true and nothing predicted then scores 0, where other tasks leave it out.
    """


class SentimentTask(Task):
    """Marks a regression on sentiment, which is also scored as two classes by its sign."""


def with_rules_of(dataset: str, task: Task) -> Task:
    """Returns the task as it is scored on the named dataset. Two benchmarks have rules."""
    if dataset == "mmimdb" and task.kind == "multi_label":
        return EveryClassTask(**vars(task))
    if dataset == "mosei" and task.kind == "regression":
        return SentimentTask(**vars(task))
    return Task(**vars(task))


def main_metrics(task: Task) -> list[str]:
    """Returns the metrics that can be this task's main one, besides the loss."""
    if task.kind == "single_label" and len(task.classes) == 2:
        return ["accuracy", "auroc", "macro_f1", "macro_ap"]
    return {
        "single_label": ["accuracy", "macro_f1", "macro_ap", "auroc"],
        "multi_label": ["macro_f1", "macro_ap", "auroc"],
        "multiple_choice": ["accuracy"],
        "regression": ["mae", "rmse", "r2"],
    }[task.kind]


def scored_by(task: Task, metric: str) -> Task:
    """Returns the task with `metric`, a value of `train.metric`, as its main metric.

    Raises:
      UserError: If the task has no such metric.
    """
    if metric == "auto":
        return task
    suitable = main_metrics(task)
    if metric not in (*suitable, "loss"):
        raise UserError(
            f"train.metric={metric} does not suit a {task.kind} task. "
            f"Choose {', '.join(suitable)} or loss."
        )
    return dataclasses.replace(task, metric=metric)
