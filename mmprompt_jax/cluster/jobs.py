"""Checks a job's command line before any host is called, and spells it out for each worker."""

import logging
import os
import pathlib
import re

from data_pipelines.errors import UserError
from mmprompt_jax.cluster import bundle
from mmprompt_jax.cluster.known_clusters import Job

CACHE_FLAG = "--config.data.cache_dir"


def is_remote(path: str) -> bool:
    return "://" in path


def _joined(arguments: list[str]) -> list[str]:
    """Rewrites `--flag value` as `--flag=value`. Neither command has positional arguments."""
    joined = arguments[:1]
    for word in arguments[1:]:
        if not word.startswith("--") and joined[-1].startswith("--") and "=" not in joined[-1]:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _own_files(name: str) -> dict[str, pathlib.Path]:
    """Returns a config's file and then the user's code that it needs, by their names when sent."""
    from mmprompt_jax.config import code, files  # Not for `--help`.

    name = os.path.expanduser(name)
    path = files.find_config(name).absolute()
    if not os.path.isfile(name):  # The name of a shipped config.
        return {}
    if path.suffix != ".py":
        raise UserError(f"--config={name} is not a Python file.")
    needed = code.imported_by([path], path.parent)
    try:
        needed |= files.local_files(name)
    except Exception as error:  # It may read a file or a variable that only the hosts have.
        logging.getLogger(__name__).warning(
            "The config does not run here, so only it and the files that it imports are sent: %s",
            error,
        )
    return bundle.place(path, needed)


def resolve_environment(settings: list[str]) -> dict[str, str]:
    """A bare NAME takes this machine's value each time, so that a secret is never stored."""
    environment = {}
    for setting in settings:
        name, has_value, value = setting.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise UserError(f"--env takes NAME=VALUE or NAME, and {name!r} is not a name.")
        if not has_value and name not in os.environ:
            raise UserError(f"--env={name} passes on a variable that is not set on this machine.")
        environment[name] = value if has_value else os.environ[name]
    return environment


def parse(
    arguments: list[str], environment: list[str], python: str, coordinator: str, split_grid: bool
) -> tuple[Job, dict[str, pathlib.Path]]:
    """Returns the job, and the user's files to send with it."""
    arguments = _joined(arguments)
    flags = {flag: value for flag, _, value in (word.partition("=") for word in arguments[1:])}
    if arguments[0] not in ("train", "sweep"):
        raise UserError(f"A job is `train` or `sweep` with its flags, not {arguments[0]!r}.")
    for flag in ("--config", "--workdir"):
        if not flags.get(flag):
            raise UserError(f"The job needs {flag}.")
    if split_grid and (arguments[0] != "sweep" or "--shard" in flags or coordinator):
        raise UserError("--split-grid is for a `sweep` with neither --shard nor --coordinator.")
    if not re.fullmatch(r"|auto|\S+:\d+", coordinator):
        raise UserError(f"--coordinator takes ADDRESS:PORT or auto, not {coordinator!r}.")

    own_files = _own_files(flags["--config"])
    cache_root = resolve_environment(environment).get("MMPROMPT_CACHE", "~/.cache/mmprompt")
    shared_paths = {"--workdir": flags["--workdir"]}
    # What a config computes may differ on the hosts, so one that sets its own cache is trusted.
    config_sets_cache = any(b"cache_dir" in path.read_bytes() for path in own_files.values())
    if not split_grid and (flags.get(CACHE_FLAG) or not config_sets_cache):
        shared_paths[CACHE_FLAG] = flags.get(CACHE_FLAG) or f"{cache_root}/data"
    job = Job(
        arguments=arguments,
        workdir=flags["--workdir"],
        sent_config=next(iter(own_files), ""),
        shared_paths=shared_paths,
        data_path=flags.get("--config.data.path", ""),
        environment=environment,
        python=python,
        coordinator=coordinator,
        split_grid=split_grid,
    )
    return job, own_files


def worker_command(job: Job, folder: str, index: int, count: int) -> list[str]:
    """Returns the job's command on one worker, whose files are in `folder`."""
    arguments = [
        f"--config={folder}/code/{job.sent_config}"
        if job.sent_config and word.startswith("--config=")
        else word
        for word in job.arguments
    ]
    if job.split_grid:
        arguments.append(f"--shard={index}/{count}")
    # -P keeps a checkout in the home folder from hiding the code that was sent.
    return [job.python or f"{folder}/venv/bin/python", "-P", "-m", "mmprompt_jax", *arguments]


def process_environment(coordinator: str, index: int, count: int) -> dict[str, str]:
    values = {"COORDINATOR": coordinator, "PROCESS_COUNT": count, "PROCESS_ID": index}
    return {f"MMPROMPT_{name}": str(value) for name, value in values.items() if coordinator}
