"""Lists the commands of `mmprompt`."""

from mmprompt_jax.cli import (
    cache_command,
    cluster_commands,
    plan_command,
    prediction_commands,
    report_command,
    run_commands,
    sweep_command,
)
from mmprompt_jax.cli.arguments import Subparsers


def add_all(commands: Subparsers) -> None:
    """Adds every command with its flags, in the order in which `--help` shows them."""
    run_commands.add_train(commands)
    run_commands.add_evaluate(commands)
    prediction_commands.add_predict(commands)
    prediction_commands.add_explain(commands)
    prediction_commands.add_embed(commands)
    prediction_commands.add_export(commands)
    prediction_commands.add_serve(commands)
    run_commands.add_prepare(commands)
    run_commands.add_import(commands)
    sweep_command.add_sweep(commands)
    plan_command.add_plan(commands)
    report_command.add_report(commands)
    cache_command.add_cache(commands)
    cluster_commands.add_cluster(commands)
