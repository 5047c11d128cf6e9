"""Deep Correlated Prompting (Hu et al., NeurIPS 2024, arXiv 2410.06558), as its code behaves.

Each of two towers reads [R_0; C; D; X], where X is its own input and the others are prompts:

    Correlated:  R_l = MLP_l(LN([R_(l-1) of one tower, R_(l-1) of the other])), from learned seeds.
                 Before each of the first layers, R_l overwrites the states in the place of R_0.
    Common:      C = MLP(P[case]), where both towers share the table P.
    Dynamic:     D = Attention(probes[case], X), which depends on the example's content.

docs/methods.md lists our departures from the authors' code.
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
from mmprompt_jax.methods.adapted_layers import layer_count
from mmprompt_jax.methods.prompts import select_prompts
from mmprompt_jax.models.activations import gelu, layer_norm
from mmprompt_jax.models.attention import plain_attention
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.tokens import NewLinear, Tokens, Tuning, within


class Dcp(Method):
    """Prompts two towers with correlated, common and dynamic prompts, under a linear head."""

    enabled: bool = False
    length: Annotated[int, Range(1, 128)] = 12  # The rows in each of the three kinds of prompt.
    # How many of the first layers get correlated prompts; by default half of the shallower tower.
    layers: Count | None = None
    reduction: Count = 16  # The input width of a prompt's MLP over its hidden width.
    linear_head: bool = True  # The authors' head, on unscaled outputs. False keeps the usual one.

    title = "DCP"

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` unless there are two towers with enough layers."""
        if len(encoders) != 2:
            raise UserError(
                "DCP needs exactly two transformer towers: a CLIP as backbone.name, or "
                "backbone.text and backbone.image."
            )
        layer_count("dcp", self.layers, encoders, divisor=2)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        return 3 * self.length

    def head(self, head: nn.Module, problem: Problem, settings: Settings) -> nn.Module:
        """Returns a linear head, unless the usual one is asked for."""
        return head.clone(hidden=0) if self.linear_head else head

    def unfreezes(self, path: Path) -> str | None:
        """Returns "backbone" for the final LayerNorms and the image projection, so they train.

        The authors' code trains these, though their paper calls CLIP frozen.
        """
        is_final_norm = path[1:3] == ("encoder", "final_norm")
        is_image_projection = path[:2] == ("image", "projection")
        return "backbone" if is_final_norm or is_image_projection else None

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Returns initial parameters in which each MLP of a tower's chain equals the first."""
        copies = {}
        for name in params:
            if "_chain_" in name:
                chain, _, _layer = name.rpartition("_")
                copies[name] = params[f"{chain}_0"]
        return params | copies

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        """Puts the three prompts in front of a tower's input, and renews the correlated one."""
        problem = context.problem
        width = tokens.states.shape[-1]
        narrowest = min(spec.width for spec in problem.encoders.values())
        has_first, has_second = (context.has(tower) for tower in problem.encoders)
        case = ~has_first + 2 * ~has_second
        # Both towers' inputs can be absent only beside a third modality.
        cases = 4 if len(problem.modalities) > 2 else 3

        common = self.param("common", normal, (cases, self.length, narrowest))
        common = _Mlp(self.reduction, width, name=f"{encoder}_common")(common)
        probes = self.param(f"{encoder}_probes", normal, common.shape)
        correlated = self._correlated_prompts(encoder, problem, cases)
        # All of these depend on the case alone, so they are computed once for each case.
        by_case = jnp.stack([probes, common, *correlated], axis=1)
        by_example = select_prompts(jax.nn.one_hot(case, cases), by_case)
        probes, common, *correlated = by_example.swapaxes(0, 1)

        probed = tokens
        if encoder in context.embed:  # The probes also read a text's padding, up to the limit.
            text = context.inputs[encoder]
            probed = Tokens.of(context.embed[encoder](text["tokens"], text["length"]).states)
        dynamic = _DynamicPrompts(name=f"{encoder}_dynamic")(probes, probed)

        tunings = {0: Tuning(tokens=jnp.concatenate([correlated[0], common, dynamic], axis=1))}
        tokens_behind = context.entered(tokens).mask.shape[1] + 2 * self.length
        for layer in range(1, len(correlated)):
            overwrite = functools.partial(_overwrite_prompt, correlated[layer], tokens_behind)
            tunings[layer] = Tuning(before=overwrite)
        return tunings

    def _correlated_prompts(
        self, encoder: str, problem: Problem, cases: int
    ) -> list[Float[Array, "cases L D"]]:
        """Returns one tower's correlated prompts R_l, for each prompted layer l and every case."""
        # Each tower's chain starts from one seed if its input is present, and another if not.
        latest = {}
        for bit, (tower, spec) in enumerate(problem.encoders.items()):
            is_absent = np.arange(cases) >> bit & 1
            seeds = self.param(f"{tower}_seeds", normal, (2, self.length, spec.width))
            latest[tower] = jnp.where(is_absent[:, None, None], seeds[1], seeds[0])

        prompts = []
        for layer in range(layer_count("dcp", self.layers, problem.encoders, divisor=2)):
            of_both_towers = jnp.concatenate(list(latest.values()), axis=-1)
            for tower, spec in problem.encoders.items():
                mlp = _Mlp(self.reduction, spec.width, normed=True, name=f"{tower}_chain_{layer}")
                latest[tower] = mlp(of_both_towers)
            prompts.append(latest[encoder])
        return prompts

    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        """Returns the towers' outputs, for a linear head without their length normalisation."""
        if not self.linear_head:
            return tokens
        outputs = dict(tokens)
        for tower in context.problem.encoders:
            if tower in context.unscaled:  # A tower that no row needs has not run.
                outputs[tower] = tokens[tower].replace(states=context.unscaled[tower][:, None])
        return outputs


