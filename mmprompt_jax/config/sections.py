"""Handles the config sections that hold the settings of a class: a method, a tower or a source.

The fields of the class are the keys of its section, so `prompt.length` is a field of the prompts'
module. `defaults.METHODS` lists the built-in sections, and `use` adds one of the user's.

A section of the user's has four more keys, so that a stored run can be described, compared and
reported without importing the user's code:

- `use` names the class, as module:Class.
- `folder` is where the module is.
- `sha256` lists the hashes of its files.
- `title` is its name in reports, or "" if it is switched off.
"""

import dataclasses
import functools
import pathlib
import pkgutil
from collections.abc import Container, Mapping
from typing import Any

from ml_collections import ConfigDict, config_dict

from data_pipelines.errors import UserError
from data_pipelines.settings import UserSourceSettings
from mmprompt_jax.config import defaults, user_code
from mmprompt_jax.config.keys import Key, keys_of
from mmprompt_jax.config.settings import Section, Settings

_CODE_KEYS = ("use", "folder", "sha256", "title")
# These name other trees of parameters, or attributes of `Settings`.
_RESERVED_NAMES = ("prompts", "fusion", "adapters", "trainable", "frozen", "sections", "to_dict")


def use(config: ConfigDict, section: str, reference: str) -> str:
    """Adds a section to a config, with the settings of a class of the user's.

    A method then takes part in the run. A tower or a source does so once a setting such as
    `backbone.image` or `data.name` is set to the returned name.

    Args:
      config: The config, which is changed in place.
      section: The new section's name, which goes before each of its keys.
      reference: The class, as "module:Class".

    Returns:
      The reference.
    """
    if not section.isidentifier() or section in config or section in _RESERVED_NAMES:
        raise UserError(f"{section!r} cannot name the section of {reference}: choose another word.")
    folder = user_code.find(reference)
    values = {}
    for name, key in keys_of(user_code.load(reference, folder), "").items():
        if name in _CODE_KEYS or "." in name:
            raise UserError(f"{reference} cannot have a setting called {name}.")
        values[name] = config_dict.placeholder(key.type) if key.default is None else key.default
    values |= {
        "use": reference,
        "folder": str(folder),
        "sha256": user_code.hashes(reference, folder),
    }
    with config.unlocked():
        config[section] = ConfigDict(values)
    return reference


def import_user_code(settings: Settings, trust_code: bool) -> None:
    """Imports the user's classes that a stored run uses. One that is switched off is not needed.

    Raises:
      UserError: If there are any and `trust_code` is false, or their files have changed.
    """
    for section in user_sections(settings):
        if _is_switched_off(section):
            continue
        reference = section.use
        folder = pathlib.Path(section.folder)
        if not trust_code:
            raise UserError(
                f"This run needs {reference} from {folder}, and importing that runs it. If you "
                "trust it, give --trust-code (in Python, trust_code=True)."
            )
        if changed := user_code.changed_files(section.sha256, user_code.hashes(reference, folder)):
            raise UserError(
                f"{changed} in {folder} is not as it was when this run was trained. Put it back, "
                f"or say where the original is with --config.{section.name}.folder=FOLDER."
            )
        user_code.load(reference, folder)


@functools.cache
def built_in_keys() -> dict[str, Key]:
    """Returns the keys of the built-in methods, by dotted name.

    Where several classes of a section have the same field, the first one describes the key, and
    the key accepts the choices of them all.
    """
    keys: dict[str, Key] = {}
    for section in defaults.METHODS:
        for method_class in _built_in_classes(section):
            for name, key in keys_of(method_class, f"{section}.").items():
                first = keys.get(name, key)
                choices = tuple(dict.fromkeys(first.choices + key.choices))
                keys[name] = dataclasses.replace(first, choices=choices)
    for name in defaults.BY_BACKBONE:
        keys[name] = dataclasses.replace(keys[name], default=None, optional=True)
    return keys


def user_keys(values: Mapping[str, Any]) -> dict[str, Key]:
    """Returns the keys of the user's sections among a config's values, by dotted name.

    If a section's class has not been imported, each key gets the type of the value that it holds.
    """
    keys: dict[str, Key] = {}
    for section in _user_section_names(values):
        prefix = f"{section}."
        if user_class := user_code.loaded(
            values[f"{prefix}use"], values.get(f"{prefix}sha256", "")
        ):
            keys |= keys_of(user_class, prefix)
        else:
            for name, value in values.items():
                if name.startswith(prefix):
                    keys[name] = Key(name, type(value), optional=value is None)
        keys |= {prefix + name: Key(prefix + name, str, "") for name in _CODE_KEYS}
    return keys


