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
from data_pipelines.store.stored import Forms

_WINDOW = 64
_RECORDS_FOR_A_THREAD = 4
_MAX_DECODERS = 16


def read(
    fetch: Callable[[int], bytes],
    requests: Iterable[tuple[int, int]],
    modalities: Sequence[str],
    forms: Forms,
    is_local: bool,
) -> Iterator[Example]:
    """Yields the example of each (position, case), in order."""

    def fetch_some(some: list[tuple[int, int]]) -> list[tuple[bytes, int]]:
        return [(fetch(position), case) for position, case in some]

    threads = decoders() if is_local else parallel.NETWORK_THREADS
    fetched = parallel.ordered_map(
        fetch_some, parallel.batched(requests, _RECORDS_FOR_A_THREAD), threads
    )
    windows = parallel.batched(itertools.chain.from_iterable(fetched), _WINDOW)
    pipeline, names = _traced_pipeline(forms), list(dict(forms))

    def decode(window: list[tuple[bytes, int]]) -> list[Example]:
        serialized, cases = zip(*window, strict=True)
        wanted = [[x not in missing.absent_in(case, modalities) for x in names] for case in cases]
        parsed = pipeline(tf.constant(serialized), tf.constant(wanted, tf.bool)).as_numpy_iterator()
        examples = []
        for case, (others, *arrays) in zip(cases, parsed, strict=True):
            example = {name: x for name, x in zip(names, arrays, strict=True) if x.size}
            example |= safetensors.numpy.load(others) if others else {}
            examples.append(missing.hide(example, case, modalities))
        return examples

    # With two threads, one window starts up while the other is drained.
    for examples in parallel.ordered_map(decode, windows, threads=2):
        yield from examples


def text_of(record: bytes, field: str) -> str:
    texts = tf.train.Example.FromString(record).features.feature[field].bytes_list.value
    return b"".join(texts).decode()


@functools.cache
def _traced_pipeline(forms: Forms) -> Callable[..., tf.data.Dataset]:
    """Traced once, so that starting a window costs next to nothing."""
    records.hide_accelerators()
    signature = tf.TensorSpec([None], tf.string), tf.TensorSpec([None, len(forms)], tf.bool)
    traced = tf.function(lambda *tensors: _pipeline(forms, *tensors), autograph=False)
    return traced.get_concrete_function(*signature)


def _pipeline(forms: Forms, serialized: tf.Tensor, wanted: tf.Tensor) -> tf.data.Dataset:
    return (
        tf.data.Dataset.from_tensor_slices((serialized, wanted))
        .map(functools.partial(records.parse, forms), num_parallel_calls=decoders())
        .prefetch(decoders())
        .with_options(options())
    )


def decoders() -> int:
    return min(parallel.cores(), _MAX_DECODERS)


def options() -> tf.data.Options:
    """Optimising and tuning would take longer than these short pipelines last."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.threading.max_intra_op_parallelism = 1
    return options
