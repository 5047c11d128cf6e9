"""Where a run is scored otherwise than its task is: by a benchmark's rules, or by choice."""

import dataclasses

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError


class EveryClassTask(Task):
    """In its mean F1s, a class or an example with nothing true and nothing predicted counts 0."""


def with_rules_of(dataset: str, task: Task) -> Task:
    is_published = dataset == "mmimdb" and task.kind == "multi_label"
    return (EveryClassTask if is_published else Task)(**vars(task))


def scored_by(task: Task, metric: str) -> Task:
    """Returns the task with the main metric that `train.metric` names."""
    if metric == "auto":
        return task
    suitable = {
        "single_label": ["accuracy", "macro_f1", "macro_ap"] + ["auroc"] * (len(task.classes) == 2),
        "multi_label": ["macro_f1", "macro_ap"],
        "multiple_choice": ["accuracy"],
        "regression": ["mae"],
    }[task.kind]
    if metric not in (*suitable, "loss"):
        classes = f" of {len(task.classes):,} classes" * (task.kind == "single_label")
        raise UserError(
            f"train.metric={metric} does not suit a {task.kind} task{classes}. "
            f"Choose {', '.join(suitable)} or loss."
        )
    return dataclasses.replace(task, metric=metric)
