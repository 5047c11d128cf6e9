"""What a config key may hold, read from the annotation of a dataclass's field."""

import contextlib
import dataclasses
import functools
import math
import os
import typing
from typing import Annotated, Any, Literal, NamedTuple

from data_pipelines.errors import UserError, suggest

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Range(NamedTuple):
    """The values that a number may take, both ends included."""

    low: float
    high: float = float("inf")


class Typed(str):
    """A value from the command line, whose type is that of the key that it is given to."""


@dataclasses.dataclass(frozen=True)
class Key:
    name: str
    type: type
    default: Any = None
    choices: tuple[Any, ...] = ()
    range: Range | None = None
    optional: bool = False
    title: str = ""  # For reports.

    def check(self, value: Any) -> Any:
        if isinstance(value, Typed):
            value = self._parse(str(value))
        if value is None and self.optional:
            return None
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if self.type is float and type(value) is int:
            value = float(value)
        if not isinstance(value, self.type) or isinstance(value, bool) != (self.type is bool):
            raise UserError(f"{self.name} must be {_WORDS.get(self.type)}, not {value!r}.")
        if self.choices and value not in self.choices:
            names = list(map(str, self.choices))
            raise UserError(
                f"{self.name} must be one of {', '.join(names)}, not {value!r}. "
                + suggest(str(value), names)
            )
        if self.range and isinstance(value, int | float):
            low, high = self.range
            if not (math.isfinite(value) and low <= value <= high):
                limits = f"at least {low}" if math.isinf(high) else f"from {low} to {high}"
                raise UserError(f"{self.name} must be {limits}, not {value}.")
        return value

    def _parse(self, text: str) -> Any:
        if self.optional and text.lower() == "none":
            return None
        if self.type is bool:
            return {"true": True, "1": True, "false": False, "0": False}.get(text.lower(), text)
        with contextlib.suppress(ValueError):  # `check` words the refusal.
            return self.type(text)
        return text


@functools.cache  # A sweep asks thousands of times.
def keys_of(owner: type, prefix: str) -> dict[str, Key]:
    """Returns a key for each field of a dataclass, and for those of the dataclasses in it."""
    found, hints = {}, typing.get_type_hints(owner, include_extras=True)
    for field in dataclasses.fields(owner):
        name = prefix + field.name
        if field.name in ("parent", "name") and hasattr(owner, "scope"):  # A Flax module's own.
            continue
        if field.metadata.get("setting", True) is False:
            continue
        hint = hints[field.name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            found.update(keys_of(hint, f"{name}."))
            continue
        key = found[name] = _describe(Key(name, str, field.default), hint)
        if key.type not in _WORDS or field.default is dataclasses.MISSING:
            raise UserError(
                f"{owner.__name__}.{field.name} cannot be a setting, which has a default and is "
                "an int, a float, a bool, a str or a Literal, or one of these or None."
            )
    return found


def _describe(key: Key, hint: Any) -> Key:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        notes: Any = {"range" if isinstance(x, Range) else "title": x for x in arguments[1:]}
        return _describe(dataclasses.replace(key, **notes), arguments[0])
    if origin is Literal:
        return dataclasses.replace(key, type=type(arguments[0]), choices=arguments)
    if type(None) in arguments:
        return _describe(dataclasses.replace(key, optional=True), arguments[0])
    return dataclasses.replace(key, type=hint)
