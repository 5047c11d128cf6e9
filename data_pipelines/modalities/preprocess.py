"""The one way from rows to model inputs, for preparing and predicting alike."""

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
from data_pipelines.modalities.kind import Media, Modality


class Encoded(NamedTuple):
    row: Row
    example: Example | None  # None for a row that is left out.
    cut: int = 0  # How many of its inputs were.
    problem: str = ""


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    modalities: tuple[Modality, ...]
    rules: DataRules | None = None  # A run's. None lets `prepare` choose them for a new one.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(modality.name for modality in self.modalities if modality.is_input)

    def with_features(self, specs: Mapping[str, FeatureSpec | None], frames: int) -> "Preprocessor":
        """Gives the features their specs, and adds those that only the data tells of."""
        joined = {modality.name: modality for modality in self.modalities}
        for name, spec in specs.items():
            joined[name] = dataclasses.replace(joined.get(name, Features(name, frames)), spec=spec)
        return dataclasses.replace(self, modalities=tuple(joined.values()))

    def encode(self, row: Row, keep_rest: bool = False, earlier: Encoded | None = None) -> Encoded:
        """`keep_rest` counts a bad input as absent. `earlier` may have decoded the same files."""
        if row.problem or row.is_empty:
            return Encoded(row, None, problem=row.problem)
        example: dict[str, np.ndarray] = {}
        cut, problems = 0, [row.flaw] * bool(row.flaw)
        before, known = (earlier.row.inputs, earlier.example or {}) if earlier else ({}, {})
        for modality in self.modalities:
            name, value = modality.name, modality.value(row)
            example |= modality.beside(row)
            if isinstance(modality, Media) and name in known and value is before.get(name):
                example[name] = known[name]
                continue
            try:
                array, was_cut = modality.encode(row, self.rules or DataRules())
            except UserError as error:
                problems.append(str(error))
            else:
                example |= {} if array is None else {name: array}
                cut += was_cut
        if not (problems or example.keys() & self.names):
            problems = [
                f"it has {'neither' if self.names[1:] else 'no'} {' nor '.join(self.names)}"
            ]
        is_kept = example.keys() & self.names and (keep_rest or not problems)
        return Encoded(row, example if is_kept else None, cut, "; ".join(problems))

    def encode_all(self, rows: Iterable[Row], keep_rest: bool, threads: int) -> Iterator[Encoded]:
        """Yields one result for each row, in order."""

        def encode_item(rows: list[Row]) -> list[Encoded]:  # A film's plots share a poster.
            first = self.encode(rows[0], keep_rest)
            return [first, *(self.encode(row, keep_rest, first) for row in rows[1:])]

        items = (list(same) for _, same in itertools.groupby(rows, lambda x: x.item or object()))
        results = parallel.ordered_map(encode_item, items, threads or parallel.cores())
        return itertools.chain.from_iterable(results)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs between preprocessors that could give different examples."""
        parts = [modality.fingerprint for modality in self.modalities]
        parts.append("" if self.rules == DataRules() else str(self.rules))  # Format 1 had none.
        return hashlib.sha256(" ".join(filter(None, parts)).encode()).hexdigest()
