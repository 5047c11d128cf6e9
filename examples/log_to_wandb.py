"""Logs a run to Weights & Biases, offline: python examples/log_to_wandb.py CONFIG WORKDIR

It needs `pip install wandb`. `wandb sync` uploads the log later.
"""

import sys

import wandb

import mmprompt_jax

config = mmprompt_jax.load_config(sys.argv[1])
with wandb.init(project="mmprompt", config=config.to_dict(), mode="offline") as run:
    mmprompt_jax.train(config, sys.argv[2], on_metrics=run.log)
