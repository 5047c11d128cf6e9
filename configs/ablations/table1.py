"""Reproduces the paper's Table 1: three datasets, missing types and kinds of prompt, at 70%.

--config.data.path is the folder that holds the three datasets. See docs/reproduce.md.
"""

from ml_collections import ConfigDict

from data_pipelines.formats import files
from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("The same modalities missing in training and testing", columns="prompt.kind")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    datasets = paper.DATASETS if config.data.name in paper.DATASETS else [config.data.name]
    for name in datasets:
        defaults = paper.dataset_defaults(name)
        # Without a subfolder of its name, a dataset is still found by its files in data.path, if
        # no other looks like it.
        subfolder = config.data.path and files.resolve(config.data.path) / name
        derived = {"data.path": str(subfolder)} if subfolder and subfolder.is_dir() else {}
        for missing_type in paper.MISSING_TYPES:
            for kind in paper.PROMPT_KINDS:
                axes = {"data.name": name, "missing.type": missing_type, "prompt.kind": kind}
                add(axes, defaults, derived)
