"""From `backbone.*` settings to a pretrained model."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
import tokenizers
from etils import epath
from tokenizers import normalizers

from data_pipelines.dataset import IMAGE_TEXT
from data_pipelines.errors import UserError
from data_pipelines.inputs import TOWERS, Input
from data_pipelines.modalities.images import ImageRule
from mmprompt_jax.config import Settings, sections
from mmprompt_jax.models.embeddings import TextSpec
from mmprompt_jax.models.towers import Tower
from mmprompt_jax.pretrained import language, towers, vilt
from mmprompt_jax.pretrained.lightning import LightningSource
from mmprompt_jax.pretrained.parts import Backbone, Params
from mmprompt_jax.pretrained.source import Source

USUAL_IMAGE_SIZE = 224  # For a tower of the user's.
_SMALL_TOWERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "facebook/dinov2-small",
    "audio": "openai/whisper-tiny",
}


def describe(settings: Settings) -> Backbone:
    """Reads only the model's config, so that impossible settings fail before any heavy work."""
    backbone, former = (_describe(settings, former_rules) for former_rules in (False, True))
    return dataclasses.replace(backbone, former=None if former.rules == backbone.rules else former)


def _describe(settings: Settings, former_rules: bool) -> Backbone:
    names, data = settings.backbone, settings.data
    sizes, inputs = (data.max_text_length, data.image_size), data.modalities

    def source(key: str) -> Source:
        name = getattr(names, key)
        kind = LightningSource if name.endswith(".ckpt") or epath.Path(name).is_file() else Source
        return kind(name, setting=f"backbone.{key}", former_rules=former_rules)

    def joined(inputs: Sequence[Input], given: Mapping[str, towers.Loaded]) -> Backbone:
        keys = dict.fromkeys(TOWERS[x.kind] for x in inputs if x.kind in TOWERS)
        loaded = {key: given.get(key) or _tower(settings, key, source) for key in keys}
        return towers.join(loaded, inputs, data.max_text_length)

    whole = source("name")
    family = whole.config["model_type"] if names.name else ""
    if data.template and family in language.FAMILIES:
        backbone = language.describe(whole, data.max_text_length, data.template)
        if others := [x for x in inputs if x.kind not in ("text", "features")]:
            backbone = _with_towers(backbone, joined(others, {}))
    elif not data.template and family == "vilt":
        if [x[:2] for x in inputs] != [("text", "text"), ("image", "image")]:
            raise UserError(
                "ViLT reads one text and then one image, as in "
                "data.inputs=text=text:COLUMN,image=image:COLUMN. For any other inputs, choose a "
                "config with towers, such as --config=recipes/fast."
            )
        backbone = vilt.describe(whole, *sizes)
    elif not data.template and (family in towers.PAIRED or not family):
        pair = towers.both(whole, *sizes) if family else ()
        backbone = joined(inputs, dict(zip(IMAGE_TEXT, pair, strict=False)))
    else:
        raise UserError(
            f"{names.name} is a {family} model. "
            * bool(family)
            + "backbone.name takes ViLT, CLIP or SigLIP, or with a data.template a masked language "
            f"model ({', '.join(language.FAMILIES)}), as in --config=qap/table. Give separate text "
            "and image models as backbone.text and backbone.image."
        )
    return with_tokenizer(dataclasses.replace(backbone, data=data), names.tokenizer)


def _tower(settings: Settings, key: str, source: Callable[[str], Source]) -> towers.Loaded:
    name, data = getattr(settings.backbone, key), settings.data
    if not name:
        raise UserError(
            f"data.inputs needs a model in backbone.{key}, as with "
            f"--config.backbone.{key}={_SMALL_TOWERS[key]}."
        )
    if not (own := _own_tower(settings, name)):
        if key == "audio":
            return towers.audio_tower(source(key))
        if key == "text":
            return towers.text_tower(source(key), data.max_text_length)
        return towers.image_tower(source(key), data.image_size)
    if key == "text" and not settings.backbone.tokenizer:
        raise UserError(f"{name} needs a tokenizer: name one in backbone.tokenizer.")
    if key != "image":
        return towers.Loaded(own, own.read_weights, None)
    size = data.image_size or USUAL_IMAGE_SIZE
    if size % (own.patch or size):
        raise UserError(f"data.image_size must be a multiple of {own.patch}, not {size}.")
    return towers.Loaded(own, own.read_weights, ImageRule("square", size, own.patch or size))


def _with_towers(model: Backbone, others: Backbone) -> Backbone:
    """Gives a language model the towers of its other inputs."""

    def read_weights() -> Params:
        own = model.read_weights()["backbone"]
        return {"backbone": own | {"towers": others.read_weights()["backbone"]}}

    module = model.module.clone(towers=others.module)
    return dataclasses.replace(
        model, module=module, image_rule=others.image_rule, read_weights=read_weights
    )


def _own_tower(settings: Settings, name: str) -> Tower | None:
    tower = sections.named(settings, name)
    if tower and not isinstance(tower, Tower):
        raise UserError(f"{name} is not a Tower.")
    return tower


def with_tokenizer(backbone: Backbone, name: str | None) -> Backbone:
    source = Source(name, setting="backbone.tokenizer") if name else backbone.tokenizer_source
    return dataclasses.replace(backbone, tokenizer_source=source)


def read_tokenizer(backbone: Backbone) -> tokenizers.Tokenizer:
    if backbone.tokenizer_source is None:
        return tokenizers.Tokenizer(tokenizers.models.BPE())  # It is stored, and never used.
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
    """Returns all the settings that `describe` and the backbone's preprocessor read."""
    names, data = settings.backbone, settings.data
    chosen = names.name, names.text, names.image, names.audio, names.tokenizer
    own = [x for x in sections.of_user(settings) if x.use in chosen]
    inputs = data.inputs, data.template, data.frames, data.decimal, data.categories
    return *chosen, *own, data.max_text_length, data.image_size, *inputs
