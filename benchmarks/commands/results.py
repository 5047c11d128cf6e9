"""Stores the measurements, lays them out as Markdown, and finds costs that outgrow the rows."""

import dataclasses
import json
import pathlib
from collections.abc import Sequence

from tabulate import tabulate

from benchmarks.commands.processes import Measurement

SIZES = ("small", "large")
COLD = "cold"
STATES = (COLD, "warm")
_COSTS = {"seconds": "time", "megabytes": "memory"}


@dataclasses.dataclass(frozen=True)
class Result:
    """Holds one measurement, and says what it is of."""

    dataset: str
    rows: int
    call: str
    measurement: Measurement
    # A comparison with the peers on OpenMoji has neither of these.
    size: str = ""
    state: str = ""

    def __str__(self) -> str:
        parts = self.dataset, f"{self.rows:,} rows", self.call, self.state
        return f"{', '.join(filter(None, parts))}: {self.cost}"

    @property
    def cost(self) -> str:
        """The time, and whichever of the memory, a request's time and the accuracy are known."""
        found = self.measurement
        parts = [f"{found['seconds']:.1f} s"]
        if "megabytes" in found:
            parts.append(f"{found['megabytes'] / 1000:.2f} GB")
        if "request_ms" in found:
            parts.append(f"{found['request_ms']:.1f} ms a request")
        if "accuracy" in found:
            parts.append(f"{found['accuracy']:.1%} right")
        return ", ".join(parts)


def write(path: pathlib.Path, results: Sequence[Result]) -> None:
    """Writes measurements to a JSON file."""
    path.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=2))


def read(path: pathlib.Path) -> list[Result]:
    """Returns the measurements that `write` put in a file."""
    return [Result(**fields) for fields in json.loads(path.read_text())]


def grown_too_fast(results: Sequence[Result]) -> list[str]:
    """Returns a sentence for each time or memory that has grown by a larger factor than the rows.

    A call's start-up is part of its cost, so this finds only growth that shows at these sizes.
    """
    smaller = {(x.dataset, x.call, x.state): x for x in results if x.size == "small"}
    sentences = []
    for large in results:
        small = smaller.get((large.dataset, large.call, large.state))
        if large.size != "large" or small is None:
            continue
        row_growth = large.rows / small.rows
        for key, cost in _COSTS.items():
            growth = large.measurement[key] / small.measurement[key]
            if growth > row_growth:
                sentences.append(
                    f"{large.call} on {large.dataset}, {large.state}, takes {growth:.1f} times "
                    f"the {cost} for {row_growth:.1f} times the rows."
                )
    return sentences


def tables(results: Sequence[Result]) -> str:
    """Returns a table for each dataset, and one for the comparisons with the peers."""
    by_size = [result for result in results if result.size]
    names = dict.fromkeys(result.dataset for result in by_size)
    texts = [_dataset_table([x for x in by_size if x.dataset == name]) for name in names]
    compared = [[result.call, result.cost] for result in results if not result.size]
    if compared:
        texts.append(tabulate(compared, ["On OpenMoji", "Cost"], "github"))
    return "\n\n".join(texts)


def _dataset_table(results: Sequence[Result]) -> str:
    """Returns a row for each call on one dataset, with a column for each size and state."""
    costs = {(result.call, result.rows, result.state): result.cost for result in results}
    columns = sorted({(result.rows, result.state) for result in results})
    header = [results[0].dataset, *(f"{rows:,} rows, {state}" for rows, state in columns)]
    calls = dict.fromkeys(result.call for result in results)
    lines = [[call, *(costs.get((call, *column), "") for column in columns)] for call in calls]
    return tabulate(lines, header, "github")
