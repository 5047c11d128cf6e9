"""Takes over the learners of the run in `train.init_from`, to be weighed beside the new ones.

A stack holds no rows to fit again, so this is how the earlier rows still count. A learner is taken
over only if it reads pretrained encoders alone: tables and features are scaled by each run's own
training rows, so the same cells give other vectors now.
"""

from collections.abc import Sequence

import numpy as np

from data_pipelines.dataset import Task
from data_pipelines.inputs import TOWERS
from mmprompt_jax.methods.stack.learner import Arrays
from mmprompt_jax.methods.stack.model import ALL_INPUTS, LearnerName, StackArrays

MAX_SEEN_SHARE = 0.05  # Of the new rows, so many may have an input that the earlier run saw.


def learners_of(
    stack: StackArrays, old_task: Task, new_task: Task, kinds: Sequence[str]
) -> dict[LearnerName, Arrays]:
    """Returns an earlier stack's usable learners, with their outputs matched to the new classes.

    A new class gets the score 0 from them. A regression's learners suit no other kind of task.
    """
    if (old_task.kind == "regression") != (new_task.kind == "regression"):
        return {}
    to_new_classes = np.equal.outer(old_task.classes, new_task.classes).astype(np.float32)
    learners = {}
    for key, learner in stack.get("learners", {}).items():
        name = LearnerName.parse(key)
        kinds_read = kinds if name.input == ALL_INPUTS else [kinds[name.input]]
        if all(kind in TOWERS for kind in kinds_read):
            arrays = dict(learner["arrays"])
            for by_class in arrays.keys() & {"weights", "bias"}:
                arrays[by_class] = arrays[by_class] @ to_new_classes
            learners[name._replace(age=name.age + 1)] = arrays
    return learners
