"""Works out the task from a table's labels, and finds the labels that do not fit it."""

import collections
import decimal
import math
import re
import statistics
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from data_pipelines import target_values
from data_pipelines.dataset import RULES_VERSION, Task
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats import dates, durations
from data_pipelines.formats import numbers as written_numbers
from data_pipelines.formats.cells import SPREADSHEET_ERRORS
from data_pipelines.settings import PUBLISHED, DataSettings

Labels = tuple[str, ...]  # The labels of one row.

# The entries of a one-hot or multi-hot vector, and what to tell a user who gives such vectors.
FLAGS = {"0", "1", "0.", "1.", "0.0", "1.0", "false", "true"}
NOT_FLAGS = "a 0 or 1 for each class; give the names of those that apply"

_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_SCORE = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_LARGEST_SCORE = 1e30
_FEW_CLASSES = 20
# Numbers with fractions may be codes, such as a diagnosis, if there are this few and they repeat.
_FEW_CODES = 50
_ROWS_FOR_A_CODE = 5
_LIST_SEPARATORS = ",;|\u3001\uff0c\uff1b"  # The last three are those of Chinese and Japanese.
# These may join labels too, but are common within one, as in "very good" beside "good".
_WEAK_SEPARATORS = "/+& "
_BRACKETED = re.compile(r"\[[^][]*\]|\{[^{}]*\}|\([^()]*\)")
_QUOTED = re.compile(r"""^(['"])(.*)\1$""")
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d])[ _-]+(?=\w)|(?<=\w)[ _-]+(?=[^\W\d])")
# What people and programs write where they have no label.
_PLACEHOLDERS = {
    "-",
    "--",
    "---",
    "\u2013",
    "\u2014",
    "?",
    "??",
    "???",
    "None",
    *SPREADSHEET_ERRORS,
}
_NO_LABEL = (
    "it has no label (the cell is empty, or holds NA, None, -, ? or the like; if that is a class, "
    "set data.missing_markers to nothing)"
)


def placeholders(names: Collection[str], settings: DataSettings) -> set[str]:
    """Returns the labels, such as "?" or "#REF!", that mean in a user's table that a row has none.

    Args:
        names: All the labels of the table.
        settings: Without any `data.missing_markers`, every label is taken as it stands.
    """
    if settings.name != "table" or not settings.markers:
        return set()
    return _PLACEHOLDERS - {"-", "--"} if "+" in names else _PLACEHOLDERS


def infer_task(
    training: Sequence[Labels], where: str, settings: DataSettings, version: int = RULES_VERSION
) -> Task:
    """Returns the task that the training labels pose.

    Classes are sorted, numbers by value, so the order of the rows does not matter.

    Args:
        training: The labels of each training row that has any.
        where: The training table, for messages.
        settings: They may fix the kind of task, and say how labels are written.
        version: The version of the run's data rules. Later versions refuse more labels.

    Raises:
        UserError: If nothing can be learned from the labels, or they are probably misread.
    """
    if settings.task == "regression" or _are_scores(training, where, settings, version):
        return _regression_task(training, where, version)
    counts = collections.Counter(label for labels in training for label in labels)
    if len(counts) < 2:
        present = f"only {next(iter(counts))!r}" if counts else "none"
        raise UserError(f"Training needs at least two classes, but {where} has {present}.")
    if not settings.allow_similar_labels:
        _refuse_similar_labels(counts, where, version)
    has_several = any(len(labels) > 1 for labels in training)
    if has_several:
        _refuse_label_vectors(training, counts, where, settings)
    kind = settings.task
    if kind == "auto" or (kind == "multi_label" and not has_several):
        _refuse_other_separators(counts, where, settings.label_separator)
    if kind == "auto":
        kind = "multi_label" if has_several else "single_label"
    classes = tuple(sorted(counts, key=_class_order))
    return Task(kind, classes, "macro_f1" if kind == "multi_label" else "accuracy")


def split(cell: str, separator: str) -> list[str]:
    """Returns the labels that a cell joins with `separator`.

    With commas, {a,b} and ('a', 'b') are lists too, as databases and Python write them.
    """
    if separator == "," and _BRACKETED.fullmatch(cell.strip()):
        parts = (part.strip() for part in cell.strip()[1:-1].split(","))
        return [_QUOTED.sub(r"\2", part) for part in parts if part]
    return [part.strip() for part in cell.split(separator)]


