"""Measures the coverage of prediction sets, and the worth of collecting inputs by expected gain.

It reads the stored logits of finished runs, which should differ only in their seeds:

    python -m benchmarks.uncertainty runs/openmoji/seed=*
"""

import argparse
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines import missing
from data_pipelines.formats import text_table
from mmprompt_jax.evaluation import completion, coverage
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.evaluation.gains import GainModel
from mmprompt_jax.evaluation.held_out import HeldOut
from mmprompt_jax.runs import masks
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder

SHARE_COMPLETED = 0.2
RANDOM_ORDERS = 200


class Measured(NamedTuple):
    """Holds what one run reaches on its test split."""

    by_case: dict[str, coverage.CaseCoverage]
    gains: dict[str, float]  # The change in the main metric, by the order of completing.


def measure(workdir: str, level: float) -> Measured:
    """Returns a run's coverage and gains on test, under the test masks of its own seed."""
    folder = RunFolder(workdir)
    manifest = folder.read_manifest()
    settings = manifest.settings
    held_out = HeldOut.load(folder, manifest)
    test = CaseLogits.load(folder, "test")
    if test is None:
        raise SystemExit(f"{workdir} has not been tested.")
    cases = masks.cases_of(settings, test.index, manifest.modalities, "test", settings.seed)

    names = missing.case_names(manifest.modalities)
    by_case = coverage.by_case(held_out, Conformal.fit(held_out), test, cases, level)
    trials = np.tile(cases, (RANDOM_ORDERS, 1))
    curves = completion.curves(held_out, GainModel.fit(held_out), test, trials)
    point = completion.SHARES.index(SHARE_COMPLETED)
    gains = {order: float((curve[point] - curve[0]).mean()) for order, curve in curves.items()}
    return Measured({names[case]: found for case, found in by_case.items()}, gains)


def coverage_table(runs: Sequence[Measured]) -> str:
    """Returns each case's mean coverage with its range over the runs, and its mean size."""
    by_case = collections.defaultdict(list)
    for run in runs:
        for case, found in run.by_case.items():
            by_case[case].append(found)

    def cells(results: Sequence[coverage.Reached]) -> list[str]:
        """Returns the mean number of rows, the coverage and the size as text."""
        rows, shares, sizes = np.array(results).T
        if not rows.any():
            return ["0", "-", "-"]
        spread = f"{np.nanmin(shares):.1%} to {np.nanmax(shares):.1%}"
        mean_coverage = f"{np.nanmean(shares):.1%} ({spread})"
        return [f"{rows.mean():.0f}", mean_coverage, f"{np.nanmean(sizes):.3g}"]

    table = [["case", "rows", "coverage", "size", "simulated rows", "coverage", "size"]]
    for case, results in by_case.items():
        masked, simulated = zip(*results, strict=True)
        table.append([case, *cells(masked), *cells(simulated)])
    return text_table.plain(table)


def main() -> None:
    """Prints the coverage in each case, and the gain from completing a fifth of the rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", nargs="+")
    parser.add_argument("--coverage", type=float, default=0.9)
    args = parser.parse_args()
    runs = [measure(workdir, args.coverage) for workdir in args.workdirs]
    print(coverage_table(runs))
    by_gain = np.mean([run.gains[completion.BY_GAIN] for run in runs])
    at_random = np.mean([run.gains[completion.AT_RANDOM] for run in runs])
    if at_random:
        print(
            f"Completing {SHARE_COMPLETED:.0%} of the incomplete rows changes the score by "
            f"{by_gain:+.4f} in the order of gain and {at_random:+.4f} at random: "
            f"{by_gain / at_random:.2f} times as much."
        )


if __name__ == "__main__":
    main()
