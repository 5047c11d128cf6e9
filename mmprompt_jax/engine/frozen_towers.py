"""Leaves the frozen towers out of a model whose trainable parameters are being initialised.

Flax initialises a model by tracing it, and must then trace each layer of each tower apart. That
takes longer than all the rest, and gives only parameters that the pretrained ones replace.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from data_pipelines.batching.collate import Batch, Collator, LayoutWrapper, collate_batch
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Example
from mmprompt_jax.engine.model import Model
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.towers import Towers


def left_out(model: Model) -> Model:
    """Returns a model whose `initialise` gives the same trainable parameters, and fewer others.

    That is the model itself if a weight of a tower may train, or a method may look into the towers.
    """
    backbone = model.module.backbone
    if model.trains_backbone or not (isinstance(backbone, Towers) and backbone.are_ours):
        return model
    for method in model.methods.values():
        is_ours = type(method).__module__.startswith("mmprompt_jax.")
        if not is_ours or method.sees_encoders or type(method).unfreezes is not Method.unfreezes:
            return model
    towers = backbone.by_input.items()
    widths = tuple((name, tower.width) for name, tower in towers if tower.pretrained)
    layout: Any = _BlankOutputs(model.layout, widths)
    return dataclasses.replace(model, layout=layout)


@dataclasses.dataclass(frozen=True)
class _BlankOutputs(LayoutWrapper):
    """Gives a batch zeros as some towers' cached outputs, so that those towers are not traced."""

    layout: Collator
    widths: tuple[tuple[str, int], ...]  # Of each tower's output, by the name of its input.

    def collate_batch(
        self, rows: Sequence[Example], sizes: Mapping[str, np.ndarray], shape: Shape
    ) -> Batch:
        """Returns the wrapped layout's batch, with the entry "cached_activations"."""
        outputs = {name: np.zeros((len(rows), 1, width), np.float32) for name, width in self.widths}
        return collate_batch(self.layout, rows, sizes, shape) | {"cached_activations": outputs}
