"""The tf.data pipeline, from stored records to examples with their missing masks applied.

Training asks for records in an order of its own, which tf.data's file readers cannot give. So
threads fetch the bytes, and tf.data parses, masks and decodes them, a window at a time. Each window
is a finite pipeline that runs no Python, so a reader can be dropped at any moment without a hang.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import safetensors.numpy
import tensorflow as tf

from data_pipelines import missing, parallel
from data_pipelines.dataset import Example
from data_pipelines.store import records

_WINDOW = 64
_RECORDS_FOR_A_THREAD = 4
_MAX_DECODERS = 16


def read(
    fetch: Callable[[int], bytes],
    requests: Iterable[tuple[int, int]],
    modalities: Sequence[str],
    is_local: bool,
) -> Iterator[Example]:
    """Yields the example of each (position, case), in order."""

    def fetch_some(some: list[tuple[int, int]]) -> list[tuple[bytes, int]]:
        return [(fetch(position), case) for position, case in some]

    threads = min(parallel.cores(), _MAX_DECODERS) if is_local else parallel.NETWORK_THREADS
    fetched = parallel.ordered_map(
        fetch_some, parallel.batched(requests, _RECORDS_FOR_A_THREAD), threads
    )
    windows = parallel.batched(itertools.chain.from_iterable(fetched), _WINDOW)
    decode = functools.partial(_decode_window, _traced_pipeline(), modalities)
    # With two threads, one window starts up while the other is drained.
    for examples in parallel.ordered_map(decode, windows, threads=2):
        yield from examples


def text_of(record: bytes) -> str:
    return tf.train.Example.FromString(record).features.feature["text"].bytes_list.value[0].decode()


def _decode_window(
    pipeline: Callable[..., tf.data.Dataset],
    modalities: Sequence[str],
    window: list[tuple[bytes, int]],
) -> list[Example]:
    serialized, cases = zip(*window, strict=True)
    wants_image = ["image" not in missing.absent_in(case, modalities) for case in cases]
    dataset = pipeline(tf.constant(serialized), tf.constant(wants_image))
    examples = []
    for case, (tokens, bare, image, features) in zip(
        cases, dataset.as_numpy_iterator(), strict=True
    ):
        example = Example(
            tokens=tokens if tokens.size else None,
            image=image if image.size else None,
            features=safetensors.numpy.load(features) if features else {},
            bare_tokens=bare if bare.size else None,
        )
        examples.append(missing.hide(example, case, modalities))
    return examples


@functools.cache
def _traced_pipeline() -> Callable[..., tf.data.Dataset]:
    """Traced once, so that starting a window costs next to nothing."""
    records.hide_accelerators()
    signature = tf.TensorSpec([None], tf.string), tf.TensorSpec([None], tf.bool)
    return tf.function(_pipeline, autograph=False).get_concrete_function(*signature)


def _pipeline(serialized: tf.Tensor, wants_image: tf.Tensor) -> tf.data.Dataset:
    options = tf.data.Options()  # Optimising and tuning would take longer than the window lasts.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.max_intra_op_parallelism = 1
    decoders = min(parallel.cores(), _MAX_DECODERS)
    return (
        tf.data.Dataset.from_tensor_slices((serialized, wants_image))
        .map(_parse, num_parallel_calls=decoders)
        .prefetch(decoders)
        .with_options(options)
    )


def _parse(record: tf.Tensor, wants_image: tf.Tensor) -> tuple[tf.Tensor, ...]:
    fields = tf.io.parse_single_example(record, records.PARSED)
    image = tf.cond(
        wants_image & (fields["image_size"][0] > 0),
        lambda: records.unpack_image(fields["image"], fields["image_size"]),
        lambda: tf.zeros([0, 0, 3], tf.uint8),
    )
    tokens, bare = (tf.cast(fields[name], tf.int32) for name in ("tokens", "bare_tokens"))
    return tokens, bare, image, fields["features"]
