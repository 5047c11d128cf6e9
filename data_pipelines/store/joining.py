"""The tf.data pipeline whose elements are whole micro-batches: read, masked, decoded and joined.

It runs no Python, so its threads never queue for the interpreter, and it can be dropped at any
moment without a hang. Starting one takes up to 0.1 s, so it is given many micro-batches at once.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import tensorflow as tf
from jaxtyping import Bool, Int

from data_pipelines.modalities.images import NO_PIXELS
from data_pipelines.store import pipeline, records
from data_pipelines.store.stored import Forms, Joined, Request

Unreadable = (
    tf.errors.DataLossError,  # A record fails its checksum.
    tf.errors.NotFoundError,
    tf.errors.InvalidArgumentError,  # The file ends before the record.
    tf.errors.OutOfRangeError,
)
_AT_ONCE = 4  # Micro-batches. The records within each are decoded side by side too.


class OnDisk(NamedTuple):
    files: Sequence[str]
    shards: Int[np.ndarray, "n"]
    offsets: Int[np.ndarray, "n"]


def read(
    source: OnDisk | list[bytes],
    requests: Sequence[Request],
    sides: Mapping[str, int],
    modalities: Sequence[str],
    forms: Forms,
) -> Iterator[Joined]:
    """`source` has the records of all the requests, and `sides` those of each picture's patches."""
    places: tuple
    if isinstance(source, OnDisk):
        places = source.files, source.shards, source.offsets - records.TFRECORD_HEADER
    else:
        places = source, np.arange(len(source)), np.zeros(len(source), int)

    def shown(name: str, cases: Int[np.ndarray, "n"]) -> Bool[np.ndarray, "n"]:
        return cases & (1 << modalities.index(name) if name in modalities else 0) == 0

    names, cases = list(dict(forms)), np.concatenate([x.cases for x in requests])
    wanted = np.stack([shown(name, cases) for name in names], axis=1)
    gaps = [[x.gaps.get(name, np.zeros(len(x.cases) + 1, int)) for name in names] for x in requests]
    starts = np.cumsum([0, *(len(x.cases) for x in requests)])
    make = _traced(forms, tuple(sides.get(x, 0) for x in names), isinstance(source, OnDisk))
    numbers = *places[1:], wanted, np.concatenate(gaps, axis=1).T, starts
    dataset = make(tf.constant(places[0], tf.string), *map(tf.constant, numbers))

    for request, (others, lengths, *joined) in zip(requests, dataset, strict=True):
        loaded = (safetensors.numpy.load(x) if x else {} for x in others.numpy())
        examples = [
            {name: x for name, x in own.items() if shown(name, case)}
            for own, case in zip(loaded, request.cases, strict=True)
        ]
        arrays = dict(zip(names, map(np.from_dlpack, joined), strict=True))  # Without a copy.
        for name, own in zip(names, lengths.numpy().T, strict=True):
            for example, end, n in zip(examples, own.cumsum().tolist(), own.tolist(), strict=True):
                if n:
                    example[name] = NO_PIXELS if name in sides else arrays[name][end - n : end]
        yield Joined(list(examples), {name: arrays[name] for name in sides})


@functools.cache
def _traced(forms: Forms, sides: tuple[int, ...], on_disk: bool) -> Callable[..., tf.data.Dataset]:
    records.hide_accelerators()
    numbers, table = tf.TensorSpec([None], tf.int64), [None, len(forms)]
    signature = numbers, numbers, tf.TensorSpec(table, tf.bool), tf.TensorSpec(table, tf.int64)
    traced = tf.function(lambda *x: _pipeline(forms, sides, on_disk, *x), autograph=False)
    return traced.get_concrete_function(tf.TensorSpec([None], tf.string), *signature, numbers)


def _pipeline(
    forms: Forms,
    sides: tuple[int, ...],
    on_disk: bool,
    sources: tf.Tensor,
    numbers: tf.Tensor,
    offsets: tf.Tensor,
    wanted: tf.Tensor,
    gaps: tf.Tensor,
    starts: tf.Tensor,
) -> tf.data.Dataset:
    """An element has each record's "features" and lengths, and each form's arrays end to end."""

    def decode(row: tf.Tensor) -> list[tf.Tensor]:
        source, own = sources[numbers[row]], wanted[row]
        record = _record_at(source, offsets[row]) if on_disk else source
        others, *arrays = records.parse(forms, record, own, sides)
        for n in (n for n, side in enumerate(sides) if not side):
            arrays[n] = arrays[n][: tf.where(own[n], tf.int32.max, 0)]
        return [others[None], tf.stack([tf.shape(x)[0] for x in arrays])[None], *arrays]

    def join(micro: tf.Tensor) -> tuple[tf.Tensor, ...]:
        first, count = starts[micro], tf.cast(starts[micro + 1] - starts[micro], tf.int32)

        # Lists hold on to their parts, so each pixel is copied only once more, at the end.
        def with_gap(lists: list[tf.TensorArray], row: tf.Tensor) -> list[tf.TensorArray]:
            own, lists = gaps[first + micro + tf.cast(row, tf.int64)], list(lists)
            for n, side in ((n, side) for n, side in enumerate(sides) if side):
                lists[2 + n] = lists[2 + n].write(
                    2 * row, tf.zeros([own[n], 3 * side**2], tf.uint8)
                )
            return lists

        def append(row: tf.Tensor, lists: list[tf.TensorArray]) -> tuple:
            parts = decode(first + tf.cast(row, tf.int64))
            added = zip(with_gap(lists, row), parts, [0, 0, *sides], strict=True)
            return row + 1, [x.write(2 * row + 1 if side else row, y) for x, y, side in added]

        def empty(dtype: tf.DType, size: tf.Tensor, *shape: int) -> tf.TensorArray:
            return tf.TensorArray(dtype, size, infer_shape=False, element_shape=[None, *shape])

        lists = [empty(tf.string, count), empty(tf.int32, count, len(forms))]
        lists += [
            empty(tf.uint8, 2 * count + 1, 3 * x**2) if x else empty(tf.int32, count) for x in sides
        ]
        _, lists = tf.while_loop(
            lambda row, _: row < count, append, (0, lists), parallel_iterations=pipeline.decoders()
        )
        return tuple(x.concat() for x in with_gap(lists, count))

    return (
        tf.data.Dataset.range(tf.size(starts, tf.int64) - 1)
        .map(join, num_parallel_calls=_AT_ONCE)
        .with_options(pipeline.options())
    )


def _record_at(file: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    """Only the raw operation takes an offset. It checks the record's checksum."""
    string = {"output_types": [tf.string], "output_shapes": [[]]}
    rest = tf.raw_ops.TFRecordDatasetV2(
        filenames=file[None], compression_type="", buffer_size=0, byte_offsets=offset[None]
    )
    first = tf.raw_ops.TakeDataset(input_dataset=rest, count=1, **string)
    return tf.raw_ops.DatasetToSingleElement(dataset=first, **string)[0]
