"""Fits AutoGluon's tabular predictor for `heads.py`. It imports nothing of this project.

python autogluon_peer.py FOLDER TASK_KIND METRIC SECONDS

It reads FOLDER/rows.npz and writes FOLDER/predictions.npy. With several labels to a row, each label
gets its own predictor and an equal share of the time.
"""

import sys

import numpy as np
import pandas as pd
from autogluon.tabular import TabularPredictor

METRICS = {"auroc": "roc_auc", "macro_ap": "average_precision"}


def main(folder: str, kind: str, metric: str, seconds: str) -> None:
    """Fits with the default preset, which chooses its ensemble on the validation rows."""
    rows = np.load(f"{folder}/rows.npz")
    train, val, test = (
        pd.DataFrame(rows[name]).add_prefix("x") for name in ("train", "val", "test")
    )
    train_labels = rows["train_labels"].reshape(len(train), -1).T
    val_labels = rows["val_labels"].reshape(len(val), -1).T
    columns = []
    for number, (train_label, val_label) in enumerate(zip(train_labels, val_labels, strict=True)):
        predictor = TabularPredictor(
            "label",
            problem_type="regression" if kind == "regression" else None,
            eval_metric=METRICS.get(metric, metric),
            path=f"{folder}/{number}",
            verbosity=1,
            learner_kwargs={"label_count_threshold": 1},  # By default it drops rare classes.
        )
        predictor.fit(
            train.assign(label=train_label),
            tuning_data=val.assign(label=val_label),
            time_limit=float(seconds) / len(train_labels),
        )
        if kind == "regression":
            columns.append(predictor.predict(test).to_numpy()[:, None])
        else:
            probabilities = predictor.predict_proba(test).sort_index(axis=1).to_numpy()
            columns.append(probabilities[:, 1:] if kind == "multi_label" else probabilities)
    np.save(f"{folder}/predictions.npy", np.hstack(columns))


if __name__ == "__main__":
    main(*sys.argv[1:])
