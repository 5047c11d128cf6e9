"""Runs `gcloud` and `ssh`, or only prints them, and asks before anything that is billed."""

import dataclasses
import shlex
import subprocess
import sys
import time
from collections.abc import Callable

from data_pipelines.errors import UserError

# A preempted slice can refuse connections for a while before the service reports it.
PATIENCE = 30  # Polls.

_INSTALL_ADVICE = {
    "gcloud": "Install the Google Cloud CLI (https://cloud.google.com/sdk/docs/install).",
    "ssh": "Install an OpenSSH client.",
}


class CommandError(UserError):
    """A program ran and failed. Unlike other mistakes, this one may pass by itself."""


def last_lines(text: str, count: int = 20) -> str:
    return "\n".join(f"  {line}" for line in text.strip().splitlines()[-count:])


@dataclasses.dataclass(frozen=True)
class Shell:
    dry_run: bool = False
    assume_yes: bool = False
    poll_seconds: float = 20

    def run(self, command: list[str], stdin: bytes = b"") -> str:
        """Returns the command's output, which in a dry run is empty."""
        if self.dry_run:
            print(shlex.join(command))
            return ""
        try:
            done = subprocess.run(command, input=stdin, capture_output=True)
        except FileNotFoundError:
            program = command[0]
            raise UserError(f"{program} was not found. {_INSTALL_ADVICE[program]}") from None
        if done.returncode:
            raise CommandError(
                f"{command[0]} ended with status {done.returncode}:\n"
                + last_lines(done.stderr.decode(errors="replace"))
            )
        return done.stdout.decode(errors="replace")

    def confirm(self, question: str) -> None:
        if self.dry_run or self.assume_yes:
            return
        if not sys.stdin.isatty():
            raise UserError(f"{question} There is no terminal to ask on: pass --yes to agree.")
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UserError("Nothing was changed.")

    def say(self, message: str) -> None:
        """Reports what has happened, so in a dry run nothing."""
        if not self.dry_run:
            print(message, flush=True)

    def pause(self) -> None:
        time.sleep(self.poll_seconds)

    def insist(self, work: Callable[[], None]) -> None:
        """Repeats `work` for a while if a program fails."""
        for _ in range(PATIENCE):
            try:
                return work()
            except CommandError as error:
                self.say(f"{error}\nTrying again.")
                self.pause()
        return work()
