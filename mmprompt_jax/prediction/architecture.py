"""Stores a model's architecture in its export, and builds the Flax model again from that.

JAX promises to read a serialized program for only six months. An export's weights have the paths of
a run's parameters, so with its settings and its pretrained models' configs it lasts as a run does.
"""

import dataclasses
import json
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

import jax
import tokenizers

from data_pipelines.dataset import DataRules
from data_pipelines.errors import UserError
from data_pipelines.modalities.text import Text
from mmprompt_jax.config import Settings, defaults, schema, sections
from mmprompt_jax.engine import assemble, portable
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.portable import Weights
from mmprompt_jax.prediction import export_format
from mmprompt_jax.prediction.description import ModelDescription
from mmprompt_jax.prediction.export_format import Export
from mmprompt_jax.pretrained import backbones
from mmprompt_jax.pretrained.parts import Backbone
from mmprompt_jax.pretrained.revisions import Revisions
from mmprompt_jax.pretrained.source import ModelFiles

# The files of a pretrained model that decide its Flax modules.
_CONFIG_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "1_Pooling/config.json",
)
# Of the settings outside the methods' sections and `data`, only these shape a model.
_BACKBONE_KEYS = ("backbone.trainable", "backbone.absent_image")


def to_json(settings: Settings, backbone: Backbone, model: Model, unused: Weights) -> bytes | None:
    """Returns the content of architecture.json, or None for a model with the user's own code.

    Args:
        settings: The run's settings.
        backbone: Its backbone, as it was read.
        model: Its model.
        unused: The shapes and dtypes of the weights that the export leaves out.
    """
    if any(section.use != settings.data.name for section in sections.user_sections(settings)):
        return None
    sources = list(backbone.sources)
    if encoder := portable.auxiliary_encoder(model):
        sources.append(encoder.source)
    configs = {source.setting: _config_files(source) for source in sources}
    # The keys that name models are left out, since they may hold paths.
    method_keys = sections.built_in_keys().keys() - sections.idle_keys(settings) - configs.keys()
    values = schema.values_of(settings)
    content = {
        "settings": {key: values[key] for key in (*_BACKBONE_KEYS, *sorted(method_keys))},
        "backbone_rules": backbone.revisions.rules_version,
        "models": configs,
        "unused_weights": {path: [spec.shape, str(spec.dtype)] for path, spec in unused.items()},
    }
    return json.dumps(content, indent=1).encode()


def _config_files(source: ModelFiles) -> dict[str, Any]:
    """Returns the content of each of a pretrained model's config files that has been read."""
    read = {**source.json_read, "config.json": source.config}
    return {name: _without_private_keys(read[name]) for name in _CONFIG_FILES if name in read}


def _without_private_keys(value: Any) -> Any:
    """Returns a config without keys such as "_name_or_path", where transformers notes a folder."""
    if not isinstance(value, dict):
        return value
    public = {key: item for key, item in value.items() if not key.startswith("_")}
    return {key: _without_private_keys(item) for key, item in public.items()}


def rebuild(export: Export) -> tuple[Model, Weights]:
    """Returns an export's model, and the shapes of the weights that the export leaves out.

    Nothing is read from the hub or from outside the export's folder.

    Raises:
        UserError: If the export holds no architecture, or one that this release cannot build.
    """
    if export_format.ARCHITECTURE not in export.checksums:
        raise UserError(
            "It was trained with your own method or tower, whose code it does not hold."
        )
    content = json.loads(export.read(export_format.ARCHITECTURE))
    values = content["settings"]
    with tempfile.TemporaryDirectory() as temporary:
        # The configs become folders, so that the models are read just as a run's are.
        for number, (key, configs) in enumerate(content["models"].items()):
            folder = pathlib.Path(temporary, str(number))
            for name in configs.keys() & _CONFIG_FILES:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(json.dumps(configs[name]))
            values[key] = str(folder)
        settings = settings_for(export.description, values)
        model = build(export.description, settings, content["backbone_rules"])
    unused = {
        path: jax.ShapeDtypeStruct(tuple(shape), dtype)
        for path, (shape, dtype) in content["unused_weights"].items()
    }
    return model, unused


def settings_for(description: ModelDescription, values: Mapping[str, Any]) -> Settings:
    """Returns settings with an export's `data`, and these values for its backbone and methods."""
    known_sections = ("backbone", *defaults.METHODS)
    if unknown := [key for key in values if key.partition(".")[0] not in known_sections]:
        raise UserError(f"{unknown[0]} is not a setting of the backbone or of a built-in method.")
    data = {"data": dataclasses.asdict(description.data)}
    return schema.to_settings({**data, "backbone.name": "", **values})


def build(description: ModelDescription, settings: Settings, rules_version: int) -> Model:
    """Returns the model of these settings for an export's inputs and task, without any weights."""
    backbone = backbones.describe(settings, Revisions(rules_version))
    preprocessor = description.preprocessor
    texts = [modality for modality in preprocessor.modalities if isinstance(modality, Text)]
    tokenizer = texts[0].tokenizer if texts else tokenizers.Tokenizer(tokenizers.models.BPE())
    return assemble.assemble(
        settings,
        backbone,
        tokenizer,
        description.task,
        preprocessor.names,
        description.features,
        preprocessor.rules or DataRules(),
    )
