"""Describes a report's figures as plain data, and draws them with Matplotlib."""

import dataclasses
import io
import math
import re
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

from mmprompt_jax.reporting.styles import Style, styles_by_label

# A "line" joins marked points, and "dots" are not joined. A "level" has one y and spans the panel.
# A "trace" is a line with too many points to mark.
SeriesForm = Literal["line", "dots", "level", "trace"]

_PANELS_PER_ROW = 3
_DOTS_PER_INCH = 160
_LONGEST_CLASS_NAME = 30
_SHORTEST_TICK = 7  # In characters. Numbers such as 0.014% always stand upright.

_FORM_STYLES: dict[str, Style] = {
    "line": {"markersize": 4.5},
    "dots": {"linestyle": ""},
    "level": {"linestyle": "--", "markersize": 0},
    "trace": {"linewidth": 1.2, "markersize": 0},
}
_PAPER_STYLE: Style = {"linestyle": ":", "linewidth": 1.2, "markerfacecolor": "white"}
_MATPLOTLIB_SETTINGS: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "axes.axisbelow": True,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # A dollar sign in a user's text must not start a formula.
    "text.usetex": False,
}


@dataclasses.dataclass(frozen=True)
class Series:
    """Holds the points of one line, or one set of dots, in a panel."""

    label: str  # Series with the same label share a colour and an entry in the legend.
    x: Sequence[float]
    y: Float[np.ndarray, "points"]
    band: Float[np.ndarray, "2 points"] | None = None  # The low and high ends of a shaded range.
    form: SeriesForm = "line"
    from_paper: bool = False  # Published scores are drawn dotted, with hollow markers.
    method: str = ""  # The title of the method whose colour it has, if that is not its label.


@dataclasses.dataclass(frozen=True)
class Panel:
    """Holds one plot of a figure."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    ticks: Mapping[float, str] | None = None  # Labels by position on x. None marks whole numbers.
    logarithmic: bool = False  # Whether the x axis is.


@dataclasses.dataclass(frozen=True)
class Figure:
    """Holds one figure of a report: panels in rows, under a common legend."""

    name: str  # The name of its files, without a suffix.
    title: str
    caption: str
    panels: Sequence[Panel]
    share_y: bool = False
    # The titles of all the report's methods, so that each has one colour in all its figures.
    every_method: Sequence[str] = ()

    def render(self) -> dict[str, bytes]:
        """Draws the figure, and returns the content of its files by suffix: "png" and "pdf"."""
        contents = {}
        with matplotlib.rc_context(_MATPLOTLIB_SETTINGS), warnings.catch_warnings():
            # The font lacks some scripts. The tables show the same text, so that needs no warning.
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")
            figure = self._draw()
            for suffix in ("png", "pdf"):
                buffer = io.BytesIO()
                # Without a date, the same report gives the same file.
                metadata = {"CreationDate": None} if suffix == "pdf" else None
                figure.savefig(buffer, format=suffix, dpi=_DOTS_PER_INCH, metadata=metadata)
                figure.set_layout_engine("none")  # Laying it out is slow, so it is done only once.
                contents[suffix] = buffer.getvalue()
        return contents

    def _draw(self) -> matplotlib.figure.Figure:
        """Returns the Matplotlib figure, sized to fit its panels and its legend."""
        every_series = [series for panel in self.panels for series in panel.series]
        method_by_label = {series.label: series.method or series.label for series in every_series}
        styles = styles_by_label(method_by_label, self.every_method)
        legend = _legend_entries(self.panels, styles)
        labels = [_wrap(label, 60) for label in legend]

        # Sizes are in inches, and a character takes about 0.08 of one.
        columns = min(len(self.panels), _PANELS_PER_ROW)
        rows = math.ceil(len(self.panels) / columns)
        width = 4.2 + 2.2 * columns
        entry_width = 0.7 + 0.08 * max(map(len, labels), default=0)
        legend_columns = max(int(width / entry_width), 1)
        lines_per_entry = max((label.count("\n") + 1 for label in labels), default=0)
        legend_lines = math.ceil(len(legend) / legend_columns) * lines_per_entry
        height = (3.2 if columns > 1 else 3.8) * rows + 0.25 * legend_lines

        figure = matplotlib.figure.Figure((width, height), layout="constrained")
        grid = figure.subplots(rows, columns, squeeze=False, sharey=self.share_y).ravel()
        for axes, panel in zip(grid, self.panels, strict=False):
            _draw_panel(axes, panel, styles, line_length=int(10 * width / columns))
            if self.share_y and not axes.get_subplotspec().is_first_col():
                axes.set_ylabel("")
        for unused_axes in grid[len(self.panels) :]:
            unused_axes.remove()
        if legend:
            figure.legend(
                legend.values(),
                labels,
                loc="outside upper center",
                ncols=legend_columns,
                frameon=False,
            )
        return figure


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConfusionMatrix(Figure):
    """Holds counts of true classes by predicted ones, to be shaded by their share of the row."""

    panels: Sequence[Panel] = ()
    counts: Int[np.ndarray, "rows columns"]
    row_names: Sequence[str]
    column_names: Sequence[str]

    def _draw(self) -> matplotlib.figure.Figure:
        """Returns the Matplotlib figure: a shaded grid, with each count written in its cell."""
        shares = self.counts / np.maximum(self.counts.sum(1, keepdims=True), 1)
        side = 1.6 + 0.4 * len(self.row_names)
        figure = matplotlib.figure.Figure((side + 3.4, side), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        figure.colorbar(image, label="Share of the true class (%)", shrink=0.8)
        for row, column in zip(*np.nonzero(self.counts), strict=True):
            colour = "white" if shares[row, column] > 0.55 else "black"
            count = str(self.counts[row, column])
            axes.text(column, row, count, color=colour, size=8, ha="center", va="center")
        axes.set_yticks(range(len(self.row_names)), list(map(_drawable_name, self.row_names)))
        axes.set_xticks(range(len(self.column_names)), self.column_names)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.grid(False)
        return figure


def _legend_entries(panels: Sequence[Panel], styles: Mapping[str, Style]) -> dict[str, Line2D]:
    """Returns a sample line for each label, and one for all the series that are from the paper.

    Dots that are named by the tick below them need none.
    """
    entries = {}
    for panel in panels:
        tick_labels = (panel.ticks or {}).values()
        for series in panel.series:
            is_named_by_tick = series.form == "dots" and series.label in tick_labels
            if not (series.from_paper or is_named_by_tick):
                style = styles[series.label] | _FORM_STYLES[series.form]
                entries[series.label] = Line2D([], [], **style)
    if any(series.from_paper for panel in panels for series in panel.series):
        entries["Paper"] = Line2D([], [], color="black", marker="o", **_PAPER_STYLE)
    return entries


def _draw_panel(axes: Axes, panel: Panel, styles: Mapping[str, Style], line_length: int) -> None:
    """Draws a panel's series, labels and ticks. `line_length` characters fit across it."""
    for series in panel.series:
        _draw_series(axes, series, styles[series.label])
    axes.set_title(_wrap(panel.title, line_length))
    axes.set_xlabel(_wrap(panel.x_label, line_length))
    axes.set_ylabel(_wrap(panel.y_label, 36))
    if panel.logarithmic:
        axes.set_xscale("log")
        axes.minorticks_off()
    if panel.ticks is None:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        return
    _draw_ticks(axes, panel.ticks, line_length)
    if any(series.form == "dots" for series in panel.series):
        axes.set_xlim(-0.5, len(panel.ticks) - 0.5)
        axes.grid(False, axis="x")


