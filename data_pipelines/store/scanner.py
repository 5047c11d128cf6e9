"""Reads a source's rows into entries, with the hashes that identify their content."""

import contextlib
import hashlib
import itertools
import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines import parallel, progress
from data_pipelines.dataset import (
    IMAGE_TEXT,
    RULES_VERSION,
    DataRules,
    Example,
    Row,
)
from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.images import ImageModality
from data_pipelines.modalities.modality import Media, Modality
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.modalities.text import Text
from data_pipelines.modalities.video import Video
from data_pipelines.sources.rows import BadRows, OpenedSource, mark_repeated_ids
from data_pipelines.store import equal_rows, split_columns
from data_pipelines.store.entries import Entry
from data_pipelines.store.set_aside import ArrayLocation, SetAside

_FEWEST_ROWS_FOR_A_THREAD = 8
_MAX_KEPT_BYTES = 2**28  # If the rows take more memory, the source is read again.


class _Inspection(NamedTuple):
    """Holds what examining one training value has shown."""

    key: int  # It is equal for duplicates, and 0 for what is never one.
    peak: int  # The brightest level of a 16-bit image, or 0.
    location: ArrayLocation | None = None  # Of its array, if that has been set aside.


class Scanner:
    """Reads a source's rows into entries, and later reads the chosen rows again."""

    def __init__(
        self, source: OpenedSource, preprocessor: Preprocessor, bad_rows: BadRows, threads: int
    ) -> None:
        self.stamps = {str(path): files.stamp(path) for path in source.files}  # Of all files read.
        self.unreadable = False  # Whether some row has an input that cannot be read.
        self.tokens = 0
        self.unknown_tokens = 0
        is_local = all(map(files.is_local, source.files))
        self._threads = threads or (parallel.cores() if is_local else parallel.NETWORK_THREADS)
        self._rows_at_once = max(preprocessor.rows_at_once, _FEWEST_ROWS_FOR_A_THREAD)
        self._source = source
        self._modalities = preprocessor.modalities
        self._rules = preprocessor.rules or DataRules(RULES_VERSION)
        self._bad_rows = bad_rows
        self._inspected: dict[tuple[str, int], _Inspection] = {}
        self._set_aside = SetAside()
        # Each drawn split would read the whole source again, so rows from files are kept if they
        # fit. Those of tables alone are always kept, since fitting the columns holds them anyway.
        self._keeps_rows = bool(source.files)
        self._room_for_rows = math.inf if preprocessor.has_only_tables else _MAX_KEPT_BYTES
        # By part and ordinal. Pickled, a row of short cells takes a fifth of the memory.
        self._kept_rows: dict[tuple[str, int], bytes] = {}

    def scan(self, split: str, part: str, keyed: bool) -> list[Entry]:
        """Returns an entry for each usable row of a part of the source, and reports the others.

        Args:
            split: The split that the rows are for.
            part: The source's own name for the rows.
            keyed: Whether to key images by their pixels, for which every one has to be decoded.
        """
        texts = [modality for modality in self._modalities if isinstance(modality, Text)]

        def read(rows: list[tuple[int, Row]]) -> list[tuple[Row, Entry, list[tuple[int, int]]]]:
            """Returns each row with its entry, and each text's total and unknown tokens."""
            results = []
            for ordinal, row in rows:
                entry = self._entry(ordinal, row, split, keyed)
                results.append((row, entry, [text.count_tokens(row) for text in texts]))
            return results

        numbered = enumerate(mark_repeated_ids(self._source.rows(part)))
        batches = parallel.batched(numbered, self._rows_at_once)
        results = itertools.chain.from_iterable(parallel.ordered_map(read, batches, self._threads))

        def count_rows() -> int | None:
            """Counts the rows in a second pass, if that is quick beside the files they name."""
            names_files = 0 < len(self._source.files) < len(self.stamps)
            return sum(1 for _ in self._source.rows(part)) if names_files else None

        entries = []
        for row, entry, token_counts in progress.Bar(f"Reading {split}", results, total=count_rows):
            self._bad_rows.add(row.where, row.problem)
            if not row.problem:
                entries.append(entry)
                if self._keeps_rows:
                    self._keep(part, entry.ordinal, row)
                for tokens, unknown_tokens in token_counts:
                    self.tokens += tokens
                    self.unknown_tokens += unknown_tokens
        return entries

    def again(self, part: str, entries: Sequence[Entry]) -> Iterator[Row]:
        """Yields the row of each entry, from a second reading of its part unless it was kept.

        Raises:
            UserError: If a row has changed since it was scanned.
        """
        if self._keeps_rows:
            yield from (pickle.loads(self._kept_rows[part, entry.ordinal]) for entry in entries)
            return
        rows = enumerate(self._source.rows(part))
        has_stamps = bool(self._source.files)  # Without files, only the content shows a change.
        for entry in entries:
            row = next((row for ordinal, row in rows if ordinal == entry.ordinal), None)
            if (
                row is None
                or row.id != entry.id
                or not (has_stamps or self._entry(0, row).content_hash == entry.content_hash)
            ):
                raise UserError(f"{entry.where} changed while it was being prepared. Run again.")
            yield row

    def decoded(self, entry: Entry) -> Example:
        """Returns the arrays of those of a row's inputs that were decoded when it was scanned."""
        return {name: self._set_aside.read(location) for name, location in entry.decoded.items()}

    def _keep(self, part: str, ordinal: int, row: Row) -> None:
        """Keeps a row for `again`. Once there is no room for it, no row is kept any longer."""
        pickled = pickle.dumps(row)
        self._kept_rows[part, ordinal] = pickled
        self._room_for_rows -= len(pickled)
        if self._room_for_rows < 0:
            self._keeps_rows = False
            self._kept_rows.clear()

    def _entry(self, ordinal: int, row: Row, split: str = "", keyed: bool = False) -> Entry:
        """Hashes a row's inputs, and notes the stamps of the files that they are in."""
        values = {modality: modality.value(row) for modality in self._modalities}
        values = {modality: value for modality, value in values.items() if value is not None}
        media = [value for modality, value in values.items() if isinstance(modality, Media)]
        for path in (*row.files, *media):
            if isinstance(path, str) and path not in self.stamps:
                self.stamps[path] = files.stamp(path)
        digests = {modality.name: modality.digest(value) for modality, value in values.items()}
        if not row.problem and (row.flaw or not all(digests.values())):
            self.unreadable = True

        inspections = {}
        if split == "train":
            for modality, value in values.items():
                name = modality.name
                inspections[name] = self._inspect(modality, value, digests[name], keyed)
        return Entry(
            ordinal=ordinal,
            where=row.where,
            id=row.id,
            labels=row.labels,
            image_hash=digests.get("image", b""),
            content_hash=_content_hash(row, digests),
            item=row.item,
            recordings=row.recordings,
            keys={name: found.key for name, found in inspections.items()},
            peak=max((found.peak for found in inspections.values()), default=0),
            cell_keys=_cell_keys(values),
            group=split_columns.group_name(row.group),
            time_cell=row.time,
            weight_cell=row.weight,
            decoded={name: found.location for name, found in inspections.items() if found.location},
        )

    def _inspect(self, modality: Modality, value: Any, digest: bytes, keyed: bool) -> _Inspection:
        """Examines a training value, unless an equal one has been or it cannot be read."""
        if not digest:
            return _Inspection(0, 0)
        digest_key = int.from_bytes(hashlib.sha256(digest).digest()[:8], "little")
        if (modality.name, digest_key) not in self._inspected:
            key: int | None
            if keyed and isinstance(modality, Audio | Video):
                key, peak, array = _inspect_recording(modality, value, self._rules)
            elif keyed and isinstance(modality, ImageModality):
                key, peak, array = modality.inspect_and_encode(value)
            else:
                (key, peak), array = modality.inspect(value, keyed), None
            location = None if array is None else self._set_aside.add(array)
            inspection = _Inspection(digest_key if key is None else key, peak, location)
            self._inspected[modality.name, digest_key] = inspection
        return self._inspected[modality.name, digest_key]


