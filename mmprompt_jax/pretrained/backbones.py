"""From `backbone.*` settings to a pretrained model."""

import dataclasses
import hashlib

import jax
import numpy as np
import tokenizers
from etils import epath
from tokenizers import normalizers

from data_pipelines.errors import UserError
from data_pipelines.modalities.images import ImageRule
from mmprompt_jax.config import Settings, sections
from mmprompt_jax.models.embeddings import TextSpec
from mmprompt_jax.models.towers import Tower
from mmprompt_jax.pretrained import language, towers, vilt
from mmprompt_jax.pretrained.lightning import LightningSource
from mmprompt_jax.pretrained.parts import Backbone, Params
from mmprompt_jax.pretrained.source import Source

USUAL_IMAGE_SIZE = 224  # For a tower of the user's.


def describe(settings: Settings) -> Backbone:
    """Reads only the model's config, so that impossible settings fail before any heavy work."""
    backbone, former = (_describe(settings, former_rules) for former_rules in (False, True))
    return dataclasses.replace(backbone, former=None if former.rules == backbone.rules else former)


def _describe(settings: Settings, former_rules: bool) -> Backbone:
    names, data = settings.backbone, settings.data
    sizes = data.max_text_length, data.image_size

    def source(key: str) -> Source:
        name = getattr(names, key)
        kind = LightningSource if name.endswith(".ckpt") or epath.Path(name).is_file() else Source
        return kind(name, setting=f"backbone.{key}", former_rules=former_rules)

    if not names.name and not data.template:
        if own := _own_tower(settings, names.text):
            if not names.tokenizer:
                raise UserError(f"{names.text} needs a tokenizer: name one in backbone.tokenizer.")
            text = towers.Loaded(own, own.read_weights, None)
        else:
            text = towers.text_tower(source("text"), data.max_text_length)
        if own := _own_tower(settings, names.image):
            size = data.image_size or USUAL_IMAGE_SIZE
            if size % (own.patch or size):
                raise UserError(f"data.image_size must be a multiple of {own.patch}, not {size}.")
            image = towers.Loaded(
                own, own.read_weights, ImageRule("square", size, own.patch or size)
            )
        else:
            image = towers.image_tower(source("image"), data.image_size)
        return with_tokenizer(towers.join(text, image, data.max_text_length), names.tokenizer)

    whole = source("name")
    family = whole.config["model_type"] if names.name else ""
    if data.template and family in language.FAMILIES:
        backbone = language.describe(whole, data.max_text_length, data.template)
    elif not data.template and family == "vilt":
        backbone = vilt.describe(whole, *sizes)
    elif not data.template and family in towers.PAIRED:
        backbone = towers.join(*towers.both(whole, *sizes), data.max_text_length)
    else:
        raise UserError(
            f"{names.name} is a {family} model. "
            * bool(family)
            + "backbone.name takes ViLT, CLIP or SigLIP, or with a data.template a masked language "
            f"model ({', '.join(language.FAMILIES)}), as in --config=qap/table. Give separate text "
            "and image models as backbone.text and backbone.image."
        )
    return with_tokenizer(backbone, names.tokenizer)


def _own_tower(settings: Settings, name: str) -> Tower | None:
    tower = sections.named(settings, name)
    if tower and not isinstance(tower, Tower):
        raise UserError(f"{name} is not a Tower.")
    return tower


def with_tokenizer(backbone: Backbone, name: str | None) -> Backbone:
    source = Source(name, setting="backbone.tokenizer") if name else backbone.tokenizer_source
    return dataclasses.replace(backbone, tokenizer_source=source)


def read_tokenizer(backbone: Backbone) -> tokenizers.Tokenizer:
    return tokenizer_for(backbone.text_spec, backbone.tokenizer_source)


def tokenizer_for(spec: TextSpec, source: Source) -> tokenizers.Tokenizer:
    tokenizer = source.tokenizer()
    tokenizer.no_padding()
    if spec.lower_case:
        steps = normalizers.Lowercase(), tokenizer.normalizer
        tokenizer.normalizer = normalizers.Sequence([x for x in steps if x is not None])
    if tokenizer.get_vocab_size() > spec.vocabulary:
        raise UserError(
            f"The tokenizer {source.name} has {tokenizer.get_vocab_size():,} "
            f"tokens, but the backbone knows {spec.vocabulary:,}. Name its own in "
            "backbone.tokenizer, or with --tokenizer when importing."
        )
    return tokenizer


def fingerprint(backbone: Backbone, weights: Params) -> str:
    """Identifies the weights and the way they are used, whatever file they came from."""
    digest = hashlib.sha256(backbone.rules.encode() if backbone.former else b"")
    for spec in backbone.module.encoders.values():
        digest.update(f"{spec.heads} {spec.epsilon} {spec.activation}".encode())
        digest.update(np.array([*spec.rotary, *spec.windows], "<f8").tobytes())
    for leaf in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def described_by(settings: Settings) -> tuple[object, ...]:
    """Returns all the settings that `describe` reads."""
    names, data = settings.backbone, settings.data
    chosen = names.name, names.text, names.image, names.tokenizer
    own = [x for x in sections.of_user(settings) if x.use in chosen]
    return *chosen, *own, data.max_text_length, data.image_size, data.template
