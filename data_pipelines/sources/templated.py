"""The sources for a language model: whatever has a `data.template`."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence

from etils import epath

from data_pipelines.dataset import FeatureSpec, Task
from data_pipelines.errors import UserError
from data_pipelines.formats import class_names, files
from data_pipelines.modalities import feature_files
from data_pipelines.modalities.feature_files import FeatureFile
from data_pipelines.settings import DataSettings, feature_locations
from data_pipelines.sources import feature_rows, feature_table, table, table_rows
from data_pipelines.sources.benchmarks import video_qa
from data_pipelines.sources.feature_rows import Extras
from data_pipelines.sources.rows import Source

_VOCABULARIES = ("vocab.json", "vocab1000.json")


def source(settings: DataSettings) -> Source:
    path = files.resolve(settings.path)
    is_video_qa = settings.name in video_qa.CHOICES
    found = video_qa.find_tables(path, settings.name) if is_video_qa else table.find_tables(path)
    first = next(iter(found.values()))[0]
    folder = first.parent
    paths = feature_files.find(settings.features, folder)
    vocabularies = [folder / name for name in _VOCABULARIES if settings.name == "music_avqa"]

    task, choices = None, video_qa.CHOICES.get(settings.name, 0)
    if settings.name == "table" and "choice" in settings.slots:
        choices = feature_rows.count_choices(feature_table.open_plain(first, settings).table)
    if choices:
        task = feature_rows.choice_task(choices)
    elif settings.name == "mosei":
        task = feature_table.MOSEI_TASK
    elif vocabulary := next((x for x in vocabularies if x.exists()), None):
        task = Task("single_label", class_names.read_class_names(vocabulary), "accuracy")

    extras = Extras(settings, folder, [FeatureFile(*item) for item in paths.items()], choices)
    if settings.name == "table" and paths:
        feature_table.check_key_columns([x for shards in found.values() for x in shards], extras)
    tables = table.source_of(found, settings, functools.partial(_open_rows, extras=extras))
    return dataclasses.replace(
        tables,
        files=[*tables.files, *extras.files, *vocabularies],
        unread=() if is_video_qa else tables.unread,  # Their downloads hold much else.
        task=task,
        modalities=("text", *paths),
        open_ended=is_video_qa and not choices,
    )


def open_inputs(
    path: epath.Path,
    settings: DataSettings,
    task: Task,
    specs: Sequence[FeatureSpec],
    paths: Mapping[str, epath.Path] | None,
) -> table_rows.RowTable:
    """Opens a table to predict, with the features at `paths` or else those beside it."""
    widths = {spec.name: spec.width for spec in specs}
    paths = _beside(path, settings, widths) if paths is None else paths
    chosen = [FeatureFile(name, paths[name], widths[name]) for name in paths]
    choices = len(task.classes) if task.kind == "multiple_choice" else 0
    extras = Extras(settings, path.parent, chosen, choices)
    return dataclasses.replace(_open_rows(path, extras, labelled=False), files=extras.files)


def given_paths(given: str, specs: Sequence[FeatureSpec]) -> dict[str, epath.Path]:
    """Reads `predict`'s --features, whose paths start from the working directory."""
    names, paths = [spec.name for spec in specs], feature_locations(given)
    for name, path in paths.items():
        if name not in names or not path:
            known = ",".join(f"{name}=PATH" for name in names) or "none"
            raise UserError(f"--features cannot have {name!r}. This run takes: {known}.")
    return {name: files.resolve(path) for name, path in paths.items()}


def _beside(
    path: epath.Path, settings: DataSettings, widths: Mapping[str, int]
) -> dict[str, epath.Path]:
    listed = {} if settings.features == "auto" else feature_locations(settings.features)
    paths: dict[str, epath.Path] = {}
    for name in widths:
        named = feature_files.locate(listed[name], path.parent) if listed.get(name) else None
        within = named and named.is_relative_to(path.parent) and named.exists()
        # An absolute path into a subfolder names the training data's, so those beside it win.
        outranked = named and named.parent != path.parent and _is_absolute(listed[name])
        beside = feature_files.present_in(path.parent, [name]) if outranked or not within else {}
        if beside:
            paths |= beside
        elif named and within:
            paths[name] = named
        elif named and named.exists():  # It may well have other recordings under the same ids.
            raise UserError(
                f"There are no {name} features beside {path}. List the ones to use, as in "
                f"--features={name}={named}; any that are not listed are missing."
            )
        else:
            logging.getLogger(__name__).warning(
                "There are no %s features beside %s, so every row lacks them. "
                "If they are elsewhere, give --features=%s=PATH.",
                *(name, path.name, name),
            )
    return paths


def _is_absolute(location: str) -> bool:
    return os.path.isabs(os.path.expanduser(location)) or not files.is_local(location)


def _open_rows(path: epath.Path, extras: Extras, labelled: bool = True) -> table_rows.RowTable:
    if extras.settings.name in video_qa.CHOICES:
        return video_qa.open_rows(path, extras, labelled)
    if extras.settings.name == "mosei":
        return feature_table.open_mosei(path, extras, labelled)
    return feature_table.open_rows(path, extras, labelled)