def add_to(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Returns the settings with every section filled in from checked values by dotted key."""
    values = {**values, **defaults.prompt_defaults(values, has_towers=not settings.backbone.name)}
    fields_by_section: dict[str, dict[str, Any]] = {}
    for name, key in (built_in_keys() | user_keys(values)).items():
        section_name, _, field = name.partition(".")
        fields_by_section.setdefault(section_name, {})[field] = values.get(name, key.default)
    untitled = _with_sections(settings, fields_by_section)

    for section in untitled.sections:
        if not _classes(section):
            continue  # The user's class is not imported, so the stored title stays.
        # Built-in classes are asked too, since this is where each refuses settings that conflict.
        active = [part for part in _instances(section) if _takes_part(part, section, untitled)]
        if "use" in fields_by_section[section.name]:
            part_titles = [getattr(part, "title", "") or type(part).__name__ for part in active]
            fields_by_section[section.name]["title"] = "".join(part_titles)
    return _with_user_source(_with_sections(settings, fields_by_section))


def methods(settings: Settings, among: Container[str] | None = None) -> list[tuple[str, Any]]:
    """Returns the methods that are switched on, in order, each after the name of its section.

    If `among` is given, only the sections with those names are looked at.
    """
    return [
        (section.name, part)
        for section in settings.sections
        if (among is None or section.name in among) and not _is_switched_off(section)
        for part in _instances(section)
        if _is_method(part) and part.applies(settings)
    ]


def user_instance(settings: Settings, reference: str) -> Any | None:
    """Returns an instance of the user's tower or source "module:Class", or None if it is none."""
    for section in user_sections(settings):
        if section.use == reference:
            return _instances(section)[0]
    return None


def user_sections(settings: Settings) -> list[Section]:
    """Returns the sections that `use` added."""
    return [section for section in settings.sections if section.name not in defaults.METHODS]


def titles(settings: Settings) -> list[str]:
    """Returns the titles of the methods that are switched on, without importing the user's."""
    built_in_titles = [method.title for _, method in methods(settings, defaults.METHODS)]
    user_titles = [
        section.title
        for section in user_sections(settings)
        if section.title and not _is_backbone_or_data(section, settings)
    ]
    return built_in_titles + user_titles


def idle_keys(settings: Settings) -> set[str]:
    """Returns the keys that have no effect, because the methods that read them are switched off.

    The keys that switch a method on are never idle.
    """
    idle = built_in_keys().keys() - switches().keys()
    for section_name, method in methods(settings, defaults.METHODS):
        method_class: type = type(method)
        idle -= keys_of(method_class, f"{section_name}.").keys()
        for other_section in set(method.also_reads) - {section_name}:
            for other_class in _built_in_classes(other_section):
                idle -= keys_of(other_class, f"{other_section}.").keys()
    for section in user_sections(settings):
        if _is_switched_off(section):
            fields = [field for field, _ in section.values if field not in _CODE_KEYS]
            idle.update(f"{section.name}.{field}" for field in fields)
    if not titles(settings):  # Only a method has parameters in this optimiser group.
        idle.update(f"optimizer.prompts.{field}" for field in vars(settings.optimizer.prompts))
    return idle


@functools.cache
def switches() -> dict[str, Key]:
    """Returns the keys that switch the built-in methods on or off: the first field of each."""
    keys = {}
    for section in defaults.METHODS:
        for method_class in _built_in_classes(section):
            first_name = next(iter(keys_of(method_class, f"{section}.")))
            keys[first_name] = built_in_keys()[first_name]
    return keys


def _with_sections(
    settings: Settings, fields_by_section: Mapping[str, Mapping[str, Any]]
) -> Settings:
    """Returns the settings with these sections in place of any that they had."""
    new_sections = tuple(
        Section(name, tuple(sorted(fields.items()))) for name, fields in fields_by_section.items()
    )
    return dataclasses.replace(settings, sections=new_sections)


def _with_user_source(settings: Settings) -> Settings:
    """Puts an instance of the user's source into `settings.data`, if `data.name` names one.

    The data pipelines see only `settings.data`, so this is how the source reaches them.
    """
    for section in user_sections(settings):
        if section.use == settings.data.name and _classes(section):
            # Prepared data is found by this key, and stays valid if the code only moves.
            source_key = repr([(name, value) for name, value in section.values if name != "folder"])
            source = _instances(section)[0]
            data = UserSourceSettings(**vars(settings.data), source=source, source_key=source_key)
            return dataclasses.replace(settings, data=data)
    return settings


def _is_switched_off(section: Section) -> bool:
    """Returns whether a section is the user's and takes no part, without importing its class."""
    return section.name not in defaults.METHODS and not section.title


def _is_method(part: Any) -> bool:
    """Returns whether a section's instance is a method, and not a tower or a source."""
    return hasattr(part, "tune")  # The class `Method` imports this package, so cannot be named.


def _takes_part(part: Any, section: Section, settings: Settings) -> bool:
    """Returns whether the run uses a section's method, tower or source."""
    if _is_method(part):
        return part.applies(settings)
    return _is_backbone_or_data(section, settings)


def _is_backbone_or_data(section: Section, settings: Settings) -> bool:
    """Returns whether `data.name` or a `backbone.*` key names the class of a user's section."""
    return section.use in (settings.data.name, *vars(settings.backbone).values())


def _user_section_names(values: Mapping[str, Any]) -> list[str]:
    """Returns the names of the sections that have a key `use`, in alphabetical order."""
    names = (key.removesuffix(".use") for key in values if key.endswith(".use"))
    built_in_names = (*defaults.METHODS, *vars(Settings()))
    return sorted(name for name in names if name.isidentifier() and name not in built_in_names)


@functools.cache
def _built_in_classes(section_name: str) -> tuple[type, ...]:
    """Imports and returns the method classes of a built-in section."""
    return tuple(map(pkgutil.resolve_name, defaults.METHODS[section_name]))


def _classes(section: Section) -> tuple[type, ...]:
    """Returns a section's classes. A user's section has none until its class is imported."""
    if section.name in defaults.METHODS:
        return _built_in_classes(section.name)
    user_class = user_code.loaded(section.use, section.sha256)
    return (user_class,) if user_class else ()


def _instances(section: Section) -> list[Any]:
    """Returns an instance of each of a section's classes whose choices accept its values."""
    classes = _classes(section)
    if not classes:
        raise UserError(f"{section.use} has not been imported. Name it with mmprompt_jax.use.")
    values = dict(section.values)
    instances = []
    for part_class in classes:
        keys = keys_of(part_class, "")
        if all(values[name] in key.choices for name, key in keys.items() if key.choices):
            instances.append(part_class(**{name: values[name] for name in keys}))
    return instances
