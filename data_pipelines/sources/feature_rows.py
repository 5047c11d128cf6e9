"""Adds to a table's row what a language model takes beside its text."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from data_pipelines.dataset import Task
from data_pipelines.errors import UserError
from data_pipelines.formats import tables, torch_file
from data_pipelines.modalities import features
from data_pipelines.modalities.feature_files import FeatureFile, Place
from data_pipelines.settings import DataSettings
from data_pipelines.sources.rows import Row
from data_pipelines.sources.table_rows import BadCell, name_in, text_in

logger = logging.getLogger(__name__)

Cells = Mapping[str, Any]

SUBTITLES = "subtitles.pkl"


def choice_task(count: int) -> Task:
    """A candidate's class is the name of its column."""
    return Task("multiple_choice", tuple(f"a{number}" for number in range(count)), "accuracy")


def count_choices(table: tables.Table) -> int:
    count = next(number for number in itertools.count() if f"a{number}" not in table.columns)
    if count < 2:
        raise UserError(
            f"data.template has a {{choice}}, so {table.path} needs a column for each candidate: "
            "a0, a1 and so on."
        )
    return count


@dataclasses.dataclass(frozen=True)
class Extras:
    """The feature files and subtitles that go with some tables."""

    settings: DataSettings
    folder: epath.Path
    feature_files: Sequence[FeatureFile]
    choices: int  # 0 unless the task is multiple choice.
    _without_subtitles: set[str] = dataclasses.field(default_factory=set)

    @property
    def columns(self) -> list[str]:
        """Those that `with_cells` reads."""
        return ["type", *choice_task(self.choices).classes, *["subtitles"] * self._has_subtitles]

    @property
    def files(self) -> list[epath.Path]:
        return [self.folder / SUBTITLES, *(file.path for file in self.feature_files)]

    def check(self, table: tables.Table) -> None:
        if self.choices and (found := count_choices(table)) != self.choices:
            raise UserError(
                f"{table.path} has {found} candidates, and the task has {self.choices}."
            )
        for file in self.feature_files:
            file.open()  # A file that cannot be read is no fault of any one row.

    def with_cells(self, row: Row, cells: Cells) -> Row:
        """Reads the columns for the question's type, its subtitles and its candidates."""
        choices = tuple(text_in(cells.get(f"a{n}"), f"a{n}").strip() for n in range(self.choices))
        if "" in choices:
            raise BadCell(f"its candidate a{choices.index('')} is empty")
        labels = row.labels
        if choices and labels:
            numbers = (label.lower().removeprefix("a").removesuffix(".0") for label in labels)
            labels = tuple(f"a{number}" for number in numbers)
            if labels[0] not in choice_task(self.choices).classes:
                raise BadCell(
                    f"its answer is {row.labels and row.labels[0]!r}, not the number of a "
                    f"candidate from 0 to {self.choices - 1}"
                )
        subtitles = text_in(cells.get("subtitles"), "subtitles") if self._has_subtitles else ""
        kind = name_in(cells.get("type"), "type")
        return dataclasses.replace(
            row, choices=choices, labels=labels, subtitles=subtitles, kind=kind
        )

    def with_features(self, row: Row, places: Mapping[str, Sequence[Place]]) -> Row:
        """A modality without a place, or whose array is empty, is missing."""
        found: dict[str, Any] = {}
        flaws, paths = [], []
        for file in self.feature_files:
            if own := places[file.name]:
                paths += [file.file_of(place.key) for place in own]
                try:
                    frames = features.sample(file.frames(own), self.settings.frames)
                except UserError as error:
                    flaws.append(str(error))
                else:
                    found |= {file.name: frames} if len(frames) else {}
        flaw = "; ".join(flaws)
        return dataclasses.replace(row, features=found, feature_files=tuple(paths), flaw=flaw)

    def with_subtitles(self, row: Row, places: Sequence[Place]) -> Row:
        """Joins the lines that overlap the span, unless the row has subtitles of its own."""
        if row.subtitles or not self._has_subtitles:
            return row
        place = next((place for place in places if place.key in self._subtitles), None)
        if place is None:
            if self._subtitles and not self._without_subtitles:
                logger.warning(
                    "%s has nothing for %r. Such rows get no subtitles.", SUBTITLES, places[0].key
                )
            self._without_subtitles.add(places[0].key)
            return row
        whole = math.isnan(place.start)
        try:
            lines = [
                line["text"]
                for line in self._subtitles[place.key]
                if whole or not (line["end"] < place.start or line["start"] > place.end)
            ]
            return dataclasses.replace(row, subtitles=text_in(" ".join(lines), "subtitles"))
        except (KeyError, TypeError, IndexError):
            raise BadCell(
                f"the subtitles of {place.key!r} are no list of dicts with start, end and text"
            ) from None

    @property
    def _has_subtitles(self) -> bool:
        return "subtitles" in self.settings.slots

    @functools.cached_property
    def _subtitles(self) -> Mapping[str, Any]:
        path = self.folder / SUBTITLES
        if not path.exists():
            logger.warning("There is no %s, so no subtitles are used.", path)
            return {}
        subtitles = torch_file.load_plain_pickle(path)
        if not isinstance(subtitles, dict):
            raise UserError(f"{path} should hold a dict from each video to its lines.")
        return subtitles
