"""Escapes text for LaTeX, estimates how wide LaTeX sets it, and breaks it into lines.

Widths are in ems of Computer Modern, which is LaTeX's default font and wider than Times.
"""

import functools
import html
import re

import tabulate

_MINUS = "\N{MINUS SIGN}"
_POSSIBLE_BREAK = "\N{ZERO WIDTH SPACE}"

# pdfLaTeX has these letters only in formulas. HTML knows them by the same names.
_GREEK_LETTERS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_ESCAPES = str.maketrans(
    tabulate.LATEX_ESCAPE_RULES
    | {html.unescape(f"&{name};"): f"$\\{name}$" for name in _GREEK_LETTERS.split()}
    | {char: f"{{{char}}}" for char in "[*"}  # After a row's \\, they would be its argument.
    | {
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "²": r"\textsuperscript{2}",
        "†": r"\dag{}",
        "\N{EN DASH}": "--",
        _MINUS: "$-$",
        _POSSIBLE_BREAK: r"\allowbreak{}",
    }
)

# The font's widths, rounded up. Any other character counts as wide as the widest, the W.
_CHARACTERS_BY_WIDTH = {
    0.29: "il.,:;!'[]|",
    0.34: " fj-",
    0.40: "Itrs()",
    0.45: "cez",
    0.50: "0123456789ag/*_\N{EN DASH}",
    0.53: "kqovxy",
    0.58: "bdhnpuJS",
    0.69: "EFLPZ",
    0.79: f"wABCDGHKNOQRTUVXY+=±{_MINUS}",
    0.84: "m%",
}
_WIDTHS = {char: ems for ems, chars in _CHARACTERS_BY_WIDTH.items() for char in chars}
_WIDEST = 1.04


def tidy(text: str) -> str:
    """Returns text on one line, with true minus signs, and with "mean ± deviation" as one word."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    one_line = re.sub(r"(?<=\d) ± ", "±", " ".join(printable.split()))
    return re.sub(r"(?<![^ \[])-(?=\d)", _MINUS, one_line)


def escape(text: str) -> str:
    """Returns the LaTeX that prints a tidy text as it is."""
    return text.translate(_ESCAPES)


def escape_paragraph(text: str) -> str:
    """Returns the LaTeX for a text that LaTeX breaks into lines, also inside very long words."""
    return escape(re.sub(r"\S{20}(?=\S)", rf"\g<0>{_POSSIBLE_BREAK}", tidy(text)))


@functools.lru_cache(maxsize=4096)
def width(text: str) -> float:
    """Returns the most ems that a tidy text takes on one line."""
    return sum(_WIDTHS.get(char, _WIDEST) for char in text)


def words(text: str) -> list[str]:
    """Splits a text where a line may end: after a space, or a hyphen or the like in a word."""
    return re.split(r"(?<= )|(?<=[a-z][-/_.,=])(?=\w)", text)


def wrap(text: str, line_width: float) -> list[str]:
    """Breaks a tidy text into lines of at most so many ems, and cuts any word that is wider."""
    if width(text) <= line_width:
        return [text]
    pieces = []
    for word in words(text):
        pieces += [word] if width(word.strip()) <= line_width else list(word)
    lines = [pieces[0]]
    for piece in pieces[1:]:
        if width((lines[-1] + piece).strip()) <= line_width:
            lines[-1] += piece
        else:
            lines.append(piece)
    return [line.strip() for line in lines]
