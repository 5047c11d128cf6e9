"""Prints finished runs' test scores side by side, as `make demo` does at its end.

    python examples/compare_runs.py "no prompts=runs/no_prompts" "prompts=runs/demo"

It only reads each run's results.json. To learn whether a gap is more than chance, sweep over seeds
and write a report.
"""

import json
import pathlib
import sys
from collections.abc import Mapping

WIDTH = 15


def comparison(workdirs: Mapping[str, str]) -> str:
    """Returns a table with a row for each case, and a column for each of the named runs."""
    runs = [
        json.loads(pathlib.Path(path, "results.json").read_text()) for path in workdirs.values()
    ]
    heading = f"test {runs[0]['metric']}"
    lines = [heading.ljust(WIDTH) + "".join(name.rjust(WIDTH) for name in workdirs)]
    for case, score in runs[0]["test"].items():
        if score is not None:  # A case without test examples has no score.
            scores = "".join(f"{run['test'][case]:{WIDTH}.4f}" for run in runs)
            lines.append(case.ljust(WIDTH) + scores)
    return "\n".join(lines)


if __name__ == "__main__":
    print()
    print(comparison(dict(argument.split("=", 1) for argument in sys.argv[1:])))
