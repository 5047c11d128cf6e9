"""A first pass over a source that decodes nothing: the task, the splits and a hash of it all."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tqdm

from data_pipelines import parallel
from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.settings import DataSettings
from data_pipelines.sources import labels
from data_pipelines.sources.rows import SPLITS, BadRows, Part, Row, Source, mark_repeated_ids
from data_pipelines.store import holdout

_ROWS_FOR_A_THREAD = 8


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """The little that is kept in memory about a row."""

    ordinal: int  # Among the rows of its part.
    where: str
    id: str
    labels: tuple[str, ...] | None
    image_hash: bytes  # Empty without an image that can be read.
    content_hash: bytes  # Of the text, image and features.
    item: str = ""
    recordings: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class PlannedSplit:
    description: str
    part: Part
    entries: list[Entry]
    drawn: bool = False  # A share of the training rows, which an edit of them would redraw.

    def rows(self) -> Iterator[Row]:
        """Reads the chosen rows again."""
        rows = enumerate(self.part.rows())
        for entry in self.entries:
            row = next((row for ordinal, row in rows if ordinal == entry.ordinal), None)
            if row is None or row.id != entry.id:
                raise UserError(f"{entry.where} changed while it was being prepared. Run again.")
            yield row


@dataclasses.dataclass(frozen=True)
class Plan:
    task: Task
    modalities: tuple[str, ...]
    splits: Mapping[str, PlannedSplit]
    notes: list[str]  # What was chosen for the user.
    stamps: Mapping[str, str]  # Of every file that was looked at, taken before reading it.
    has_unreadable_images: bool

    def digest(self) -> str:
        content = hashlib.sha256(repr((self.task, self.modalities, self.notes)).encode())
        for name, split in self.splits.items():
            content.update(repr((name, split.description)).encode())
            for entry in split.entries:
                content.update(repr((entry.id, entry.labels, entry.content_hash)).encode())
                content.update("".join(entry.recordings).encode())
        return content.hexdigest()


def survey(source: Source, settings: DataSettings, bad_rows: BadRows) -> Plan:
    scanner = _Scanner(source, settings, bad_rows)
    splits = {
        name: PlannedSplit(part.description, part, scanner.scan(name, part))
        for name, part in source.parts.items()
    }
    try:
        task = source.task or labels.infer_task(
            [entry.labels for entry in splits["train"].entries if entry.labels],
            splits["train"].description,
            settings,
        )
    except UserError:
        bad_rows.settle()  # They are the likelier cause.
        raise
    splits = {
        name: _with_usable_labels(name, split, task, settings, bad_rows, source.open_ended)
        for name, split in splits.items()
        if name == "train" or name in scanner.splits_with_rows
    }
    notes = [labels.describe(task)]
    if source.open_ended:
        notes += _drop_unknown_answers(splits, task)
    if not bad_rows.fatal:
        notes += _fill_absent_splits(splits, task, settings)
    splits = {name: splits[name] for name in SPLITS if name in splits}
    return Plan(task, source.modalities, splits, notes, scanner.stamps, scanner.unreadable)


class _Scanner:
    def __init__(self, source: Source, settings: DataSettings, bad_rows: BadRows) -> None:
        self.bad_rows = bad_rows
        self.stamps = {str(path): files.stamp(path) for path in source.files}
        self.splits_with_rows: set[str] = set()
        self.unreadable = False
        local = all(map(files.is_local, source.files))
        self.threads = settings.workers or (parallel.cores() if local else parallel.NETWORK_THREADS)

    def scan(self, name: str, part: Part) -> list[Entry]:
        batches = parallel.batched(enumerate(mark_repeated_ids(part.rows())), _ROWS_FOR_A_THREAD)
        results = itertools.chain.from_iterable(
            parallel.ordered_map(self._hash_rows, batches, self.threads)
        )
        entries = []
        for row, entry in tqdm.tqdm(
            results, f"Reading {name}", unit=" rows", leave=False, disable=None, delay=1
        ):
            self.splits_with_rows.add(name)
            if row.problem:
                self.bad_rows.add(row.where, row.problem)
            else:
                self.unreadable |= row.image is not None and not entry.image_hash
                self.unreadable |= bool(row.flaw)
                entries.append(entry)
        return entries

    def _hash_rows(self, rows: Iterable[tuple[int, Row]]) -> list[tuple[Row, Entry]]:
        return [(row, self._entry(ordinal, row)) for ordinal, row in rows]

    def _entry(self, ordinal: int, row: Row) -> Entry:
        for path in (row.file, row.image, *row.feature_files):
            if path and isinstance(path, str) and path not in self.stamps:
                self.stamps[path] = files.stamp(path)
        if isinstance(row.image, bytes):
            image_hash = hashlib.sha256(row.image).digest()
        else:
            image_hash = (row.image and files.digest(row.image)) or b""
        text = (row.text or "").strip()
        content = hashlib.sha256(repr((text, row.image is None, image_hash)).encode())
        if any(extras := (row.choices, row.subtitles, row.kind, row.flaw)):
            content.update(repr(extras).encode())
        for name, values in sorted(row.features.items()):
            content.update(repr((name, values.shape)).encode() + values.tobytes())
        hashes = image_hash, content.digest()
        return Entry(ordinal, row.where, row.id, row.labels, *hashes, row.item, row.recordings)


def _with_usable_labels(
    name: str,
    split: PlannedSplit,
    task: Task,
    settings: DataSettings,
    bad_rows: BadRows,
    open_ended: bool,
) -> PlannedSplit:
    if split.entries and all(entry.labels is None for entry in split.entries):
        if name == "test":
            return split  # It can still be predicted.
        raise UserError(f"{split.description} has no labels, which the {name} split needs.")
    classes = frozenset(task.classes)
    entries = []
    for entry in split.entries:
        if entry.labels is None and settings.task == task.kind == "multi_label":
            entry = dataclasses.replace(entry, labels=())
        known = (entry.labels or ()) if open_ended else classes
        if problem := labels.problem_with(entry.labels, task, known):
            bad_rows.add(entry.where, problem)
        else:
            entries.append(entry)
    return dataclasses.replace(split, entries=entries)


def _drop_unknown_answers(splits: dict[str, PlannedSplit], task: Task) -> list[str]:
    notes, classes = [], frozenset(task.classes)
    for name, split in splits.items():
        known = [entry for entry in split.entries if classes.issuperset(entry.labels or ())]
        if unknown := len(split.entries) - len(known):
            fate = "are left out" if name == "train" else "count as wrong"
            notes.append(
                f"{unknown:,} {name} questions have an answer that is no class, and {fate}."
            )
        if name == "train":
            splits[name] = dataclasses.replace(split, entries=known)
    return notes


def _fill_absent_splits(
    splits: dict[str, PlannedSplit], task: Task, settings: DataSettings
) -> list[str]:
    notes = []
    total = len(splits["train"].entries)
    origin = splits["train"].description
    for name, share in [("test", settings.test_share), ("val", settings.val_share)]:
        if name in splits:
            continue
        train = splits["train"]
        held_out = holdout.choose(
            [entry.id for entry in train.entries],
            [() if task.kind == "regression" else entry.labels or () for entry in train.entries],
            [x.image_hash or x.item.encode() or x.content_hash for x in train.entries],
            recordings=[entry.recordings for entry in train.entries],
            share=share * total / max(len(train.entries), 1),
            seed=settings.split_seed,
            split=name,
        )
        if held_out.all() or not held_out.any():
            few = "separate recordings" if any(x.recordings for x in train.entries) else "rows"
            raise UserError(
                f"There is no {name} split, and {origin} has too few {few} to spare any."
            )
        description = f"{100 * share:g}% of {origin}, stratified, with seed {settings.split_seed}"
        taken = list(itertools.compress(train.entries, held_out))
        rest = list(itertools.compress(train.entries, np.logical_not(held_out)))
        splits[name] = PlannedSplit(description, train.part, taken, drawn=True)
        splits["train"] = PlannedSplit(f"the rest of {origin}", train.part, rest)
        notes.append(f"There is no {name} split, so it is {description} (data.{name}_share).")
    return notes