def _inspect_recording(
    modality: Modality, value: Any, rules: DataRules
) -> tuple[int, int, np.ndarray | None]:
    """Returns a sound's or a video's content key, 0 for its peak, and its array by these rules."""
    row = Row("", {modality.name: value})
    with contextlib.suppress(UserError):  # `Tally` reports a bad file, with its row.
        array, _ = modality.encode(row, rules)
        if array is not None:
            return modality.key(row, array), 0, array
    return 0, 0, None


def _cell_keys(values: Mapping[Modality, Any]) -> equal_rows.CellKeys:
    """Returns a hash of each cell of a row's table inputs."""
    keys = {}
    for modality, value in values.items():
        if isinstance(modality, TableModality):
            with contextlib.suppress(UserError):  # `encode` reports a bad value, with its row.
                keys[modality.name] = equal_rows.hash_cells(modality.cells(value))
    return keys


def _content_hash(row: Row, digests: Mapping[str, bytes]) -> bytes:
    """Hashes all of a row's inputs. Stored runs' fingerprints depend on every byte of this."""
    # "text" and "image" come first, as in the fingerprints of the first release.
    text, image = digests.get("text", b"").decode(), digests.get("image", b"")
    content = hashlib.sha256(repr((text, "image" not in digests, image)).encode())
    extras = (row.choices, row.subtitles, row.kind, row.flaw)
    if any(extras):
        content.update(repr(extras).encode())
    for name in sorted(digests.keys() - IMAGE_TEXT):
        shape = getattr(row.inputs[name], "shape", len(digests[name]))
        content.update(repr((name, shape)).encode() + digests[name])
    return content.digest()
