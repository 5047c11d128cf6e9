"""Says the axes of a sweep and their values in words, or by the names that the user chose."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from data_pipelines.errors import UserError, suggest
from mmprompt_jax.config import schema
from mmprompt_jax.reporting import wording
from mmprompt_jax.reporting.results import SeedGroup
from mmprompt_jax.reporting.wording import METHOD, NO_VALUE

_AXIS_TITLES = {
    METHOD: "Method",
    "data.name": "Dataset",
    "data.path": "Data",
    "backbone.name": "Backbone",
    "backbone.text": "Text encoder",
    "backbone.image": "Image encoder",
    "backbone.audio": "Audio encoder",
    "train.metric": "Checkpoint chosen by",
    "missing.type": "Missing",
    "missing.rate": "Missing rate",
    "missing.train.type": "Missing in training",
    "missing.train.rate": "Missing rate in training",
    "missing.val.type": "Missing in validation",
    "missing.val.rate": "Missing rate in validation",
    "missing.test.type": "Missing in testing",
    "missing.test.rate": "Missing rate in testing",
    "missing.resample": "New masks in each epoch",
    "optimizer.prompts.learning_rate": "Prompt learning rate",
    "optimizer.adapters.learning_rate": "Adapter learning rate",
}
# A title that is made from a key leaves out these sections, which tell a reader nothing.
_UNSPOKEN_SECTIONS = ("data", "train", "optimizer", "runtime")
_ACRONYMS = {name.lower(): name for name in ("AOEPT", "DCP", "DPL", "LoRA", "MoRA", "RAGPT")}


@dataclasses.dataclass(frozen=True)
class AxisNames:
    """Writes the axes of one sweep, and the values on them, for its tables and figures."""

    modalities: tuple[str, ...]  # The inputs that all its runs have, or () if they differ.
    # The user's texts, by those that they replace: an axis's key or title, a value, or one
    # axis's value in the form "Prompt length: 4".
    renamed: Mapping[str, str]

    def __post_init__(self) -> None:
        """Raises a `UserError` unless each new name is some text."""
        for old, new in self.renamed.items():
            if not (isinstance(new, str) and new.strip()):
                raise UserError(f"The new name for {old!r} is empty, or is not text: {new!r}.")

    @classmethod
    def of(cls, groups: Sequence[SeedGroup], renamed: Mapping[str, str]) -> "AxisNames":
        """Returns the names for a sweep that has these groups."""
        modalities = {cell.manifest.modalities for group in groups for cell in group.finished}
        return cls(modalities.pop() if len(modalities) == 1 else (), renamed)

    def title(self, axis: str) -> str:
        """Returns an axis's heading."""
        title = _default_title(axis)
        return self.renamed.get(axis, self.renamed.get(title, title))

    def value(self, axis: str, value: Any) -> str:
        """Returns a value on an axis as text. None, for a value that has no meaning, is a dash."""
        text = self._default_value(axis, value)
        return self.renamed.get(self._default_pair(axis, value), self.renamed.get(text, text))

    def values(self, group: SeedGroup, axes: Sequence[str]) -> list[str]:
        """Returns the group's value on each of these axes, as text."""
        return [self.value(axis, group.coordinates[axis]) for axis in axes]

    def point(self, coordinates: Mapping[str, Any]) -> str:
        """Returns the title of a point on some axes, such as "MM-IMDb, Missing: text"."""
        parts = []
        for axis, value in coordinates.items():
            if value is None:
                continue
            text = self.value(axis, value)
            has_own_name = self._default_pair(axis, value) in self.renamed
            speaks_for_itself = has_own_name or axis in (METHOD, "data.name")
            parts.append(text if speaks_for_itself else f"{self.title(axis)}: {text}")
        return ", ".join(parts)

    def check_known(self, old_names: Sequence[str], groups: Sequence[SeedGroup]) -> None:
        """Raises a `UserError` if one of the names is of no axis or value of these groups."""
        known = set()
        for group in groups:
            coordinates = {METHOD: wording.method_of(group.settings)} | group.coordinates
            for axis, value in coordinates.items():
                known |= {axis, _default_title(axis)}
                known |= {self._default_value(axis, value), self._default_pair(axis, value)}
        for name in old_names:
            if name not in known:
                raise UserError(
                    f"The report has no axis or value {name!r} to rename. "
                    + suggest(name, sorted(known))
                )

    def _default_value(self, axis: str, value: Any) -> str:
        """Returns a value on an axis as text, before any renaming."""
        if value is None:
            return NO_VALUE
        if isinstance(value, bool):
            return "yes" if value else "no"
        if wording.is_missing_rate(axis):
            return f"{100 * value:g}%"
        if wording.is_missing_type(axis):
            return wording.missing_inputs(value, self.modalities)
        if axis == "data.name":
            return wording.dataset_title(value)
        if axis == "train.metric":
            return wording.MetricFormat(value).name
        return str(value) or "(none)"

    def _default_pair(self, axis: str, value: Any) -> str:
        """Returns an axis and a value on it as text, before any renaming."""
        return f"{_default_title(axis)}: {self._default_value(axis, value)}"


def _default_title(axis: str) -> str:
    """Returns the title that an axis has been given, or else its key in words.

    For example, `optimizer.head.learning_rate` becomes "Head learning rate".
    """
    if axis in _AXIS_TITLES:
        return _AXIS_TITLES[axis]
    key = schema.keys().get(axis)
    if key and key.title:
        return key.title
    section, *fields = axis.split(".")
    if section not in _UNSPOKEN_SECTIONS:
        fields.insert(0, _ACRONYMS.get(section, section))
    words = " ".join(fields).replace("_", " ")
    return words[0].upper() + words[1:]
