"""Runs the backbone once for all epochs, where nothing below the head can change."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from data_pipelines.batching.collate import Batch, Layout
from data_pipelines.batching.shaping import Shape
from data_pipelines.dataset import Example, Index, Split
from mmprompt_jax.assembly.engine import Engine
from mmprompt_jax.evaluation.forward import Scorer
from mmprompt_jax.pretrained.parts import Params


def are_constant(engine: Engine, trainable: Params) -> bool:
    return set(trainable) == {"head"} and engine.model.dropout == 0


@dataclasses.dataclass(frozen=True)
class FeatureLayout(Layout):
    """It has no modalities, and so every row has the same size."""

    width: int = 0

    def collate(self, rows: Sequence[Example], sizes: object, shape: Shape) -> Batch:
        filler = np.zeros(self.width, np.float32)
        return {"pooled": np.stack([row.get("pooled", filler) for row in rows])}


@dataclasses.dataclass(frozen=True)
class FeatureSplit:
    """Stands in for a split, with the backbone's output in place of each example."""

    original: Split
    table: Mapping[tuple[int, int], Float[np.ndarray, "D"]]  # By position and case.

    @property
    def index(self) -> Index:
        return self.original.index

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        return ({"pooled": self.table[request]} for request in requests)

    def text(self, position: int, modality: str = "text") -> str:
        return self.original.text(position, modality)


def compute(
    scorer: Scorer, frozen: Params, split: Split, wanted: Bool[np.ndarray, "N K"]
) -> FeatureSplit:
    positions, cases = np.nonzero(wanted)
    outputs = scorer.run(frozen, split, cases, positions, method="features")
    requests = zip(positions.tolist(), cases.tolist(), strict=True)
    return FeatureSplit(split, dict(zip(requests, outputs, strict=True)))


def head_engine(engine: Engine) -> Engine:
    """Returns an engine that takes a `FeatureSplit`."""
    layout = FeatureLayout((), (), width=engine.model.module.backbone.width)
    return dataclasses.replace(engine, model=dataclasses.replace(engine.model, layout=layout))
