"""Made-up inputs of every kind, to warm up with and to check an export on."""

import io
import json
import wave
from typing import Any

import numpy as np
from PIL import Image

from data_pipelines.modalities import audio
from data_pipelines.modalities.features import Features
from data_pipelines.modalities.images import Picture
from data_pipelines.modalities.kind import Modality
from data_pipelines.modalities.table import Table
from data_pipelines.modalities.text import Text
from data_pipelines.modalities.video import Video
from mmprompt_jax.prediction.description import Description


def made_up(description: Description, size: int) -> dict[str, Any]:
    """Returns a complete row, as `Predictor.encode` takes it. Its inputs grow with `size`."""
    rng = np.random.default_rng(size)
    modalities, rules = description.preprocessor.modalities, description.preprocessor.rules
    fitted = dict(rules.fitted if rules else ())
    row = {x.name: _value(x, fitted.get(x.name, ""), size, rng) for x in modalities if x.is_input}
    return row | {"choices": [str(n) for n in range(description.task.choices)]}


def _value(modality: Modality, fitted: str, size: int, rng: np.random.Generator) -> Any:
    def pixels() -> np.ndarray:
        return rng.integers(256, size=(min(size, 48), 32, 3), dtype=np.uint8)

    file = io.BytesIO()
    match modality:
        case Text(tokenizer=tokenizer):
            ids = rng.integers(tokenizer.get_vocab_size(), size=size - 1)
            return f"a {tokenizer.decode(ids.tolist())}"
        case Picture():
            return pixels()
        case Features(spec=spec) if spec:
            return rng.normal(spec.mean, spec.std, (size, spec.width))
        case Table():
            columns = json.loads(fitted)["columns"]
            return [
                rng.choice(x["knots"] or [y for y in x["categories"] if y] or ["a"])
                for x in columns
            ]
        case Video():
            first, *rest = (Image.fromarray(pixels()) for _ in range(min(size, 12)))
            first.save(file, "GIF", save_all=True, append_images=rest, duration=100)
        case audio.Audio():
            with wave.open(file, "wb") as sound:
                sound.setparams((1, 2, audio.RATE, 0, "NONE", ""))
                sound.writeframes(rng.normal(0, 2000, size * 320).astype("<i2").tobytes())
    return file.getvalue()