def _draw_ticks(axes: Axes, ticks: Mapping[float, str], line_length: int) -> None:
    """Labels the x axis. The labels slant if they could not stand side by side with whole words."""
    tick_length = max(line_length // max(len(ticks), 1), _SHORTEST_TICK)
    words = [word for label in ticks.values() for word in re.split(r"[\s-]", label)]
    if all(len(word) < tick_length for word in words):
        axes.set_xticks(list(ticks), [_wrap(label, tick_length) for label in ticks.values()])
    else:
        labels = [_wrap(label, 28) for label in ticks.values()]
        axes.set_xticks(list(ticks), labels, rotation=40, ha="right", rotation_mode="anchor")


def _draw_series(axes: Axes, series: Series, label_style: Style) -> None:
    """Draws a series and its band, in the colour and the marker of its label."""
    paper_style = _PAPER_STYLE if series.from_paper else {}
    form_style = _FORM_STYLES[series.form]
    if series.form == "level":  # The paper's dotted line replaces the dashes of ours.
        axes.axhline(series.y[0], **(label_style | form_style | paper_style))
    else:  # The paper's dots, like ours, get no line at all.
        axes.plot(series.x, series.y, **(label_style | paper_style | form_style))
    if series.band is None:
        return
    low, high = series.band
    colour = label_style["color"]
    if series.form == "level":
        axes.axhspan(low[0], high[0], color=colour, alpha=0.12, linewidth=0)
    elif series.form == "dots" or len(series.x) == 1:
        axes.vlines(series.x, low, high, color=colour)
    else:
        axes.fill_between(series.x, low, high, color=colour, alpha=0.15, linewidth=0)


def _drawable_name(name: str) -> str:
    """Returns a class's name, shortened, with a space for each character that cannot be drawn."""
    name = "".join(char if char.isprintable() else " " for char in name)
    return name if len(name) <= _LONGEST_CLASS_NAME else f"{name[: _LONGEST_CLASS_NAME - 1]}…"


def _wrap(text: str, line_length: int) -> str:
    """Breaks each line of a text into at most four lines of so many characters."""
    return "\n".join(textwrap.fill(line, line_length, max_lines=4) for line in text.split("\n"))
