"""Checks a job's command line before any host is called, and spells it out for each worker."""

import os
import pathlib
import re

from data_pipelines.errors import UserError, suggest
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


def _local_config(name: str) -> pathlib.Path | None:
    """Returns the file to send, or None for the name of a shipped config."""
    path = pathlib.Path(name).expanduser()
    if path.is_file():
        if path.suffix != ".py":
            raise UserError(f"--config={name} is not a Python file.")
        return path
    prefix = "mmprompt_jax/configs/"
    files = [file.removesuffix(".py") for file in bundle.package_files() if file.startswith(prefix)]
    shipped = [file.removeprefix(prefix) for file in files]
    if name.removeprefix("configs/").removesuffix(".py") not in shipped:
        raise UserError(
            f"--config={name} is neither a file on this machine nor a shipped config. "
            + suggest(name, shipped)
        )
    return None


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
) -> tuple[Job, pathlib.Path | None]:
    """Returns the job, and the config file to send with it."""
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

    config = _local_config(flags["--config"])
    cache_root = resolve_environment(environment).get("MMPROMPT_CACHE", "~/.cache/mmprompt")
    shared_paths = {"--workdir": flags["--workdir"]}
    # Only the job can evaluate a config, so one that sets its own cache is trusted.
    config_sets_cache = config and b"cache_dir" in config.read_bytes()
    if not split_grid and (flags.get(CACHE_FLAG) or not config_sets_cache):
        shared_paths[CACHE_FLAG] = flags.get(CACHE_FLAG) or f"{cache_root}/data"
    job = Job(
        arguments=arguments,
        workdir=flags["--workdir"],
        sent_config=bundle.place_config(config) if config else "",
        shared_paths=shared_paths,
        data_path=flags.get("--config.data.path", ""),
        environment=environment,
        python=python,
        coordinator=coordinator,
        split_grid=split_grid,
    )
    return job, config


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
    if coordinator in ("", "auto"):
        return {"MMPROMPT_COORDINATOR": coordinator} if coordinator else {}
    return {
        "MMPROMPT_COORDINATOR": coordinator,
        "MMPROMPT_PROCESS_COUNT": str(count),
        "MMPROMPT_PROCESS_ID": str(index),
    }
