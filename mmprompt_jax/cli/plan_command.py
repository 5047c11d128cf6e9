"""Holds the command `plan`, whose parts also serve the dry runs of `train` and `cluster`."""

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmprompt_jax.cli import arguments
from mmprompt_jax.cli.arguments import SWEEP_HELP, Subparsers
from mmprompt_jax.errors import UserError

if TYPE_CHECKING:
    from mmprompt_jax.experiments.grid import Cell
    from mmprompt_jax.planning.plan import Plan

DEVICES_HELP = "KIND[-COUNT], as in h100-8 or v6e-16"


def add_plan(commands: Subparsers) -> None:
    """Adds the command `plan` and its flags."""
    parser = arguments.add_command(
        commands,
        "plan",
        run_plan,
        summary="Estimate the steps, memory and hours of a run or a sweep, without the hardware.",
        epilog=SWEEP_HELP,
        prefixes=("config", "sweep"),
    )
    arguments.add_config(parser)
    parser.add_argument("--devices", required=True, help=DEVICES_HELP)
    arguments.add_seeds_and_folds(parser)
    parser.add_argument("--output", help="a JSON file for the figures")
    parser.add_argument(
        "--compile", action="store_true", help="ask XLA's compiler, where its plugin is installed"
    )


def run_plan(args: argparse.Namespace) -> None:
    """Prints the plan of a run or a sweep, and writes its figures to any `--output`."""
    from mmprompt_jax.runtime.devices import parse_devices

    parse_devices(args.devices)  # A mistake here is refused before JAX is imported.
    if args.output == "":
        raise UserError("--output needs the name of a file, as in --output=plan.json.")
    cells = cells_of(args, may_sweep=True)
    if args.output is not None:
        from mmprompt_jax.cli import output

        output.check_file(args.output, workdir=None)
        output.check_suffix(args.output, [".json"])
    from mmprompt_jax.planning import wording

    plan = plan_for(cells, args.devices, args.compile)
    print(wording.report(plan))
    if args.output is not None:
        _write_json(plan, args.output)


def cells_of(args: argparse.Namespace, may_sweep: bool) -> Sequence["Cell"]:
    """Returns the cells that a command line asks for. A single run is one cell without axes.

    With `may_sweep`, it asks for a sweep if it has axes or folds, or if its config declares a grid.
    """
    from mmprompt_jax.config import files
    from mmprompt_jax.experiments.grid import Cell

    if may_sweep:
        has_axes = arguments.axis_texts(args) or args.folds is not None
        if has_axes or "sweep" in files.run_config_file(args.config):
            return arguments.load_grid(args).cells
    return [Cell({}, arguments.load_settings(args))]


def plan_for(cells: Sequence["Cell"], devices: str | None, use_compiler: bool = False) -> "Plan":
    """Returns the plan of some cells on the named devices, or for None on this machine's."""
    import jax

    from mmprompt_jax.planning.plan import make_plan
    from mmprompt_jax.planning.target import Target

    if devices is None:
        target = Target.of_this_machine()
    else:
        jax.config.update("jax_platforms", "cpu")  # This machine's accelerators are left alone.
        target = Target.parse(devices)
    return make_plan(cells, target, use_compiler)


def _write_json(plan: "Plan", location: str) -> None:
    """Writes a plan's figures to a file, with the sentences that qualify them."""
    from mmprompt_jax.planning import wording
    from mmprompt_jax.runs.folder import RunFolder

    content = plan.to_json() | {
        "warnings": wording.warnings(plan),
        "assumptions": wording.assumptions(plan),
        "caveats": wording.caveats(plan),
    }
    path = RunFolder(location).path
    RunFolder(path.parent).write_bytes(path.name, f"{json.dumps(content, indent=2)}\n".encode())
