"""Fits a backbone and the data's inputs to each other, for `assemble.py`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from data_pipelines.batching.collate import Collator
from data_pipelines.batching.shaping import EncoderCost
from data_pipelines.dataset import DataRules, FeatureSpec
from data_pipelines.errors import UserError, suggest
from data_pipelines.formats.tables import column_key
from data_pipelines.inputs import Input
from data_pipelines.modalities.audio import Audio
from data_pipelines.modalities.features import Features, centre_and_spread
from data_pipelines.modalities.images import ImageModality
from data_pipelines.modalities.modality import Modality
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.modalities.table import TableModality
from data_pipelines.modalities.text import TemplatedText, Text
from data_pipelines.modalities.video import Video
from data_pipelines.settings import DataSettings
from mmprompt_jax.models.language import LanguageModel
from mmprompt_jax.models.network import Child, Fusion
from mmprompt_jax.models.table import TableTower
from mmprompt_jax.models.towers import CentredIdentity, Identity, Towers, tower_name
from mmprompt_jax.models.whisper import SAMPLES_PER_TOKEN
from mmprompt_jax.pretrained.parts import Backbone

# Each tower that may be skipped doubles the kinds of micro-batch, and each kind must be compiled.
_MOST_SKIPPABLE_TOWERS = 2
_USUAL_LENGTH = 250  # In tokens, for telling which towers cost most.


def preprocessor(
    backbone: Backbone, tokenizer: tokenizers.Tokenizer, candidates: int = 1
) -> Preprocessor:
    """Returns what turns each input of a row into the arrays that this backbone takes.

    Args:
        backbone: The backbone, with the data's settings.
        tokenizer: The tokenizer of its texts.
        candidates: How many candidate answers a multiple-choice question has.

    Raises:
        UserError: If `data.categories` names a column that no table has.
    """
    data = backbone.data
    text_spec = backbone.text_spec
    category_columns = _category_columns(data)

    def modality(name: str, kind: str, columns: tuple[str, ...]) -> Modality:
        """Returns the `Modality` that encodes an input of this kind for the backbone."""
        if kind == "text" and data.template:
            return TemplatedText(name, tokenizer, text_spec.positions, data.template, candidates)
        if kind == "text":
            return Text(
                name,
                tokenizer,
                text_spec.positions,
                is_filled=bool(text_spec.fixed_length),
                encoded_length=text_spec.fixed_length,
                prefix=backbone.text_prefix,
            )
        if kind == "table":
            return TableModality(name, columns, data.decimal, category_columns)
        if kind == "audio":
            return Audio(name)
        if kind == "features":
            return Features(name, data.frames)
        assert backbone.image_rule
        if kind == "image":
            return ImageModality(name, backbone.image_rule)
        return Video(name, backbone.image_rule, data.frames)

    inputs = list(data.modalities)
    if data.template and not any(entry.kind == "text" for entry in inputs):
        inputs.append(Input("text", "text", ()))  # A fixed question, which has no bit in a case.
    return Preprocessor(tuple(modality(*entry) for entry in inputs))


def _category_columns(data: DataSettings) -> tuple[str, ...]:
    """Returns the columns that `data.categories` lists, and refuses one that no table has."""
    listed = tuple(name.strip() for name in data.categories.split(",") if name.strip())
    tables = [entry for entry in data.modalities if entry.kind == "table"]
    columns = [column for table in tables for column in table.columns]
    column_keys = {column_key(column) for column in columns}
    unknown = [name for name in listed if column_key(name) not in column_keys]
    if unknown:
        hint = suggest(unknown[0], columns)
        raise UserError(f"data.categories has {unknown[0]!r}, which no table has. {hint}")
    return listed


def new_towers(
    inputs: Sequence[Input], features: Sequence[FeatureSpec], rules: DataRules
) -> Iterator[Child]:
    """Yields the towers of tables and of features, whose sizes come from the prepared data."""
    specs = {spec.name: spec for spec in features}
    for entry in inputs:
        if entry.kind == "table":
            categories = TableModality.category_count(dict(rules.fitted)[entry.name])
            yield Child(tower_name(entry), TableTower(categories))
        elif entry.kind == "features":
            spec = specs[entry.name]
            tower = Identity(spec.width)
            if rules.keeps_feature_magnitude:
                tower = CentredIdentity(spec.width, *centre_and_spread(spec))
            yield Child(tower_name(entry), tower)


def towers_as_features(towers: Towers, frames: int) -> Iterator[FeatureSpec]:
    """Yields a description of each tower's output, as features for a language model to read.

    A sound or a video has `frames` vectors, and any other input one. None is standardised.
    """
    for entry in towers.inputs:
        frame_count = frames if entry.kind in ("audio", "video") else 1
        width = towers.by_input[entry.name].width
        yield FeatureSpec(entry.name, frame_count, (0.0,) * width, (1.0,) * width)


def skippable_bits(modalities: Sequence[Modality]) -> int:
    """Returns the bits of the costliest modalities, whose towers are skipped where they are absent.

    Any other tower runs on every row, and its output is masked.
    """
    costs = {
        bit: modality.tokens(_USUAL_LENGTH)
        for bit, modality in enumerate(modalities)
        if not modality.placeholder_key
    }
    costliest = sorted(costs, key=lambda bit: costs[bit], reverse=True)[:_MOST_SKIPPABLE_TOWERS]
    return sum(1 << bit for bit in costliest if costs[bit] > 1)


def is_ours(layout: Collator) -> bool:
    """Returns whether a layout and its modalities are all classes of `data_pipelines`.

    A user's may make anything of an example or its neighbours, so it is not packed or cached.
    """
    parts = layout, *layout.modalities
    return all(type(part).__module__.startswith("data_pipelines.") for part in parts)


def encoder_costs(
    fusion: Fusion, modalities: Sequence[Modality], added_tokens: Mapping[str, int]
) -> Iterator[EncoderCost]:
    """Yields what planning a packed batch needs to know of each encoder that can be packed.

    Args:
        fusion: The backbone.
        modalities: Its inputs, in the order of their bits.
        added_tokens: By encoder, how much longer the methods make each sequence.
    """
    towers: Any = fusion.towers if isinstance(fusion, LanguageModel) else fusion
    bits = {modality.name: 1 << bit for bit, modality in enumerate(modalities)}
    sounds = {modality.name for modality in modalities if isinstance(modality, Audio)}
    for name, spec in fusion.packable.items():
        # Forwards and backwards, attention takes 12 operations for each channel of a query-key
        # pair, and a token takes 4 for each weight. This is the pair's cost in tokens.
        pair_cost = 3 / (4 * spec.width + (2 + spec.gated) * spec.mlp_width)
        window = towers.window // SAMPLES_PER_TOKEN if name in sounds else 0
        yield EncoderCost(name, bits.get(name, 0), added_tokens.get(name, 0), pair_cost, window)
