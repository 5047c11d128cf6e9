"""Lists the built-in methods by config section, in the order in which they are applied.

A section that lists several classes has the settings of them all. A class takes part only if its
`Literal` fields accept the section's values, which is how `prompt.sharing` chooses among three.
The classes are named as text because the methods themselves import this package.
"""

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
