"""Turns rows into examples, in the same way for preparing a dataset and for predicting."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from data_pipelines import parallel
from data_pipelines.dataset import DataRules, Example, FeatureSpec, Row
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.modality import Media, Modality
from data_pipelines.modalities.table import TableModality


class Encoded(NamedTuple):
    """Holds what became of one row."""

    row: Row
    example: Example | None  # None for a row that is left out.
    cut: int = 0  # How many of its inputs were truncated.
    problem: str = ""  # Why the row, or some of its inputs, could not be used.


class EncodedRow(NamedTuple):
    """Holds what became of one row to predict."""

    example: Example | None  # None for a row that is skipped.
    notes: str = ""  # Tells a person what the model could not read, if there is anything.
    problem: str = ""  # Why it is a bad row, if it is one. The notes say that too.


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """Encodes each of a row's inputs with its modality, under a run's rules."""

    modalities: tuple[Modality, ...]
    rules: DataRules | None = None  # None lets `prepare` choose the rules, for a new run.

    @property
    def names(self) -> tuple[str, ...]:
        """Returns the names of the modalities that can be missing, in the order of their bits."""
        return tuple(modality.name for modality in self.modalities if modality.is_input)

    @property
    def has_only_tables(self) -> bool:
        """Returns whether all inputs are tables, whose rows are small enough to keep in memory."""
        return all(isinstance(modality, TableModality) for modality in self.modalities)

    def with_features(self, specs: Mapping[str, FeatureSpec | None], frames: int) -> "Preprocessor":
        """Returns a copy that has all these features, each with its statistics.

        Args:
            specs: Each modality's statistics, or None before they have been gathered. One that the
                preprocessor lacks is a template's, found in the data, and is added at the end.
            frames: The most frames that an added modality keeps.
        """
        by_name = {modality.name: modality for modality in self.modalities}
        for name, spec in specs.items():
            modality = by_name.get(name, Features(name, frames, from_template=True))
            by_name[name] = dataclasses.replace(modality, spec=spec)
        return dataclasses.replace(self, modalities=tuple(by_name.values()))

    def encode(
        self, row: Row, bad_is_missing: bool = False, earlier: Encoded | None = None
    ) -> Encoded:
        """Returns a row's example, or the reason why it has none.

        Args:
            row: The row, with its texts not yet tokenized and its files not yet decoded.
            bad_is_missing: Whether a bad input counts as missing. Otherwise the row is left out.
            earlier: The result for another row, whose arrays are reused for files that both have.
        """
        if row.problem or row.is_empty:
            return Encoded(row, None, problem=row.problem)
        rules = self.rules or DataRules()
        example: dict[str, np.ndarray] = {}
        problems = [row.flaw] if row.flaw else []
        truncated_count = 0
        for modality in self.modalities:
            example |= modality.beside(row)
            array = _already_decoded(modality, row, earlier)
            if array is None:
                try:
                    array, was_truncated = modality.encode(row, rules)
                    truncated_count += was_truncated
                except UserError as error:
                    problems.append(str(error))
            if array is not None:
                example[modality.name] = array

        has_input = any(name in example for name in self.names)
        if not has_input and not problems:
            problems.append(self._lack_of_inputs)
        is_kept = has_input and (bad_is_missing or not problems)
        return Encoded(row, example if is_kept else None, truncated_count, "; ".join(problems))

    def interpret(self, row: Row, bad_is_missing: bool = False) -> EncodedRow:
        """Returns the example of a row to predict, and notes on whatever the model cannot read.

        A row that has no readable input is skipped, but is no bad row, as it would be in training.

        Args:
            row: The row, with its texts not yet tokenized and its files not yet decoded.
            bad_is_missing: Whether a bad input counts as missing. Otherwise the row is skipped.
        """
        if row.problem or row.is_empty:
            return EncodedRow(None, _joined([row.problem or self._lack_of_inputs]), row.problem)
        rules = self.rules or DataRules()
        example: dict[str, np.ndarray] = {}
        problems = [row.flaw] if row.flaw else []
        notes = list(row.notes)
        for modality in self.modalities:
            example |= modality.beside(row)
            try:
                array, input_notes = modality.interpret(row, rules)
            except UserError as error:
                problems.append(str(error))
                continue
            notes += input_notes
            if array is not None:
                example[modality.name] = array
            elif modality.value(row) is not None:
                cause = "" if input_notes else " holds nothing that the model reads, and"
                notes.append(f"{modality.name}{cause} counts as missing")

        has_input = any(name in example for name in self.names)
        if not has_input and not problems:
            notes.append("no input is left to predict from" if notes else self._lack_of_inputs)
        is_kept = has_input and (bad_is_missing or not problems)
        problem = "; ".join(problems)
        return EncodedRow(example if is_kept else None, _joined([*problems, *notes]), problem)

    def encode_all(
        self, rows: Iterable[Row], bad_is_missing: bool, threads: int
    ) -> Iterator[Encoded]:
        """Yields `encode`'s result for each row, in order. 0 `threads` is one for each core."""

        def encode_item(item_rows: list[Row]) -> list[Encoded]:
            # The rows of one item often share a file, as a film's plots share its poster.
            first = self.encode(item_rows[0], bad_is_missing)
            return [first, *(self.encode(row, bad_is_missing, first) for row in item_rows[1:])]

        # A new object equals nothing, so a row without an item is a group by itself.
        groups = itertools.groupby(rows, key=lambda row: row.item or object())
        items = (list(item_rows) for _, item_rows in groups)
        results = parallel.ordered_map(encode_item, items, threads or parallel.cores())
        return itertools.chain.from_iterable(results)

    @property
    def _lack_of_inputs(self) -> str:
        """Returns the clause for a row that has none of the inputs."""
        negation = "neither" if len(self.names) > 1 else "no"
        return f"it has {negation} {' nor '.join(self.names)}"

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a hash that differs between preprocessors that could give different examples."""
        parts = [modality.fingerprint for modality in self.modalities]
        if self.rules != DataRules():  # Prepared data of format 1 has the defaults, unhashed.
            parts.append(self.rules.fingerprint if self.rules else "None")
        return hashlib.sha256(" ".join(filter(None, parts)).encode()).hexdigest()


def _joined(clauses: Iterable[str]) -> str:
    """Returns the distinct clauses as one text, which UTF-8 can encode whatever they quote."""
    return "; ".join(dict.fromkeys(clauses)).encode(errors="replace").decode()


def _already_decoded(modality: Modality, row: Row, earlier: Encoded | None) -> np.ndarray | None:
    """Returns the earlier row's array for this modality if both rows hold the very same file."""
    if not (earlier and earlier.example and isinstance(modality, Media)):
        return None
    is_same_file = modality.value(row) is earlier.row.inputs.get(modality.name)
    return earlier.example.get(modality.name) if is_same_file else None
