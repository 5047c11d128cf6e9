"""Fetches a model's files from the Hugging Face hub or its local cache, all from one commit.

A model is named "owner/model", or "owner/model@revision" with a commit, a tag or a branch.
`huggingface_hub` is imported where it is used, since an export's environment lacks it.
"""

import contextlib
import pathlib
import re

from etils import epath

from data_pipelines import notices
from data_pipelines.errors import UserError

_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@\w[\w-]*([./][\w-]+)*)?")
_COMMIT = re.compile("[0-9a-f]{40}")
# Every model, and every repository with just a tokenizer, has one of these.
_USUAL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt")


class Unavailable(UserError):
    """Says that a file could not be fetched from the hub, though it may exist there."""


def is_hub_name(name: str) -> bool:
    """Returns whether a name has the form of a hub model's, and is no local file or folder."""
    return bool(_NAME.fullmatch(name)) and not epath.Path(name).exists()


def resolve(name: str, setting: str) -> str:
    """Returns the hash of the commit to read a hub model from.

    The local cache is asked before the hub, so that new runs keep to the copy that is already here.

    Args:
        name: The model's name on the hub.
        setting: The config key that names it, for error messages.
    """
    if commit := cached_commit(name):
        return commit
    for filename in _USUAL_FILES:
        if path := _download(name, _revision_of(name), filename, setting):
            return path.parent.name  # The cache has a folder for each commit.
    raise _unavailable(name, setting, "the hub has no such model", asks_for_token=True)


def cached_commit(name: str) -> str | None:
    """Returns the commit that a model's name pins or the cache has for it, or else None."""
    revision = _revision_of(name)
    if _COMMIT.fullmatch(revision):
        return revision
    reference = _cache_folder(name) / "refs" / revision
    return reference.read_text().strip() if reference.is_file() else None


def commits_with_weights(name: str) -> list[str]:
    """Returns the commits of a model whose weights are in the cache, the latest download first."""
    snapshots = _cache_folder(name).glob("snapshots/*")
    with_weights = [
        snapshot
        for snapshot in snapshots
        if any(snapshot.glob("*.safetensors")) or any(snapshot.glob("pytorch_model*.bin"))
    ]
    with_weights.sort(key=lambda snapshot: snapshot.stat().st_mtime, reverse=True)
    return [snapshot.name for snapshot in with_weights]


@notices.quiet_hub()
def fetch(name: str, commit: str, filename: str, setting: str) -> epath.Path | None:
    """Returns the local path of a model's file, or None if the hub has said that there is none.

    Raises:
        Unavailable: If the cache does not know the file, and the hub answers with anything but
            the file or a 404. To go on without a file that exists would give another model.
    """
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(_repo_of(name), filename, revision=commit)
    except huggingface_hub.errors.HFValidationError as error:
        raise UserError(f"{name} is neither a folder nor a hub id: {error}") from error
    if isinstance(cached, str):
        return epath.Path(cached)
    if cached is not None:
        return None
    is_unlisted = _is_unlisted(name, commit, filename)
    path = None if is_unlisted else _download(name, commit, filename, setting)
    if path is None:
        _remember_absence(name, commit, filename)
    return path


@notices.quiet_hub()
def _download(name: str, revision: str, filename: str, setting: str) -> epath.Path | None:
    """Asks the hub for a file, and returns its path in the cache, or None after a 404."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        path = huggingface_hub.hf_hub_download(_repo_of(name), filename, revision=revision)
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.RevisionNotFoundError as error:
        raise _unavailable(name, setting, f"it has no revision {revision}") from error
    except errors.GatedRepoError as error:
        cause = "it is gated, so accept its terms on its page"
        raise _unavailable(name, setting, cause, asks_for_token=True) from error
    except errors.RepositoryNotFoundError as error:
        cause = "the hub has no such model, or it is private"
        raise _unavailable(name, setting, cause, asks_for_token=True) from error
    except Exception as error:  # A broken transfer raises the errors of whichever client made it.
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
        reason = error.__cause__ if is_wrapped else error
        status = getattr(getattr(reason, "response", None), "status_code", None)
        if status == 404:  # A mirror's 404 lacks the header by which the library knows one.
            return None
        first_line = (str(reason).strip() or repr(reason)).splitlines()[0]
        cause = f"asked for {filename}: {first_line}"
        raise _unavailable(name, setting, cause, asks_for_token=status in (401, 403)) from error
    return epath.Path(path)


def _is_unlisted(name: str, commit: str, filename: str) -> bool:
    """Returns whether the file is known not to exist, from a cached list of the commit's files.

    `hf download` leaves such a list. Without one, the answer is False.
    """
    import huggingface_hub

    try:
        listing = huggingface_hub.get_cached_repo_tree(_repo_of(name), revision=commit)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return False
    return all(entry.path != filename for entry in listing)


def _remember_absence(name: str, commit: str, filename: str) -> None:
    """Notes an absent file in the cache, as the library does only after a 404 of the hub itself.

    The model can then be opened offline, and without the slower reading of a list of its files.
    """
    folder = _cache_folder(name)
    if not (folder / "snapshots" / commit).is_dir():  # The 404 may be about the commit itself.
        return
    marker = folder / ".no_exist" / commit / filename
    with contextlib.suppress(OSError):  # The cache may be read-only.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _unavailable(name: str, setting: str, cause: str, asks_for_token: bool = False) -> Unavailable:
    """Returns the error for a model that could not be fetched, with what the user can do."""
    lines = [
        f"{name} is no folder here, and could not be fetched from the Hugging Face hub ({cause})."
    ]
    if asks_for_token:
        lines.append("For a gated or private model, set HF_TOKEN to a token that has access to it.")
    command = f"hf download {_repo_of(name)} --local-dir FOLDER"
    if "@" in name:
        command += f" --revision {_revision_of(name)}"
    example = f", as in --config.{setting}=FOLDER" if setting else ""
    lines.append(
        "If the name is right, try again, or download it where the hub can be reached "
        f"({command}) and give that folder in its place{example}."
    )
    return Unavailable("\n".join(lines))


def _repo_of(name: str) -> str:
    return name.partition("@")[0]


def _revision_of(name: str) -> str:
    return name.partition("@")[2] or "main"


def _cache_folder(name: str) -> pathlib.Path:
    """Returns a model's folder in the hub's cache, whose layout the hub's manual describes."""
    from huggingface_hub import constants

    folder_name = "--".join(["models", *_repo_of(name).split("/")])
    return pathlib.Path(constants.HF_HUB_CACHE, folder_name)
