"""Finds the weight map of a text, image or audio model by its family, and joins towers."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from data_pipelines.inputs import Input
from mmprompt_jax.models.embeddings import ImageSpec, TextSpec
from mmprompt_jax.models.network import Child
from mmprompt_jax.models.towers import Tower, Towers
from mmprompt_jax.pretrained import bert, clip, modernbert, parts, siglip, vit, whisper
from mmprompt_jax.pretrained.source import Source

# By transformers' `model_type`, which for SigLIP 2 is "siglip" too.
PAIRED = {"clip": clip, "siglip": siglip}
TEXT = {**dict.fromkeys(bert.FAMILIES, bert), "modernbert": modernbert, **PAIRED}
IMAGE = {"vit": vit, "dinov2": vit, **PAIRED}


class Loaded(NamedTuple):
    """A tower, with what it takes to feed it and to fill in its weights."""

    tower: Tower
    read_weights: Callable[[], parts.Params]
    # The source of a text's tokenizer, the rule that resizes images, or a sound's most samples.
    takes: Any


def join(towers: Mapping[str, Loaded], inputs: Sequence[Input], limit: int) -> parts.Backbone:
    """`towers` go by kind, and `limit` is that of a text tower which states none."""
    text, image, audio = map(towers.get, ("text", "image", "audio"))
    children = tuple(Child(name, x.tower) for name, x in towers.items())
    module = Towers(children, tuple(inputs), (audio and audio.takes) or Towers.window)
    words, sight = text and text.tower, image and image.tower
    pixels, rule = getattr(sight, "image_spec", ImageSpec(0, 0)), image.takes if image else None
    return parts.Backbone(
        module,
        getattr(words, "text_spec", TextSpec(sys.maxsize, limit, None)),
        rule,
        text.takes if text else None,
        lambda: {"backbone": {name: x.read_weights() for name, x in towers.items()}},
        rules=f"{getattr(words, 'pooling', '')} {rule and rule.kind} {pixels.mean} {pixels.std}",
    )


def text_tower(source: Source, max_text_length: int) -> Loaded:
    family = TEXT[source.config.require("model_type", *TEXT)]
    return _loaded(source, *family.text_tower(source, max_text_length))


def image_tower(source: Source, image_size: int) -> Loaded:
    family = IMAGE[source.config.require("model_type", *IMAGE)]
    return _loaded(source, *family.image_tower(source, image_size))


def audio_tower(source: Source) -> Loaded:
    source.config.require("model_type", "whisper")
    return _loaded(source, *whisper.audio_tower(source))


def both(source: Source, max_text_length: int, image_size: int) -> tuple[Loaded, Loaded]:
    """Returns the two towers of one checkpoint, which is read once for the pair."""
    family = PAIRED[source.config.require("model_type", *PAIRED)]
    text, text_weights, tokenizer = family.text_tower(source, max_text_length)
    image, image_weights, rule = family.image_tower(source, image_size)

    @functools.cache
    def weights() -> tuple[parts.Params, parts.Params]:
        tensors = source.tensors()
        return text_weights(tensors), image_weights(tensors)

    return Loaded(text, lambda: weights()[0], tokenizer), Loaded(image, lambda: weights()[1], rule)


def _loaded(source: Source, tower: Tower, weights: Callable, takes: Any) -> Loaded:
    return Loaded(tower, lambda: weights(source.tensors()), takes)
