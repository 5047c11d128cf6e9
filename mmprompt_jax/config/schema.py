"""The boundary between a ConfigDict and the checked, frozen `Settings` used everywhere else."""

import contextlib
import dataclasses
import functools
import math
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict, config_dict

from data_pipelines.errors import UserError, suggest
from mmprompt_jax.config.settings import Range, Settings


@dataclasses.dataclass(frozen=True)
class Key:
    """What one config key may hold."""

    name: str
    type: type
    choices: tuple[str, ...] = ()
    range: Range | None = None
    optional: bool = False

    def check(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if self.type is float and type(value) is int:
            value = float(value)
        if not isinstance(value, self.type) or isinstance(value, bool) != (self.type is bool):
            raise UserError(f"{self.name} must be {_WORDS[self.type]}, not {value!r}.")
        if self.choices and value not in self.choices:
            raise UserError(
                f"{self.name} must be one of {', '.join(self.choices)}, not {value!r}. "
                + suggest(str(value), self.choices)
            )
        if self.range and isinstance(value, int | float):
            low, high = self.range
            if not (math.isfinite(value) and low <= value <= high):
                limits = f"at least {low}" if math.isinf(high) else f"from {low} to {high}"
                raise UserError(f"{self.name} must be {limits}, not {value}.")
        return value

    def parse(self, text: str) -> Any:
        """Reads a value as it is typed on the command line."""
        value: Any = text
        if self.optional and text.lower() == "none":
            value = None
        elif self.type is bool:
            value = {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
        elif self.type is not str:
            with contextlib.suppress(ValueError):  # `check` words the refusal.
                value = self.type(text)
        return self.check(value)


_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def _describe(name: str, hint: Any) -> Key:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return dataclasses.replace(_describe(name, arguments[0]), range=arguments[1])
    if origin is Literal:
        return Key(name, str, choices=arguments)
    if type(None) in arguments:
        return dataclasses.replace(_describe(name, arguments[0]), optional=True)
    return Key(name, hint)


@functools.cache  # A sweep asks thousands of times.
def keys() -> dict[str, Key]:
    """Returns every key by its dotted name."""
    return _keys_of(Settings, "")


def _keys_of(section: type, prefix: str) -> dict[str, Key]:
    found = {}
    for name, hint in typing.get_type_hints(section, include_extras=True).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found.update(_keys_of(hint, f"{prefix}{name}."))
        else:
            found[prefix + name] = _describe(prefix + name, hint)
    return found


def key_named(name: str) -> Key:
    known = keys()
    if name not in known:
        same_ending = [key for key in known if key.endswith("." + name.rpartition(".")[2])]
        raise UserError(f"There is no setting {name!r}. {suggest(name, same_ending or known)}")
    return known[name]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in tree.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value})
    return flat


def values_of(settings: Settings) -> dict[str, Any]:
    return flatten(dataclasses.asdict(settings))


def to_settings(config: ConfigDict | Mapping[str, Any] | Settings) -> Settings:
    """Checks a config, nested or with dotted keys. Keys that it lacks take their defaults."""
    if isinstance(config, Settings):
        config = values_of(config)
    given = flatten(config.to_dict() if isinstance(config, ConfigDict) else config)
    known = keys()
    checked = {name: (known.get(name) or key_named(name)).check(x) for name, x in given.items()}

    def build(default: Any, prefix: str) -> Any:
        fields = {}
        for name, value in vars(default).items():
            nested = dataclasses.is_dataclass(value)
            fields[name] = (
                build(value, f"{prefix}{name}.") if nested else checked.get(prefix + name, value)
            )
        return type(default)(**fields)

    return build(Settings(), "")


def default_config() -> ConfigDict:
    """Returns the paper's settings as a ConfigDict that refuses unknown keys."""
    config = ConfigDict(dataclasses.asdict(Settings()))
    for key in keys().values():
        if key.optional:
            section, name = key.name.rsplit(".", 1)
            config[section][name] = config_dict.placeholder(key.type)
    return config.lock()
