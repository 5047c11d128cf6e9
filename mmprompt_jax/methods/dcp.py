"""Deep Correlated Prompting (Hu et al., NeurIPS 2024). docs/methods.md lists our departures.

Each tower reads three groups of prompts. The correlated ones are replaced in each of the first
layers, by a chain that mixes those of both towers. The common ones come from one table for both,
and the dynamic ones from the tower's own input.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Count, Range, Settings
from mmprompt_jax.methods.prompts import layer_count, mix
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec, gelu, layer_norm
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.tokens import NewLinear, Tokens, Tuning, within


class Dcp(Method):
    enabled: bool = False
    length: Annotated[int, Range(1, 128)] = 12  # Of each of the three groups.
    layers: Count | None = None  # The first so many; by default half of the shallowest tower.
    reduction: Count = 16  # The input width of a prompt's MLP over its hidden width.

    title = "DCP"

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        if len(encoders) != 2:
            raise UserError(
                "DCP needs exactly two transformer towers: a CLIP as backbone.name, or "
                "backbone.text and backbone.image."
            )
        layer_count("dcp", self.layers, encoders, share=2)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return 3 * self.length

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        return head.clone(hidden=0)

    def unfreezes(self, path: Path) -> str | None:
        """The authors' code trains these, though their paper calls CLIP frozen."""
        trains = path[1:3] == ("encoder", "final_norm") or path[:2] == ("image", "projection")
        return "backbone" if trains else None

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Every link of a tower's chain starts like the first."""
        links = (name for name in params if "_chain_" in name)
        return params | {name: params[f"{name.rpartition('_')[0]}_0"] for name in links}

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        problem, width = context.problem, tokens.states.shape[-1]
        narrowest = min(spec.width for spec in problem.encoders.values())
        # Both towers' inputs can be absent only beside a third modality.
        first_has, second_has = map(context.has, problem.encoders)
        case, cases = ~first_has + 2 * ~second_has, 3 + (len(problem.modalities) > 2)
        common = self.param("common", normal, (cases, self.length, narrowest))
        common = _Mlp(self.reduction, width, name=f"{encoder}_common")(common)
        probes = self.param(f"{encoder}_probes", normal, common.shape)
        # All of these depend on the case alone, so they are computed once for each case.
        by_case = jnp.stack([probes, common, *self._correlated(encoder, problem, cases)], axis=1)
        chosen = mix(jax.nn.one_hot(case, cases), by_case)
        probes, common, first, *later = chosen.swapaxes(0, 1)

        read = tokens
        if encoder in context.embed:  # The probes also read a text's padding, up to the limit.
            text = context.batch[encoder]
            read = Tokens.of(context.embed[encoder](text["tokens"], text["length"]).states)
        dynamic = _Probing(name=f"{encoder}_dynamic")(probes, read)

        behind = context.entered(tokens).mask.shape[1] + 2 * self.length
        return {0: Tuning(tokens=jnp.concatenate([first, common, dynamic], axis=1))} | {
            layer: Tuning(before=functools.partial(_overwrite, rows, behind))
            for layer, rows in enumerate(later, 1)
        }

    def _correlated(
        self, encoder: str, problem: Problem, cases: int
    ) -> list[Float[Array, "cases L D"]]:
        """Returns one tower's prompts for each prompted layer."""
        widths, rows, own = {name: x.width for name, x in problem.encoders.items()}, {}, []
        for bit, (name, width) in enumerate(widths.items()):
            absent = np.arange(cases) >> bit & 1
            seeds = self.param(f"{name}_seeds", normal, (2, self.length, width))
            rows[name] = jnp.where(absent[:, None, None], seeds[1], seeds[0])
        for layer in range(layer_count("dcp", self.layers, problem.encoders, share=2)):
            joined = jnp.concatenate(list(rows.values()), axis=-1)
            rows = {
                name: _Mlp(self.reduction, width, True, name=f"{name}_chain_{layer}")(joined)
                for name, width in widths.items()
            }
            own.append(rows[encoder])
        return own

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """The towers' outputs keep their own scale."""
        ran = context.unscaled.keys() & context.problem.encoders.keys()
        return tokens | {x: tokens[x].replace(states=context.unscaled[x][:, None]) for x in ran}


class _Mlp(nn.Module):
    reduction: int
    width: int
    normed: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... D"]:
        inputs = x.shape[-1]
        hidden = max(inputs // self.reduction, 1)
        x = layer_norm(1e-5, jnp.float32, "norm")(x) if self.normed else x
        x = gelu(NewLinear(uniform=True, name="in")(inputs, hidden)(x))
        return NewLinear(uniform=True, name="out")(hidden, self.width)(x)


class _Probing(nn.Module):
    """Attention with one head."""

    @nn.compact
    def __call__(self, probes: Float[Array, "B L D"], tokens: Tokens) -> Float[Array, "B L D"]:
        width = probes.shape[-1]
        q, k, v = (
            nn.Dense(width, kernel_init=within((1.5 / width) ** 0.5), name=name)(x)[:, :, None]
            for name, x in [("query", probes), ("key", tokens.states), ("value", tokens.states)]
        )
        found = plain_attention(q, k, v, tokens.mask[:, None])[:, :, 0]
        return nn.Dense(width, kernel_init=within(width**-0.5), name="output")(found)


def _overwrite(rows: Float[Array, "B L D"], behind: int, tokens: Tokens) -> Tokens:
    """Counts from the end, since other methods' prompts join the sequence in front."""
    own = tokens.states.at[:, -behind - rows.shape[1] : -behind]
    return tokens.replace(states=own.set(rows.astype(tokens.states.dtype)))
