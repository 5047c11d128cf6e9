"""The config's sections that hold the settings of a class: a method, a tower or a source.

A section of the user's also has the keys `use` (module:Class), `folder` (where the module is),
`sha256` (of its files) and `title` ("" if it is off). So a stored run can be described, compared
and reported without importing anything.
"""

import dataclasses
import functools
import pathlib
import pkgutil
from collections.abc import Container, Mapping
from typing import Any

from ml_collections import ConfigDict, config_dict

from data_pipelines.errors import UserError
from data_pipelines.settings import OwnData
from mmprompt_jax.config import code, defaults
from mmprompt_jax.config.keys import Key, keys_of
from mmprompt_jax.config.settings import Section, Settings

RECORD = ("use", "folder", "sha256", "title")


def use(config: ConfigDict, section: str, reference: str) -> str:
    """Gives a config a section with the settings of the class `module:Class`, and returns that.

    A method then takes part. A tower or a source does once a setting such as `backbone.image`
    or `data.name` is set to the returned name.
    """
    if not section.isidentifier() or section in config or section in _TAKEN:
        raise UserError(f"{section!r} cannot name the section of {reference}: choose another word.")
    folder = code.find(reference)
    values = {}
    for name, key in keys_of(code.load(reference, folder), "").items():
        if name in RECORD or "." in name:
            raise UserError(f"{reference} cannot have a setting called {name}.")
        values[name] = config_dict.placeholder(key.type) if key.default is None else key.default
    record = {"use": reference, "folder": str(folder), "sha256": code.hashes(reference, folder)}
    with config.unlocked():
        config[section] = ConfigDict(values | record)
    return reference


def trust(settings: Settings, trust_code: bool) -> None:
    """Imports the code that a stored run names, if it is trusted and has not changed."""
    for section in of_user(settings):
        reference, folder = section.use, pathlib.Path(section.folder)
        if not trust_code:
            raise UserError(
                f"This run needs {reference} from {folder}, and importing that runs it. If you "
                "trust it, give --trust-code (in Python, trust_code=True)."
            )
        if changed := code.changed_files(section.sha256, code.hashes(reference, folder)):
            raise UserError(
                f"{changed} in {folder} is not as it was when this run was trained. Put it back, "
                f"or say where the original is with --config.{section.name}.folder=FOLDER."
            )
        code.load(reference, folder)


@functools.cache
def default_keys() -> dict[str, Key]:
    found: dict[str, Key] = {}
    for section in defaults.METHODS:
        for owner in _default_classes(section):
            for name, key in keys_of(owner, f"{section}.").items():
                first = found.get(name, key)
                choices = tuple(dict.fromkeys(first.choices + key.choices))
                found[name] = dataclasses.replace(first, choices=choices)
    return found


def user_keys(values: Mapping[str, Any]) -> dict[str, Key]:
    """Those of a class that is not imported are known only by the values that they have."""
    found: dict[str, Key] = {}
    for section in _user_sections(values):
        prefix = f"{section}."
        if owner := code.loaded(values[f"{prefix}use"], values.get(f"{prefix}sha256", "")):
            found |= keys_of(owner, prefix)
        else:
            own = [(name, x) for name, x in values.items() if name.startswith(prefix)]
            found |= {name: Key(name, type(x), optional=x is None) for name, x in own}
        found |= {prefix + name: Key(prefix + name, str, "") for name in RECORD}
    return found


