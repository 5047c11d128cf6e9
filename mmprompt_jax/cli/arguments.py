"""Declares and reads the arguments that several commands share."""

import argparse
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from mmprompt_jax.errors import UserError

if TYPE_CHECKING:
    from mmprompt_jax.config import Settings
    from mmprompt_jax.experiments.grid import Grid

# What `ArgumentParser.add_subparsers` returns. argparse gives its class no public name.
Subparsers: TypeAlias = Any

OVERRIDES_HELP = (
    "Any setting can be changed with --config.KEY=VALUE, as in --config.train.epochs=5."
)
SWEEP_HELP = f"{OVERRIDES_HELP} It is varied with --sweep.KEY=V1,V2."
MOVED_PATHS_HELP = (
    "If the backbone or the data has moved, give --config.backbone.name or --config.data.path."
)


def add_command(
    commands: Subparsers,
    name: str,
    run: Callable[[argparse.Namespace], int | None],
    summary: str,
    epilog: str = "",
    prefixes: Sequence[str] = ("config",),
) -> argparse.ArgumentParser:
    """Adds a command to `mmprompt`, and returns the parser to add its flags to.

    Args:
        commands: The collection of all commands.
        name: The word that chooses this command.
        run: Carries out the command, and returns its exit status, or None for success.
        summary: The line that `--help` shows before the flags.
        epilog: The text that `--help` shows after the flags.
        prefixes: The command also takes `--PREFIX.KEY=VALUE` for each of these. `run` finds the
            value, as text, in `args.overrides[PREFIX][KEY]`.
    """
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
    )
    parser.set_defaults(run=run, prefixes=prefixes)
    return parser


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Returns a command line's flags, with those that change settings in `overrides`."""
    args, undeclared = parser.parse_known_args(words)
    args.overrides = _parse_overrides(undeclared, args.prefixes, parser)
    return args


def _parse_overrides(
    undeclared: Sequence[str], prefixes: Sequence[str], parser: argparse.ArgumentParser
) -> dict[str, dict[str, str]]:
    """Returns the values of `--PREFIX.KEY=VALUE` and `--PREFIX.KEY VALUE`, by prefix and then key.

    Args:
        undeclared: The words of the command line that argparse did not recognise.
        prefixes: The prefixes that this command takes, such as "config".
        parser: Reports any other word as a usage error, which ends the program.
    """
    overrides: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixes}
    words = iter(undeclared)
    for word in words:
        flag, equals, value = word.partition("=")
        prefix, _, key = flag.removeprefix("--").partition(".")
        if not (flag.startswith("--") and prefix in prefixes and key):
            message = f"unrecognised argument {word}."
            if prefixes:
                message += f" A setting is changed with --config.{flag.lstrip('-')}=VALUE."
            parser.error(message)
        if not equals:
            next_word = next(words, None)
            if next_word is None or next_word.startswith("--"):
                parser.error(f"{flag} needs a value, as in {flag}=VALUE.")
            value = next_word
        overrides[prefix][key] = value
    return overrides


def add_config(parser: argparse.ArgumentParser) -> None:
    """Adds `--config`, which names the config to start from."""
    parser.add_argument("--config", required=True, help="a file, or a shipped name like demo")


def add_workdir(parser: argparse.ArgumentParser) -> None:
    """Adds `--workdir`, and `--trust-code` for a run there that names the user's own classes."""
    parser.add_argument("--workdir", required=True, help="the run's folder, local or gs://")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the user's code that the run names"
    )


def add_seeds_and_folds(parser: argparse.ArgumentParser) -> None:
    """Adds `--seeds`, which is short for `--sweep.seed`, and `--folds` for cross-validation."""
    parser.add_argument("--seeds", help="as in 0,1,2; by default the config's seed")
    parser.add_argument("--folds", type=int, metavar="K", help="cross-validate in K folds")


def config_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the `--config.KEY=VALUE` flags by KEY, marked as text that is still to be parsed."""
    from mmprompt_jax.config.keys import CommandLineText

    return {key: CommandLineText(text) for key, text in args.overrides["config"].items()}


def load_settings(args: argparse.Namespace) -> "Settings":
    """Returns the checked settings of `--config`, with the `--config.KEY=VALUE` flags applied."""
    from mmprompt_jax.config import load_config, to_settings

    return to_settings(load_config(args.config, config_overrides(args)))


def axis_texts(args: argparse.Namespace) -> dict[str, str]:
    """Returns the text `V1,V2` of each `--sweep.KEY` flag by KEY. `--seeds` is that of `seed`."""
    texts = dict(args.overrides["sweep"])
    if args.seeds is not None:
        if "seed" in texts:
            raise UserError("Give either --seeds or --sweep.seed.")
        texts["seed"] = args.seeds
    return texts


def load_grid(args: argparse.Namespace) -> "Grid":
    """Returns the cells of `--config`'s own grid, crossed with the axes of the `--sweep` flags."""
    from mmprompt_jax.experiments import grid

    axes = {key: grid.parse_axis(text) for key, text in axis_texts(args).items()}
    return grid.expand(args.config, config_overrides(args), axes, args.folds)
