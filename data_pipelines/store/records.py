"""What one stored record holds, and how its pixels are packed. Imports TensorFlow.

Images are stored resized and without loss, as differences between rows, in Zstandard. That is
a little larger than PNG, and much quicker to write and to read.
"""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
import tensorflow as tf
from jaxtyping import UInt8

from data_pipelines.dataset import Example

_BAND = 8  # Differences restart every so many rows, so undoing them takes a few large additions.

PARSED = {
    "tokens": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
    "bare_tokens": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
    "image": tf.io.FixedLenFeature([], tf.string),
    "image_size": tf.io.FixedLenFeature([2], tf.int64),
    "features": tf.io.FixedLenFeature([], tf.string),
}


def hide_accelerators() -> None:
    """TensorFlow would otherwise claim the memory that JAX needs."""
    for kind in ("GPU", "TPU"):
        with contextlib.suppress(RuntimeError):  # The calling program already runs TensorFlow.
            tf.config.set_visible_devices([], kind)


def fields_of(example: Example) -> dict[str, Any]:
    """Returns the `PARSED` fields, each empty where the example lacks it."""
    features = {name: np.ascontiguousarray(x) for name, x in example.features.items()}
    return {
        "tokens": np.zeros(0, np.int32) if example.tokens is None else example.tokens,
        "bare_tokens": np.zeros(0, np.int32)
        if example.bare_tokens is None
        else example.bare_tokens,
        "image": b"" if example.image is None else pack_image(example.image),
        "image_size": np.array(
            (0, 0) if example.image is None else example.image.shape[:2], np.int32
        ),
        "features": safetensors.numpy.save(features) if features else b"",
    }


def pack_image(image: UInt8[np.ndarray, "height width 3"]) -> bytes:
    padded = np.pad(image, [(0, -len(image) % _BAND), (0, 0), (0, 0)], "edge")
    # All the bands' first rows come first, then their second rows, so each addition is contiguous.
    rows = padded.reshape(-1, _BAND, image.shape[1] * 3).swapaxes(0, 1)
    differences = np.diff(rows, axis=0, prepend=np.uint8(0))  # Modulo 256.
    return pa.Codec("zstd", 1).compress(differences.tobytes(), asbytes=True)


def unpack_image(packed: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns the uint8 pixels of a record's `image`, given its `image_size`."""
    height, width = tf.unstack(tf.cast(size, tf.int32), 2)
    differences = tf.io.decode_raw(tf.io.decode_compressed(packed, "ZSTD"), tf.uint8)
    rows = tf.unstack(tf.reshape(differences, [_BAND, -1, width * 3]), _BAND)
    for row in range(1, _BAND):
        rows[row] += rows[row - 1]
    return tf.reshape(tf.stack(rows, axis=1), [-1, width, 3])[:height]
