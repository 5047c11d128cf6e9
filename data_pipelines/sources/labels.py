"""Works out the task from a table's labels, and finds the labels that do not fit it."""

import collections
import math
import re
import statistics
from collections.abc import Collection, Sequence

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats import numbers as written_numbers
from data_pipelines.settings import PUBLISHED, DataSettings

Labels = tuple[str, ...]

FLAGS = {"0", "1", "0.", "1.", "0.0", "1.0", "false", "true"}
NOT_FLAGS = "a 0 or 1 for each class; give the names of those that apply"

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_SCORE = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_LARGEST_SCORE = 1e30
_FEW_CLASSES = 20
_LISTING = ",;|\u3001\uff0c\uff1b"  # The last three are those of Chinese and Japanese.
_BRACKETED = re.compile(r"\[[^][]*\]|\{[^{}]*\}|\([^()]*\)")
_NO_LABEL = "it has no label (the cell is empty, or one of data.missing_markers such as NA)"


def infer_task(training: Sequence[Labels], where: str, settings: DataSettings) -> Task:
    """Classes are sorted, numbers by value, so the order of the rows does not matter."""
    counts = collections.Counter(label for labels in training for label in labels)
    if settings.task == "regression" or _are_scores(training, where, settings):
        return _regression(training, where)
    if len(counts) < 2:
        found = f"only {next(iter(counts))!r}" if counts else "none"
        raise UserError(f"Training needs at least two classes, but {where} has {found}.")
    if not settings.allow_similar_labels:
        _refuse_similar(counts, where)
    several = any(len(labels) > 1 for labels in training)
    if several:
        _refuse_vectors(training, counts, where, settings)
    kind = settings.task
    if kind == "auto" or (kind == "multi_label" and not several):
        _refuse_other_separators(counts, where, settings.label_separator)
    if kind == "auto":
        kind = "multi_label" if several else "single_label"
    classes = tuple(sorted(counts, key=_sort_key))
    return Task(kind, classes, "macro_f1" if kind == "multi_label" else "accuracy")


def split(cell: str, separator: str) -> list[str]:
    """Between commas, {a,b} and ('a', 'b') are lists, as databases and Python write them."""
    if separator == "," and _BRACKETED.fullmatch(cell.strip()):
        parts = (x.strip() for x in cell.strip()[1:-1].split(","))
        return [re.sub(r"""^(['"])(.*)\1$""", r"\2", x) for x in parts if x]
    return [x.strip() for x in cell.split(separator)]


def number_in(labels: Labels) -> float:
    """Returns NaN unless there is one finite number. 1,5 is 1.5, but 1,500 could be either."""
    if len(labels) != 1 or not _SCORE.fullmatch(labels[0]) or _THOUSANDS.fullmatch(labels[0]):
        return math.nan
    number = float(labels[0].replace(",", "."))
    return number if abs(number) < _LARGEST_SCORE else math.nan


def problem_with(labels: Labels | None, task: Task, classes: Collection[str]) -> str:
    """Returns why a row's labels cannot be used, or "" if they can."""
    if labels is None and task.kind == "multi_label":
        return f"{_NO_LABEL}; set data.task=multi_label if that means that no class applies"
    if labels is None or (not labels and task.kind != "multi_label"):
        return _NO_LABEL
    if task.kind == "regression":
        is_number = not math.isnan(number_in(labels))
        return "" if is_number else f"its label {'|'.join(labels)!r} is not a number like -1500.25"
    if len(labels) > 1 and task.kind != "multi_label":
        return "it has several labels, unlike the training rows (see data.task)"
    for label in labels:
        if label not in classes:
            return f"training never saw its label {label!r}. {suggest(label, classes)}"
    return ""


def describe(task: Task) -> str:
    kind = task.kind.replace("_", "-")
    if task.kind == "regression":
        return f"Task: regression, scored by {task.metric}."
    if task.kind == "single_label" and len(task.classes) == 2:
        return f"Task: binary, {task.classes[0]!r} or {task.classes[1]!r}, scored by {task.metric}."
    return f"Task: {kind}, {len(task.classes):,} classes, scored by {task.metric}."


