"""Scores finished runs of a recipe beside other learners on the same vectors, and ranks them.

python -m benchmarks.heads --out=heads.json --autogluon=.venv-autogluon/bin/python runs/*

Each argument is a folder with the runs `seed=N` of one dataset. The peers get each run's masks and
its encoders' vectors side by side, with a table's numbers and flags, and choose their settings on
validation. A dataset that the JSON file already has is not fitted again.
"""

import argparse
import functools
import itertools
import json
import pathlib
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy import special, stats
from sklearn import ensemble, linear_model

from benchmarks import peer
from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.formats import text_table
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.methods.stack import fitting, model
from mmprompt_jax.methods.stack import method as stack_method
from mmprompt_jax.methods.stack.learner import mean_and_scale
from mmprompt_jax.reporting.results import stored_logits
from mmprompt_jax.runs.folder import RunFolder
from mmprompt_jax.tasks import metrics
from mmprompt_jax.training.setup import Setup

OURS = "recipe"
AUTOGLUON = "AutoGluon"
AUTOGLUON_SECONDS = 300
RIDGE_PENALTIES = np.geomspace(1e-2, 1e3, 11)

Logits = Float[np.ndarray, "N C"]


class Rows(NamedTuple):
    """Holds a split as the peers get it. The channels of an absent input are NaN."""

    vectors: Float[np.ndarray, "N D"]
    labels: Shaped[np.ndarray, "N ..."]  # A regression's are standardised, as its logits are.


def rows_of(setup: Setup, examples: fitting.Examples) -> dict[str, Rows]:
    """Returns each split's rows. Every input is centred, and has a mean squared length of 1."""
    task = examples.task
    flags = fitting.table_flags(examples)
    training = zip(model.with_flags(examples.readings, flags), examples.present.T, strict=True)
    standardizations = [mean_and_scale(reading.vectors[has]) for reading, has in training]
    rows = {}
    for split in ("train", "val", "test"):
        readings = model.with_flags(stack_method.readings_of(setup, split), flags)
        present = missing.present(setup.cases(split, setup.settings.seed), setup.dataset.modalities)
        parts = []
        for reading, has, (mean, scale) in zip(readings, present.T, standardizations, strict=True):
            parts.append(np.where(has[:, None], (reading.vectors - mean) / scale, np.nan))
        labels = np.asarray(setup.dataset.splits[split].index.labels)
        if task.kind == "regression":
            labels = (labels - task.centre) / task.spread
        rows[split] = Rows(np.hstack(parts), labels)
    return rows


def recipe(examples: fitting.Examples, seed: int, stored: Logits) -> Logits:
    """Returns the test logits that a run has stored, after fitting its head again to time that."""
    fitting.fit(examples, seed)
    return stored


def linear(task: Task, train: Rows, val: Rows, test: Rows) -> Logits:
    """Returns the test logits of a logistic or ridge regression, with validation's best penalty."""
    vectors = np.nan_to_num(train.vectors)
    val_vectors = np.nan_to_num(val.vectors)
    if task.kind == "regression":
        ridges = [linear_model.Ridge(alpha).fit(vectors, train.labels) for alpha in RIDGE_PENALTIES]
        best = max(ridges, key=lambda ridge: ridge.score(val_vectors, val.labels))
        return best.predict(np.nan_to_num(test.vectors))[:, None]
    weights, biases = peer.best_regression(task, vectors, train.labels, val_vectors, val.labels)
    return np.nan_to_num(test.vectors) @ weights + biases


def boosting(task: Task, train: Rows, val: Rows, test: Rows) -> Logits:
    """Returns the test logits of scikit-learn's histogram boosting, stopped early on validation."""
    model_class = ensemble.HistGradientBoostingClassifier
    if task.kind == "regression":
        model_class = ensemble.HistGradientBoostingRegressor

    def fitted(train_labels: np.ndarray, val_labels: np.ndarray) -> Any:
        unfitted = model_class(max_iter=500, early_stopping=True, random_state=0)
        return unfitted.fit(train.vectors, train_labels, X_val=val.vectors, y_val=val_labels)

    if task.kind == "regression":
        return fitted(train.labels, val.labels).predict(test.vectors)[:, None]
    if task.kind == "multi_label":
        by_label = map(fitted, train.labels.T, val.labels.T)
        return np.stack([each.decision_function(test.vectors) for each in by_label], axis=1)
    return np.log(fitted(train.labels, val.labels).predict_proba(test.vectors) + 1e-12)


