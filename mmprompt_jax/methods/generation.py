"""Predicts an absent tower's output from the present ones, as the paper's outlook proposes.

Every modality has a map to every other, which learns from the rows that show both. An absent
output is the mean of what the present ones predict, so any subset of them will do.
"""

import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import linen as nn

from data_pipelines.errors import UserError
from mmprompt_jax.config.settings import Amount, GroupSettings, Natural, Settings
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.encoder import EncoderSpec, gelu
from mmprompt_jax.models.method import Method, Path
from mmprompt_jax.models.tokens import Tokens


class Generation(Method):
    enabled: bool = False
    hidden: Natural = 0  # The width of a hidden layer in each map; 0 for linear maps.
    learning_rate: Amount = 1e-3
    weight_decay: Amount = 0.02

    title = "Generation"

    def applies(self, settings: Settings) -> bool:
        return self.enabled

    def check(self, encoders: Mapping[str, EncoderSpec], settings: Settings) -> None:
        if "joint" in encoders or settings.data.template:
            raise UserError(
                "Generation needs a tower for each modality: a CLIP as backbone.name, or "
                "backbone.text and backbone.image."
            )

    def groups(self) -> dict[str, GroupSettings]:
        return {"generation": GroupSettings(self.learning_rate, self.weight_decay)}

    def group(self, path: Path) -> str:
        return "generation"

    @nn.compact
    def fuse(self, tokens: dict[str, Tokens], context: Context) -> dict[str, Tokens]:
        # No gradient passes either way: the towers could otherwise agree on a constant, and the
        # maps would become part of the head.
        outputs = {x: jax.lax.stop_gradient(tokens[x].mean()) for x in context.problem.modalities}
        pairs = list(itertools.permutations(outputs, 2))
        guesses: dict[str, list[Tokens]] = {}
        for source, target in pairs:
            x, name, known = outputs[source], f"{source}_to_{target}", context.has(source)
            if self.hidden:
                x = gelu(nn.Dense(self.hidden, name=f"{name}_hidden")(x))
            # From zero, so that a pair that no row shows leaves the output as absent as it was.
            x = nn.Dense(outputs[target].shape[-1], kernel_init=nn.initializers.zeros, name=name)(x)
            error = jnp.square(x - outputs[target]).mean(-1)
            context.add_loss(jnp.where(known & context.has(target), error, 0) / len(pairs))
            guesses.setdefault(target, []).append(Tokens(x[:, None], known[:, None]))

        def completed(name: str) -> Tokens:
            guess = jax.lax.stop_gradient(Tokens.join(guesses[name]).mean())
            output = jnp.where(context.has(name)[:, None], tokens[name].mean(), guess)
            return Tokens.of(output[:, None])

        return tokens | {name: completed(name) for name in guesses}
