"""The tf.data pipeline that reads, masks, decodes and joins the images of a whole micro-batch.

It is one call that runs no Python, so loaders on many cores do not queue for the interpreter.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import tensorflow as tf
from jaxtyping import Bool, Int, UInt8

from data_pipelines.dataset import Example
from data_pipelines.modalities.images import NO_PIXELS
from data_pipelines.store import pipeline, records
from data_pipelines.store.stored import Forms, Pool

Unreadable = (
    tf.errors.DataLossError,  # A record fails its checksum.
    tf.errors.NotFoundError,
    tf.errors.InvalidArgumentError,  # The file ends before the record.
    tf.errors.OutOfRangeError,
)


class OnDisk(NamedTuple):
    files: tuple[str, ...]
    shards: Int[np.ndarray, "n"]
    offsets: Int[np.ndarray, "n"]


def read(
    source: OnDisk | list[bytes],
    shown: Mapping[str, Bool[np.ndarray, "n"]],
    forms: Forms,
    pools: Mapping[str, Pool],
) -> tuple[list[Example], dict[str, UInt8[np.ndarray, "patches pixels"]]]:
    """Returns the examples with empty images, and the patches of each pool."""
    is_on_disk = isinstance(source, OnDisk)
    if isinstance(source, OnDisk):
        places = tf.constant(source.files), source.shards, source.offsets - records.TFRECORD_HEADER
    else:
        places = tf.constant(source, tf.string), *[np.arange(len(source))] * 2
    count = len(places[1])
    always, none = np.ones(count, bool), Pool(1, np.zeros(count + 1, int))
    wanted = [shown.get(name, always) & (form == "tokens" or name in pools) for name, form in forms]
    sides, gaps = zip(*(pools.get(name, none) for name, _ in forms), strict=True)
    tensors = map(tf.constant, (*places[1:], np.stack(wanted, 1), np.stack(gaps, 1)))
    others, lengths, *joined = _traced(forms, sides, is_on_disk)(places[0], *tensors)

    loaded = (safetensors.numpy.load(x) if x else {} for x in others.numpy())
    examples = [
        {name: x for name, x in arrays.items() if shown.get(name, always)[row]}
        for row, arrays in enumerate(loaded)
    ]
    # Unlike `numpy()`, this does not copy.
    arrays = dict(zip(dict(forms), map(np.from_dlpack, joined), strict=True))
    for (name, form), own in zip(forms, lengths.numpy().T, strict=True):
        for example, end, length in zip(examples, own.cumsum().tolist(), own.tolist(), strict=True):
            if length:
                example[name] = arrays[name][end - length : end] if form == "tokens" else NO_PIXELS
    return list(examples), {name: arrays[name] for name in pools}


@functools.cache
def _traced(forms: Forms, sides: tuple[int, ...], is_on_disk: bool) -> Callable[..., Any]:
    records.hide_accelerators()
    numbers, table = tf.TensorSpec([None], tf.int64), [None, len(forms)]
    signature = numbers, numbers, tf.TensorSpec(table, tf.bool), tf.TensorSpec(table, tf.int64)
    traced = tf.function(lambda *x: _join(forms, sides, is_on_disk, *x), autograph=False)
    return traced.get_concrete_function(tf.TensorSpec([None], tf.string), *signature)


def _join(
    forms: Forms,
    sides: tuple[int, ...],
    is_on_disk: bool,
    sources: tf.Tensor,
    numbers: tf.Tensor,
    offsets: tf.Tensor,
    wanted: tf.Tensor,
    gaps: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """Returns each record's "features" and lengths, and then each form's arrays end to end."""

    def decode(source: tf.Tensor, offset: tf.Tensor, wanted: tf.Tensor) -> tuple[tf.Tensor, ...]:
        record = _record_at(source, offset) if is_on_disk else source
        others, *arrays = records.parse(forms, record, wanted, sides)
        for number, (_, form) in enumerate(forms):
            if form == "tokens":
                arrays[number] = arrays[number][: tf.where(wanted[number], tf.int32.max, 0)]
        return others[None], tf.stack([tf.shape(x)[0] for x in arrays])[None], *arrays

    decoded = (
        tf.data.Dataset.from_tensor_slices((tf.gather(sources, numbers), offsets, wanted))
        .map(decode, num_parallel_calls=pipeline.decoders())
        .with_options(pipeline.options())
    )
    specs = decoded.element_spec

    def blanks(row: tf.Tensor) -> list[tf.Tensor]:
        sizes = tf.unstack(tf.pad(gaps[row], [(2, 0)]), len(specs))
        return [tf.zeros([n, *x.shape[1:]], x.dtype) for n, x in zip(sizes, specs, strict=True)]

    # Lists hold on to their parts, so each pixel is copied only once more, when they are joined.
    def append(state: tuple, parts: tuple[tf.Tensor, ...]) -> tuple:
        row, lists = state
        added = zip(lists, parts, blanks(row + 1), strict=True)
        return row + 1, tuple(x.write(2 * row + 1, y).write(2 * row + 2, z) for x, y, z in added)

    def new_list(first: tf.Tensor) -> tf.TensorArray:
        size, shape = 2 * tf.size(numbers) + 1, [None, *first.shape[1:]]
        return tf.TensorArray(first.dtype, size, infer_shape=False, element_shape=shape).write(
            0, first
        )

    _, lists = decoded.reduce((0, tuple(map(new_list, blanks(0)))), append)
    return tuple(x.concat() for x in lists)


def _record_at(file: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Only the raw operation takes an offset. It checks the record's checksum."""
    string = {"output_types": [tf.string], "output_shapes": [[]]}
    rest = tf.raw_ops.TFRecordDatasetV2(
        filenames=file[None], compression_type="", buffer_size=0, byte_offsets=offset[None]
    )
    first = tf.raw_ops.TakeDataset(input_dataset=rest, count=1, **string)
    return tf.raw_ops.DatasetToSingleElement(dataset=first, **string)[0]
