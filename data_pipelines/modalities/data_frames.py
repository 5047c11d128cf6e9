"""Writes a table in memory as an Arrow file, which is then read as any other table is.

pandas, Polars and Hugging Face's datasets are known by their attributes, and never imported.
"""

import contextlib
import dataclasses
import io
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath
from PIL import Image

from data_pipelines import parallel
from data_pipelines.dataset import RULES_VERSION
from data_pipelines.errors import UserError
from data_pipelines.formats import files, tables
from data_pipelines.modalities import images
from data_pipelines.settings import DataSettings

if TYPE_CHECKING:
    import pyarrow as pa

_ACCEPTED_FRAMES = "a pandas or Polars DataFrame, an Arrow table or a Hugging Face Dataset"
_ACCEPTED_SOUNDS = "a sound is a path, a file's bytes or (samples, rate)"


@dataclasses.dataclass(frozen=True)
class PlainFrame:
    """Holds a table that was given without any library: each column's cells, by its name."""

    cells: Mapping[Any, Sequence[Any]]


def is_frame(value: Any) -> bool:
    """Returns whether a value is a table in memory. A single column, such as a Series, is not."""
    attributes = ("columns", "column_names", "read_next_batch")
    has_columns = any(hasattr(type(value), attribute) for attribute in attributes)
    return has_columns or isinstance(value, PlainFrame)


def cells_by_column(frame: Any) -> list[tuple[Any, list[Any]]]:
    """Returns the name and the Python values of each column of a frame. An index is no column."""
    if hasattr(frame, "iloc"):
        return [(name, column.to_list()) for name, column in frame.items()]
    if hasattr(frame, "get_columns"):
        return [(column.name, column.to_list()) for column in frame.get_columns()]
    table = to_arrow(frame, DataSettings(), epath.Path(), RULES_VERSION)
    return [(name, table[number].to_pylist()) for number, name in enumerate(table.column_names)]


def write(
    frame: Any,
    path: epath.Path,
    settings: DataSettings,
    folder: epath.Path,
    rules_version: int = RULES_VERSION,
) -> None:
    """Writes a table in memory as an Arrow file, with its images and sounds as files' bytes.

    Args:
        frame: A pandas or Polars DataFrame, an Arrow table or a Hugging Face Dataset.
        path: The file to write.
        settings: They say which columns hold images, sounds and features.
        folder: Where the relative paths in the cells start. The file records it.
        rules_version: The version of the run's data rules, which say how loud an array of int32 is.
    """
    write_arrow(to_arrow(frame, settings, path, rules_version), path, folder)


def to_arrow(
    frame: Any, settings: DataSettings, path: epath.Path, rules_version: int
) -> "pa.Table":
    """Returns a table in memory as an Arrow table. The arguments are those of `write`."""
    pa = tables.import_arrow("A data frame")
    if isinstance(frame, PlainFrame):
        return _from_columns(frame.cells.items(), settings, path, rules_version)
    if hasattr(type(frame), "features") and hasattr(frame, "num_rows"):
        return _from_hugging_face(frame)
    if hasattr(type(frame), "dtypes") and hasattr(frame, "shape"):
        columns = [*_named_index_levels(frame), *cells_by_column(frame)]
        return _from_columns(columns, settings, path, rules_version)
    if is_frame(frame) and hasattr(frame, "__arrow_c_stream__"):
        return pa.table(frame)
    raise UserError(f"Give {_ACCEPTED_FRAMES}, and not this {type(frame).__name__}.")


