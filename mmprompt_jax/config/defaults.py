"""Lists the built-in methods by config section, and the defaults that depend on the backbone.

The methods are applied in this order.
A section that lists several classes has the settings of them all. A class takes part only if its
`Literal` fields accept the section's values, which is how `prompt.sharing` chooses among three.
The classes are named as text because the methods themselves import this package.
"""

from collections.abc import Mapping
from typing import Any

METHODS = {
    "query": (
        "mmprompt_jax.methods.query.querying:Querying",
        "mmprompt_jax.methods.query.concatenation:Concatenation",
        "mmprompt_jax.methods.query.flamingo:Flamingo",
        "mmprompt_jax.methods.query.qformer:QFormer",
        "mmprompt_jax.methods.query.bottlenecks:Bottlenecks",
    ),
    "dcp": ("mmprompt_jax.methods.dcp:Dcp",),
    "mora": ("mmprompt_jax.methods.mora:Mora",),
    "aoept": ("mmprompt_jax.methods.aoept:Aoept",),
    "ragpt": ("mmprompt_jax.methods.ragpt:Ragpt",),
    "prompt": (
        "mmprompt_jax.methods.prompts:MissingAwarePrompts",
        "mmprompt_jax.methods.modality_prompts:ModalityPrompts",
        "mmprompt_jax.methods.prompt_pool:PromptPool",
    ),
    "lora": ("mmprompt_jax.methods.lora:Lora",),
    "generation": ("mmprompt_jax.methods.generation:Generation",),
    "dpl": ("mmprompt_jax.methods.dpl:Dpl",),
    "head": (
        "mmprompt_jax.methods.enlarged_head:EnlargedHead",
        "mmprompt_jax.methods.experts:Experts",
        "mmprompt_jax.methods.kernel:KernelExperts",
        "mmprompt_jax.methods.stack.method:Stack",
    ),
}

# A config leaves these as None, until `prompt_defaults` has seen which backbone it names.
BY_BACKBONE = ("prompt.first_layer", "prompt.start", "prompt.scale")


def prompt_defaults(values: Mapping[str, Any], has_towers: bool) -> dict[str, Any]:
    """Returns the value for each key of `BY_BACKBONE` that a config's values leave open.

    On ViLT they are the paper's. Those harm separate towers, whose defaults were chosen on
    validation data: docs/prompts.md has the reasons.
    """
    has_prompts = values.get("prompt.kind") != "none" or values.get("head.enlarged")
    on_towers = has_towers and has_prompts
    start = values.get("prompt.start") or ("neutral" if on_towers else "paper")
    defaults = {
        "prompt.first_layer": None if on_towers else 0,  # None is for the last third.
        "prompt.start": start,
        "prompt.scale": 10.0 if start == "neutral" else 1.0,
    }
    return {key: default for key, default in defaults.items() if values.get(key) is None}
