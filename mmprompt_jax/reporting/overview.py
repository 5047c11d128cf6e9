"""Describes the settings of a report's runs: in words at its top, and by their keys at its end."""

from collections.abc import Iterable, Sequence
from typing import Any

from mmprompt_jax.config import Settings, schema
from mmprompt_jax.reporting import captions, wording
from mmprompt_jax.reporting.report_table import ReportTable


def facts(cell_settings: Sequence[Settings], modalities: tuple[str, ...]) -> dict[str, str]:
    """Returns these cells' datasets, backbones, hidden inputs and seeds, by their headings."""
    seeds = list(dict.fromkeys(settings.seed for settings in cell_settings))
    noun = "seed" if len(seeds) == 1 else "seeds"
    return {
        "Data": _list_distinct(map(wording.data_of, cell_settings)),
        "Backbone": _list_distinct(map(wording.backbone_of, cell_settings)),
        "Hidden inputs": captions.hidden_inputs(cell_settings, modalities),
        "Number of seeds": f"{len(seeds)} ({noun} {wording.listed(seeds)})",
    }


def settings_table(cell_settings: Sequence[Settings], modalities: tuple[str, ...]) -> ReportTable:
    """Returns the table of the keys that differ from their default in any of these cells."""
    defaults = schema.values_of(schema.to_settings({}))
    values_by_cell = list(map(schema.values_of, cell_settings))
    rows = []
    for key in values_by_cell[0]:
        values = [cell_values.get(key) for cell_values in values_by_cell]
        if any(value != defaults.get(key) for value in values) and not key.endswith(".title"):
            texts = [_explained(key, value, modalities) for value in values]
            rows.append([key, _list_distinct(texts) or wording.NO_VALUE])
    caption = "The settings that differ from the defaults. The defaults are the paper's."
    return ReportTable("settings", "Settings", caption, ["Key", "Value"], rows, label_columns=2)


def _explained(key: str, value: Any, modalities: tuple[str, ...]) -> str:
    """Returns a value as it is typed, with its meaning in words if it could be misread."""
    if wording.is_missing_type(key) and value in ("both", "one"):
        return f"{value} ({wording.missing_inputs(value, modalities)})"
    return str(value)


def _list_distinct(values: Iterable[str]) -> str:
    """Returns each distinct value once, in order and between commas."""
    return ", ".join(dict.fromkeys(values))
