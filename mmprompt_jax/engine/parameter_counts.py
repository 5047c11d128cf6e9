"""Counts a model's parameters by the part that they belong to, for results.json."""

import collections

from flax import linen as nn

from mmprompt_jax.engine.assemble import count_params
from mmprompt_jax.engine.model import Model
from mmprompt_jax.pretrained.parts import Params


def trainable_by_part(model: Model, trainable: Params) -> dict[str, int]:
    """Returns the number of trainable parameters of the "head", the "backbone" and each method.

    A head that a user's method makes counts as that method's, though it is stored and trained as
    the head. Any earlier head that it holds as an attribute still counts as it did.
    """
    counts: dict[str, int] = collections.Counter()
    for name, tree in trainable.items():
        if name != "head":
            counts[name] += count_params(tree)
    owners = dict(model.head_owners)

    def count_head(head: nn.Module, tree: Params) -> None:
        """Counts a head's parameters for its owner, and those of any head within for theirs."""
        remaining = dict(tree)
        for attribute, value in vars(head).items():
            if type(value) in owners and attribute in remaining:
                count_head(value, remaining.pop(attribute))
        counts[owners.get(type(head), "head")] += count_params(remaining)

    if "head" in trainable:
        counts["head"] = 0  # It is listed even if a method owns all of it.
        count_head(model.module.head, trainable["head"])
    return dict(sorted(counts.items()))
