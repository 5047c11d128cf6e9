"""Scores finished runs beside logistic regressions on the same encoders. Needs scikit-learn.

python -m benchmarks.peer --split=test runs/best/seed=*

The peer takes each run's data, masks and calibration. It has one regression for each input, fitted
on every training row that shows it, and adds up what each says beyond the prior. Validation loss
chooses each one's penalty, and its weight in rows with several inputs.
"""

import argparse
import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Shaped
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from data_pipelines import missing
from data_pipelines.dataset import Task
from data_pipelines.formats import text_table
from mmprompt_jax.config import schema
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.evaluation.every_case import every_case
from mmprompt_jax.methods.kernel import vectors_of
from mmprompt_jax.reporting.results import stored_logits
from mmprompt_jax.runs import calibration, masks
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import Manifest, RunFolder
from mmprompt_jax.runs.training_rows import prior_logits
from mmprompt_jax.tasks import balance, metrics, objectives
from mmprompt_jax.training.setup import Setup

STRENGTHS = np.geomspace(0.125, 512, 13)  # scikit-learn's C, for rows of length 1 on average.


def regressions(
    vectors: Float[np.ndarray, "N D"], labels: Shaped[np.ndarray, "N ..."], classes: int
) -> Iterator[tuple[Float[np.ndarray, "D C"], Float[np.ndarray, "C"]]]:
    """Yields a logistic regression's weights and biases for each of the `STRENGTHS`.

    With several labels to a row, each label has its own regression. A class that cannot be learned,
    because no row has it, gets a very low bias.
    """
    is_multi_label = labels.ndim > 1
    targets = labels.T if is_multi_label else labels[None]
    models = [LogisticRegression(max_iter=1000, warm_start=True) for _ in targets]
    for strength in STRENGTHS:
        weights = np.zeros((vectors.shape[1], classes))
        biases = np.full(classes, -10.0)
        for number, (model, target) in enumerate(zip(models, targets, strict=True)):
            occurring = np.unique(target)
            if len(occurring) < 2:
                continue
            model.set_params(C=strength).fit(vectors, target)
            if is_multi_label:
                columns = np.array([number])
            else:
                # Of two classes, scikit-learn scores only the second, against a first at 0.
                biases[occurring] = 0
                columns = occurring[-len(model.coef_) :]
            weights[:, columns] = model.coef_.T
            biases[columns] = model.intercept_
        yield weights, biases


def best_regression(
    task: Task,
    vectors: Float[np.ndarray, "N D"],
    labels: Shaped[np.ndarray, "N ..."],
    val_vectors: Float[np.ndarray, "V D"],
    val_labels: Shaped[np.ndarray, "V ..."],
) -> tuple[Float[np.ndarray, "D C"], Float[np.ndarray, "C"]]:
    """Returns the weights and biases of the logistic regression with the least validation loss."""
    fits = []
    losses: list[float] = []
    for weights, biases in regressions(vectors, labels, len(task.classes)):
        fits.append((weights, biases))
        losses.append(metrics.losses(task, val_vectors @ weights + biases, val_labels).sum())
        if len(losses) > 1 and losses[-1] > losses[-2]:  # From here on it overfits.
            break
    return fits[np.argmin(losses)]


