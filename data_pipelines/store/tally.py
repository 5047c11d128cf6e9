"""Encodes a split's rows for the builder, and collects what the index and the manifest need."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from data_pipelines import progress, seeding
from data_pipelines.dataset import (
    UNKNOWN_ANSWER,
    ContentKeys,
    Example,
    FeatureSpec,
    Index,
    Row,
    stack_keys,
)
from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.text import Text
from data_pipelines.sources.labels import number_in
from data_pipelines.sources.rows import BadRows
from data_pipelines.store import equal_rows
from data_pipelines.store.entries import Entry
from data_pipelines.store.survey import Plan


class LabelledExample(NamedTuple):
    """Holds all that goes into one stored record."""

    id: str
    arrays: Example
    texts: Mapping[str, str]  # Each text input as it was written, or "" if it is absent.
    classes: list[int]
    value: float  # A regression's label, or NaN.


class Tally:
    """Encodes one split's examples, and collects their labels, sizes and statistics on the way.

    Call the other methods only after `examples` has been exhausted.
    """

    def __init__(
        self, plan: Plan, split: str, preprocessor: Preprocessor, bad_rows: BadRows, threads: int
    ) -> None:
        self._plan = plan
        self._split = split
        self._planned = plan.splits[split]
        self._bad_rows = bad_rows
        self._modalities = preprocessor.modalities
        rows = plan.scanner.again(self._planned.part, self._planned.entries)
        decoded = map(plan.scanner.decoded, self._planned.entries)
        bad_is_missing = bad_rows.policy == "missing"
        self._encoded = preprocessor.encode_all(rows, bad_is_missing, threads, decoded)
        self._class_numbers = {name: number for number, name in enumerate(plan.task.classes)}
        self._statistics = {
            modality.name: statistics
            for modality in self._modalities
            if (statistics := modality.statistics())
        }
        # These have one item for each example that was kept.
        self.entries: list[Entry] = []
        self._shapes: list[dict[str, tuple[int, ...]]] = []
        self._keys: list[dict[str, int]] = []
        self._question_kinds: list[str] = []
        self.cut_texts = 0  # How many texts were truncated.

    def examples(self) -> Iterator[LabelledExample]:
        """Yields the usable examples. After a fatal row it only looks for further problems.

        Raises:
            UserError: At the end of the last split if any row was fatal, or if this split has no
                usable row.
        """
        rows = zip(self._planned.entries, self._encoded, strict=True)
        title = f"Preparing {self._split}"
        for entry, encoded in progress.Bar(title, rows, total=len(self._planned.entries)):
            row, example, truncated, problem = encoded
            self._bad_rows.add(row.where, problem)
            if example is None or self._bad_rows.fatal:
                continue
            self._count(entry, row, example)
            self.cut_texts += truncated
            texts = {
                modality.name: modality.text(row) if modality.name in example else ""
                for modality in self._modalities
                if isinstance(modality, Text)
            }
            yield LabelledExample(row.id, example, texts, self._classes(entry), self._value(entry))
        if self._bad_rows.fatal and self._split == list(self._plan.splits)[-1]:
            self._bad_rows.settle()
        if not self.entries and not self._bad_rows.fatal:
            self._bad_rows.settle()
            described = f"The {self._split} split, {self._planned.description},"
            raise UserError(f"{described} has no usable rows.")

    def index(self) -> Index:
        """Returns the ids, labels, cases and sizes of the examples that were kept."""
        groups = [seeding.key_of(entry.group) if entry.group else 0 for entry in self.entries]
        times = np.array([entry.time for entry in self.entries], float)
        return Index.of(
            self._shapes,
            self._plan.modalities,
            ids=np.array([entry.id for entry in self.entries]),
            items=np.array([entry.item or entry.id for entry in self.entries]),
            labels=self._labels(),
            kinds=np.array(self._question_kinds) if any(self._question_kinds) else None,
            groups=np.array(groups, np.uint64) if any(groups) else None,
            times=None if np.isnan(times).all() else times,
            weights=self._weights(),
        )

    def content_keys(self) -> ContentKeys:
        """Returns, for each modality, the keys by which duplicates of the examples are found."""
        return stack_keys(self._keys, self._plan.modalities, self._plan.has_questions)

    def specs(self) -> tuple[FeatureSpec, ...]:
        """Returns the width, mean and spread of each kind of features in this split."""
        never_seen = self._statistics.keys() - set().union(*self._shapes)
        if never_seen:
            name = min(never_seen)
            raise UserError(f"No {self._split} row has {name} features. See data.features.")
        return tuple(statistics.spec(name) for name, statistics in self._statistics.items())

    def digest(self) -> str:
        """Returns a hash of the kept examples as the source had them, for a run's fingerprint."""
        content = hashlib.sha256()
        for entry, case in zip(self.entries, self.index().cases.tolist(), strict=True):
            labels = None if entry.labels is None else sorted(entry.labels)
            content.update(repr((entry.id, labels, entry.content_hash, case)).encode())
            content.update(entry.split_columns)
        return content.hexdigest()

    def _count(self, entry: Entry, row: Row, example: Example) -> None:
        """Notes the sizes, content keys and feature statistics of an example that is kept."""
        self.entries.append(entry)
        self._shapes.append({name: array.shape for name, array in example.items()})
        self._keys.append(
            {
                modality.name: modality.key(row, example[modality.name])
                for modality in self._modalities
                if modality.name in example
            }
        )
        self._question_kinds.append(row.kind)
        for name in self._statistics.keys() & example:
            self._statistics[name].add(example[name])

    def _weights(self) -> Float[np.ndarray, "N"] | None:
        """Returns the rows' weights at a mean of 1, so that the loss keeps its scale, or None."""
        if self.entries[0].weight is None:
            return None
        weights = np.array([entry.weight for entry in self.entries], float)
        weights /= weights.max()  # Their sum could otherwise overflow.
        return weights / weights.mean()

    def _labels(self) -> np.ndarray | None:
        """Returns values [N], flags [N, C] or class numbers [N], or None if there are no labels."""
        if self.entries[0].labels is None:
            return None
        if self._plan.task.kind == "regression":
            return np.array([self._value(entry) for entry in self.entries])
        if self._plan.task.kind == "multi_label":
            labels = np.zeros((len(self.entries), len(self._class_numbers)), bool)
            for flags, entry in zip(labels, self.entries, strict=True):
                flags[self._classes(entry)] = True
            return labels
        return np.array([self._classes(entry)[0] for entry in self.entries], np.int32)

    def _classes(self, entry: Entry) -> list[int]:
        """Returns the numbers of a row's classes. A regression has none."""
        names = () if self._plan.task.kind == "regression" else entry.labels or ()
        return [self._class_numbers.get(name, UNKNOWN_ANSWER) for name in names]

    def _value(self, entry: Entry) -> float:
        """Returns a row's label if the task is a regression, and otherwise NaN."""
        return number_in(entry.labels or ()) if self._plan.task.kind == "regression" else math.nan


def content_keys(tallies: Mapping[str, Tally], rules_version: int) -> dict[str, ContentKeys]:
    """Returns each split's content keys: from version 3 on, also those of tables and whole rows."""
    by_split = {split: tally.content_keys() for split, tally in tallies.items()}
    if rules_version < 3:
        return by_split
    # All the rows together show which of them may be equal by chance.
    names = next(iter(by_split.values()))
    joined = {name: np.concatenate([keys[name] for keys in by_split.values()]) for name in names}
    cell_keys = [entry.cell_keys for tally in tallies.values() for entry in tally.entries]
    completed = equal_rows.add_keys(joined, cell_keys)
    start = 0
    for split, tally in tallies.items():
        stop = start + len(tally.entries)
        by_split[split] = {name: column[start:stop] for name, column in completed.items()}
        start = stop
    return by_split