def autogluon(python: str, task: Task, train: Rows, val: Rows, test: Rows) -> Logits:
    """Returns the test logits of AutoGluon's tabular predictor, run by another interpreter."""
    script = pathlib.Path(__file__).with_name("autogluon_peer.py")
    with tempfile.TemporaryDirectory() as folder:
        arrays = {"train": train.vectors, "val": val.vectors, "test": test.vectors}
        arrays |= {"train_labels": train.labels, "val_labels": val.labels}
        np.savez(f"{folder}/rows.npz", allow_pickle=False, **arrays)
        arguments = [folder, task.kind, metric_of(task), str(AUTOGLUON_SECONDS)]
        subprocess.run([python, script, *arguments], check=True)
        predictions = np.load(f"{folder}/predictions.npy")
    if task.kind == "regression":
        return predictions
    probabilities = predictions.clip(1e-7, 1 - 1e-7)
    return special.logit(probabilities) if task.kind == "multi_label" else np.log(probabilities)


def metric_of(task: Task) -> str:
    """Returns the metric to compare by. For several labels it is one that needs no threshold."""
    return {"regression": "r2", "multi_label": "macro_ap"}.get(task.kind, task.metric)


def measure(workdirs: list[pathlib.Path], autogluon_python: str | None) -> dict:
    """Returns one dataset's "metric", and by learner the "scores" and "seconds" of each seed.

    The peers draw no random numbers of note, so they are fitted again only for other masks.
    AutoGluon is fitted for the first seed alone.
    """
    resources = Resources()
    scores: dict[str, list[float]] = {}
    seconds: dict[str, list[float]] = {}
    earlier_masks = np.zeros(0, bool)
    for workdir in workdirs:
        manifest = RunFolder(workdir).read_manifest()
        task = manifest.task
        setup = Setup(manifest.settings, resources)
        test_cases = setup.cases("test", manifest.settings.seed)
        stored = stored_logits(RunFolder(workdir), "test")
        examples = stack_method.examples_of(setup)

        ours = functools.partial(
            recipe, examples, manifest.settings.seed, stored.select(test_cases)
        )
        learners: dict[str, Callable[[], Logits]] = {OURS: ours}
        if not np.array_equal(examples.present, earlier_masks):
            rows = rows_of(setup, examples)
            arguments = task, rows["train"], rows["val"], rows["test"]
            learners["linear"] = functools.partial(linear, *arguments)
            learners["boosting"] = functools.partial(boosting, *arguments)
            if autogluon_python and workdir == workdirs[0]:
                learners[AUTOGLUON] = functools.partial(autogluon, autogluon_python, *arguments)
        earlier_masks = examples.present
        for name, learner in learners.items():
            started = time.perf_counter()
            logits = learner()
            seconds.setdefault(name, []).append(time.perf_counter() - started)
            score = metrics.scores(task, logits, np.asarray(stored.index.labels))[metric_of(task)]
            scores.setdefault(name, []).append(100 * (score or 0))
    return {"metric": metric_of(task), "scores": scores, "seconds": seconds}


def table(results: dict[str, dict]) -> str:
    """Returns each learner's mean score and longest fit on each dataset, and its mean rank."""
    names = list(next(iter(results.values()))["scores"])
    rows = [["data", "metric", *names]]
    ranks = []
    for dataset, result in results.items():
        means = [np.mean(result["scores"][name]) for name in names]
        longest = [max(result["seconds"][name]) for name in names]
        cells = itertools.starmap("{:.1f} ({:.0f} s)".format, zip(means, longest, strict=True))
        rows.append([dataset, result["metric"], *cells])
        ranks.append(stats.rankdata(-np.round(means, 6)))
    rows.append(["mean rank", "", *(f"{rank:.2f}" for rank in np.mean(ranks, axis=0))])
    return text_table.plain(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=pathlib.Path)
    parser.add_argument("--out", required=True, type=pathlib.Path, help="the JSON file")
    parser.add_argument("--autogluon", help="a Python that has autogluon.tabular")
    arguments = parser.parse_args()
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    for folder in arguments.folders:
        if folder.name not in results:
            results[folder.name] = measure(sorted(folder.glob("seed=*")), arguments.autogluon)
            arguments.out.write_text(json.dumps(results, indent=1))
    print(table(results))


if __name__ == "__main__":
    main()
