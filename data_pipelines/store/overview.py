"""What `prepare` tells people about their data."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Int

from data_pipelines import missing
from data_pipelines.dataset import UNKNOWN_ANSWER, ContentKeys, Dataset, Index
from data_pipelines.formats import text_table
from data_pipelines.store import duplicates
from data_pipelines.store.scanning import Entry
from data_pipelines.store.stored import StoredDataset

_NAMED = 10


def find_overlaps(
    splits: Mapping[str, Sequence[Entry]], keys: Mapping[str, ContentKeys]
) -> list[str]:
    """Returns a line for each id, recording and content that two splits share."""
    found = []
    for (first, earlier), (second, later) in itertools.combinations(splits.items(), 2):
        ids = {entry.id for entry in earlier}
        known = {name for entry in earlier for name in entry.recordings}
        owners = {
            key: (name, entry.id)
            for name, own in keys[first].items()
            for key, entry in zip(own[::-1], reversed(earlier), strict=True)
        }
        for name, marks in duplicates.shared(keys[first], keys[second]).items():
            for row in np.flatnonzero(marks).tolist():
                source, owner = owners[keys[second][name][row]]
                what, copy = "that" if source == name else f"the {name}", later[row].id
                if known.isdisjoint(later[row].recordings):
                    found.append(
                        f"the {source} of {first} {owner!r} is {what} of {second} {copy!r}"
                    )
        shared = dict.fromkeys(name for x in later for name in x.recordings if name in known)
        found += [f"the {name} is in {first} and in {second}" for name in shared]
        found += [f"the id {x.id!r} is in {first} and in {second}" for x in later if x.id in ids]
    return found


def summarize(dataset: Dataset) -> str:
    """Returns the examples for each split, case and class, and anything that deserves a look."""
    indexes = [split.index for split in dataset.splits.values()]
    rows: list[Sequence[object]] = [["", *dataset.splits], ["examples", *map(len, indexes)]]
    ends, cases = np.cumsum(list(map(len, indexes))), np.concatenate([x.cases for x in indexes])
    for name, marks in missing.members(cases, dataset.modalities).items():
        rows.append([f"  {name}", *(int(x.sum()) for x in np.split(marks, ends[:-1]))])
    if dataset.cut_texts:
        rows.append(["texts cut", *dataset.cut_texts.values()])
    if dataset.task.kind != "regression":
        rows.append(["classes", *[""] * len(indexes)])
        counts = [_class_counts(index, len(dataset.task.classes)) for index in indexes]
        for number, name in enumerate(dataset.task.classes):
            rows.append([f"  {name}", *("-" if x is None else int(x[number]) for x in counts)])

    cells = [[f"{x:,}" if isinstance(x, int) else str(x) for x in row] for row in rows]
    lines = [text_table.plain(cells), ""]
    lines += [f"{x.name}: width {x.width:,}, frames up to {x.frames:,}" for x in dataset.features]
    for (name, source), index in zip(dataset.sources.items(), indexes, strict=True):
        lines.append(f"{name}: {source}{' (no labels)' if index.labels is None else ''}")
    if isinstance(dataset, StoredDataset):
        lines += warnings(dataset)
        lines.append(f"Prepared in {dataset.folder}")
    return "\n".join(lines)


def warnings(dataset: StoredDataset, named: int = _NAMED) -> list[str]:
    lines = []
    if cut := sum(dataset.cut_texts.values()):
        sizes = [x.index.sizes[name] for x in dataset.splits.values() for name in dataset.texts]
        texts = sum(np.count_nonzero(x[:, 0]) for x in sizes)
        lines.append(
            f"{cut:,} of {texts:,} texts ({cut / texts:.0%}) were too long and lost their ends. "
            "The limit is data.max_text_length, or the model's own if that is lower."
        )
    for title, findings in [
        ("Bad rows, skipped or counted as missing", dataset.bad_rows),
        ("In more than one split, which can flatter the scores", dataset.overlaps),
    ]:
        if findings:
            lines += [f"{title}: {len(findings):,}", *(f"  {x}" for x in findings[:named])]
        if len(findings) > named:
            lines.append(f"  ... all are listed in {dataset.folder / 'manifest.json'}")
    return lines


def _class_counts(index: Index, classes: int) -> Int[np.ndarray, "C"] | None:
    if index.labels is None:
        return None
    if index.labels.ndim == 2:
        return index.labels.sum(axis=0)
    return np.bincount(index.labels[index.labels != UNKNOWN_ANSWER], minlength=classes)