def number_in(labels: Labels) -> float:
    """Returns the number that a row's only label spells, or else NaN.

    "1,5" is 1.5, but "1,500" could be either of two numbers, and gives NaN.
    """
    if len(labels) != 1 or not _SCORE.fullmatch(labels[0]) or _THOUSANDS.fullmatch(labels[0]):
        return math.nan
    number = float(labels[0].replace(",", "."))
    return number if abs(number) < _LARGEST_SCORE else math.nan


def problem_with(labels: Labels | None, task: Task, classes: Collection[str]) -> str:
    """Returns why the labels of a row do not suit a task with these classes, or "" if they do."""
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
    """Returns a sentence that tells the user the kind of task, its classes and its metric."""
    if task.kind == "regression":
        return f"Task: regression, scored by {task.metric}."
    if task.kind == "single_label" and len(task.classes) == 2:
        return f"Task: binary, {task.classes[0]!r} or {task.classes[1]!r}, scored by {task.metric}."
    kind = task.kind.replace("_", "-")
    return f"Task: {kind}, {len(task.classes):,} classes, scored by {task.metric}."


def _are_scores(
    training: Sequence[Labels], where: str, settings: DataSettings, version: int
) -> bool:
    """Returns whether `data.task=auto` takes the labels for a regression's, or raises if unclear.

    It does if most of them are numbers and some have a fraction. Whole numbers are classes.
    """
    if settings.task != "auto" or settings.name in PUBLISHED:
        return False
    numbers = {labels: number_in(labels) for labels in training}
    numbers = {labels: number for labels, number in numbers.items() if not math.isnan(number)}
    # Most is enough, so that a stray "n/a" is reported and does not turn scores into classes.
    numeric_rows = sum(labels in numbers for labels in training)
    if 2 * numeric_rows <= len(training):
        if version >= 3:  # An older run has passed this check as it was then.
            single_labels = {labels[0] for labels in training if len(labels) == 1}
            _refuse_amounts_with_units(single_labels, where)
        return False
    fractions = [labels[0] for labels, number in numbers.items() if not number.is_integer()]
    if not fractions:
        _refuse_whole_amounts(numbers.values(), where)
        return False
    if all("," in label for label in fractions):
        raise UserError(
            f"In {where}, {fractions[0]!r} could be a number or several labels. "
            "Set data.task to regression, or to multi_label with data.label_separator=','."
        )
    if version >= 3 and len(numbers) <= min(_FEW_CODES, numeric_rows / _ROWS_FOR_A_CODE):
        raise UserError(
            f"The labels in {where} are only {len(numbers)} different numbers, such as "
            f"{fractions[0]!r}. Set data.task to regression for amounts, or to single_label for "
            "classes."
        )
    return True


def _refuse_whole_amounts(numbers: Collection[float], where: str) -> None:
    """Raises if there are many different whole numbers that do not count up like class numbers."""
    low, high = min(numbers), max(numbers)
    look_like_class_numbers = low in (0, 1) and high <= 2 * len(numbers)
    if len(numbers) > _FEW_CLASSES and not look_like_class_numbers:
        raise UserError(
            f"The labels in {where} are {len(numbers):,} whole numbers from {low:g} to {high:g}. "
            "Set data.task to regression for amounts, or to single_label for classes."
        )


