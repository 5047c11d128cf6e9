"""Supplies ViLT and the paper's datasets from their sizes alone, with no files and no network."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tokenizers

from data_pipelines.batching.memory import MemorySplit
from data_pipelines.dataset import IMAGE_TEXT, Dataset, Index
from data_pipelines.modalities.preprocess import Preprocessor
from data_pipelines.settings import DataSettings
from mmprompt_jax.config.settings import BackboneSettings, Settings
from mmprompt_jax.engine.resources import Pretrained, Resources
from mmprompt_jax.planning.paper_datasets import CLS, PAPER_DATASETS, SEP, VILT
from mmprompt_jax.pretrained import vilt
from mmprompt_jax.pretrained.revisions import StoredBackbone
from mmprompt_jax.pretrained.source import ModelConfig, ModelFiles


@dataclasses.dataclass(frozen=True)
class ConfigOnly(ModelFiles):
    """Is a pretrained model that has a config but no files, and so never asks the hub for one."""

    values: Mapping[str, Any]

    @property
    def config(self) -> ModelConfig:
        """Returns the values as the model's config.json."""
        return ModelConfig(self.name, self.values)

    def file(self, filename: str) -> None:
        """Returns None, which means that there is no such file."""

    @property
    def commit(self) -> None:
        """None, since no commit of the hub stands behind it."""

    def has_tokenizer(self) -> bool:
        """Returns True, so that no other model's tokenizer is fetched."""
        return True

    def tokenizer(self) -> tokenizers.Tokenizer:
        """Returns a tokenizer that knows no words, but puts BERT's two tokens around a text."""
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0}, "[UNK]"))
        tokenizer.post_processor = tokenizers.processors.BertProcessing(
            ("[SEP]", SEP), ("[CLS]", CLS)
        )
        return tokenizer


def assumes_data(settings: Settings) -> bool:
    """Returns whether the data is one of the paper's datasets, with no `data.path` to read.

    The plan then goes by the dataset's published sizes.
    """
    return settings.data.name in PAPER_DATASETS and not settings.data.path


def assumes_vilt(settings: Settings) -> bool:
    """Returns whether the plan can go by ViLT's published sizes, without downloading it.

    The data must be assumed too, since real texts would need the real tokenizer.
    """
    is_plain_vilt = settings.backbone.name == BackboneSettings.name and not settings.data.template
    return is_plain_vilt and assumes_data(settings)


class AssumedResources(Resources):
    """Supplies ViLT and the paper's datasets as sizes alone, and loads any other model or data."""

    def pretrained(self, settings: Settings, stored: StoredBackbone | None = None) -> Pretrained:
        """Returns the backbone's description. Its weights must not be asked for."""
        if assumes_vilt(settings):
            return _vilt(settings.data)
        return super().pretrained(settings, stored)

    def dataset(self, settings: DataSettings, preprocessor: Preprocessor) -> Dataset:
        """Returns the dataset. An assumed one has an index for each split, but no examples."""
        if settings.name in PAPER_DATASETS and not settings.path:
            return _paper_dataset(settings, preprocessor)
        return super().dataset(settings, preprocessor)


@functools.lru_cache(maxsize=8)
def _vilt(data: DataSettings) -> Pretrained:
    """Returns the paper's ViLT for the text length and image size of these settings."""
    source = ConfigOnly(BackboneSettings.name, VILT)
    backbone = vilt.describe(source, data.max_text_length, data.image_size)
    return Pretrained(dataclasses.replace(backbone, data=data))


def _paper_dataset(data: DataSettings, preprocessor: Preprocessor) -> Dataset:
    """Returns one of the paper's datasets with the sizes that this preprocessor would give it."""
    inputs: dict[str, Any] = {modality.name: modality for modality in preprocessor.modalities}
    image_size = inputs["image"].rule.output_size(*PAPER_DATASETS[data.name].image_size)
    dataset = _dataset_of_sizes(
        data.name,
        all_texts=data.plots == "all",
        text_limit=inputs["text"].limit,
        image_size=image_size,
    )
    return _as_fold(dataset, data) if data.folds else dataset


def _as_fold(dataset: Dataset, data: DataSettings) -> Dataset:
    """Returns a made-up dataset divided anew, into splits of the sizes that `data.fold` has."""
    arrays_by_split = [split.index.arrays() for split in dataset.splits.values()]
    arrays = {
        name: np.concatenate([arrays[name] for arrays in arrays_by_split])
        for name in arrays_by_split[0]
    }
    positions = np.arange(len(arrays["ids"]))
    starts_item = np.append(True, arrays["items"][1:] != arrays["items"][:-1])
    item_numbers = np.cumsum(starts_item)
    renumbered = {"ids": positions.astype(str), "items": item_numbers.astype(str)}
    index = Index.from_arrays(arrays | renumbered)

    is_held_out = item_numbers % data.folds == data.fold
    others = positions[~is_held_out]
    val_count = round(data.val_share * len(others))
    positions_by_split = {
        "train": others[val_count:],
        "val": others[:val_count],
        "test": positions[is_held_out],
    }
    splits = {
        split: MemorySplit([], IMAGE_TEXT, index.take(chosen))
        for split, chosen in positions_by_split.items()
    }
    fingerprint = f"{dataset.fingerprint}, fold {data.fold} of {data.folds}"
    return dataclasses.replace(dataset, splits=splits, fingerprint=fingerprint)


@functools.lru_cache(maxsize=8)
def _dataset_of_sizes(
    name: str, all_texts: bool, text_limit: int, image_size: tuple[int, int]
) -> Dataset:
    """Returns a made-up copy of one of the paper's datasets, with sizes but no examples.

    Each split's index has the real number of examples, text lengths that are spread as the measured
    ones are, and zeros for labels. That is all that planning batches reads.

    Args:
        name: The dataset's key in `PAPER_DATASETS`.
        all_texts: Whether each of an item's texts is an example, as each plot of a film is in the
            paper's MM-IMDb. Otherwise an item is one example.
        text_limit: The number of tokens at which a text is truncated.
        image_size: The height and width of every image after resizing.
    """
    paper = PAPER_DATASETS[name]
    measured_lengths = paper.text_lengths()
    splits = {}
    for split, item_count in paper.items.items():
        count = round(item_count * paper.texts_per_item) if all_texts else item_count
        lengths = np.quantile(measured_lengths, np.linspace(0, 1, count), method="nearest")
        lengths = np.random.default_rng(0).permutation(lengths.clip(max=text_limit))
        if paper.task.kind == "multi_label":
            labels: np.ndarray = np.zeros((count, paper.classes), np.uint8)
        else:
            labels = np.zeros(count, np.int32)
        # A size has two numbers: an image's height and width, or a text's length and 0.
        index = Index(
            ids=np.arange(count).astype(str),
            items=(np.arange(count) * item_count // count).astype(str),
            cases=np.zeros(count, np.int32),
            labels=labels,
            sizes={
                "text": np.stack([lengths, np.zeros_like(lengths)], axis=1).astype(np.int32),
                "image": np.full((count, 2), image_size, np.int32),
            },
        )
        splits[split] = MemorySplit([], IMAGE_TEXT, index)
    return Dataset(paper.task, IMAGE_TEXT, splits, f"assumed {name}", {})