def _are_scores(training: Sequence[Labels], where: str, settings: DataSettings) -> bool:
    """Whole numbers are taken for classes, and numbers of which some have a fraction for scores."""
    if settings.task != "auto" or settings.name in PUBLISHED:
        return False
    # Most is enough, so that a stray "n/a" is reported and does not turn scores into classes.
    numbers = {labels: x for labels in training if not math.isnan(x := number_in(labels))}
    fractions = [labels[0] for labels, number in numbers.items() if not number.is_integer()]
    if 2 * sum(labels in numbers for labels in training) <= len(training):
        _refuse_amounts({labels[0] for labels in training if len(labels) == 1}, where)
        return False
    if not fractions:
        low, high, count = min(numbers.values()), max(numbers.values()), len(numbers)
        if count > _FEW_CLASSES and (low not in (0, 1) or high > 2 * count):  # Not 0, 1, 2, ...
            raise UserError(
                f"The labels in {where} are {count:,} whole numbers from {low:g} to {high:g}. Set "
                "data.task to regression for amounts, or to single_label for classes."
            )
        return False
    if all("," in label for label in fractions):
        raise UserError(
            f"In {where}, {fractions[0]!r} could be a number or several labels. "
            "Set data.task to regression, or to multi_label with data.label_separator=','."
        )
    return True


def _refuse_amounts(names: Collection[str], where: str) -> None:
    """Prices and percentages would each be a class of their own."""
    units = collections.defaultdict(list)
    for name in sorted(names):
        if (reading := written_numbers.read(name.casefold())).values:
            units[reading.unit].append(name)
    amounts = max(units.values(), key=len, default=[])
    if len(amounts) > max(_FEW_CLASSES, len(names) // 2):
        raise UserError(
            f"The labels in {where} are {len(amounts):,} values such as {amounts[0]!r}. For a "
            "regression, write them as plain numbers like -1500.25. For classes, set "
            "data.task=single_label."
        )


def _regression(training: Sequence[Labels], where: str) -> Task:
    values = [value for value in map(number_in, training) if not math.isnan(value)]
    if len(set(values)) < 2:
        raise UserError(f"A regression needs at least two different numbers as labels in {where}.")
    return Task(
        "regression", ("value",), "mae", statistics.fmean(values), statistics.pstdev(values)
    )


def _sort_key(label: str) -> tuple[bool, float, str, str]:
    number = _NUMBER.fullmatch(label)
    return not number, float(label) if number else 0, label.casefold(), label


def _refuse_similar(counts: collections.Counter[str], where: str) -> None:
    spellings = collections.defaultdict(list)
    for label in sorted(counts):
        spellings[re.sub(r"^(-?\d+)\.0+$", r"\1", label.casefold())].append(label)
    clashes = [
        " and ".join(f"{label!r} ({counts[label]:,} rows)" for label in group)
        for group in spellings.values()
        if len(group) > 1
    ]
    if clashes:
        raise UserError(
            f"{where} spells a label in more than one way: {'; '.join(clashes)}. Use one spelling, "
            "or set data.allow_similar_labels=True if these really are different classes."
        )


def _refuse_vectors(
    training: Sequence[Labels], counts: collections.Counter[str], where: str, settings: DataSettings
) -> None:
    """Read as names, [1, 0] and [0, 1] are the same two classes, and any model scores 100%."""
    if min(counts.values()) == len(training):
        cause = (
            NOT_FLAGS if counts.keys() <= FLAGS else "all the same, so there is nothing to learn"
        )
        raise UserError(f"The labels in {where} are {cause}.")
    weights = [number_in((label,)) for label in counts]
    if settings.task == "auto" and len(weights) > 2 and all(0 <= x <= 1 for x in weights):
        raise UserError(
            f"The labels in {where} look like a weight for each class. Give the names of those "
            "that apply or, if these numbers are the names, set data.task=multi_label."
        )


def _refuse_other_separators(classes: Collection[str], where: str, separator: str) -> None:
    """Labels are joined ones if their parts also stand alone, or swap places, or mix freely."""
    for other in (_LISTING + "/+& ").replace(separator, ""):
        pieces = {x: split(x, other) or [x] for x in sorted(classes)}
        joined = {label: parts for label, parts in pieces.items() if len(parts) > 1}
        firsts, lasts = ({parts[end] for parts in pieces.values()} for end in (0, -1))
        every = [part for parts in joined.values() for part in parts]
        free = sum(part in firsts and part in lasts for part in every)
        mixed = len(joined) > 2 * len(set(every)) and len(set(map(len, pieces.values()))) > 1
        # The last four are common within a name, as in "very good" beside "good".
        if mixed or free > (0 if other in _LISTING else len(every) / 2):
            example = max(joined, key=lambda label: len(firsts & lasts & {*joined[label]}))
            raise UserError(
                f"In {where}, {example!r} looks like several labels. If it is, set "
                f"data.label_separator='{other}'; if it is one class, set data.task=single_label."
            )
