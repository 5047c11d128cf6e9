"""Parses the command line and turns failures into messages and exit codes."""

import argparse
import gc
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from data_pipelines import progress
from mmprompt_jax.cli import arguments, commands
from mmprompt_jax.errors import Stopped, UserError
from mmprompt_jax.runtime import allocator

# Exit statuses. The last two are those that a shell reports after SIGINT and SIGTERM.
FAILED = 1
INTERRUPTED = 130
STOPPED = 143


def main() -> NoReturn:
    """Runs the command in `sys.argv`, and ends the process with its exit status."""
    _configure_logging()
    allocator.allow_tuning()  # The process is ours alone.
    # At Python's 700 and 10, a short run spends a tenth of its time collecting.
    gc.set_threshold(20_000, 100)
    try:
        status = run(sys.argv[1:])
    except Exception:
        traceback.print_exc()
        status = FAILED
    if status in (0, STOPPED):
        gc.freeze()  # Otherwise the interpreter spends seconds collecting garbage as it exits.
        sys.exit(status)
    # An orderly exit would wait for reader threads and for other hosts, which may be gone.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def run(words: Sequence[str]) -> int:
    """Runs one command, such as `["train", "--config=demo", ...]`, and returns its exit status.

    An error that the user can mend is printed as a message. Any other is raised.
    """
    args = arguments.parse(make_parser(), words)
    try:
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
        advice = _advice_for(error)
        if not advice:
            raise
        print(f"error: {advice}\n{error}", file=sys.stderr)
        return FAILED


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of `mmprompt`, with all its commands."""
    parser = argparse.ArgumentParser(
        prog="mmprompt",
        description="Classify multimodal data with missing modalities by prompting a frozen model.",
        allow_abbrev=False,
    )
    commands.add_all(parser.add_subparsers(title="commands", metavar="COMMAND", required=True))
    return parser


def _advice_for(error: Exception) -> str:
    """Returns what the user can do about a library's error, or "" if it is probably a bug."""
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


def _configure_logging() -> None:
    """Makes the console show this project's messages, and only the errors of libraries."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA reads it too.
    library_handler = progress.LogHandler()
    library_handler.setLevel(logging.ERROR)
    # Orbax, through absl, and gcsfs log tracebacks before they raise the same error.
    library_handler.addFilter(lambda record: record.name not in ("absl", "gcsfs"))
    logging.getLogger().addHandler(library_handler)
    sys.unraisablehook = _report_unraisable
    for package in ("mmprompt_jax", "data_pipelines"):
        logger = logging.getLogger(package)
        logger.addHandler(progress.LogHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """Prints an exception that Python could not raise, unless it is "Event loop is closed".

    After one of TensorStore's reads or writes has failed, each of the others ends with that error.
    """
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
