"""Missing-aware prompts, from Sections 3.2 and 3.3 of the paper (Lee et al., CVPR 2023).

The transformer is frozen. Each missing case m has its own learned prompt p_m^i, of L_p rows, for
each prompted layer i. An example takes the prompts of its case, and they are attached to the
layer's input h^i in one of two ways (Figure 3):

    Input-level:      the layer runs on [p_m^i; h^i].

    Attention-level:  p_m^i is split into halves p_k^i and p_v^i, and the layer's attention is
                      softmax(Q^i [p_k^i; K^i]^T / sqrt(d)) [p_v^i; V^i],
                      where Q^i, K^i and V^i are the projections of h^i.

An encoder's prompts are one parameter, `params["prompts"][encoder]`. ViLT's one encoder is called
"joint". The axes are [cases, prompted layers, L_p, width], which is [3, 6, 16, 768] in the paper.
Bit b of a case's number is set if modality b is absent, so the cases are in this order:

    0: complete    1: missing text    2: missing image

This file chooses the prompts and returns them in a `Tuning` for each layer. The backbone asks
for them through `Context.tune`, and hands them to models/encoder.py. There `enter_layer` puts
`Tuning.tokens` in front of the sequence, and `join_prompts` puts `Tuning.keys` and `Tuning.values`
in front of the projected keys and values.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jaxtyping import Array, Float

from mmprompt_jax.config.settings import Natural, Range, Settings
from mmprompt_jax.methods.adapted_layers import layer_range
from mmprompt_jax.models.context import Context, Problem
from mmprompt_jax.models.embeddings import normal
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.method import Method
from mmprompt_jax.models.tokens import Tokens, Tuning


class MissingAwarePrompts(Method):
    """Learns one prompt for each missing case and prompted layer.

    The fields are the config's `prompt.*` settings, and their defaults are the paper's. On towers,
    `config/defaults.py` gives other defaults to `first_layer`, `start` and `scale`.

    Attributes:
        kind: Where the prompts are attached. "none" is the baseline without prompts.
        length: The number of rows in a prompt, L_p.
        first_layer: The first prompted layer, counted from 0. If both this and `last_layer` are
            None, the last third of each encoder's layers are prompted.
        last_layer: The last prompted layer. By default the first half of the layers are prompted.
        start: The initial values: the authors' zeros with a row of ones, or normal(0, 0.02), or
            "neutral" ones that hardly change what the encoder computes. See `prepare`.
        scale: A prompt is this times its parameters. Adam moves a parameter by about the learning
            rate in each step, whatever its gradient, so the prompts move this much faster.
        sharing: "case" selects this class. Other values select the subclasses in
            `modality_prompts.py` and `prompt_pool.py`, which share prompts between cases.
    """

    kind: Literal["input", "attention", "none"] = "input"
    length: Annotated[int, Range(1, 512), "Prompt length"] = 16
    first_layer: Annotated[Natural | None, "First prompted layer"] = 0
    last_layer: Annotated[Natural | None, "Last prompted layer"] = None
    start: Literal["paper", "normal", "neutral"] = "paper"
    scale: Annotated[float, Range(0.001, 1000), "Prompt scale"] = 1.0
    sharing: Annotated[Literal["case"], "Prompt sharing"] = "case"

    tree: ClassVar[str] = "prompts"

    @nn.compact
    def tune(self, encoder: str, tokens: Tokens, context: Context) -> dict[int, Tuning]:
        """Selects the prompts of each example's missing case, and attaches them (Section 3.2).

        Args:
            encoder: The name of the encoder that is about to run.
            tokens: The encoder's input, on which these prompts do not depend.
            context: The present forward pass, which knows each example's case.

        Returns:
            What to add to each prompted layer, by the layer's number.
        """
        spec = context.problem.encoders[encoder]

        def initial_table(key: Array, shape: tuple[int, ...]) -> Float[Array, "cases layers L D"]:
            values = self.initial_values(key, shape)
            if context.problem.adds_absences:
                # Beyond the paper: with `data.inputs` there may be thousands of cases. Entry 0 is
                # then the complete case's prompt, and entry 1 + b is added to it if modality b is
                # absent. From zero, an absence that training never reaches changes nothing.
                return values.at[1:].set(0)
            return values

        table = self.param(encoder, initial_table, (context.problem.cases, *self.shape(spec)))
        # In the paper's setting, `case_code` is the one-hot vector of each example's case.
        prompts = select_prompts(context.case_code, table)
        return self.attach(prompts, spec)

    def attach(self, prompts: Float[Array, "B layers L D"], spec: EncoderSpec) -> dict[int, Tuning]:
        """Returns each prompted layer's prompt as tokens, or as keys and values (Section 3.3)."""
        tunings = {}
        for index, layer in enumerate(self.layers(spec)):
            prompt = self.scale * prompts[:, index]
            if self.kind == "input":
                # [p; h]. The rows stay, so the sequence grows by L_p at each prompted layer.
                tunings[layer] = Tuning(tokens=prompt)
            else:
                # [p_k; K] and [p_v; V]. No query is added, so the sequence keeps its length.
                keys, values = jnp.split(prompt, 2, axis=1)
                tunings[layer] = Tuning(keys=keys, values=values)
        return tunings

    def layers(self, spec: EncoderSpec) -> range:
        """Returns the numbers of the prompted layers: 0 to 5 of ViLT's 12 by default."""
        if self.first_layer is None and self.last_layer is None:
            return range(spec.depth - max(spec.depth // 3, 1), spec.depth)
        first = self.first_layer or 0
        return layer_range("prompt", first, self.last_layer, spec.depth, spec.depth - 1)

    def shape(self, spec: EncoderSpec) -> tuple[int, int, int]:
        """Returns the shape of one case's prompts: [prompted layers, rows, width]."""
        rows = self.length
        if self.kind == "attention" and rows % 2:
            rows += 1  # There must be as many keys as values.
        return len(self.layers(spec)), rows, spec.width

    def initial_values(self, key: Array, shape: tuple[int, ...]) -> Float[Array, "K layers L D"]:
        """Returns the values of a table of K entries before training.

        The authors' code starts each prompt at zero, with one row of ones that marks its case: row
        0 for complete, row 2 for missing text and row 1 for missing image. An attention-level
        prompt has that row in its keys and again in its values.
        """
        if self.start != "paper":
            return normal(key, shape) / self.scale
        entries, _, rows, _ = shape
        halves = 2 if self.kind == "attention" else 1
        rows_per_half = rows // halves
        marked_rows = jnp.array([0, 2, 1, *range(3, entries)][:entries])
        # A prompt too short to have its marked row wraps round.
        marks = jax.nn.one_hot(marked_rows % rows_per_half, rows_per_half)
        return jnp.broadcast_to(jnp.tile(marks, halves)[:, None, :, None], shape) / self.scale

    def prepare(self, params: dict[str, Any], setup: Any) -> dict[str, Any]:
        """Returns the initial parameters, moved to each layer's mean token for a neutral start.

        This goes beyond the paper. However small an input-level prompt is, a LayerNorm gives it
        full length, and in a direction that no real token has it can draw most of the attention.
        Small keys and values meet no LayerNorm, so attention-level prompts need no such help.
        """
        if self.start != "neutral" or self.kind != "input":
            return params
        problem = setup.module.problem
        layers = {encoder: self.layers(spec) for encoder, spec in problem.encoders.items()}
        moved = {}
        for encoder, mean_tokens in setup.mean_tokens(layers).items():
            table = np.array(params[encoder])
            table[self.base_entries(encoder, problem)] += mean_tokens[:, None] / self.scale
            moved[encoder] = table
        return params | moved

    def base_entries(self, encoder: str, problem: Problem) -> slice:
        """Returns those entries of an encoder's table of which each prompt holds exactly one."""
        return slice(1) if problem.adds_absences else slice(None)

    # The other hooks describe the method to reports, the config's checks and the batch planner.

    @property
    def title(self) -> str:
        return f"{self.kind.capitalize()}-level"

    def applies(self, settings: Settings) -> bool:
        return self.kind != "none"

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        """Raises a `UserError` if an encoder lacks one of the prompted layers."""
        for spec in encoders.values():
            self.layers(spec)

    def added_tokens(self, encoder: str, problem: Problem) -> int:
        """Returns how many prompt rows a layer's sequence holds, as a mean over all the layers."""
        if self.kind != "input":
            return 0
        spec = problem.encoders[encoder]
        # A prompt stays in the sequence from its own layer to the last.
        rows_in_all_layers = sum(self.length * (spec.depth - layer) for layer in self.layers(spec))
        return math.ceil(rows_in_all_layers / spec.depth)


def select_prompts(
    weights: Float[Array, "B K"], table: Float[Array, "K layers L D"]
) -> Float[Array, "B layers L D"]:
    """Returns each example's weighted sum of a table's entries: `table[case]` for one-hot weights.

    It is a product because the gradient of indexing is a scatter, which does not sum in a fixed
    order, so that runs could not be repeated exactly.
    """
    return jnp.einsum("bk,knld->bnld", weights, table, precision="highest")
