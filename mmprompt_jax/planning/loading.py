"""Estimates how long the hosts take to load examples, from the rates in docs/performance.md."""

import numpy as np
from jaxtyping import Int

from data_pipelines.batching import image_patches
from data_pipelines.batching.unmasked import UnmaskedLayout
from data_pipelines.modalities.images import ImageModality
from mmprompt_jax.planning.programs import MicroBatchWork
from mmprompt_jax.planning.target import Target

# The examples that one core loads in a second, as measured with `MEASURED_PIXELS` in each.
JOINED_RATE = 805  # With patches that tf.data joins, as for a packed model.
ONE_BY_ONE_RATE = 303
NO_PIXELS_RATE = 14_200  # With the images kept on the device.
MEASURED_PIXELS = 0.65 * 384 * 512  # The missing rule hid 35% of the images.
# Python's lock is held for 20 microseconds an example, however many cores a host has.
MOST_EXAMPLES_PER_HOST = 50_000

ASSUMED_CORES_PER_CHIP = 8
DISPATCH_SECONDS = 1e-3  # Assumed: a host starts no more than one program in this time.


def core_seconds(
    work: MicroBatchWork, positions: Int[np.ndarray, "n"], cases: Int[np.ndarray, "n"]
) -> float:
    """Returns the time that one CPU core takes to load an example, on average over these."""
    layout = work.engine.model.layout
    if work.preloaded_bytes:
        return 1 / NO_PIXELS_RATE
    example_count = len(positions)
    if isinstance(layout, UnmaskedLayout):  # An example that has anything hidden is read twice.
        masked_positions = positions[cases != work.index.cases[positions]]
        positions = np.concatenate([positions, masked_positions])
        cases = np.concatenate([cases, work.index.cases[masked_positions]])
    unread = cases | getattr(layout, "unread", 0)  # A cached encoder's input is not decoded.
    pixels = 0.0
    for bit, modality in enumerate(layout.modalities):
        if isinstance(modality, ImageModality):
            areas = work.index.sizes[modality.name][positions].prod(-1)
            pixels += np.sum(areas * (unread >> bit & 1 == 0)) / example_count
    is_joined = work.engine.cost_model.encoders and image_patches.joinable_images(layout)
    rate = JOINED_RATE if is_joined else ONE_BY_ONE_RATE
    return max(pixels / MEASURED_PIXELS / rate, 1 / NO_PIXELS_RATE)


def examples_per_second(core_seconds: float, target: Target) -> float:
    """Returns how many examples all hosts load in a second, if each takes `core_seconds`."""
    cores = ASSUMED_CORES_PER_CHIP * target.count
    return min(cores / core_seconds, MOST_EXAMPLES_PER_HOST * target.hosts)
