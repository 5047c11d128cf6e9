"""The command `report`, which turns a run or a sweep into tables, figures and a page."""

import argparse
from collections.abc import Sequence

from mmprompt_jax.cli import arguments
from mmprompt_jax.cli.arguments import MOVED_PATHS_HELP, Subparsers
from mmprompt_jax.errors import UserError


def add_report(commands: Subparsers) -> None:
    """Adds the command `report` and its flags."""
    summary = "Write report.html, results.csv, figures and tables for a run or a sweep."
    parser = arguments.add_command(commands, "report", report, summary, MOVED_PATHS_HELP)
    arguments.add_workdir(parser)
    parser.add_argument(
        "--against", action="append", metavar="KEY=VALUE", help="the cell to compare others with"
    )
    parser.add_argument(
        "--rename",
        action="append",
        metavar="OLD=NEW",
        help="a new name for a method, an axis or a value in a sweep's tables and figures",
    )


def report(args: argparse.Namespace) -> None:
    """Writes the report of a run or a sweep into its workdir, and prints the page's path."""
    overrides = arguments.config_overrides(args)
    against = _pairs(args.against, "--against takes KEY=VALUE, as in prompt.kind=input")
    names = _pairs(args.rename, "--rename takes OLD=NEW, as in Input-level=Ours")
    from mmprompt_jax.reporting import report as reporting

    page = reporting.report(args.workdir, overrides, args.trust_code, against, names)
    print(f"Wrote {page}")


def _pairs(texts: Sequence[str] | None, usage: str) -> dict[str, str]:
    """Splits each value of a repeated flag at its first "=", or raises an error with `usage`."""
    pairs = {}
    for text in texts or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"{usage}, not {text!r}.")
        pairs[key] = value
    return pairs
