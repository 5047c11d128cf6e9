"""Keeps the frames that `train` is given in the run's folder, where `evaluate` finds them."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.formats import files
from data_pipelines.modalities import data_frames
from data_pipelines.sources.table_rows import SPLIT_NAMES
from mmprompt_jax.config import Settings
from mmprompt_jax.runs.folder import GIVEN, MANIFEST, RunFolder
from mmprompt_jax.runtime import processes


@contextlib.contextmanager
def stored(data: Any, settings: Settings, folder: RunFolder) -> Iterator[Settings]:
    """Yields settings that name a new copy, which stays only if the manifest comes to name it.

    So frames that are refused leave the run's own as they were. The caller holds the run's lock.
    """
    frames = data if isinstance(data, Mapping) else {"train": data}
    splits = [SPLIT_NAMES.get(name) for name in frames]
    if None in splits or "train" not in splits or len(set(splits)) < len(splits):
        raise UserError(
            "Give one frame as data, or a dict with one for train and any for val and test, "
            f"not for {list(frames)}."
        )
    if settings.data.name != "table":
        raise UserError(f"Frames need data.name=table, and this config has {settings.data.name}.")
    home = files.resolve(settings.data.path or ".")
    if not home.is_dir():
        raise UserError(f"Beside frames, data.path is where their files are. {home} is no folder.")

    def named() -> set[str]:
        path = folder.read_manifest().settings.data.path if folder.has(MANIFEST) else ""
        return {x for x in folder.names_in() if GIVEN.fullmatch(x) and path.endswith(f"/{x}")}

    name, former = processes.from_leader(lambda: (f"data-{uuid.uuid4().hex[:12]}", named()))
    path = folder.path / name

    def write() -> None:
        path.mkdir(parents=True, exist_ok=True)
        for split, frame in frames.items():
            data_frames.write(frame, path / f"{split}.arrow", settings.data, home)

    try:
        with data_frames.naming_frames(path):
            processes.on_leader(write)
            yield dataclasses.replace(
                settings, data=dataclasses.replace(settings.data, path=str(path))
            )
    finally:
        for unused in ({name} | former) - named() if processes.is_leader() else ():
            (folder.path / unused).rmtree(missing_ok=True)
