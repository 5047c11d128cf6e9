"""Table 1: three datasets, three missing types and three prompt kinds, at a missing rate of 70%.

--config.data.path is the folder that holds mmimdb, food101 and hateful_memes.
"""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout(
    "Table 1: the same modalities missing in training and testing", columns="prompt.kind"
)


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    root, is_benchmark = config.data.path, config.data.name in paper.DATASETS
    for name in paper.DATASETS if is_benchmark else [config.data.name]:
        defaults = paper.dataset_defaults(name)
        folder = {"data.path": f"{root.rstrip('/')}/{name}"} if root and is_benchmark else {}
        for missing_type in paper.MISSING_TYPES:
            for kind in paper.PROMPT_KINDS:
                axes = {"data.name": name, "missing.type": missing_type, "prompt.kind": kind}
                add(axes, defaults, derived=folder)