def peer_logits(manifest: Manifest, split: str, resources: Resources) -> dict[str, CaseLogits]:
    """Fits the peer on a run's data and masks, and returns its logits for "val" and `split`."""
    task = manifest.task
    modalities = manifest.modalities
    settings = manifest.settings
    unmasked = {f"missing.{name}.rate": 0.0 for name in ("train", "val", "test")}
    setup = Setup(schema.to_settings(schema.values_of(settings) | unmasked), resources)
    indexes = {name: setup.dataset.splits[name].index for name in ("train", "val", split)}
    vectors = {name: vectors_of(setup, split=name)["vectors"] for name in indexes}

    def present_under_masks(name: str) -> Bool[np.ndarray, "N M"]:
        cases = masks.cases_of(settings, indexes[name], modalities, name, settings.seed)
        return missing.present(cases, modalities)

    in_train = present_under_masks("train")
    in_val = present_under_masks("val")
    train_labels = np.asarray(indexes["train"].labels)
    val_labels = np.asarray(indexes["val"].labels)
    rates = metrics.flags(task, train_labels).mean(0).clip(1e-6, 1 - 1e-6)
    prior = special.logit(rates) if task.kind == "multi_label" else np.log(rates)

    def val_loss(logits: np.ndarray, rows: np.ndarray) -> float:
        return float(metrics.losses(task, logits[rows], val_labels[rows]).sum())

    def evidence_of(bit: int) -> dict[str, Float[np.ndarray, "N C"]]:
        """Fits one modality's regression, and returns its logits less the prior's, by split."""
        modality = modalities[bit]
        rows = in_train[:, bit]
        mean = vectors["train"][modality][rows].mean(0)
        scale = np.sqrt(vectors["train"][modality][rows].var(0).sum())
        inputs = {name: (vectors[name][modality] - mean) / scale for name in indexes}
        has_input = in_val[:, bit]
        weights, biases = best_regression(
            task,
            inputs["train"][rows],
            train_labels[rows],
            inputs["val"][has_input],
            val_labels[has_input],
        )
        return {name: inputs[name] @ weights + biases - prior for name in indexes}

    by_modality = [evidence_of(bit) for bit in range(len(modalities))]
    evidence = {name: np.stack([by_split[name] for by_split in by_modality], 1) for name in indexes}

    def combined(name: str, is_present: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the prior plus a split's evidence, weighted in rows with several inputs."""
        factors = is_present * np.where(is_present.sum(-1, keepdims=True) > 1, weights, 1)
        return prior + np.einsum("n...m,nmc->n...c", factors, evidence[name])

    best_weights = optimize.minimize(
        lambda weights: val_loss(combined("val", in_val, weights), np.arange(len(in_val))),
        np.full(len(modalities), 0.75),
        bounds=[(0, 2)] * len(modalities),
    ).x
    by_split = {}
    for name in {"val", split}:
        cases, _ = every_case(setup.engine, indexes[name])
        logits = combined(name, missing.present(cases, modalities), best_weights)
        by_split[name] = CaseLogits(
            indexes[name], logits, "", leave_one_out=setup.engine.model.leave_one_out
        )
    return by_split


def scores(
    folder: RunFolder, manifest: Manifest, logits: dict[str, CaseLogits], split: str
) -> list[float]:
    """Calibrates logits on validation as the run does, and scores them on `split`.

    Returns:
        The score of the decisions and the macro average precision, both in percent. Then how many
        of the probabilities near 0.7 were right, and how many of those there were.
    """
    settings = manifest.settings
    task = manifest.task
    weights = manifest.class_weights
    cases = {
        name: masks.cases_of(settings, stored.index, manifest.modalities, name, settings.seed)
        for name, stored in logits.items()
    }
    fitted = calibration.fit(
        settings.calibration, task, logits["val"], cases["val"], weights, prior_logits(folder)
    )
    decision_score = fitted.scores(task, manifest.modalities, logits[split], cases[split])["all"]
    labels = np.asarray(logits[split].index.labels)
    unweighted = balance.unweighted(logits[split].select(cases[split]), weights)
    tempered = fitted.temper(unweighted, cases[split])
    precision = metrics.scores(task, tempered, labels)["macro_ap"]
    is_near = abs(objectives.probabilities(task, tempered) - 0.7) < 0.05
    is_right = metrics.flags(task, labels)[is_near]
    return [100 * (decision_score or 0), 100 * (precision or 0), is_right.sum(), len(is_right)]


def main(workdirs: list[str], split: str, with_peer: bool = True) -> None:
    """Prints a table with the mean and each seed's scores, for the runs and for the peer."""
    scored: dict[str, list[list[float]]] = {"run": [], "peer": []}
    resources = Resources()
    for folder in map(RunFolder, workdirs):
        manifest = folder.read_manifest()
        stored = {name: stored_logits(folder, name) for name in ("val", split)}
        scored["run"].append(scores(folder, manifest, stored, split))
        if with_peer:
            unweighted = dataclasses.replace(manifest, class_weights=())
            logits = peer_logits(unweighted, split, resources)
            scored["peer"].append(scores(folder, unweighted, logits, split))

    def mean_and_each(values: np.ndarray) -> list[str]:
        return [f"{values.mean():.1f}", " ".join(f"{value:.1f}" for value in values)]

    rows = [[split, "decisions", "each", "macro_ap", "each", "right near 0.7"]]
    for name, by_seed in scored.items():
        if by_seed:
            decisions, precisions, right, near = np.array(by_seed).T
            counts = f"{right.sum():.0f} of {near.sum():.0f}"
            rows.append([name, *mean_and_each(decisions), *mean_and_each(precisions), counts])
    print(text_table.plain(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", nargs="+", help="calibrated runs that differ in their seeds")
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--no-peer", action="store_true", help="scores only the runs")
    arguments = parser.parse_args()
    main(arguments.workdirs, arguments.split, not arguments.no_peer)
