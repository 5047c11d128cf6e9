"""Made-up inputs of every kind, to warm up with and to check an export on."""

import io
import wave
from typing import Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from data_pipelines.modalities import audio
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import ImageModality
from data_pipelines.modalities.modality import Modality
from data_pipelines.modalities.table import TableModality
from data_pipelines.modalities.text import Text
from data_pipelines.modalities.video import Video
from mmprompt_jax.prediction.arguments import CHOICES
from mmprompt_jax.prediction.description import ModelDescription

_IMAGE_WIDTH = 32
_MAX_IMAGE_HEIGHT = 48
_MAX_VIDEO_FRAMES = 12
_SAMPLES_PER_SIZE = 320  # 20 ms of sound.


def random_row(description: ModelDescription, size: int) -> dict[str, Any]:
    """Returns a random row with every input, as `encoding.encode_made_up` takes it.

    Args:
        description: The model that the row is for.
        size: Seeds the row, and sets how long its inputs are: in words, in frames, in lines of
            pixels, or in 20 ms of sound.
    """
    rng = np.random.default_rng(size)
    rules = description.preprocessor.rules
    fitted = dict(rules.fitted if rules else ())
    row = {
        modality.name: _random_value(modality, fitted.get(modality.name, ""), size, rng)
        for modality in description.preprocessor.modalities
        if modality.is_input
    }
    row[CHOICES] = [str(number) for number in range(description.task.choices)]
    return row


def _random_value(modality: Modality, fitted: str, size: int, rng: np.random.Generator) -> Any:
    """Returns a value for one input. `fitted` is what training recorded about that input."""
    match modality:
        case Text(tokenizer=tokenizer):
            token_ids = rng.integers(tokenizer.get_vocab_size(), size=size - 1)
            return f"a {tokenizer.decode(token_ids.tolist())}"
        case ImageModality():
            return _random_pixels(size, rng)
        case Features(spec=spec) if spec:
            return rng.normal(spec.mean, spec.std, (size, spec.width))
        case TableModality():
            return modality.random_cells(fitted, rng)
        case Video():
            return _random_gif(size, rng)
        case audio.Audio():
            return _random_wav(size, rng)
    return b""  # Nothing is known of a kind that the user has added.


def _random_pixels(size: int, rng: np.random.Generator) -> UInt8[np.ndarray, "height width 3"]:
    height = min(size, _MAX_IMAGE_HEIGHT)
    return rng.integers(256, size=(height, _IMAGE_WIDTH, 3), dtype=np.uint8)


def _random_gif(size: int, rng: np.random.Generator) -> bytes:
    """Returns the content of an animated GIF file of noise."""
    count = min(size, _MAX_VIDEO_FRAMES)
    frames = [Image.fromarray(_random_pixels(size, rng)) for _ in range(count)]
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=100)
    return file.getvalue()


def _random_wav(size: int, rng: np.random.Generator) -> bytes:
    """Returns the content of a 16-bit mono WAV file of noise."""
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, audio.RATE, 0, "NONE", ""))
        sound.writeframes(rng.normal(0, 2000, size * _SAMPLES_PER_SIZE).astype("<i2").tobytes())
    return file.getvalue()
