"""Reproduces the paper's Figure 6: which layers get prompts.

Each range of layers starts and ends at a quarter of the backbone's depth.
"""

import itertools

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout
from mmprompt_jax.experiments import paper_grids as paper

LAYOUT = Layout("The prompted layers", x="prompt.last_layer", columns="prompt.last_layer")


def get_config() -> ConfigDict:
    return load_config("mmimdb")


def sweep(config: ConfigDict, add: Add) -> None:
    defaults = paper.dataset_defaults(config.data.name)
    depth = paper.backbone_depth(config)
    edges = sorted({depth * quarter // 4 for quarter in range(5)})
    for first, end in itertools.combinations(edges, 2):
        add({"prompt.first_layer": first, "prompt.last_layer": end - 1}, defaults)