def add_to(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Returns the settings with these values' sections, which each class has had a look at."""
    grouped: dict[str, dict[str, Any]] = {}
    for name, key in (default_keys() | user_keys(values)).items():
        head, _, field = name.partition(".")
        grouped.setdefault(head, {})[field] = values.get(name, key.default)

    def joined() -> Settings:
        made = (Section(name, tuple(sorted(own.items()))) for name, own in grouped.items())
        return dataclasses.replace(settings, sections=tuple(made))

    untitled = joined()
    for section in untitled.sections:
        if _classes(section):
            on = [part for part in _parts(section) if _applies(part, section, untitled)]
            if "use" in grouped[section.name]:
                titles = [getattr(part, "title", "") or type(part).__name__ for part in on]
                grouped[section.name]["title"] = "".join(titles)
    settings = joined()
    for section in of_user(settings):
        if section.use == settings.data.name and _classes(section):
            code_key = repr([x for x in section.values if x[0] != "folder"])
            data = OwnData(**vars(settings.data), source=_parts(section)[0], source_key=code_key)
            settings = dataclasses.replace(settings, data=data)
    return settings


def methods(settings: Settings, among: Container[str] | None = None) -> list[tuple[str, Any]]:
    """Returns the methods that are on, in order, each with the name of its section."""
    return [
        (section.name, part)
        for section in settings.sections
        if among is None or section.name in among
        for part in _parts(section)
        if hasattr(part, "tune") and part.applies(settings)
    ]


def named(settings: Settings, reference: str) -> Any | None:
    """Returns the user's tower or source that a setting's value names, if it names one."""
    return next((_parts(x)[0] for x in of_user(settings) if x.use == reference), None)


def of_user(settings: Settings) -> list[Section]:
    return [section for section in settings.sections if section.name not in defaults.METHODS]


def titles(settings: Settings) -> list[str]:
    """Returns those of the methods that are on."""
    ours = [part.title for section, part in methods(settings, defaults.METHODS)]
    return ours + [x.title for x in of_user(settings) if x.title and not _is_named(x, settings)]


def idle_keys(settings: Settings) -> set[str]:
    """Returns the keys that no method that is on reads, apart from those that switch one on."""
    read = set(switches())
    for name, part in methods(settings, defaults.METHODS):
        for section in (name, *part.also_reads):
            owners = [type(part)] if section == name else _default_classes(section)
            read.update(key for owner in owners for key in keys_of(owner, f"{section}."))
    off = [x for x in of_user(settings) if not x.title]
    unread = {f"{x.name}.{field}" for x in off for field, _ in x.values if field not in RECORD}
    if not titles(settings):  # Only a method has parameters in this group.
        unread.update(f"optimizer.prompts.{x}" for x in vars(settings.optimizer.prompts))
    return default_keys().keys() - read | unread


@functools.cache
def switches() -> dict[str, Key]:
    """Returns the first setting of each of our methods, which turns it on or off."""
    owners = [(name, owner) for name in defaults.METHODS for owner in _default_classes(name)]
    first = [next(iter(keys_of(owner, f"{name}."))) for name, owner in owners]
    return {name: default_keys()[name] for name in first}


# The names of other trees of parameters, and of attributes of `Settings`.
_TAKEN = ("prompts", "fusion", "adapters", "trainable", "frozen", "sections", "to_dict")


def _is_named(section: Section, settings: Settings) -> bool:
    return section.use in (settings.data.name, *vars(settings.backbone).values())


def _applies(part: Any, section: Section, settings: Settings) -> bool:
    return part.applies(settings) if hasattr(part, "tune") else _is_named(section, settings)


def _user_sections(values: Mapping[str, Any]) -> list[str]:
    names = (key.removesuffix(".use") for key in values if key.endswith(".use"))
    ours = (*defaults.METHODS, *vars(Settings()))
    return sorted(name for name in names if name.isidentifier() and name not in ours)


@functools.cache
def _default_classes(section: str) -> tuple[type, ...]:
    return tuple(map(pkgutil.resolve_name, defaults.METHODS[section]))


def _classes(section: Section) -> tuple[type, ...]:
    if section.name in defaults.METHODS:
        return _default_classes(section.name)
    return tuple(filter(None, [code.loaded(section.use, section.sha256)]))


def _parts(section: Section) -> list[Any]:
    """Returns an instance of each class that allows the section's values."""
    owners, values, made = _classes(section), dict(section.values), []
    if not owners:
        raise UserError(f"{section.use} has not been imported. Name it with mmprompt_jax.use.")
    for owner in owners:
        keys = keys_of(owner, "")
        if all(values[name] in key.choices for name, key in keys.items() if key.choices):
            made.append(owner(**{name: values[name] for name in keys}))
    return made
