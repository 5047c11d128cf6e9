"""The supplement's Table 5: querying against our reconstructions of Flamingo and a Q-Former."""

from ml_collections import ConfigDict

from mmprompt_jax import load_config
from mmprompt_jax.experiments import Add, Layout

LAYOUT = Layout("Querying against Flamingo and a Q-Former")


def get_config() -> ConfigDict:
    return load_config("qap/music_avqa")


def sweep(config: ConfigDict, add: Add) -> None:
    for kind in ("flamingo", "qformer", "linear"):
        add({"query.kind": kind})
