"""The tf.data pipeline, which applies the missing-modality masks to prepared examples.

The paper (Section 3.1) trains and tests on a mixture of complete examples, examples without their
text and examples without their image. We store every example whole, and hide its inputs as it is
read, so one prepared dataset serves every missing rate, missing type and seed.

Each example comes with its case: a set of bits, one for each modality that it must not show. With
the modalities ("text", "image"), case 0 is complete, 1 lacks the text and 2 lacks the image.

    record, case -> parse -> apply the mask -> decode what is left -> join into a micro-batch

Every kind of input takes this path: texts, images, sounds, videos, table rows and features. The
mask comes before the decoding, so a hidden image is never decoded. A hidden input is simply absent
from its example. The paper's dummy inputs, an empty text and a white image (all ones), are put in
its place later, when examples are collated for ViLT.

Examples that are already decoded have no need of the pipeline: those given to `predict`, and those
that it has read once, to be preloaded on the devices. They get the same masks from `missing.hide`.

No stage runs Python, so the pipeline's threads never wait for the interpreter, and a reader can be
dropped at any moment without a hang.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from data_pipelines import notices, parallel
from data_pipelines.dataset import Example

with notices.quiet_import():
    import tensorflow as tf

GROUPS_AT_ONCE = 4
MAX_EXAMPLES_AT_ONCE = 16  # Within each group.

# What reading raises for damaged files.
READ_ERRORS = (
    tf.errors.DataLossError,  # A record fails its checksum.
    tf.errors.NotFoundError,
    tf.errors.InvalidArgumentError,  # The file ends before the record.
    tf.errors.OutOfRangeError,
)


class Decoded(NamedTuple):
    """Holds one input of one example, in a form that can be joined with other examples'."""

    values: tf.Tensor  # [k, ...], such as k tokens or k patches. An absent input has k = 0.
    header: tf.Tensor  # A string with whatever else it takes to restore the array, such as a shape.


