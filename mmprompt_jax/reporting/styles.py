"""Gives each line of a report's figures the colour and the marker of its method."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colors

Style = dict[str, Any]  # Keyword arguments of a Matplotlib line.


class _Look(NamedTuple):
    """Holds what tells a method's lines from those of others."""

    colour: str
    marker: str


# Okabe and Ito's colours, and then Paul Tol's, suit the colour-blind. The markers tell lines apart
# without colour. These methods look the same in all reports, so that figures from several sweeps
# can stand in one paper.
_FIXED_LOOKS = {
    "No prompts": _Look("#6B6B6B", "o"),
    "Attention-level": _Look("#0072B2", "s"),
    "Input-level": _Look("#D55E00", "^"),
    "DCP": _Look("#332288", "p"),
    "MoRA": _Look("#882255", "h"),
    "AOEPT": _Look("#999933", "X"),
    "RAGPT": _Look("#44AA99", "d"),
    "DPL": _Look("#AA4499", "*"),
    "LoRA": _Look("#663300", "H"),
}
_FREE_COLOURS = ("#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#CC6677", "#117733")
_FREE_MARKERS = "Dv<>P8"  # One fewer than the colours, so a colour recurs with another marker.
_VARIANT_MARKERS = "os^Dv<>P*X"
# The shades of a colour run from so much white in it to so much black.
_MOST_WHITE = 0.5
_MOST_BLACK = 0.55


def styles_by_label(
    method_by_label: Mapping[str, str], every_method: Iterable[str]
) -> dict[str, Style]:
    """Returns the style of each line of a figure.

    Several lines of one method get shades of its colour, from light to dark, and different markers.

    Args:
      method_by_label: The title of each line's method, by the line's label in the legend.
      every_method: The methods of the whole report, so that those of this figure get the same
        colours as in the others, whichever of them it shows.
    """
    looks = _looks([*every_method, *method_by_label.values()])
    styles = {}
    for method, look in looks.items():
        labels = [label for label in method_by_label if method_by_label[label] == method]
        if len(labels) == 1:
            styles[labels[0]] = {"color": look.colour, "marker": look.marker}
            continue
        other_markers = itertools.cycle(_VARIANT_MARKERS.replace(look.marker, ""))
        markers = itertools.chain(look.marker, other_markers)
        for label, shade in zip(labels, _shades(look.colour, len(labels)), strict=True):
            styles[label] = {"color": shade, "marker": next(markers)}
    return styles


def _looks(methods: Iterable[str]) -> dict[str, _Look]:
    """Returns each method's fixed look, or else the next of the free ones."""
    free_looks = map(_Look, itertools.cycle(_FREE_COLOURS), itertools.cycle(_FREE_MARKERS))
    return {
        method: _FIXED_LOOKS.get(method) or next(free_looks) for method in dict.fromkeys(methods)
    }


def _shades(colour: str, count: int) -> list[str]:
    """Returns so many shades of a colour, from light to dark."""
    pure = np.array(colors.to_rgb(colour))
    shades = []
    for darkness in np.linspace(-_MOST_WHITE, _MOST_BLACK, count):
        black_or_white = 0.0 if darkness > 0 else 1.0
        shades.append(colors.to_hex(pure + abs(darkness) * (black_or_white - pure)))
    return shades
