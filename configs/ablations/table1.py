"""Table 1: three datasets, three missing types and three prompt kinds, at a missing rate of 70%.

--config.data.path is the folder that holds the three datasets. See docs/reproduce.md.
"""

from ml_collections import ConfigDict

from data_pipelines.formats import files
from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout(
    "Table 1: the same modalities missing in training and testing", columns="prompt.kind"
)


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    for name in paper.DATASETS if config.data.name in paper.DATASETS else [config.data.name]:
        defaults = paper.dataset_defaults(name)
        # Under another name, a dataset is still found by its files, if no other looks like it.
        own = config.data.path and files.resolve(config.data.path) / name
        folder = {"data.path": str(own)} if own and own.is_dir() else {}
        for missing_type in paper.MISSING_TYPES:
            for kind in paper.PROMPT_KINDS:
                axes = {"data.name": name, "missing.type": missing_type, "prompt.kind": kind}
                add(axes, defaults, derived=folder)
