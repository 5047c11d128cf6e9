"""From `backbone.*` settings to a pretrained model."""

import dataclasses
import hashlib

import jax
import numpy as np
import tokenizers
from etils import epath

from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings
from mmprompt_jax.pretrained import clip, language, towers, vilt
from mmprompt_jax.pretrained.lightning import LightningSource
from mmprompt_jax.pretrained.parts import Backbone, Params
from mmprompt_jax.pretrained.source import Source


def describe(settings: Settings) -> Backbone:
    """Reads only the model's config, so that impossible settings fail before any heavy work."""
    names, sizes = settings.backbone, (settings.data.max_text_length, settings.data.image_size)
    if template := settings.data.template:
        if not names.name:
            raise UserError("data.template is for one masked language model, in backbone.name.")
        backbone = language.describe(Source(names.name), sizes[0], template)
    elif not names.name:
        backbone = towers.describe(Source(names.text), Source(names.image), *sizes)
    else:
        is_file = names.name.endswith(".ckpt") or epath.Path(names.name).is_file()
        source = LightningSource(names.name) if is_file else Source(names.name)
        family = source.config["model_type"]
        if family not in ("vilt", "clip"):
            raise UserError(
                f"{names.name} is a {family} model, and backbone.name takes ViLT or CLIP. "
                "Give a text and an image model as backbone.text and backbone.image. "
                "For a language model with audio or video features, use --config=qap/table."
            )
        backbone = (vilt if family == "vilt" else clip).describe(source, *sizes)
    return with_tokenizer(backbone, names.tokenizer)


def with_tokenizer(backbone: Backbone, name: str | None) -> Backbone:
    return dataclasses.replace(backbone, tokenizer_source=Source(name)) if name else backbone


def read_tokenizer(backbone: Backbone) -> tokenizers.Tokenizer:
    tokenizer = backbone.tokenizer_source.tokenizer()
    tokenizer.no_padding()
    if tokenizer.get_vocab_size() > backbone.text_spec.vocabulary:
        raise UserError(
            f"The tokenizer {backbone.tokenizer_source.name} has {tokenizer.get_vocab_size():,} "
            f"tokens, but the backbone knows {backbone.text_spec.vocabulary:,}. Name its own in "
            "backbone.tokenizer, or with --tokenizer when importing."
        )
    return tokenizer


def fingerprint(backbone: Backbone, weights: Params) -> str:
    """Identifies the weights and the way they are used, whatever file they came from."""
    digest = hashlib.sha256()
    for spec in backbone.module.encoders.values():
        digest.update(f"{spec.heads} {spec.epsilon} {spec.activation}".encode())
    for leaf in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def described_by(settings: Settings) -> tuple[object, ...]:
    """Returns all the settings that `describe` reads."""
    names, data = settings.backbone, settings.data
    return (
        names.name,
        names.text,
        names.image,
        names.tokenizer,
        data.max_text_length,
        data.image_size,
        data.template,
    )
