"""Lays out rows of text in columns."""

from collections.abc import Sequence

import tabulate


def plain(rows: Sequence[Sequence[str]], labels: int = 1, form: str = "plain") -> str:
    """The first row is the header. `labels` columns of words go left, and the numbers right."""
    align = ["left"] * labels + ["right"] * (len(rows[0]) - labels)
    return tabulate.tabulate(
        rows, "firstrow", form, colalign=align, disable_numparse=True, preserve_whitespace=True
    )
