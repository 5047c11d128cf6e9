"""Turns examples into serialized `tf.train.Example` records and back, without TensorFlow.

An input is stored in one of three forms:

- "tokens": a list of integers, with the text as it was written beside it.
- "pixels": a packed image or video, with its size beside it.
- any other array: an entry in the record's one field "features", which is a safetensors file.

Images are stored resized and without loss, as differences between rows, in Zstandard. That is
a little larger than PNG, and much quicker to write and to read.

Training in steps decodes the same records in tf.data, with `records.Decoder`. Writing them and
reading them once do without TensorFlow, which takes seconds and half a gigabyte to import.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
from jaxtyping import UInt8
from tensorflow_datasets.proto import tf_example_pb2

from data_pipelines.dataset import BARE, Example

# Differences restart every so many rows, so that undoing them takes a few large additions.
BAND_ROWS = 8


def input_field(name: str) -> str:
    """Returns the field that holds an input's tokens or packed pixels."""
    return {"text": "tokens", BARE: "bare_tokens", "image": "image"}.get(name, f"{name}:input")


def size_field(name: str) -> str:
    """Returns the field that holds the shape of an input's pixels, without the three colours."""
    return f"{input_field(name)}_size"


def text_field(name: str) -> str:
    """Returns the field that holds a text as it was written."""
    return name if name == "text" else f"{name}:text"


def fields_of(example: Example, forms: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields that store an example's arrays. An absent input's fields are empty.

    Args:
        example: The arrays, by the name of the input.
        forms: "tokens" or "pixels", for each input that has a field of its own.
    """
    others = {name: np.ascontiguousarray(example[name]) for name in example.keys() - forms.keys()}
    fields: dict[str, Any] = {"features": safetensors.numpy.save(others) if others else b""}
    for name, form in forms.items():
        array = example.get(name, np.zeros(0, np.int32))
        if form == "pixels":
            fields[input_field(name)] = pack_pixels(array) if array.size else b""
            fields[size_field(name)] = list(array.shape[:-1])
        else:
            fields[input_field(name)] = array.tolist()
    return fields


def serialize(fields: Mapping[str, str | bytes | float | list[int]]) -> bytes:
    """Returns the record with these fields, as TFDS would write it but many times faster."""
    record = tf_example_pb2.Example()
    for name, value in fields.items():
        feature = record.features.feature[name]
        if isinstance(value, str | bytes):
            feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
        elif isinstance(value, list):
            feature.int64_list.SetInParent()  # An empty list must have its type too.
            feature.int64_list.value.extend(value)
        else:
            feature.float_list.value.append(value)
    return record.SerializeToString(deterministic=True)


def example_of(record: bytes, forms: Mapping[str, str]) -> Example:
    """Decodes some of a record's inputs, and leaves out those that it does not have.

    Args:
        record: A serialized record.
        forms: The inputs to decode, each with its form: "tokens", "pixels" or "array".
    """
    fields = tf_example_pb2.Example.FromString(record).features.feature
    arrays = {}
    if "array" in forms.values() and (file := _bytes_in(fields["features"])):
        arrays = safetensors.numpy.load(file)
    example = {}
    for name, form in forms.items():
        if form == "tokens" and (tokens := fields[input_field(name)].int64_list.value):
            example[name] = np.array(tokens[:], np.int32)
        elif form == "pixels" and (packed := _bytes_in(fields[input_field(name)])):
            example[name] = unpack_pixels(packed, fields[size_field(name)].int64_list.value[:])
        elif name in arrays:
            example[name] = arrays[name]
    return example


def text_of(record: bytes, name: str) -> str:
    """Returns a text input of a serialized record as it was written, or "" if there is none."""
    fields = tf_example_pb2.Example.FromString(record).features.feature
    return _bytes_in(fields[text_field(name)]).decode()


def _bytes_in(field: Any) -> bytes:
    """Returns the bytes in a field of a record, which are none if the record lacks the field."""
    return b"".join(field.bytes_list.value)


def pack_pixels(pixels: UInt8[np.ndarray, "... width 3"]) -> bytes:
    """Compresses an image, or a video's frames one below the other, without loss."""
    rows = pixels.reshape(-1, pixels.shape[-2] * 3)
    if lacking_rows := -len(rows) % BAND_ROWS:
        rows = np.pad(rows, [(0, lacking_rows), (0, 0)], "edge")
    # All the bands' first rows come first, then their second rows, so each addition is contiguous.
    by_row = rows.reshape(-1, BAND_ROWS, rows.shape[1]).swapaxes(0, 1)
    differences = np.empty(by_row.shape, np.uint8)
    differences[0] = by_row[0]
    np.subtract(by_row[1:], by_row[:-1], out=differences[1:])  # Modulo 256.
    return pa.Codec("zstd", 1).compress(differences.reshape(-1), asbytes=True)


def unpack_pixels(packed: bytes, size: Sequence[int]) -> UInt8[np.ndarray, "... width 3"]:
    """Undoes `pack_pixels`, given the shape of its argument without the three colours."""
    height = math.prod(size[:-1])
    bands = np.empty((math.ceil(height / BAND_ROWS), BAND_ROWS, size[-1] * 3), np.uint8)
    content = pa.Codec("zstd").decompress(packed, bands.size, asbytes=True)
    differences = np.frombuffer(content, np.uint8).reshape(BAND_ROWS, len(bands), -1)
    bands[:, 0] = differences[0]
    for row in range(1, BAND_ROWS):
        np.add(bands[:, row - 1], differences[row], out=bands[:, row])
    return bands.reshape(-1, size[-1], 3)[:height].reshape(*size, 3)