class RecordFormat(Hashable, Protocol):
    """Says what the records of a dataset hold, and how each input is decoded."""

    @property
    def modalities(self) -> tuple[str, ...]:
        """The inputs that a case can hide. Modality i is bit i of a case."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The modalities, and any arrays that every example keeps, such as a bare template."""

    def parse(self, record: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """Splits a serialized record into its fields, which are still encoded."""

    def decode(self, name: str, fields: Mapping[str, tf.Tensor]) -> Decoded:
        """Decodes one input from a record's fields."""

    def absent(self, name: str) -> Decoded:
        """Returns what `decode` gives for a record that lacks the input."""

    def restore(self, name: str, values: np.ndarray, header: bytes) -> np.ndarray:
        """Returns an example's array, given the parts of its `Decoded`."""


# One example


def mask_and_decode(
    record_format: RecordFormat, record: tf.Tensor, case: tf.Tensor
) -> dict[str, Decoded]:
    """Decodes the inputs that an example's case shows, and drops the hidden ones unread.

    Args:
        record_format: How the record is encoded.
        record: A serialized example, as a scalar string.
        case: The bits of the modalities to hide, as an int64 scalar.

    Returns:
        Every input by name. A hidden one looks exactly like one that the example never had.
    """
    fields = record_format.parse(record)
    modalities = record_format.modalities
    example = {}
    for name in record_format.inputs:
        bit = 1 << modalities.index(name) if name in modalities else 0
        is_hidden = tf.bitwise.bitwise_and(case, bit) != 0
        example[name] = tf.cond(
            is_hidden,
            functools.partial(record_format.absent, name),
            functools.partial(record_format.decode, name, fields),
        )
    return example


# Where records come from. The fields of a source are arrays, which `read` turns into tensors.


class FileSource(NamedTuple):
    """Points to N records in local TFRecord files.

    They are read by offset and not through a shuffle buffer, so that their order can follow from
    the seed and the epoch alone. Every host then agrees on it, and a resumed run replays nothing.
    """

    files: Any  # The paths.
    file_numbers: Any  # int64 [N]
    offsets: Any  # int64 [N], in bytes.

    def record(self, number: tf.Tensor) -> tf.Tensor:
        """Reads one of the records, and verifies its checksum."""
        one_string = {"output_types": [tf.string], "output_shapes": [[]]}
        # Only the raw operation takes an offset.
        from_offset = tf.raw_ops.TFRecordDatasetV2(
            filenames=self.files[self.file_numbers[number]][None],
            byte_offsets=self.offsets[number][None],
            compression_type="",
            buffer_size=0,
        )
        first = tf.raw_ops.TakeDataset(input_dataset=from_offset, count=1, **one_string)
        return tf.raw_ops.DatasetToSingleElement(dataset=first, **one_string)[0]


class MemorySource(NamedTuple):
    """Holds N serialized records that have already been fetched, as from a bucket."""

    records: Any

    def record(self, number: tf.Tensor) -> tf.Tensor:
        """Returns one of the records."""
        return self.records[number]


Source = FileSource | MemorySource


# The pipeline. Mapping `mask_and_decode` over the records would be enough, but Python would then
# have to fetch every example and copy its pixels. So each element is a whole group of examples,
# usually a micro-batch, whose patches are already laid out as the devices want them.


class Groups(NamedTuple):
    """Divides a source's N records into G groups, and gives each record its case and device.

    An input with a capacity is padded, so that device d's values start at d * capacity.
    """

    bounds: Any  # int64 [G + 1]: group g has the records from bounds[g] up to bounds[g + 1].
    cases: Any  # int64 [N]
    devices: Any  # int64 [N], ascending within each group.
    device_counts: Any  # int64 [G]
    capacities: Any  # int64 [G, inputs]: the values on one device, or 0 for no padding.


class Joined(NamedTuple):
    """Holds one input of the n examples of a group."""

    values: Any  # Every example's values, end to end but for the padding between devices.
    spans: Any  # int64 [n, 2]: where each example's values start and end.
    headers: Any  # string [n]: each example's `Decoded.header`, such as the shape of its array.


def make_dataset(record_format: RecordFormat, source: Source, groups: Groups) -> tf.data.Dataset:
    """Returns the dataset of masked and decoded examples.

    Args:
        record_format: How the records are encoded.
        source: The records, in the order in which they are wanted.
        groups: Their cases, and which of them belong together.

    Returns:
        A dataset with one element for each group: a `Joined` for each input, by name.
    """
    # Optimising and tuning would take longer than most of these pipelines last.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.max_intra_op_parallelism = 1
    load_group = functools.partial(_load_group, record_format, source, groups)
    return (
        tf.data.Dataset.range(tf.size(groups.bounds, tf.int64) - 1)
        .map(load_group, num_parallel_calls=GROUPS_AT_ONCE)
        .with_options(options)
    )


def _load_group(
    record_format: RecordFormat, source: Source, groups: Groups, group: tf.Tensor
) -> dict[str, Joined]:
    """Reads, masks and decodes the examples of one group, side by side, and joins each input."""
    first = groups.bounds[group]
    count = tf.cast(groups.bounds[group + 1] - first, tf.int32)
    names = record_format.inputs
    capacities = dict(zip(names, tf.unstack(groups.capacities[group], len(names)), strict=True))

    def add_example(row: tf.Tensor, joiners: dict[str, _Joiner]) -> tuple:
        """Decodes one example and appends it to the joiners, as the body of a TensorFlow loop."""
        number = first + tf.cast(row, tf.int64)
        example = mask_and_decode(record_format, source.record(number), groups.cases[number])
        device = groups.devices[number]
        return row + 1, {
            name: joiners[name].add(row, example[name], earliest_start=device * capacities[name])
            for name in names
        }

    _, joiners = tf.while_loop(
        lambda row, _: row < count,
        add_example,
        (0, {name: _Joiner.empty(record_format.absent(name), count) for name in names}),
        parallel_iterations=min(parallel.cores(), MAX_EXAMPLES_AT_ONCE),
    )
    devices = groups.device_counts[group]
    return {name: joiners[name].finish(count, devices * capacities[name]) for name in names}


class _Joiner(NamedTuple):
    """Collects one input of a group's examples. Their values are copied only once, at the end."""

    pieces: tf.TensorArray  # Padding, the first example's values, padding, the second's, and so on.
    spans: tf.TensorArray
    headers: tf.TensorArray
    length: tf.Tensor  # Of all the pieces so far.

    @classmethod
    def empty(cls, like: Decoded, count: tf.Tensor) -> "_Joiner":
        """Returns a joiner for `count` examples whose values are of the same type as `like`'s."""
        shape = [None, *like.values.shape[1:]]
        return cls(
            tf.TensorArray(
                like.values.dtype, 2 * count + 1, element_shape=shape, infer_shape=False
            ),
            tf.TensorArray(tf.int64, count, element_shape=[2]),
            tf.TensorArray(tf.string, count, element_shape=[]),
            tf.constant(0, tf.int64),
        )

    def add(self, row: tf.Tensor, decoded: Decoded, earliest_start: tf.Tensor) -> "_Joiner":
        """Appends an example's values, after padding up to `earliest_start`."""
        start = tf.maximum(self.length, earliest_start)
        end = start + tf.shape(decoded.values, tf.int64)[0]
        pieces = self._padded(2 * row, start).write(2 * row + 1, decoded.values)
        spans = self.spans.write(row, tf.stack([start, end]))
        return _Joiner(pieces, spans, self.headers.write(row, decoded.header), end)

    def finish(self, count: tf.Tensor, least_length: tf.Tensor) -> Joined:
        """Concatenates the values of all `count` examples, padded at the end to `least_length`.

        The result also has each example's start and end in the values, and its `Decoded.header`.
        """
        last_piece = 2 * count  # Each example has taken two pieces: its padding and its values.
        pieces = self._padded(last_piece, tf.maximum(self.length, least_length))
        return Joined(pieces.concat(), self.spans.stack(), self.headers.stack())

    def _padded(self, piece: tf.Tensor, length: tf.Tensor) -> tf.TensorArray:
        """Returns the pieces with zeros as piece number `piece`, up to `length` values in all."""
        shape = [length - self.length, *self.pieces.element_shape[1:]]
        return self.pieces.write(piece, tf.zeros(shape, self.pieces.dtype))


# Running it


def read(
    record_format: RecordFormat, source: Source, groups: Groups
) -> Iterator[tuple[list[Example], dict[str, np.ndarray]]]:
    """Runs the pipeline. Starting it takes up to 0.1 s, so give it many groups at once.

    Args:
        record_format: How the records are encoded.
        source: The records, in the order in which they are wanted.
        groups: Their cases, and which of them belong together.

    Yields:
        For each group, its examples and each input's `Joined.values`. An example is a dictionary
        with a NumPy array for every input that it has and that its case shows.
    """
    hide_accelerators()
    arguments = type(source)(*map(_to_tensor, source)), Groups(*map(_to_tensor, groups))
    signature = tf.nest.map_structure(
        lambda tensor: tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype), arguments
    )
    dataset = _traced_pipeline(record_format, signature)(*arguments)
    for count, group in zip(np.diff(groups.bounds), dataset, strict=True):
        examples: list[dict[str, np.ndarray]] = [{} for _ in range(count)]
        joined = {}
        for name in record_format.inputs:
            values, spans, headers = group[name]
            # DLPack shares the memory that `numpy()` would copy, but it has no strings.
            joined[name] = values.numpy() if values.dtype == tf.string else np.from_dlpack(values)
            parts = zip(examples, spans.numpy().tolist(), headers.numpy(), strict=True)
            for example, (start, end), header in parts:
                if end > start:
                    example[name] = record_format.restore(name, joined[name][start:end], header)
        yield list(examples), joined


def _to_tensor(values: np.ndarray | Sequence[str | bytes]) -> tf.Tensor:
    """Converts an array of integers, or a list of strings."""
    return tf.constant(values, tf.int64 if isinstance(values, np.ndarray) else tf.string)


@functools.cache
def _traced_pipeline(
    record_format: RecordFormat, signature: tuple[Source, Groups]
) -> Callable[[Source, Groups], tf.data.Dataset]:
    """Returns `make_dataset` for one format, traced once for any number of records."""
    pipeline = tf.function(
        lambda source, groups: make_dataset(record_format, source, groups), autograph=False
    )
    return pipeline.get_concrete_function(*signature)


def hide_accelerators() -> None:
    """Keeps TensorFlow on the CPU. It would otherwise claim the memory that JAX needs."""
    for kind in ("GPU", "TPU"):
        with contextlib.suppress(RuntimeError):  # The calling program already runs TensorFlow.
            tf.config.set_visible_devices([], kind)
