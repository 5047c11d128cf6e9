import numpy as np

from data_pipelines.dataset import IMAGE_TEXT, Task
from mmprompt_jax.tasks import scoring


def test_the_console_shows_only_cases_with_examples_or_a_simulated_score():
    task, labels = Task("single_label", ("no", "yes"), "accuracy"), np.arange(2)
    summary = scoring.summarize(task, IMAGE_TEXT, np.eye(2), labels, np.zeros(2, int))
    summary["every_case"] = {"missing_text": 0.5}
    results = scoring.as_results("test", summary)
    results |= {"metric": "accuracy", "untrained_cases": ["missing_image"]}
    text = scoring.table(results, "test")
    assert "complete" in text and "missing_text" in text
    assert "missing_image" not in text and "Training never saw" not in text