def _refuse_amounts_with_units(labels: Collection[str], where: str) -> None:
    """Raises if most labels are prices, percentages or the like, which would each be a class."""
    labels_by_unit = collections.defaultdict(list)
    for label in sorted(labels):
        text = " ".join(label.casefold().split())
        if (reading := written_numbers.read(text)).values:
            labels_by_unit[reading.unit].append(label)
        elif dates.read(text).values or durations.read(text).values:
            labels_by_unit["time"].append(label)
    amounts = max(labels_by_unit.values(), key=len, default=[])
    if len(amounts) > max(_FEW_CLASSES, len(labels) // 2):
        raise UserError(
            f"The labels in {where} are {len(amounts):,} values such as {amounts[0]!r}. For a "
            "regression, write them as plain numbers like -1500.25. For classes, set "
            "data.task=single_label."
        )


def _regression_task(training: Sequence[Labels], where: str, version: int) -> Task:
    """Returns a regression whose centre and spread are the mean and deviation of the labels.

    Absurd labels do not count, since in their units the others would all be about equal.
    """
    values = [value for value in map(number_in, training) if not math.isnan(value)]
    if len(set(values)) < 2:
        raise UserError(f"A regression needs at least two different numbers as labels in {where}.")
    if version >= 3:
        values = np.array(values)[~target_values.are_absurd(np.array(values))].tolist()
    centre = statistics.fmean(values)
    spread = statistics.pstdev(values)
    return Task("regression", ("value",), "mae", centre, spread)


def _class_order(label: str) -> tuple[bool, float, str, str]:
    """Returns the sort key that puts numbers first, by value, and then words alphabetically."""
    is_number = bool(_PLAIN_NUMBER.fullmatch(label))
    return not is_number, float(label) if is_number else 0, label.casefold(), label


def _refuse_similar_labels(counts: collections.Counter[str], where: str, version: int) -> None:
    """Raises if two labels differ only in case, or as "1" and "1.0" do, or only in punctuation."""
    spellings = collections.defaultdict(list)
    for label in sorted(counts):
        normalized = re.sub(r"^(-?\d+)\.0+$", r"\1", label.casefold())
        spellings[_essence(normalized) if version >= 3 else normalized].append(label)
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


def _essence(label: str) -> str:
    """Returns a label without what people add or leave out by accident.

    That is quotes and a sentence's punctuation around it, accents, invisible characters, whatever
    joins its words, and a number's spare zeros. "C++" and "A-" keep their signs.
    """
    if _PLAIN_NUMBER.fullmatch(label):
        return str(decimal.Decimal(label).normalize(decimal.Context(prec=len(label))))
    plain = unicodedata.normalize("NFKC", label)
    plain = "".join(letter for letter in plain if unicodedata.category(letter) != "Cf")
    if len(plain) > 3:  # In a shorter label, the accent may be all that matters.
        plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", plain))
    plain = plain.lstrip(f" {_QUOTES}").rstrip(f" {_QUOTES}.,;:!?\u3002")
    return _BETWEEN_WORDS.sub("", plain) if re.search(r"\w", plain) else label


def _refuse_label_vectors(
    training: Sequence[Labels], counts: collections.Counter[str], where: str, settings: DataSettings
) -> None:
    """Raises if the rows hold a flag or a weight for each class, where class names belong.

    Read as names, [1, 0] and [0, 1] are the same two classes, and any model would score 100%.
    """
    every_row_has_every_label = min(counts.values()) == len(training)
    if every_row_has_every_label:
        are_flags = counts.keys() <= FLAGS
        cause = NOT_FLAGS if are_flags else "all the same, so there is nothing to learn"
        raise UserError(f"The labels in {where} are {cause}.")
    are_weights = len(counts) > 2 and all(0 <= number_in((label,)) <= 1 for label in counts)
    if settings.task == "auto" and are_weights:
        raise UserError(
            f"The labels in {where} look like a weight for each class. Give the names of those "
            "that apply or, if these numbers are the names, set data.task=multi_label."
        )


def _refuse_other_separators(classes: Collection[str], where: str, separator: str) -> None:
    """Raises if classes look like several labels, joined by something other than `separator`."""
    for other in (_LIST_SEPARATORS + _WEAK_SEPARATORS).replace(separator, ""):
        example = _example_of_joined_labels(classes, other)
        if example is not None:
            raise UserError(
                f"In {where}, {example!r} looks like several labels. If it is, set "
                f"data.label_separator='{other}'; if it is one class, set data.task=single_label."
            )


def _example_of_joined_labels(classes: Collection[str], separator: str) -> str | None:
    """Returns the clearest example if the classes seem to join labels with `separator`, or None.

    They seem to if their parts are independent, which is to say that a part both starts a class
    and ends one, as it does when it stands alone. They also seem to if a few parts make up many
    classes of different lengths.
    """
    parts_by_class = {}
    for name in sorted(classes):
        parts = split(name, separator)
        parts_by_class[name] = parts if any(parts) else [name]  # A class may be called "+".
    joined = {name: parts for name, parts in parts_by_class.items() if len(parts) > 1}
    first_parts = {parts[0] for parts in parts_by_class.values()}
    last_parts = {parts[-1] for parts in parts_by_class.values()}
    independent_parts = first_parts & last_parts

    occurrences = [part for parts in joined.values() for part in parts]
    independent_count = sum(part in independent_parts for part in occurrences)
    tolerated_count = 0 if separator in _LIST_SEPARATORS else len(occurrences) / 2
    lengths = {len(parts) for parts in parts_by_class.values()}
    parts_mix_freely = len(joined) > 2 * len(set(occurrences)) and len(lengths) > 1
    if parts_mix_freely or independent_count > tolerated_count:
        return max(joined, key=lambda name: len(independent_parts.intersection(joined[name])))
    return None
