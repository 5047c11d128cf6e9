"""What differs under `DataRules(version=1)`, so that a run which began so keeps its splits."""

import collections
import dataclasses
from collections.abc import Sequence

from data_pipelines.settings import DataSettings
from data_pipelines.store import duplicates
from data_pipelines.store.scanning import Entry

READING_RULES = 2
_SETTINGS = (
    "name path cache_dir max_text_length image_size columns encoding task label_separator "
    "allow_similar_labels bad_rows val_share test_share split_seed plots memes_val memes_test "
    "workers template features frames"
)


def reading(settings: DataSettings) -> DataSettings:
    """Every cell was text, and an image column went unread under a template."""
    columns = settings.columns
    if settings.template and settings.name == "table":
        columns = dataclasses.replace(columns, image="")
    return dataclasses.replace(settings, missing_markers="", max_unknown_share=1.0, columns=columns)


def of_labels(settings: DataSettings, labels: Sequence[tuple[str, ...]]) -> DataSettings:
    """Without a template, all labels were classes."""
    if settings.task != "auto" or settings.template:
        return settings
    several = any(len(names) > 1 for names in labels)
    return dataclasses.replace(settings, task="multi_label" if several else "single_label")


def as_in_receipts(settings: DataSettings) -> object:
    """Returns the settings that there were, by which prepared data of that time is found."""
    names = _SETTINGS.split()
    return dataclasses.make_dataclass("DataSettings", names)(*(getattr(settings, x) for x in names))


def groups(entries: Sequence[Entry], share: float) -> duplicates.Groups:
    """Joins rows by their recordings, or else by one image file, item or whole content."""
    keys = [x.image_hash or x.item.encode() or x.content_hash for x in entries]
    sizes, most = collections.Counter(keys), max(share * len(entries), 2)
    ties = [
        entry.recordings or [key.hex()] * (sizes[key] <= most)
        for entry, key in zip(entries, keys, strict=True)
    ]
    return duplicates.groups({}, ties)
