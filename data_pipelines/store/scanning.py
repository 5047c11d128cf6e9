"""Reads a source's rows once, and keeps the little that planning the splits needs."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tqdm

from data_pipelines import parallel
from data_pipelines.dataset import IMAGE_TEXT, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities.kind import Media
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.text import Text
from data_pipelines.sources.rows import BadRows, Opened, mark_repeated_ids

_ROWS_FOR_A_THREAD = 8


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    ordinal: int  # Among the rows of its part.
    where: str
    id: str
    labels: tuple[str, ...] | None
    image_hash: bytes  # Of the file. The first rules drew splits by it.
    content_hash: bytes  # Of all its inputs.
    item: str
    recordings: tuple[str, ...]
    keys: Mapping[str, int]  # By modality, where splits are drawn from the row's part.
    peak: int  # Of a training image with 16 bits; see `images.inspect`.


class Scanner:
    def __init__(
        self, source: Opened, preprocessor: Preprocessor, bad_rows: BadRows, threads: int
    ) -> None:
        self.stamps = {str(path): files.stamp(path) for path in source.files}
        self.unreadable = False
        self.tokens = np.zeros(2, int)  # All of them, and the unknown ones.
        local = all(map(files.is_local, source.files))
        self._threads = threads or (parallel.cores() if local else parallel.NETWORK_THREADS)
        self._source, self._modalities, self._bad_rows = source, preprocessor.modalities, bad_rows
        self._inspected: dict[tuple[str, int], tuple[int | None, int]] = {}

    def scan(self, split: str, part: str, keyed: bool) -> list[Entry]:
        """`keyed` finds the content keys, for which every image has to be decoded."""
        texts = [x for x in self._modalities if isinstance(x, Text)]

        def read(rows: list[tuple[int, Row]]) -> list[tuple[Row, Entry, list[tuple[int, int]]]]:
            return [
                (row, self._entry(n, row, split, keyed), [x.count_tokens(row) for x in texts])
                for n, row in rows
            ]

        numbered = enumerate(mark_repeated_ids(self._source.rows(part)))
        batches = parallel.batched(numbered, _ROWS_FOR_A_THREAD)
        results = itertools.chain.from_iterable(parallel.ordered_map(read, batches, self._threads))
        entries = []
        for row, entry, counts in tqdm.tqdm(
            results, f"Reading {split}", unit=" rows", leave=False, disable=None, delay=1
        ):
            self._bad_rows.add(row.where, row.problem)
            if not row.problem:
                self.tokens = sum(counts, self.tokens)
                entries.append(entry)
        return entries

    def again(self, part: str, entries: Sequence[Entry]) -> Iterator[Row]:
        """Reads the chosen rows. Where no file's stamp would show a change, their content does."""
        rows = enumerate(self._source.rows(part))
        for entry in entries:
            row = next((row for ordinal, row in rows if ordinal == entry.ordinal), None)
            if (row is None or row.id != entry.id) or not (
                self._source.files or self._entry(0, row).content_hash == entry.content_hash
            ):
                raise UserError(f"{entry.where} changed while it was being prepared. Run again.")
            yield row

    def _entry(self, ordinal: int, row: Row, split: str = "", keyed: bool = False) -> Entry:
        values = {x: value for x in self._modalities if (value := x.value(row)) is not None}
        for path in (*row.files, *(values[x] for x in values if isinstance(x, Media))):
            if isinstance(path, str) and path not in self.stamps:
                self.stamps[path] = files.stamp(path)
        digests = {x.name: x.digest(value) for x, value in values.items()}
        self.unreadable |= not row.problem and bool(row.flaw or not all(digests.values()))

        # "text" and "image" come first, as in the fingerprints of the first release.
        text, image = digests.get("text", b"").decode(), digests.get("image", b"")
        content = hashlib.sha256(repr((text, "image" not in digests, image)).encode())
        if any(extras := (row.choices, row.subtitles, row.kind, row.flaw)):
            content.update(repr(extras).encode())
        for name in sorted(digests.keys() - IMAGE_TEXT):
            shape = getattr(row.inputs[name], "shape", len(digests[name]))
            content.update(repr((name, shape)).encode() + digests[name])

        keys, peaks = {}, [0]
        for x, value in values.items() if split == "train" else ():
            known = x.name, int.from_bytes(hashlib.sha256(digests[x.name]).digest()[:8], "little")
            if digests[x.name] and known not in self._inspected:
                self._inspected[known] = x.inspect(value, keyed)
            key, peak = self._inspected.get(known, (0, 0))
            keys[x.name] = known[1] if key is None else key
            peaks.append(peak)
        named = ordinal, row.where, row.id, row.labels
        return Entry(*named, image, content.digest(), row.item, row.recordings, keys, max(peaks))
