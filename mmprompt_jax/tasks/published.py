"""Where a benchmark's authors score it differently from how we score other data."""

from data_pipelines.dataset import Task


class EveryClassTask(Task):
    """In its mean F1s, a class or an example with nothing true and nothing predicted counts 0."""


def with_rules_of(dataset: str, task: Task) -> Task:
    is_published = dataset == "mmimdb" and task.kind == "multi_label"
    return (EveryClassTask if is_published else Task)(**vars(task))
