"""Turns rows into examples, in the same way for preparing a dataset and for predicting."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines import parallel
from data_pipelines.dataset import DataRules, Example, FeatureSpec, Row
from data_pipelines.errors import UserError
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.modality import Media, Modality
from data_pipelines.modalities.table import TableModality

_NO_ARRAYS: Example = {}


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

    @property
    def rows_at_once(self) -> int:
        """Returns how many rows a thread is handed at once."""
        return min((modality.rows_at_once for modality in self.modalities), default=1)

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
        self, row: Row, bad_is_missing: bool = False, known: Example = _NO_ARRAYS
    ) -> Encoded:
        """Returns a row's example, or the reason why it has none.

        Args:
            row: The row, with its texts not yet tokenized and its files not yet decoded.
            bad_is_missing: Whether a bad input counts as missing. Otherwise the row is left out.
            known: The arrays of those of its inputs that have been encoded already.
        """
        if row.problem or row.is_empty:
            return Encoded(row, None, problem=row.problem)
        rules = self.rules or DataRules()
        example: dict[str, np.ndarray] = {}
        problems = [row.flaw] if row.flaw else []
        truncated_count = 0
        for modality in self.modalities:
            example |= modality.beside(row)
            array = known.get(modality.name)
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

    def interpret(
        self, row: Row, bad_is_missing: bool = False, known: Example = _NO_ARRAYS
    ) -> EncodedRow:
        """Returns the example of a row to predict, and notes on whatever the model cannot read.

        A row that has no readable input is skipped, but is no bad row, as it would be in training.

        Args:
            row: The row, with its texts not yet tokenized and its files not yet decoded.
            bad_is_missing: Whether a bad input counts as missing. Otherwise the row is skipped.
            known: The arrays of those of its inputs that are known to have no notes.
        """
        if row.problem or row.is_empty:
            return EncodedRow(None, _joined([row.problem or self._lack_of_inputs]), row.problem)
        rules = self.rules or DataRules()
        example: dict[str, np.ndarray] = {}
        problems = [row.flaw] if row.flaw else []
        notes = list(row.notes)
        for modality in self.modalities:
            example |= modality.beside(row)
            if modality.name in known:
                example[modality.name] = known[modality.name]
                continue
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
        self,
        rows: Iterable[Row],
        bad_is_missing: bool,
        threads: int,
        decoded: Iterable[Example] = (),
    ) -> Iterator[Encoded]:
        """Yields `encode`'s result for each row, in order.

        Args:
            rows: The rows.
            bad_is_missing: As for `encode`.
            threads: How many threads to use. 0 is one for each core.
            decoded: For each row, if given, the arrays of its inputs that are known already.
        """

        def encode_items(some_items: list[list[tuple[Row, Example]]]) -> list[Encoded]:
            pairs = list(itertools.chain.from_iterable(some_items))
            known_arrays = self._encode_together([row for row, _ in pairs], allows_notes=True)
            results: list[Encoded] = []
            for (row, given), known in zip(pairs, known_arrays, strict=True):
                # The rows of one item often share a file, as a film's plots share its poster.
                if results and row.item:
                    known |= self._arrays_of_same_files(row, results[-1])
                results.append(self.encode(row, bad_is_missing, {**known, **given}))
            return results

        pairs = zip(rows, itertools.chain(decoded, itertools.repeat(_NO_ARRAYS)), strict=False)
        # A new object equals nothing, so a row without an item is a group by itself.
        groups = itertools.groupby(pairs, key=lambda pair: pair[0].item or object())
        items = (list(item_pairs) for _, item_pairs in groups)
        batches = parallel.batched(items, self.rows_at_once)
        results = parallel.ordered_map(encode_items, batches, threads or parallel.cores())
        return itertools.chain.from_iterable(results)

    def interpret_all(
        self, rows: Iterable[Row], bad_is_missing: bool, threads: int
    ) -> Iterator[tuple[Row, EncodedRow]]:
        """Yields each row with `interpret`'s result, in order. 0 `threads` is one for each core."""

        def interpret_rows(some_rows: list[Row]) -> list[tuple[Row, EncodedRow]]:
            known_arrays = self._encode_together(some_rows, allows_notes=False)
            return [
                (row, self.interpret(row, bad_is_missing, known))
                for row, known in zip(some_rows, known_arrays, strict=True)
            ]

        batches = parallel.batched(rows, self.rows_at_once)
        results = parallel.ordered_map(interpret_rows, batches, threads or parallel.cores())
        return itertools.chain.from_iterable(results)

    def _encode_together(
        self, rows: Sequence[Row], allows_notes: bool
    ) -> list[dict[str, np.ndarray]]:
        """Returns, for each row, the arrays that `Modality.encode_together` gives it."""
        rules = self.rules or DataRules()
        known_arrays: list[dict[str, np.ndarray]] = [{} for _ in rows]
        for modality in self.modalities:
            arrays = modality.encode_together(rows, rules, allows_notes)
            for known, array in zip(known_arrays, arrays, strict=True):
                if array is not None:
                    known[modality.name] = array
        return known_arrays

    def _arrays_of_same_files(self, row: Row, earlier: Encoded) -> Example:
        """Returns an earlier row's arrays of the inputs in which both hold the same file."""
        decoded = earlier.example or {}
        return {
            modality.name: decoded[modality.name]
            for modality in self.modalities
            if isinstance(modality, Media)
            and modality.name in decoded
            and _is_same_file(modality.value(row), modality.value(earlier.row))
        }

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


def _is_same_file(first: Any, second: Any) -> bool:
    """Returns whether two values are the same path, the same bytes, or one object in memory."""
    are_files = isinstance(first, str | bytes) and isinstance(second, str | bytes)
    return first == second if are_files else first is second


def _joined(clauses: Iterable[str]) -> str:
    """Returns the distinct clauses as one text, which UTF-8 can encode whatever they quote."""
    return "; ".join(dict.fromkeys(clauses)).encode(errors="replace").decode()
