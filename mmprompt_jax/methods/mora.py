"""Missing Modality Low-Rank Adaptation (Zhao et al., ICLR 2026, arXiv 2511.06225), as in its code.

In the last layers of two towers, each adapted attention matrix W is replaced by

    W' = m N(W + alpha S (T^T T) S^T) + m' N(W + alpha A B).

S is this tower's low-rank factor and T the other tower's, so the first change is shared between
them. A B is a change of this tower's alone. N scales the weights of each input feature to length 1,
and the magnitudes m and m' scale them again. The model is never told which modality is missing.

docs/methods.md lists our departures from the authors' code.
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

from data_pipelines.batching.collate import Collator
from data_pipelines.errors import UserError
from data_pipelines.inputs import Input
from data_pipelines.modalities.placeholders import with_placeholder
from mmprompt_jax.config.settings import Amount, Count, Range, Settings
from mmprompt_jax.methods.adapted_layers import layer_count
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning
from mmprompt_jax.models.towers import tower_name

Kernel = Float[Array, "inputs outputs"]
MAGNITUDES = ("shared_magnitude", "own_magnitude")  # The parameters m and m'.


class Mora(Method):
    """Adapts attention in two towers with shared and separate low-rank changes."""

    enabled: bool = False
    rank: Annotated[int, Range(1, 1024)] = 4
    alpha: Amount = 0.001  # Scales both changes, and is not divided by the rank.
    projections: Literal["query+key", "query+value", "key+value", "query+key+value"] = "query+key"
    # How many of the last layers are adapted; by default a sixth of the shallower tower.
    layers: Count | None = None
    dropout: Annotated[float, Range(0, 0.9)] = 0.1  # On the input of an adapted projection.
    linear_head: bool = True  # The authors' head, on unscaled outputs. False keeps the usual one.

    title = "MoRA"

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` unless there are two towers with enough layers."""
        if len(encoders) != 2:
            raise UserError(
                "MoRA needs exactly two transformer towers: a CLIP as backbone.name, or "
                "backbone.text and backbone.image."
            )
        layer_count("mora", self.layers, encoders, divisor=6)

    def layout(self, layout: Collator, problem: Problem) -> Collator:
        """Returns a layout that runs both towers on every row, on a placeholder if need be."""
        modalities = tuple(with_placeholder(modality) for modality in layout.modalities)
        return dataclasses.replace(layout, modalities=modalities, skipped=0)

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        """Returns a linear head, unless the usual one is asked for."""
        return head.clone(hidden=0) if self.linear_head else head

    def group(self, path: Path) -> str:
        return "adapters"

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Returns initial parameters in which both magnitudes are the pretrained matrix's norms."""
        backbone = setup.module.backbone
        # A tower of the user's may have no pretrained weights, only its initial ones.
        weights = traverse_util.flatten_dict(setup.pretrained.weights)
        weights |= traverse_util.flatten_dict(setup.unprepared)
        projections = self.projections.split("+")
        params = dict(params)
        for modality in backbone.inputs:
            if modality.name not in backbone.encoders:
                continue
            norms = [
                [_input_norms(weights, modality, layer, name) for name in projections]
                for layer in _last_layers(self.layers, modality.name, backbone.encoders)
            ]
            for magnitude in MAGNITUDES:
                params[f"{modality.name}_{magnitude}"] = np.array(norms)
        return params

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        """Returns, for each of a tower's last layers, the functions that replace W by W'."""
        encoders = context.problem.encoders
        layers = _last_layers(self.layers, encoder, encoders)
        projections = self.projections.split("+")
        width = encoders[encoder].width
        normal = nn.initializers.normal(self.rank**-0.5)

        factors = {
            tower: self.param(f"{tower}_shared", normal, (len(layers), spec.width, self.rank))
            for tower, spec in encoders.items()
        }
        factor = factors.pop(encoder)
        (other_factor,) = factors.values()
        shared_changes = self.alpha * factor @ (other_factor.mT @ other_factor) @ factor.mT

        leading_axes = len(layers), len(projections)
        a = self.param(f"{encoder}_a", normal, (*leading_axes, width, self.rank))
        b = self.param(f"{encoder}_b", nn.initializers.zeros, (*leading_axes, self.rank, width))
        magnitudes = [
            self.param(f"{encoder}_{name}", nn.initializers.ones, (*leading_axes, width))
            for name in MAGNITUDES
        ]

        mode = context.mode.replace(dropout_rate=self.dropout)
        tunings = {}
        for i, layer in enumerate(layers):
            operands = {}
            for j, projection in enumerate(projections):
                changes = shared_changes[i], self.alpha * a[i, j] @ b[i, j]
                scales = [magnitude[i, j] for magnitude in magnitudes]
                adapt = functools.partial(_adapted_operands, site=f"mora/{encoder}/{i}/{j}")
                operands[projection] = Partial(adapt, changes, scales, mode)
            tunings[layer] = Tuning(operands=operands)
        return tunings

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Returns the towers' outputs with none zeroed, and unscaled for a linear head."""
        outputs = dict(tokens)
        for tower in context.problem.encoders:
            unscaled = context.unscaled[tower][:, None]
            outputs[tower] = Tokens.of(unscaled if self.linear_head else tokens[tower].states)
        return outputs


def _last_layers(count: int | None, encoder: str, encoders: Mapping[str, EncoderSpec]) -> range:
    """Returns the numbers of the layers that MoRA adapts in one tower."""
    depth = encoders[encoder].depth
    return range(depth - layer_count("mora", count, encoders, divisor=6), depth)


def _input_norms(
    weights: Mapping[Path, Any], modality: Input, layer: int, projection: str
) -> Float[np.ndarray, "inputs"]:
    """Finds a projection's matrix in a modality's tower, and returns the norm for each input."""
    start = "backbone", tower_name(modality)
    end = f"layer_{layer}", projection, "kernel"
    kernels = [array for path, array in weights.items() if path[:2] == start and path[-3:] == end]
    if len(kernels) != 1:
        raise UserError(f"MoRA needs the tower of {modality.name} to have one `Encoder`.")
    return np.linalg.norm(kernels[0], axis=1)


def _adapted_operands(
    changes: tuple[Kernel, Kernel],
    magnitudes: list[Float[Array, "inputs"]],
    mode: Mode,
    x: Float[Array, "B S inputs"],
    kernel: Kernel,
    positions: Int[Array, "B S"],
    site: str,
) -> tuple[Float[Array, "B S inputs"], Kernel]:
    """Returns a projection's input after dropout, and MoRA's matrix W' in place of its `kernel`.

    `changes` and `magnitudes` each hold the shared term's and then the tower's own.
    """

    def term(change: Kernel, magnitude: Float[Array, "inputs"]) -> Kernel:
        changed = kernel + change
        squared_norms = jnp.maximum(jnp.square(changed).sum(1), 1e-10)
        return changed * (magnitude * jax.lax.rsqrt(squared_norms))[:, None]

    shared_term, tower_term = map(term, changes, magnitudes)
    return mode.dropout(x, site, positions), shared_term + tower_term
