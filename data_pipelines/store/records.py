"""Decodes in tf.data the records that `serialization` writes. Imports TensorFlow."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Mapping

import numpy as np

from data_pipelines.input_pipeline import Decoded, tf  # That module imports TensorFlow quietly.
from data_pipelines.modalities.images import NO_PIXELS
from data_pipelines.store.serialization import BAND_ROWS, input_field, size_field

_HEADER_SIZE_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_SAFETENSORS_DTYPES = {"BOOL": "bool", "C64": "complex64"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in [("F", "float"), ("I", "int"), ("U", "uint")]
    for bits in (8, 16, 32, 64)
}


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Undoes `serialization.fields_of` in tf.data. It is an `input_pipeline.RecordFormat`."""

    modalities: tuple[str, ...]
    forms: tuple[tuple[str, str], ...]  # The name of every input, with its form or "array".
    patch_sides: tuple[tuple[str, int], ...] = ()  # The images to cut into patches of these sides.

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.forms)

    def parse(self, record: tf.Tensor) -> dict[str, tf.Tensor]:
        """Splits a serialized record into its fields, which are still encoded."""
        blob = tf.io.FixedLenFeature([], tf.string)
        integers = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
        features = {"features": blob}
        for name, form in self.forms:
            if form == "tokens":
                features[input_field(name)] = integers
            elif form == "pixels":
                features[input_field(name)] = blob
                features[size_field(name)] = integers
        return tf.io.parse_single_example(record, features)

    def decode(self, name: str, fields: Mapping[str, tf.Tensor]) -> Decoded:
        """Decodes one input from a record's fields."""
        form = self._form_of[name]
        if form == "tokens":
            return Decoded(tf.cast(fields[input_field(name)], tf.int32), tf.constant(""))
        blob = fields["features" if form == "array" else input_field(name)]

        def decode_blob() -> Decoded:
            """Decodes an input that is present: as an array, as patches, or as flat pixels."""
            if form == "array":
                return _extract_array(blob, name)
            size = fields[size_field(name)]
            if form == "patches":
                side = dict(self.patch_sides)[name]
                return Decoded(_unpack_patches(blob, size, side), tf.constant(""))
            header = tf.strings.reduce_join(tf.strings.as_string(size), separator=" ")
            return Decoded(tf.reshape(unpack_image(blob, size), [-1]), header)

        return tf.cond(tf.strings.length(blob) > 0, decode_blob, lambda: self.absent(name))

    def absent(self, name: str) -> Decoded:
        """Returns what `decode` gives for a record that lacks the input."""
        form = self._form_of[name]
        if form == "patches":
            values = tf.zeros([0, 3 * dict(self.patch_sides)[name] ** 2], tf.uint8)
        else:
            dtypes = {"tokens": tf.int32, "pixels": tf.uint8, "array": tf.string}
            values = tf.zeros([0], dtypes[form])
        return Decoded(values, tf.constant(""))

    def restore(self, name: str, values: np.ndarray, header: bytes) -> np.ndarray:
        """Returns an example's array. An image whose patches are joined is left empty."""
        form = self._form_of[name]
        if form == "tokens":
            return values
        if form == "patches":
            return NO_PIXELS
        if form == "pixels":
            return values.reshape(*map(int, header.split()), 3)
        entry = json.loads(header)
        return np.frombuffer(values[0], _SAFETENSORS_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    @functools.cached_property
    def _form_of(self) -> dict[str, str]:
        """The form in which each input is decoded: as it is stored, or as "patches"."""
        return dict(self.forms) | {name: "patches" for name, _ in self.patch_sides}


def _extract_array(file: tf.Tensor, name: str) -> Decoded:
    """Cuts one named array out of a safetensors file, so that it can be masked by itself.

    The file's header has an entry for each array, such as
    `"audio":{"dtype":"F32","shape":[10,3],"data_offsets":[0,120]}`.

    Returns:
        The array's bytes as one string, or no string if the file lacks it, and that entry.
    """
    header_size = tf.io.decode_raw(tf.strings.substr(file, 0, _HEADER_SIZE_BYTES), tf.int64)[0]
    header_start = tf.constant(_HEADER_SIZE_BYTES, tf.int64)
    header = tf.strings.substr(file, header_start, header_size)
    key = re.escape(json.dumps(name, ensure_ascii=False))
    # The second alternative leaves "" of a header that has no such entry.
    entry = tf.strings.regex_replace(header, rf"^.*[{{,]{key}:(\{{[^}}]*\}}).*$|^.*$", r"\1")

    def content() -> tf.Tensor:
        offsets = r'^.*"data_offsets":\[(\d+),(\d+)\].*$'
        start = tf.strings.to_number(tf.strings.regex_replace(entry, offsets, r"\1"), tf.int64)
        end = tf.strings.to_number(tf.strings.regex_replace(entry, offsets, r"\2"), tf.int64)
        return tf.strings.substr(file, header_start + header_size + start, end - start)[None]

    return Decoded(tf.cond(entry != "", content, lambda: tf.zeros([0], tf.string)), entry)


def unpack_image(packed: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Undoes `serialization.pack_pixels` with operations that tf.data can run.

    Args:
        packed: A record's `image`, as a scalar string.
        size: The record's `image_size`: (height, width), or (frames, height, width) for a video.

    Returns:
        uint8 [*size, 3], the RGB pixels.
    """
    size = tf.cast(size, tf.int32)
    height, width = tf.reduce_prod(size[:-1]), size[-1]
    rows = [tf.reshape(row, [-1, width * 3]) for row in _rows_of_bands(packed)]
    image = tf.reshape(tf.stack(rows, axis=1), [-1, width, 3])[:height]
    return tf.reshape(image, tf.concat([size, [3]], axis=0))


def _unpack_patches(packed: tf.Tensor, size: tf.Tensor, side: int) -> tf.Tensor:
    """Returns a packed image's patches, row by row, as uint8 [patches, 3 * side**2].

    Each line of a patch is copied from where it is stored, without making the image first.
    """
    height, width = tf.unstack(tf.cast(size, tf.int32), 2)
    patches_across = width // side
    bands = (height + BAND_ROWS - 1) // BAND_ROWS
    lines = tf.reshape(tf.concat(_rows_of_bands(packed), 0), [-1, side * 3])
    image_row = tf.reshape(tf.range(height), [-1, 1, side])  # [patches down, 1, side]
    stored_row = image_row % BAND_ROWS * bands + image_row // BAND_ROWS
    line_numbers = stored_row * patches_across + tf.range(patches_across)[:, None]
    return tf.reshape(tf.gather(lines, line_numbers), [-1, 3 * side**2])


def _rows_of_bands(packed: tf.Tensor) -> list[tf.Tensor]:
    """Returns the bytes of all bands' first rows, of their second rows, and so on."""
    differences = tf.io.decode_raw(tf.io.decode_compressed(packed, "ZSTD"), tf.uint8)
    by_row = tf.unstack(tf.reshape(differences, [BAND_ROWS, -1]), BAND_ROWS)
    return list(itertools.accumulate(by_row))
