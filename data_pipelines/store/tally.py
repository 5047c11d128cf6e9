"""Passes a split's examples to the builder, and keeps what the index and the summary need."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tqdm

from data_pipelines import dataset, missing
from data_pipelines.dataset import UNKNOWN_ANSWER, ContentKeys, Example, FeatureSpec, Index
from data_pipelines.errors import UserError
from data_pipelines.modalities import features
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.sources.labels import number_in
from data_pipelines.sources.row_encoding import encode_rows
from data_pipelines.sources.rows import BadRows
from data_pipelines.store.scanning import Entry
from data_pipelines.store.survey import Plan


@dataclasses.dataclass(frozen=True)
class Ready:
    """An example with all else that its record holds."""

    id: str
    text: str
    class_numbers: list[int]
    example: Example
    value: float = math.nan  # A regression's label.


class Tally:
    def __init__(
        self, plan: Plan, split: str, preprocessor: Preprocessor, bad_rows: BadRows, threads: int
    ) -> None:
        self._plan, self._split = plan, split
        self._results = encode_rows(plan.splits[split].rows(), preprocessor, bad_rows, threads)
        self._bad_rows = bad_rows
        self._numbers = {name: number for number, name in enumerate(plan.task.classes)}
        self._items: list[str] = []
        self._shapes: list[tuple[int, ...]] = []  # Case, text length, height and width.
        self._bare_lengths: list[int] = []
        self._kinds: list[str] = []
        self._keys: list[dict[str, int]] = []
        self._moments: dict[str, features.Moments] = {}
        self.entries: list[Entry] = []
        self.cut_texts = 0

    def examples(self) -> Iterator[Ready]:
        """After a fatal row this yields no more, and only looks for further problems."""
        planned = self._plan.splits[self._split]
        results = tqdm.tqdm(
            self._results,
            f"Preparing {self._split}",
            len(planned.entries),
            leave=False,
            unit=" examples",
            disable=None,
        )
        for result, entry in zip(results, planned.entries, strict=True):
            example = result.example
            if example is None or self._bad_rows.fatal:
                continue
            length = 0 if example.tokens is None else len(example.tokens)
            size = (0, 0) if example.image is None else example.image.shape[:2]
            self._shapes.append((missing.case_of(example, self._plan.modalities), length, *size))
            self._items.append(result.row.item or entry.id)
            self._bare_lengths += [] if example.bare_tokens is None else [len(example.bare_tokens)]
            self._kinds.append(result.row.kind)
            for name, frames in example.features.items():
                self._moments.setdefault(name, features.Moments(frames)).add(frames)
            self.entries.append(entry)
            self.cut_texts += result.text_was_cut
            text = (result.row.text or "") if length else ""
            self._keys.append(dataset.row_keys(text, {"image": example.image, **example.features}))
            yield Ready(entry.id, text, self._class_numbers(entry), example, self._value(entry))
        if self._bad_rows.fatal and self._split == list(self._plan.splits)[-1]:
            self._bad_rows.settle()
        if not self.entries and not self._bad_rows.fatal:
            self._bad_rows.settle()
            raise UserError(f"The {self._split} split, {planned.description}, has no usable rows.")

    def index(self) -> Index:
        shapes = np.array(self._shapes, np.int32)
        labels: np.ndarray | None
        if self.entries[0].labels is None:
            labels = None
        elif self._plan.task.kind == "regression":
            labels = np.array([self._value(entry) for entry in self.entries])
        elif self._plan.task.kind != "multi_label":
            labels = np.array([self._class_numbers(entry)[0] for entry in self.entries], np.int32)
        else:
            labels = np.zeros((len(self.entries), len(self._numbers)), bool)
            for flags, entry in zip(labels, self.entries, strict=True):
                flags[self._class_numbers(entry)] = True
        ids = np.array([entry.id for entry in self.entries])
        return Index(
            *(ids, np.array(self._items), shapes[:, 0], shapes[:, 1], shapes[:, 2:], labels),
            bare_lengths=np.array(self._bare_lengths, np.int32) if self._bare_lengths else None,
            kinds=np.array(self._kinds) if any(self._kinds) else None,
        )

    def content_keys(self) -> ContentKeys:
        return dataset.stack_keys(self._keys, self._plan.modalities, self._plan.has_questions)

    def feature_specs(self, names: Sequence[str]) -> tuple[FeatureSpec, ...]:
        for name in names:
            if name not in self._moments:
                raise UserError(f"No {self._split} row has {name} features. See data.features.")
        return tuple(self._moments[name].spec(name) for name in names)

    def digest(self) -> str:
        """Of what was kept, as the source had it."""
        content = hashlib.sha256()
        for entry, (case, *_) in zip(self.entries, self._shapes, strict=True):
            labels = None if entry.labels is None else sorted(entry.labels)
            content.update(repr((entry.id, labels, entry.content_hash, case)).encode())
        return content.hexdigest()

    def _class_numbers(self, entry: Entry) -> list[int]:
        names = () if self._plan.task.kind == "regression" else entry.labels or ()
        return [self._numbers.get(name, UNKNOWN_ANSWER) for name in names]

    def _value(self, entry: Entry) -> float:
        is_number = entry.labels and self._plan.task.kind == "regression"
        return number_in(entry.labels or ()) if is_number else math.nan
