"""Figures as plain data, and the one way in which they are drawn."""

import dataclasses
import io
import itertools
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib.figure
import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

PANELS_IN_A_ROW = 3
DOTS_AN_INCH = 160
# Okabe and Ito's colours, and markers to tell lines apart without them.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "s^Dv<>P*o"
_FIXED = {
    "No prompts": ("#6B6B6B", "o"),
    "Attention-level": (_COLOURS[0], _MARKERS[0]),
    "Input-level": (_COLOURS[1], _MARKERS[1]),
}
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "axes.axisbelow": True,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # A dollar sign in a user's text is only that.
    "text.usetex": False,
}


@dataclasses.dataclass(frozen=True)
class Series:
    label: str
    x: Sequence[float]
    y: Float[np.ndarray, "points"]
    band: Float[np.ndarray, "2 points"] | None = None
    # A "level" has one y and spans the panel; a "trace" is a line of too many points to mark.
    form: Literal["line", "dots", "level", "trace"] = "line"
    from_paper: bool = False


@dataclasses.dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    ticks: Mapping[float, str] | None = None
    logarithmic: bool = False


@dataclasses.dataclass(frozen=True)
class Figure:
    name: str  # Of its files.
    title: str
    caption: str
    panels: Sequence[Panel]
    share_y: bool = False

    def render(self) -> dict[str, bytes]:
        """Returns the content of its files, by suffix."""
        found = {}
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # Tables have the text.
            figure = self._draw()
            for suffix in ("png", "pdf"):
                data = io.BytesIO()
                undated = {"CreationDate": None} if suffix == "pdf" else None
                figure.savefig(data, format=suffix, dpi=DOTS_AN_INCH, metadata=undated)
                figure.set_layout_engine("none")  # Laying it out is the slow part.
                found[suffix] = data.getvalue()
        return found

    def _draw(self) -> matplotlib.figure.Figure:
        every = [series for panel in self.panels for series in panel.series]
        styles = _styles([series.label for series in every])
        keys = {
            label: Line2D([], [], **styles[label], **_KEYS[form])
            for label, form in {x.label: x.form for x in every if not x.from_paper}.items()
        }
        if any(series.from_paper for series in every):
            keys["Paper"] = Line2D([], [], color="black", marker="o", **_PAPER)

        columns = min(len(self.panels), PANELS_IN_A_ROW)
        rows, width = -(-len(self.panels) // columns), 4.2 + 2.2 * columns
        labels = [_wrap(label, 60) for label in keys]
        in_a_row = max(int(width / (0.7 + 0.08 * max(map(len, labels)))), 1)
        key_lines = -(-len(keys) // in_a_row) * max(label.count("\n") + 1 for label in labels)
        height = (3.2 if columns > 1 else 3.8) * rows + 0.25 * key_lines
        figure = matplotlib.figure.Figure((width, height), layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, sharey=self.share_y).ravel()
        for axes, panel in zip(grid, self.panels, strict=False):
            _draw_panel(axes, panel, styles, letters=int(10 * width / columns))
            if self.share_y and not axes.get_subplotspec().is_first_col():
                axes.set_ylabel("")
        for axes in grid[len(self.panels) :]:
            axes.remove()
        figure.legend(
            keys.values(), labels, loc="outside upper center", ncols=in_a_row, frameon=False
        )
        return figure


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matrix(Figure):
    """Counts of true classes by predicted ones, shaded by their share of the row."""

    panels: Sequence[Panel] = ()
    counts: Int[np.ndarray, "rows columns"]
    rows: Sequence[str]
    columns: Sequence[str]

    def _draw(self) -> matplotlib.figure.Figure:
        shares = self.counts / np.maximum(self.counts.sum(1, keepdims=True), 1)
        side = 1.6 + 0.4 * len(self.rows)
        figure = matplotlib.figure.Figure((side + 3.4, side), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        figure.colorbar(image, label="Share of the true class (%)", shrink=0.8)
        for row, column in zip(*np.nonzero(self.counts), strict=True):
            colour, count = (
                "white" if shares[row, column] > 0.55 else "black",
                self.counts[row, column],
            )
            axes.text(column, row, str(count), color=colour, size=8, ha="center", va="center")
        # Control characters and lone surrogates cannot be drawn.
        names = ["".join(x if x.isprintable() else " " for x in name) for name in self.rows]
        axes.set_yticks(range(len(names)), [x if len(x) <= 30 else f"{x[:29]}…" for x in names])
        axes.set_xticks(range(len(self.columns)), self.columns)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.grid(False)
        return figure


_PAPER: dict[str, Any] = {"linestyle": ":", "linewidth": 1.2, "markerfacecolor": "white"}
_KEYS: dict[str, dict[str, Any]] = {
    "line": {"markersize": 4.5},
    "dots": {"linestyle": ""},
    "level": {"linestyle": "--", "markersize": 0},
    "trace": {"linewidth": 1.2, "markersize": 0},
}


def _styles(labels: Sequence[str]) -> dict[str, dict[str, Any]]:
    used = [_FIXED[label] for label in labels if label in _FIXED]
    pairs = zip(itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    spare = (pair for pair in pairs if pair not in used)
    chosen = {label: _FIXED.get(label) or next(spare) for label in dict.fromkeys(labels)}
    return {label: {"color": color, "marker": marker} for label, (color, marker) in chosen.items()}


def _draw_panel(axes: Axes, panel: Panel, styles: Mapping[str, Any], letters: int) -> None:
    for series in panel.series:
        colour = styles[series.label]["color"]
        style = styles[series.label] | _PAPER if series.from_paper else styles[series.label]
        style = style | _KEYS[series.form]
        if series.form == "level":
            axes.axhline(series.y[0], **style | (_PAPER if series.from_paper else {}))
        else:
            axes.plot(series.x, series.y, **style)
        if series.band is None:
            continue
        low, high = series.band
        if series.form == "level":
            axes.axhspan(low[0], high[0], color=colour, alpha=0.12, linewidth=0)
        elif series.form == "dots" or len(series.x) == 1:
            axes.vlines(series.x, low, high, color=colour)
        else:
            axes.fill_between(series.x, low, high, color=colour, alpha=0.15, linewidth=0)

    axes.set_title(_wrap(panel.title, letters))
    axes.set_xlabel(_wrap(panel.x_label, letters))
    axes.set_ylabel(_wrap(panel.y_label, 36))
    if panel.logarithmic:
        axes.set_xscale("log")
        axes.minorticks_off()
    if panel.ticks is None:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        return
    room = max(letters // len(panel.ticks), 8)
    axes.set_xticks(list(panel.ticks), [_wrap(label, room) for label in panel.ticks.values()])
    if any(series.form == "dots" for series in panel.series):
        axes.set_xlim(-0.5, len(panel.ticks) - 0.5)
        axes.grid(False, axis="x")


def _wrap(text: str, letters: int) -> str:
    return "\n".join(textwrap.fill(line, letters, max_lines=4) for line in text.split("\n"))
