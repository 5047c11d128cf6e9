"""Passes a split's examples to the builder, and keeps what the index and the summary need."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tqdm

from data_pipelines.dataset import (
    UNKNOWN_ANSWER,
    ContentKeys,
    Example,
    FeatureSpec,
    Index,
    stack_keys,
)
from data_pipelines.errors import UserError
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.text import Text
from data_pipelines.sources.labels import number_in
from data_pipelines.sources.rows import BadRows
from data_pipelines.store.scanning import Entry
from data_pipelines.store.stored import text_field
from data_pipelines.store.survey import Plan

Ready = tuple[Example, dict[str, Any]]  # With the other fields of its record.


class Tally:
    def __init__(
        self, plan: Plan, split: str, preprocessor: Preprocessor, bad_rows: BadRows, threads: int
    ) -> None:
        self._plan, self._split, self._bad_rows = plan, split, bad_rows
        self._planned, self._modalities = plan.splits[split], preprocessor.modalities
        rows = plan.scanner.again(self._planned.part, self._planned.entries)
        self._results = preprocessor.encode_all(rows, bad_rows.policy == "missing", threads)
        self._numbers = {name: number for number, name in enumerate(plan.task.classes)}
        self._statistics = {x.name: own for x in self._modalities if (own := x.statistics())}
        self._shapes: list[dict[str, tuple[int, ...]]] = []
        self._keys: list[dict[str, int]] = []
        self._kinds: list[str] = []
        self.entries: list[Entry] = []
        self.cut_texts = 0

    def examples(self) -> Iterator[Ready]:
        """After a fatal row this yields no more, and only looks for further problems."""
        title, planned = f"Preparing {self._split}", self._planned.entries
        entries = tqdm.tqdm(planned, title, leave=False, unit=" examples", disable=None)
        for entry, (row, example, cut, problem) in zip(entries, self._results, strict=True):
            self._bad_rows.add(row.where, problem)
            if example is None or self._bad_rows.fatal:
                continue
            present = [x for x in self._modalities if x.name in example]
            self._shapes.append({name: array.shape for name, array in example.items()})
            self._keys.append({x.name: x.key(row, example[x.name]) for x in present})
            self._kinds.append(row.kind)
            self.entries.append(entry)
            self.cut_texts += cut
            for name in self._statistics.keys() & example:
                self._statistics[name].add(example[name])
            fields = {"id": row.id, "labels": self._classes(entry), "value": self._value(entry)}
            texts = (x for x in self._modalities if isinstance(x, Text))
            fields |= {text_field(x.name): x.text(row) * (x in present) for x in texts}
            yield example, fields
        if self._bad_rows.fatal and self._split == list(self._plan.splits)[-1]:
            self._bad_rows.settle()
        if not self.entries and not self._bad_rows.fatal:
            self._bad_rows.settle()
            described = f"The {self._split} split, {self._planned.description},"
            raise UserError(f"{described} has no usable rows.")

    def index(self) -> Index:
        labels: np.ndarray | None
        if self.entries[0].labels is None:
            labels = None
        elif self._plan.task.kind == "regression":
            labels = np.array([self._value(entry) for entry in self.entries])
        elif self._plan.task.kind != "multi_label":
            labels = np.array([self._classes(entry)[0] for entry in self.entries], np.int32)
        else:
            labels = np.zeros((len(self.entries), len(self._numbers)), bool)
            for flags, entry in zip(labels, self.entries, strict=True):
                flags[self._classes(entry)] = True
        return Index.of(
            self._shapes,
            self._plan.modalities,
            ids=np.array([entry.id for entry in self.entries]),
            items=np.array([entry.item or entry.id for entry in self.entries]),
            labels=labels,
            kinds=np.array(self._kinds) if any(self._kinds) else None,
        )

    def content_keys(self) -> ContentKeys:
        return stack_keys(self._keys, self._plan.modalities, self._plan.has_questions)

    def specs(self) -> tuple[FeatureSpec, ...]:
        for name in self._statistics.keys() - set().union(*self._shapes):
            raise UserError(f"No {self._split} row has {name} features. See data.features.")
        return tuple(own.spec(name) for name, own in self._statistics.items())

    def digest(self) -> str:
        """Of what was kept, as the source had it."""
        content = hashlib.sha256()
        for entry, case in zip(self.entries, self.index().cases.tolist(), strict=True):
            labels = None if entry.labels is None else sorted(entry.labels)
            content.update(repr((entry.id, labels, entry.content_hash, case)).encode())
        return content.hexdigest()

    def _classes(self, entry: Entry) -> list[int]:
        names = () if self._plan.task.kind == "regression" else entry.labels or ()
        return [self._numbers.get(name, UNKNOWN_ANSWER) for name in names]

    def _value(self, entry: Entry) -> float:
        """A regression's label."""
        return number_in(entry.labels or ()) if self._plan.task.kind == "regression" else math.nan
