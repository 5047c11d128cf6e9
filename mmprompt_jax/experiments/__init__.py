"""Sweeps: a grid of settings, each cell of which is an ordinary run. Quick to import.

A config file declares its grid beside `get_config`, with the names that are exported here:

    def sweep(config: ConfigDict, add: Add) -> None:
        for kind in ("none", "input"):
            add({"prompt.kind": kind})
"""

from mmprompt_jax.experiments.grid import Add, Layout

__all__ = ["Add", "Layout"]
