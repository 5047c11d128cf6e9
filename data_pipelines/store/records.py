"""What one stored record holds, and how its pixels are packed. Imports TensorFlow.

Images are stored resized and without loss, as differences between rows, in Zstandard. That is
a little larger than PNG, and much quicker to write and to read.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import tensorflow as tf
from jaxtyping import UInt8

from data_pipelines.dataset import Example
from data_pipelines.store.stored import Forms, field

TFRECORD_HEADER, TFRECORD_FOOTER = 12, 4  # In bytes.
_BAND = 8  # Differences restart every so many rows, so undoing them takes a few large additions.


def hide_accelerators() -> None:
    """TensorFlow would otherwise claim the memory that JAX needs."""
    for kind in ("GPU", "TPU"):
        with contextlib.suppress(RuntimeError):  # The calling program already runs TensorFlow.
            tf.config.set_visible_devices([], kind)


def fields_of(example: Example, forms: Forms) -> dict[str, Any]:
    """Each field is empty where the example lacks it. "features" has all arrays without a form."""
    others = {name: np.ascontiguousarray(example[name]) for name in example.keys() - dict(forms)}
    fields: dict[str, Any] = {"features": safetensors.numpy.save(others) if others else b""}
    for name, form in forms:
        array = example.get(name, np.zeros(0, np.int32))
        fields[field(name)] = array
        if form == "pixels":
            fields[field(name)] = pack_image(array) if array.size else b""
            fields[f"{field(name)}_size"] = np.array(array.shape[:-1], np.int32)
    return fields


def parse(
    forms: Forms, record: tf.Tensor, wanted: tf.Tensor, sides: Sequence[int] = ()
) -> tuple[tf.Tensor, ...]:
    """Returns "features", and then an array for each form. Unwanted pixels are not decoded.

    With the `sides` of each form's patches, images come cut into those.
    """
    numbers = tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True)
    kinds = {"features": (blob := tf.io.FixedLenFeature([], tf.string))}
    for name, form in forms:
        own = {"": blob, "_size": numbers} if form == "pixels" else {"": numbers}
        kinds |= {field(name) + end: kind for end, kind in own.items()}
    fields = tf.io.parse_single_example(record, kinds)

    def array(number: int, name: str, form: str) -> tf.Tensor:
        if form == "tokens":
            return tf.cast(fields[name], tf.int32)
        stored, side = (fields[name], fields[f"{name}_size"]), sides[number] if sides else 0
        return tf.cond(
            wanted[number] & (tf.strings.length(fields[name]) > 0),
            lambda: _unpack_patches(*stored, side) if side else unpack_image(*stored),
            lambda: tf.zeros([0, 3 * side**2], tf.uint8),
        )

    return fields["features"], *(array(n, field(x), y) for n, (x, y) in enumerate(forms))


def pack_image(pixels: UInt8[np.ndarray, "... width 3"]) -> bytes:
    image = pixels.reshape(-1, *pixels.shape[-2:])
    padded = np.pad(image, [(0, -len(image) % _BAND), (0, 0), (0, 0)], "edge")
    # All the bands' first rows come first, then their second rows, so each addition is contiguous.
    rows = padded.reshape(-1, _BAND, image.shape[1] * 3).swapaxes(0, 1)
    differences = np.diff(rows, axis=0, prepend=np.uint8(0))  # Modulo 256.
    return pa.Codec("zstd", 1).compress(differences.tobytes(), asbytes=True)


def unpack_image(packed: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns the uint8 pixels of a record's `image`, given its `image_size`."""
    size = tf.cast(size, tf.int32)
    height, width = tf.reduce_prod(size[:-1]), size[-1]
    rows = [tf.reshape(x, [-1, width * 3]) for x in _rows_of_bands(packed)]
    image = tf.reshape(tf.stack(rows, axis=1), [-1, width, 3])[:height]
    return tf.reshape(image, tf.concat([size, [3]], axis=0))


def _unpack_patches(packed: tf.Tensor, size: tf.Tensor, side: int) -> tf.Tensor:
    """Copies each line of a patch from where it is stored, without making the image first."""
    height, width = tf.unstack(tf.cast(size, tf.int32), 2)
    lines = tf.reshape(tf.concat(_rows_of_bands(packed), 0), [-1, side * 3])
    y, across, bands = (
        tf.reshape(tf.range(height), [-1, 1, side]),
        width // side,
        -(-height // _BAND),
    )
    places = (y % _BAND * bands + y // _BAND) * across + tf.range(across)[:, None]
    return tf.reshape(tf.gather(lines, places), [-1, 3 * side**2])


def _rows_of_bands(packed: tf.Tensor) -> list[tf.Tensor]:
    """Returns the bytes of all bands' first rows, of their second rows, and so on."""
    differences = tf.io.decode_raw(tf.io.decode_compressed(packed, "ZSTD"), tf.uint8)
    return list(itertools.accumulate(tf.unstack(tf.reshape(differences, [_BAND, -1]), _BAND)))
