"""Trains on the second half of a table, alone and from a run on the first half. Needs pandas.

python -m benchmarks.going_on --data=FOLDER --workdir=DIR

The folder has train.csv, val.csv and test.csv. Each way takes its learning rate by the mean
validation score, and only that rate is tested.
"""

import argparse
import pathlib
import statistics
from typing import Any

import pandas as pd

import mmprompt_jax
from mmprompt_jax.engine.resources import Resources

SEEDS = (0, 1, 2)
RATES = (2e-3, 5e-4)


def main(folder: pathlib.Path, workdir: pathlib.Path) -> None:
    """Prints the scores of training on the "first" half, the "second", and "both" in turn."""
    train, val, test = (pd.read_csv(folder / f"{split}.csv") for split in ("train", "val", "test"))
    middle = len(train) // 2
    resources = Resources()

    def run(halves: str, rate: float, seed: int, tested: bool) -> dict[str, Any]:
        """Trains or reopens one run, and returns its results."""
        settings = {"data.path": str(folder), "seed": seed, "train.test": tested}
        settings |= {"head.stack": False, "optimizer.head.learning_rate": rate}
        if halves == "both":
            settings["train.init_from"] = str(workdir / f"first-{RATES[0]}-{seed}")
        rows = train[:middle] if halves == "first" else train[middle:]
        config = mmprompt_jax.load_config("recipes/fast", settings)
        data = {"train": rows, "val": val, "test": test}
        return mmprompt_jax.train(config, workdir / f"{halves}-{rate}-{seed}", resources, data=data)

    def mean_score(halves: str, rate: float, split: str) -> float:
        """Prints each seed's score on a split, and returns their mean."""
        scores = [run(halves, rate, seed, tested=split == "test")[split]["all"] for seed in SEEDS]
        print(halves, rate, split, *(f"{score:.4f}" for score in scores), flush=True)
        return statistics.mean(scores)

    for halves in ("first", "second", "both"):
        rates = RATES[:1] if halves == "first" else RATES
        validation = {rate: mean_score(halves, rate, "val") for rate in rates}
        mean_score(halves, max(validation, key=validation.__getitem__), "test")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--data", "--workdir"):
        parser.add_argument(name, type=pathlib.Path, required=True)
    arguments = parser.parse_args()
    main(arguments.data, arguments.workdir)