def write_arrow(table: "pa.Table", path: epath.Path, folder: epath.Path) -> None:
    """Writes an Arrow table to a file, which records where its relative paths start."""
    import pyarrow as pa

    metadata = (table.schema.metadata or {}) | {tables.FOLDER: os.fsencode(folder)}
    table = table.replace_schema_metadata(metadata)
    with path.open("wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=256)


def with_only(table: "pa.Table", keys: Collection[str]) -> "pa.Table":
    """Returns an Arrow table without the columns whose `column_key` is none of these.

    Rows without an id are numbered, and blank rows are not counted. So if a row would become
    blank, a column without a name is added to flag it.
    """
    import pyarrow as pa

    is_kept = [tables.column_key(name) in keys for name in table.column_names]
    if all(is_kept):
        return table

    def is_blank_in(columns: Sequence["pa.ChunkedArray"], row: int) -> bool:
        return all(tables.is_blank(column[row].as_py()) for column in columns)

    kept = table.select([number for number, flag in enumerate(is_kept) if flag])
    kept_columns = kept.columns
    all_columns = table.columns
    becomes_blank = [
        is_blank_in(kept_columns, row) and not is_blank_in(all_columns, row)
        for row in range(len(table))
    ]
    if any(becomes_blank):
        kept = kept.append_column("", pa.array([flag or None for flag in becomes_blank]))
    return kept


@contextlib.contextmanager
def naming_frames(folder: files.Location) -> Iterator[None]:
    """Rewords errors raised within, so that "FOLDER/train.arrow" reads "The train frame".

    The user gave data frames, and has never seen the files that they were written to.
    """
    try:
        yield
    except UserError as error:
        file_name = re.escape(os.fspath(folder)) + r"/(\w+)\.arrow"
        error.args = (re.sub(file_name, r"The \1 frame", str(error)),)
        raise


def _from_hugging_face(dataset: Any) -> "pa.Table":
    """Returns a Hugging Face Dataset's rows and class names as an Arrow table."""
    if dataset.format["type"] == "custom":
        raise UserError("A Dataset's transform would be left out. Apply it with map().")
    # Its own table has neither the order of a shuffle, nor always the latest class names.
    table = dataset.with_format("arrow")[:]
    return table.replace_schema_metadata(dataset.features.arrow_schema.metadata)


def _from_columns(
    columns: Iterable[tuple[Any, Sequence[Any]]],
    settings: DataSettings,
    path: epath.Path,
    rules_version: int,
) -> "pa.Table":
    """Returns named columns of Python values as an Arrow table. Errors call it by `path`."""
    import pyarrow as pa

    # A table to predict may call a column after its input. One called "image" is taken for images
    # even if it is not read, since arrays of pixels would be huge as lists.
    kinds = {"image": "image"}
    kinds |= {tables.column_key(entry.name): entry.kind for entry in settings.modalities}
    for entry in settings.modalities:
        kinds |= dict.fromkeys(map(tables.column_key, entry.columns), entry.kind)
    names = []
    arrays = []
    for given_name, given_cells in columns:
        name = str(given_name)
        kind = kinds.get(tables.column_key(name))
        cells = _storable_cells(given_cells, kind, name, path, rules_version)
        names.append(name)
        arrays.append(_arrow_array(cells))
    return pa.table(arrays, names=names)


def _named_index_levels(frame: Any) -> list[tuple[Any, list[Any]]]:
    """Returns the name and the values of each named level of a DataFrame's index, if it has one."""
    is_pandas = hasattr(frame, "iloc")
    if not is_pandas:
        return []
    # An index with a name was a column once, such as the ids. One without only counts rows.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return [(name, frame.index.get_level_values(name).to_list()) for name in levels]


def _storable_cells(
    cells: Sequence[Any], kind: str | None, column: str, path: epath.Path, rules_version: int
) -> list[Any]:
    """Returns `_storable` of each cell of a column. An error names the row and the column."""

    def convert(position: int) -> Any:
        try:
            return _storable(cells[position], kind, rules_version)
        except (ValueError, TypeError, UserError) as error:
            raise UserError(f"{path}, row {position + 1}, column {column!r}: {error}.") from None

    positions = range(len(cells))
    encodes_images = kind == "image" and not any(isinstance(cell, str | bytes) for cell in cells)
    if encodes_images:
        return list(parallel.ordered_map(convert, positions, parallel.cores()))
    return [convert(position) for position in positions]


def _storable(cell: Any, kind: str | None, rules_version: int) -> Any:
    """Returns a cell as a value that Arrow can store, given the kind of its column's input.

    An image or a sound in memory becomes the bytes of a file.
    """
    if type(cell) is float:  # Most of a large table's cells are, and need none of the checks below.
        return None if math.isnan(cell) else cell
    if isinstance(cell, str):
        return cell.encode(errors="replace").decode()  # Arrow refuses half of a surrogate pair.
    if tables.is_blank(cell):
        return None
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if isinstance(cell, bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, Mapping) and {"array", "sampling_rate"} <= cell.keys():
        return _wav_file(cell["array"], cell["sampling_rate"], rules_version)
    if isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"}:
        return _storable(cell.get("bytes") or cell.get("path"), kind, rules_version)
    if isinstance(cell, Image.Image):
        return _image_file(cell)
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    is_sequence = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
    if not is_sequence:
        return cell.item() if isinstance(cell, np.number | np.bool) else cell
    if kind == "audio":
        return _wav_file(*_samples_and_rate(cell), rules_version)
    if kind == "image":
        return _image_file(np.asarray(cell))
    if isinstance(cell, list | tuple):
        return list(cell)
    return np.asarray(cell, np.float32) if kind == "features" else np.asarray(cell).tolist()


def _samples_and_rate(pair: Any) -> tuple[Any, Any]:
    """Returns the array and the number in a pair, since libraries give them in either order."""
    if len(pair) == 2:
        rate, samples = sorted(pair, key=np.ndim)
        if np.ndim(rate) == 0 and np.ndim(samples) > 0:
            return samples, rate
    raise ValueError(_ACCEPTED_SOUNDS)


def _image_file(image: Image.Image | np.ndarray) -> bytes:
    """Returns the file that an image was opened from if it has not changed since, or else a PNG."""
    decoded = images.decode(image)
    with contextlib.suppress(UserError):
        if file_name := getattr(image, "filename", ""):
            original = images.decode(file_name)
            if original.size == decoded.size and original.tobytes() == decoded.tobytes():
                return epath.Path(file_name).read_bytes()
    if isinstance(image, Image.Image) and image.mode.startswith("I"):  # It keeps its 16 bits.
        decoded = Image.fromarray(np.asarray(image).astype(np.uint16))
    file = io.BytesIO()
    decoded.save(file, "PNG")
    return file.getvalue()


def _wav_file(samples: Any, rate: Any, rules_version: int) -> bytes:
    """Returns a WAV file of samples whose channels, if any, are along the shorter axis."""
    from scipy.io import wavfile

    values = np.asarray(samples)
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    if values.dtype.name not in ("float32", "int16", "int32", "uint8") or values.ndim not in (1, 2):
        raise ValueError(f"samples are floats or int16, not {values.dtype} {values.shape}")
    if not 0 < rate < 10**6:
        raise ValueError(f"{_ACCEPTED_SOUNDS}, and {rate} is no rate")
    if rules_version >= 3 and values.dtype == np.int32:
        # An array does not state its full scale, and 16-bit samples in int32 would be inaudible.
        narrowed = values.astype(np.int16)
        if np.array_equal(narrowed, values):
            values = narrowed
    has_channels_first = len(values) < values.shape[-1]
    file = io.BytesIO()
    wavfile.write(file, round(rate), values.T if has_channels_first else values)
    return file.getvalue()


def _arrow_array(cells: Sequence[Any]) -> "pa.Array":
    """Returns a column's cells as an Arrow array, which is a union if they are of several types.

    Left to itself, Arrow would turn a path that stands among bytes into bytes.
    """
    import pyarrow as pa

    if set(map(type, cells)) in ({float}, {int}, {str}):
        return _arrow_array_of_one_type(cells)
    # Cells are grouped by their type and, for arrays, their number of dimensions.
    group_numbers: dict[tuple[type, int], int] = {}
    groups: list[list[Any]] = []
    group_of_cell = []
    offset_of_cell = []
    for cell in cells:
        dimensions = getattr(cell, "ndim", 0)
        number = group_numbers.setdefault((type(cell), dimensions), len(groups))
        if number == len(groups):
            groups.append([])
        group_of_cell.append(number)
        offset_of_cell.append(len(groups[number]))
        groups[number].append(list(cell) if dimensions > 1 else cell)
    children = [_arrow_array_of_one_type(group) for group in groups]
    if len(children) < 2:
        return children[0] if children else pa.nulls(0)
    return pa.UnionArray.from_dense(
        pa.array(group_of_cell, pa.int8()), pa.array(offset_of_cell, pa.int32()), children
    )


def _arrow_array_of_one_type(cells: Sequence[Any]) -> "pa.Array":
    """Returns cells of one type as an Arrow array, or as their texts if Arrow has no such type."""
    import pyarrow as pa

    large_types: dict[type, Any] = {str: pa.large_utf8(), bytes: pa.large_binary()}  # Past 2 GB.
    try:
        return pa.array(cells, large_types.get(type(cells[0])))
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return pa.array(map(str, cells))  # As a CSV file would have them.
