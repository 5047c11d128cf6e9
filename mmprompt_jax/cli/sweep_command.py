"""The command `sweep`, which trains a run for each combination of some settings."""

import argparse
import logging
import sys
from typing import TYPE_CHECKING

from mmprompt_jax.cli import arguments
from mmprompt_jax.cli.arguments import SWEEP_HELP, Subparsers

if TYPE_CHECKING:
    from mmprompt_jax.experiments.runner import Sweep

logger = logging.getLogger(__name__)


def add_sweep(commands: Subparsers) -> None:
    """Adds the command `sweep` and its flags."""
    parser = arguments.add_command(
        commands,
        "sweep",
        run_sweep,
        summary="Train every cell of a grid. Run again, it does only what is left.",
        epilog=SWEEP_HELP,
        prefixes=("config", "sweep"),
    )
    arguments.add_config(parser)
    arguments.add_workdir(parser)
    arguments.add_seeds_and_folds(parser)
    parser.add_argument("--dry-run", action="store_true", help="only list and check the cells")
    parser.add_argument("--shard", metavar="I/N", help="take every Nth run; I counts from 0")
    parser.add_argument("--gpus", help="as in 0,1,2,3: one worker on each of these GPUs")


def run_sweep(args: argparse.Namespace) -> int:
    """Lists a sweep's runs, or trains them here or on one worker for each GPU.

    Returns:
        The exit status, which is not 0 if a run has failed.
    """
    from mmprompt_jax.experiments import workers
    from mmprompt_jax.experiments.runner import Sweep

    sweep = Sweep.create(arguments.load_grid(args), args.workdir, args.shard)
    if args.dry_run:
        print(sweep.listing(), flush=True)
        _check_data_and_backbones(sweep)
        return 0
    if args.gpus is not None:
        _check_data_and_backbones(sweep)  # Once here, rather than the same error from each worker.
        return workers.run_on_gpus(args.gpus, _worker_arguments(args))
    return _train_in_this_process(sweep)


def _train_in_this_process(sweep: "Sweep") -> int:
    """Trains the runs that are left and prints the outcome. Returns 1 if one failed, else 0."""
    import jax

    from mmprompt_jax.runtime import processes

    outcome = sweep.run()
    if processes.is_leader():
        print(outcome, file=sys.stderr if outcome.failed else sys.stdout)
    if outcome.failed:
        # A failure makes `main` exit abruptly, which would crash hosts that are still connected.
        jax.distributed.shutdown()
        return 1
    return 0


def _check_data_and_backbones(sweep: "Sweep") -> None:
    """Raises a UserError if a run's data or backbone cannot work. Without data, it only says so."""
    datasets = [run.settings.data for run in sweep.runs]
    if not any(data.path or data.name == "demo" for data in datasets):
        logger.info("Without --config.data.path, the data and the backbone are not checked.")
        return
    from mmprompt_jax.engine.resources import Resources

    sweep.validate(Resources())


def _worker_arguments(args: argparse.Namespace) -> list[str]:
    """Returns the command line of a worker on one GPU: this sweep's, without `--gpus`."""
    flags = {"config": args.config, "workdir": args.workdir, "shard": args.shard}
    flags["folds"] = args.folds
    flags |= {f"config.{key}": text for key, text in args.overrides["config"].items()}
    flags |= {f"sweep.{key}": text for key, text in arguments.axis_texts(args).items()}
    return ["sweep", *(f"--{flag}={text}" for flag, text in flags.items() if text is not None)]
