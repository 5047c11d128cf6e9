"""Applies the few settings that an export lets its user change."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from typing import Any

from data_pipelines.errors import UserError
from data_pipelines.settings import DataSettings
from mmprompt_jax.config.keys import keys_of

# The settings that say how a table is read. They are all that an export lets the user change.
_READING_KEYS = (
    "data.columns.*",
    "data.encoding",
    "data.missing_markers",
    "data.label_separator",
    "data.bad_rows",
    "data.workers",
)


def with_overrides(data: DataSettings, overrides: Mapping[str, Any]) -> DataSettings:
    """Returns an export's data settings with the user's changes, which go by dotted key.

    Raises:
        UserError: If a key is not one that says how a table is read, or its value is bad.
    """
    keys = keys_of(DataSettings, "data.")
    for name, value in overrides.items():
        is_allowed = any(fnmatch.fnmatchcase(name, pattern) for pattern in _READING_KEYS)
        if name not in keys or not is_allowed:
            raise UserError(f"An export has no {name} to change, only {', '.join(_READING_KEYS)}.")
        field = name.rpartition(".")[2]
        change = {field: keys[name].check(value)}
        if name.startswith("data.columns."):
            change = {"columns": dataclasses.replace(data.columns, **change)}
        data = dataclasses.replace(data, **change)
    return data
