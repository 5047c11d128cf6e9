"""Missing Modality Low-Rank Adaptation (Zhao et al., ICLR 2026). See docs/methods.md.

Attention's matrices in the last layers of two towers are rebuilt from two low-rank changes: one
that the towers share, and one of their own. The model is never told what is missing.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from data_pipelines.batching.collate import Layout
from data_pipelines.errors import UserError
from data_pipelines.inputs import Input
from data_pipelines.modalities.stand_ins import with_stand_in
from mmprompt_jax.config.settings import Amount, Count, Range, Settings
from mmprompt_jax.methods.prompts import layer_count
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning
from mmprompt_jax.models.towers import tower_name

Kernel = Float[Array, "inputs outputs"]
MAGNITUDES = ("shared_magnitude", "own_magnitude")


class Mora(Method):
    enabled: bool = False
    rank: Annotated[int, Range(1, 1024)] = 4
    alpha: Amount = 0.001  # Scales both changes, and is not divided by the rank.
    projections: Literal["query+key", "query+value", "key+value", "query+key+value"] = "query+key"
    layers: Count | None = None  # The last so many; by default a sixth of the shallower tower.
    dropout: Annotated[float, Range(0, 0.9)] = 0.1  # On the input of an adapted projection.

    title = "MoRA"

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        if len(encoders) != 2:
            raise UserError(
                "MoRA needs exactly two transformer towers: a CLIP as backbone.name, or "
                "backbone.text and backbone.image."
            )
        layer_count("mora", self.layers, encoders, share=6)

    def layout(self, layout: Layout, problem: Problem) -> Layout:
        """Both towers run on every row, on a stand-in where their input is absent."""
        inputs = tuple(map(with_stand_in, layout.modalities))
        return dataclasses.replace(layout, modalities=inputs, skipped=0)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return head.clone(hidden=0)

    def group(self, path: Path) -> str:
        return "adapters"

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Both magnitudes start as the norms of the pretrained matrix."""
        towers, weights = setup.module.backbone, setup.pretrained.weights
        flat = traverse_util.flatten_dict(weights) | traverse_util.flatten_dict(setup.unprepared)

        def norms(own: Input, layer: int, name: str) -> Float[np.ndarray, "inputs"]:
            ends = "backbone", tower_name(own), f"layer_{layer}", name, "kernel"
            kernels = [x for path, x in flat.items() if (*path[:2], *path[-3:]) == ends]
            if len(kernels) != 1:
                raise UserError(f"MoRA needs the tower of {own.name} to have one `Encoder`.")
            return np.linalg.norm(kernels[0], axis=1)

        for own in (x for x in towers.inputs if x.name in towers.encoders):
            layers = _last_layers(self.layers, own.name, towers.encoders)
            start = [[norms(own, n, x) for x in self.projections.split("+")] for n in layers]
            params = params | {f"{own.name}_{x}": np.array(start) for x in MAGNITUDES}
        return params

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        specs, names = context.problem.encoders, self.projections.split("+")
        layers, width = _last_layers(self.layers, encoder, specs), specs[encoder].width
        stack, start = (len(layers), len(names)), nn.initializers.normal(self.rank**-0.5)
        factors = {
            tower: self.param(f"{tower}_shared", start, (len(layers), spec.width, self.rank))
            for tower, spec in specs.items()
        }
        own, (other,) = factors.pop(encoder), factors.values()
        shared = self.alpha * own @ (other.mT @ other) @ own.mT
        a = self.param(f"{encoder}_a", start, (*stack, width, self.rank))
        b = self.param(f"{encoder}_b", nn.initializers.zeros, (*stack, self.rank, width))
        sizes = [
            self.param(f"{encoder}_{x}", nn.initializers.ones, (*stack, width)) for x in MAGNITUDES
        ]
        mode = context.mode.replace(dropout_rate=self.dropout)

        def operands(n: int, j: int) -> Partial:
            rebuild = functools.partial(_rebuild, site=f"mora/{encoder}/{n}/{j}")
            changes = shared[n], self.alpha * a[n, j] @ b[n, j]
            return Partial(rebuild, changes, [x[n, j] for x in sizes], mode)

        return {
            layer: Tuning(operands={name: operands(n, j) for j, name in enumerate(names)})
            for n, layer in enumerate(layers)
        }

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """The towers' outputs keep their own scale, and a stand-in's counts like any other."""
        towers = context.problem.encoders
        return tokens | {name: Tokens.of(context.unscaled[name][:, None]) for name in towers}


def _last_layers(wanted: int | None, encoder: str, specs: Mapping[str, EncoderSpec]) -> range:
    return range(specs[encoder].depth)[-layer_count("mora", wanted, specs, share=6) :]


def _rebuild(
    changes: tuple[Kernel, Kernel],
    magnitudes: list[Float[Array, "inputs"]],
    mode: Mode,
    x: Float[Array, "B S inputs"],
    kernel: Kernel,
    places: Int[Array, "B S"],
    site: str,
) -> tuple[Float[Array, "B S inputs"], Kernel]:
    def scaled(change: Kernel, magnitude: Float[Array, "inputs"]) -> Kernel:
        changed = kernel + change
        squares = jnp.maximum(jnp.square(changed).sum(1), 1e-10)
        return changed * (magnitude * jax.lax.rsqrt(squares))[:, None]

    first, second = map(scaled, changes, magnitudes)
    return mode.dropout(x, site, places), first + second
