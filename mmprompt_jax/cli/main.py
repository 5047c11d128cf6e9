"""Parses the command line and turns failures into messages and exit codes."""

import argparse
import gc
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from mmprompt_jax.cli import commands
from mmprompt_jax.errors import Stopped, UserError

FAILED, INTERRUPTED, STOPPED = 1, 130, 143


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mmprompt",
        description="Classify multimodal data with missing modalities by prompting a frozen model.",
        allow_abbrev=False,
    )
    commands.add_all(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))
    return parser


def run(arguments: Sequence[str]) -> int:
    parser = make_parser()
    args, extra = parser.parse_known_args(arguments)
    try:
        args.overrides = _parse_overrides(extra, getattr(args, "prefixes", ()), parser)
        return args.run(args) or 0
    except Stopped as stop:
        print(stop, file=sys.stderr)
        return STOPPED
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if not (advice := _advice(error)):
            raise
        print(f"error: {advice}\n{error}", file=sys.stderr)
        return FAILED


def _advice(error: Exception) -> str:
    """Says what to do about those errors of libraries that are no fault of a program."""
    if type(error).__module__.startswith(("gcsfs.", "google.auth.")):
        return (
            "Cloud Storage refused a request. If this machine has not signed in, run "
            "`gcloud auth application-default login`."
        )
    if isinstance(error, RuntimeError) and str(error).startswith("RESOURCE_EXHAUSTED"):
        return (
            "A device ran out of memory. "
            "Lower runtime.token_budget or runtime.device_data_gb, "
            "or share the backbone with runtime.fsdp."
        )
    return ""


def main() -> NoReturn:
    _quiet_console()
    gc.set_threshold(20_000)  # At Python's 700, a short run spends a tenth of its time collecting.
    try:
        status = run(sys.argv[1:])
    except Exception:
        traceback.print_exc()
        status = FAILED
    if status in (0, STOPPED):
        gc.freeze()  # Or the interpreter spends seconds on objects that it is about to lose.
        sys.exit(status)
    # An orderly exit would wait for reader threads and for other hosts, which may be gone.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _parse_overrides(
    extra: Sequence[str], prefixes: Sequence[str], parser: argparse.ArgumentParser
) -> dict[str, dict[str, str]]:
    """Collects `--PREFIX.KEY=VALUE` and `--PREFIX.KEY VALUE`, by prefix and then key."""
    found: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixes}
    words = iter(extra)
    for word in words:
        flag, equals, value = word.partition("=")
        prefix, _, key = flag.removeprefix("--").partition(".")
        if not (flag.startswith("--") and prefix in found and key):
            hint = f" A setting is changed with --config.{flag.lstrip('-')}=VALUE." * bool(found)
            parser.error(f"unrecognised argument {word}.{hint}")
        if not equals and (value := next(words, "--")).startswith("--"):
            parser.error(f"{flag} needs a value, as in {flag}=VALUE.")
        found[prefix][key] = value
    return found


def _quiet_console() -> None:
    """Shows our own notes, on the leader, and only the errors of libraries."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It announces itself, and only reads data.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    libraries = logging.StreamHandler()
    libraries.setLevel(logging.ERROR)
    # Orbax and gcsfs log tracebacks before they raise the same error.
    libraries.addFilter(lambda record: record.name not in ("absl", "gcsfs"))
    logging.getLogger().addHandler(libraries)
    sys.unraisablehook = _report_unraisable
    for package in ("mmprompt_jax", "data_pipelines"):
        logger = logging.getLogger(package)
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    # After one of TensorStore's reads or writes fails, each of the others complains of this.
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
