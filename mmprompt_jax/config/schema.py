"""The boundary between a ConfigDict and the checked, frozen `Settings` used everywhere else."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from ml_collections import ConfigDict, config_dict

from data_pipelines.errors import UserError, suggest
from mmprompt_jax.config import sections
from mmprompt_jax.config.keys import Key, keys_of
from mmprompt_jax.config.settings import Settings

AnyConfig: TypeAlias = ConfigDict | Mapping[str, Any] | Settings


def keys(config: AnyConfig | None = None) -> dict[str, Key]:
    """Returns every key by its dotted name: ours, and those of the classes that a config names."""
    return _our_keys() | sections.user_keys(values_of(config or {}))


@functools.cache
def _our_keys() -> dict[str, Key]:
    return keys_of(Settings, "") | sections.default_keys()


def key_named(name: str, known: Mapping[str, Key]) -> Key:
    if name not in known:
        same_ending = [key for key in known if key.endswith("." + name.rpartition(".")[2])]
        raise UserError(f"There is no setting {name!r}. {suggest(name, same_ending or known)}")
    return known[name]


def checked(values: Mapping[str, Any], config: AnyConfig) -> dict[str, Any]:
    """Checks values by dotted key against the keys of a config, and parses `Typed` ones."""
    known = keys(config)
    return {name: key_named(name, known).check(value) for name, value in values.items()}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return flat


def values_of(config: AnyConfig) -> dict[str, Any]:
    """Returns a config's values by dotted key."""
    return flatten(config if isinstance(config, Mapping) else config.to_dict())


def to_settings(config: AnyConfig) -> Settings:
    """Checks a config, nested or with dotted keys. Keys that it lacks take their defaults.

    This never imports the user's code, so it is safe on what a run has stored.
    """
    given = values_of(config)
    values = checked(given, given)

    def build(default: Any, prefix: str) -> Any:
        fields = {}
        for name, value in vars(default).items():
            nested = dataclasses.is_dataclass(value)
            fields[name] = (
                build(value, f"{prefix}{name}.") if nested else values.get(prefix + name, value)
            )
        return type(default)(**fields)

    return sections.add_to(build(Settings(), ""), values)


def default_config() -> ConfigDict:
    """Returns the paper's settings as a ConfigDict that refuses unknown keys."""
    config = ConfigDict(to_settings({}).to_dict())
    for key in keys().values():
        if key.optional and key.default is None:
            section, name = key.name.rsplit(".", 1)
            config[section][name] = config_dict.placeholder(key.type)
    return config.lock()