class _Mlp(nn.Module):
    """Maps a prompt to a tower's width through a narrow GELU layer, optionally after LayerNorm."""

    reduction: int
    width: int
    normed: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... D"]:
        """Returns the prompt at the tower's width, after a hidden layer that is narrower."""
        inputs = x.shape[-1]
        hidden = max(inputs // self.reduction, 1)
        if self.normed:
            x = layer_norm(1e-5, jnp.float32, "norm")(x)
        x = gelu(NewLinear(uniform=True, name="in")(inputs, hidden)(x))
        return NewLinear(uniform=True, name="out")(hidden, self.width)(x)


class _DynamicPrompts(nn.Module):
    """Computes prompts from a tower's input: learned probes attend to it with one head."""

    @nn.compact
    def __call__(self, probes: Float[Array, "B L D"], tokens: Tokens) -> Float[Array, "B L D"]:
        """Returns a prompt row for each probe: what it reads from the real tokens by attention."""
        width = probes.shape[-1]

        def one_head(name: str, x: Float[Array, "B S D"]) -> Float[Array, "B S 1 D"]:
            return nn.Dense(width, kernel_init=within((1.5 / width) ** 0.5), name=name)(x)[
                :, :, None
            ]

        queries = one_head("query", probes)
        keys = one_head("key", tokens.states)
        values = one_head("value", tokens.states)
        attended = plain_attention(queries, keys, values, tokens.mask[:, None])[:, :, 0]
        return nn.Dense(width, kernel_init=within(width**-0.5), name="output")(attended)


def _overwrite_prompt(prompt: Float[Array, "B L D"], tokens_behind: int, tokens: Tokens) -> Tokens:
    """Returns the tokens with `prompt` written just before the last `tokens_behind` of them.

    It counts from the end, since other methods' prompts may have joined the sequence in front.
    """
    start = -tokens_behind - prompt.shape[1]
    states = tokens.states.at[:, start:-tokens_behind].set(prompt.astype(tokens.states.dtype))
    return tokens.replace(states=states)
