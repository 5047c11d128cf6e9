"""Reads a source's rows once, and keeps the little that planning the splits needs."""

import dataclasses
import hashlib
import itertools
from collections.abc import Mapping

import tqdm

from data_pipelines import dataset, parallel
from data_pipelines.formats import files
from data_pipelines.modalities import images
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.sources.rows import BadRows, Part, Row, Source, mark_repeated_ids

_ROWS_FOR_A_THREAD = 8


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    ordinal: int  # Among the rows of its part.
    where: str
    id: str
    labels: tuple[str, ...] | None
    image_hash: bytes  # Of the file. Empty without an image that can be read.
    content_hash: bytes  # Of the text, image and features.
    item: str
    recordings: tuple[str, ...]
    keys: Mapping[str, int]  # By modality, where splits are drawn from the row's part.
    peak: int  # Of a training image with 16 bits; see `images.inspect`.


class Scanner:
    def __init__(
        self, source: Source, preprocessor: Preprocessor, bad_rows: BadRows, threads: int
    ) -> None:
        self.stamps = {str(path): files.stamp(path) for path in source.files}
        self.unreadable = False
        self.tokens = self.unknown_tokens = 0
        local = all(map(files.is_local, source.files))
        self._threads = threads or (parallel.cores() if local else parallel.NETWORK_THREADS)
        self._preprocessor, self._bad_rows = preprocessor, bad_rows
        self._inspected: dict[bytes, tuple[int, int]] = {}

    def scan(self, name: str, part: Part, keyed: bool) -> list[Entry]:
        """`keyed` finds the content keys, for which every image has to be decoded."""

        def read(rows: list[tuple[int, Row]]) -> list[tuple[Row, Entry, tuple[int, int]]]:
            return [
                (
                    row,
                    self._entry(ordinal, row, name == "train", keyed),
                    self._preprocessor.count_tokens([row.text or "", *row.choices, row.subtitles]),
                )
                for ordinal, row in rows
            ]

        batches = parallel.batched(enumerate(mark_repeated_ids(part.rows())), _ROWS_FOR_A_THREAD)
        results = itertools.chain.from_iterable(parallel.ordered_map(read, batches, self._threads))
        entries = []
        for row, entry, (tokens, unknown) in tqdm.tqdm(
            results, f"Reading {name}", unit=" rows", leave=False, disable=None, delay=1
        ):
            if row.problem:
                self._bad_rows.add(row.where, row.problem)
                continue
            self.unreadable |= bool(row.flaw) or (row.image is not None and not entry.image_hash)
            self.tokens += tokens
            self.unknown_tokens += unknown
            entries.append(entry)
        return entries

    def _entry(self, ordinal: int, row: Row, is_training: bool, keyed: bool) -> Entry:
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

        keys, peak = dataset.row_keys(text, row.features) if keyed else {}, 0
        if is_training and row.image and image_hash:
            if image_hash not in self._inspected:
                self._inspected[image_hash] = images.inspect(row.image, keyed)
            pixels, peak = self._inspected[image_hash]
            keys["image"] = pixels or int.from_bytes(image_hash[:8], "little")
        named = ordinal, row.where, row.id, row.labels
        return Entry(*named, image_hash, content.digest(), row.item, row.recordings, keys, peak)
