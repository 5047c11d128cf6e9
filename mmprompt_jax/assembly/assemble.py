"""Puts a model together from its settings, and sorts its parameters into groups."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import tokenizers
from flax import linen as nn
from flax import traverse_util

from data_pipelines import missing
from data_pipelines.batching.collate import JointLayout, Layout, TowerLayout
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Example, FeatureSpec, Task
from mmprompt_jax.assembly import language
from mmprompt_jax.config import Settings
from mmprompt_jax.config.settings import PromptSettings
from mmprompt_jax.methods import prompts
from mmprompt_jax.methods.lora import Lora
from mmprompt_jax.methods.modality_prompts import ModalityPrompts
from mmprompt_jax.methods.prompt_pool import PromptPool
from mmprompt_jax.models.answering import Answerer
from mmprompt_jax.models.classifier import Classifier, Head
from mmprompt_jax.models.language import LanguageModel
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.vilt import Vilt
from mmprompt_jax.pretrained.parts import Backbone, Params


@dataclasses.dataclass(frozen=True)
class Model:
    """All that a compiled step depends on. Equal models share their compiled steps."""

    module: nn.Module  # (batch, mode) -> Output
    layout: Layout
    task: Task
    modalities: tuple[str, ...]
    dropout: float
    trains_backbone: bool
    class_weights: tuple[float, ...] = ()  # In the training loss; empty if all are 1.

    def group_of(self, path: tuple[str, ...]) -> str:
        """Returns "frozen", or the name of a parameter's group under `optimizer.*`."""
        if path[0] == "fusion":  # Its matrices want a lower rate than its prompts and gates.
            return "prompts" if path[1] in ("prompts", "gates") else "adapters"
        if path[0] == "lora":
            return "adapters"
        if path[0] != "backbone" or self.trains_backbone:
            return path[0]
        is_trained_norm = isinstance(self.module, Answerer) and path[-2].endswith("_norm")
        return "adapters" if is_trained_norm else "frozen"

    def split(self, params: Params) -> tuple[Params, Params]:
        """Returns the trainable and the frozen parameters; `merge` is the inverse."""
        flat = traverse_util.flatten_dict(params)
        frozen = {path: x for path, x in flat.items() if self.group_of(path) == "frozen"}
        trainable = {path: x for path, x in flat.items() if path not in frozen}
        return traverse_util.unflatten_dict(trainable), traverse_util.unflatten_dict(frozen)

    def initialise(self, key: jax.Array) -> Params:
        """Returns random values for every parameter."""
        return self.module.init(key, self.blank_batch(rows=1, length=3), Mode())["params"]

    def blank_batch(self, rows: int, length: int) -> dict[str, np.ndarray]:
        shape = Shape(missing.COMPLETE, rows, length)
        batch = self.layout.collate([Example()] * rows, np.zeros((rows, 2), np.int32), shape)
        return {**batch, "case": np.zeros(rows, np.int32)}


def merge(*trees: Params) -> Params:
    """Joins trees of parameters; where they overlap, the later one wins."""
    flat: dict[tuple[str, ...], Any] = {}
    for tree in trees:
        flat.update(traverse_util.flatten_dict(tree))
    return traverse_util.unflatten_dict(flat)


def count(params: Params) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def check(settings: Settings, backbone: Backbone) -> None:
    """Refuses settings that this backbone cannot follow."""
    if settings.prompt.kind != "none" or settings.head.enlarged:
        for spec in backbone.module.encoders.values():
            settings.prompt.layers(spec.depth)
    if backbone.template and settings.query.kind in ("linear", "attention"):
        settings.query.layers(backbone.module.spec.depth)


def assemble(
    settings: Settings,
    backbone: Backbone,
    tokenizer: tokenizers.Tokenizer,
    task: Task,
    modalities: tuple[str, ...],
    features: tuple[FeatureSpec, ...] = (),
) -> Model:
    cases = missing.case_count(modalities)
    method = _prompts(settings.prompt, modalities)
    module: nn.Module
    layout: Layout
    if isinstance(backbone.module, LanguageModel):
        module, layout = language.assemble(
            settings, backbone.module, tokenizer, task, features, method
        )
    else:
        head = _head(settings, backbone, len(task.classes), cases)
        module = Classifier(backbone=backbone.module, head=head, prompts=method)
        layout = _layout(settings, backbone, tokenizer)
    if settings.lora.rank:
        module = module.clone(lora=Lora(settings.lora))
    dropout, trains_backbone = settings.backbone.dropout, settings.backbone.trainable
    return Model(module, layout, task, modalities, dropout, trains_backbone)


def start_values(model: Model, pretrained: Params, seed: int) -> Params:
    """Returns the trainable parameters: pretrained where there are such, and otherwise new."""
    pretrained, _ = model.split(pretrained)
    return merge(jax.device_get(_new_parameters(model, jax.random.key(seed))), pretrained)


@jax.jit(static_argnums=0)
def _new_parameters(model: Model, key: jax.Array) -> Params:
    # The compiler drops the forward pass and the backbone, which are not returned.
    return {name: tree for name, tree in model.initialise(key).items() if name != "backbone"}


def _prompts(settings: PromptSettings, modalities: tuple[str, ...]) -> nn.Module | None:
    if settings.kind == "none":
        return None
    if settings.sharing == "modality":
        return ModalityPrompts(settings, len(modalities))
    method = PromptPool if settings.sharing == "pool" else prompts.MissingAwarePrompts
    return method(settings, missing.case_count(modalities))


def _head(settings: Settings, backbone: Backbone, classes: int, cases: int) -> Head:
    width = backbone.module.width
    hidden = 2 * width
    if settings.head.enlarged:
        shapes = [
            prompts.prompt_shape(settings.prompt, spec.depth, spec.width)
            for spec in backbone.module.encoders.values()
        ]
        # A hidden unit has a weight for each input and class, a bias, and a LayerNorm's two.
        hidden += round(cases * sum(map(math.prod, shapes)) / (width + classes + 3))
    return Head(classes, hidden, pooler=isinstance(backbone.module, Vilt))


def _layout(settings: Settings, backbone: Backbone, tokenizer: tokenizers.Tokenizer) -> Layout:
    assert backbone.image_rule is not None
    added = {
        name: prompts.added_tokens(settings.prompt, spec.depth)
        for name, spec in backbone.module.encoders.items()
    }
    if not isinstance(backbone.module, Vilt):
        limit = backbone.text_spec.positions
        return TowerLayout(backbone.image_rule, limit, added["text"], added["image"])
    return JointLayout(
        image_rule=backbone.image_rule,
        max_text_length=backbone.text_spec.positions,
        empty_text=tuple(tokenizer.encode("").ids),
        absent_image=settings.backbone.absent_image,
        prompt_tokens=added["joint"],
    )
