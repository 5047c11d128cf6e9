"""Finds and reads each modality's features: .npz, safetensors, a torch dict or .npy files."""

import collections
import contextlib
import dataclasses
import functools
import io
import json
import logging
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from data_pipelines.dataset import DataRules, Row
from data_pipelines.errors import UserError
from data_pipelines.formats import files, safetensors_file, torch_file
from data_pipelines.formats.cells import BadCell
from data_pipelines.modalities import features
from data_pipelines.modalities.kind import Media
from data_pipelines.settings import DataSettings, feature_locations

SUFFIXES = (".npz", ".safetensors", ".pt", ".pth")
FORMS = "a .npz, .safetensors, .pt or .pth file, or a folder of .npy files"
_SAMPLED_FOR_WIDTH = 25
_NUMPY_ERRORS = (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)


class Place(NamedTuple):
    """Where an example's frames may be: a key and, in seconds, perhaps a span."""

    key: str
    start: float = math.nan
    end: float = math.nan


def find(settings: DataSettings, folder: epath.Path) -> dict[str, epath.Path]:
    """Returns the path of each modality that `data.features` lists."""
    listed = settings.features
    if listed == "auto":
        named = [x.name for x in settings.modalities if x.kind == "features"]
        listed = ",".join(present_in(folder, None if settings.finds_features else named))
    found = {}
    for name, given in feature_locations(listed).items():
        if given:
            found[name] = locate(given, folder)
            if not found[name].exists():
                raise UserError(f"The {name} features should be {found[name]}, which is not there.")
        elif not (beside := present_in(folder, [name])):
            raise UserError(
                f"{folder} has no {name} features: {FORMS}, called {name}. "
                f"If they are elsewhere, say {name}=PATH in data.features."
            )
        else:
            found[name] = beside[name]
    return found


def given_paths(given: str, names: Collection[str]) -> dict[str, epath.Path]:
    """Reads `predict`'s --features, whose paths start from the working directory."""
    paths = feature_locations(given)
    for name, path in paths.items():
        if name not in names or not path:
            known = ",".join(f"{name}=PATH" for name in names) or "none"
            raise UserError(f"--features cannot have {name!r}. This run takes: {known}.")
    return {name: files.resolve(path) for name, path in paths.items()}


def beside(path: epath.Path, setting: str, names: Collection[str]) -> dict[str, epath.Path]:
    """Returns the features that go with a table to predict."""
    listed = {} if setting == "auto" else feature_locations(setting)
    paths: dict[str, epath.Path] = {}
    for name in names:
        named = locate(listed[name], path.parent) if listed.get(name) else None
        within = named and named.is_relative_to(path.parent) and named.exists()
        # An absolute path into a subfolder names the training data's, so those beside it win.
        outranked = named and named.parent != path.parent and _is_absolute(listed[name])
        near = present_in(path.parent, [name]) if outranked or not within else {}
        if near:
            paths |= near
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


def locate(given: str, folder: epath.Path) -> epath.Path:
    return files.resolve(folder / os.path.expanduser(given) if files.is_local(given) else given)


def present_in(folder: epath.Path, names: Collection[str] | None = None) -> dict[str, epath.Path]:
    """Returns a folder's feature files, or those of these modalities, by their lower-case stems."""
    found: dict[str, epath.Path] = {}
    for path in sorted(files.visible(folder), key=lambda path: path.name.lower()):
        name = path.stem.lower()
        if names is not None and name not in names:
            continue
        if path.suffix.lower() in SUFFIXES or _arrays_in(path):
            if name in found:
                raise UserError(
                    f"{folder} has both {found[name].name} and {path.name}. "
                    f"Choose one with {name}=FILE in data.features."
                )
            found[name] = path
    return found


def _arrays_in(folder: epath.Path) -> list[epath.Path]:
    return [path for path in files.visible(folder) if path.suffix == ".npy"]


def read_array(source: epath.Path | bytes) -> np.ndarray:
    path = "the array" if isinstance(source, bytes) else source
    with files.reading(path):
        try:
            content = source if isinstance(source, bytes) else source.read_bytes()
            array = np.load(io.BytesIO(content), allow_pickle=False)
        except _NUMPY_ERRORS:
            array = None
    if not isinstance(array, np.ndarray):
        raise UserError(f"{path} is damaged, or is no .npy file of numbers.")
    return array


@dataclasses.dataclass(frozen=True)
class NamedFeatures(features.Features, Media):
    """Those of `data.inputs`. Unless it is a key, a cell is a list of numbers or a .npy file."""

    @classmethod
    def read(cls, row: Sequence[Any], name: str, folder: str) -> Any:
        (cell,) = row
        try:
            if isinstance(cell, str) and cell.lstrip().startswith("["):
                # NumPy separates numbers by spaces alone.
                cell = json.loads(cell) if "," in cell else cell.strip(" []").split()
            return (
                np.array(cell, float) if isinstance(cell, list) else super().read(row, name, folder)
            )
        except BadCell:
            raise
        except (ValueError, TypeError, RecursionError):
            raise BadCell(f"its {name} is not a list of numbers, or of such lists") from None

    def listed(self, values: Any) -> list[Any]:
        return [values] if isinstance(values, str | bytes | os.PathLike) else super().listed(values)

    def fit(self, values: Iterable[tuple[str, Any]]) -> str:
        reads = (functools.partial(self._array, value) for _, value in values)
        return str(_usual_width(reads) or "")

    def encode(self, row: Row, rules: DataRules) -> tuple[features.Frames | None, bool]:
        value, width = self.value(row), int(dict(rules.fitted).get(self.name, 0))
        return None if value is None else self.decode(self._array(value), width), False

    @property
    def fingerprint(self) -> str:
        return f"{self.frames} frames"

    def _array(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return read_array(epath.Path(value))
        return read_array(value) if isinstance(value, bytes) else value


def _usual_width(reads: Iterable[Callable[[], Any]]) -> int | None:
    """The commonest, so that an odd first array does not put the blame on all the others."""
    widths: collections.Counter[int] = collections.Counter()
    for read in reads:
        with contextlib.suppress(UserError):  # Reported with the row that needs it.
            if width := features.checked(read(), None).shape[1]:
                widths[width] += 1
        if widths.total() == _SAMPLED_FOR_WIDTH:
            break
    return max(widths, key=widths.__getitem__, default=None)


class FeatureFile:
    """One modality's arrays, by key. Nothing is read before the first is asked for."""

    def __init__(self, name: str, path: epath.Path, width: int | None = None) -> None:
        self.name, self.path, self._given_width = name, path, width

    def open(self) -> Collection[str]:
        """Returns the keys."""
        return self._readers.keys()

    def file_of(self, key: str) -> str:
        return str(self.path / f"{key}.npy" if self._is_folder else self.path)

    def frames(self, places: Sequence[Place]) -> features.Frames:
        """Returns the frames at the first of the places that it has. An empty array has none."""
        place = next((place for place in places if place.key in self.open()), None)
        if place is None:
            keys = " or ".join(repr(place.key) for place in places)
            raise UserError(
                f"{self.path} has no {self.name} features for {keys} (its ids look like "
                f"{next(iter(self.open()))!r})"
            )
        described = f"the {self.name} features {place.key!r} in {self.path}"
        try:
            frames = features.checked(self._readers[place.key](), self._width)
        except UserError as error:
            raise UserError(f"{described} {error}") from None
        span = features.within(frames, place.start, place.end)
        if len(frames) and not len(span):
            raise UserError(
                f"{described} have {len(frames)} frames, at one a second, and none of them is "
                f"from {place.start:g} to {place.end:g} s"
            )
        return span

    @functools.cached_property
    def _is_folder(self) -> bool:
        return self.path.is_dir()

    @functools.cached_property
    def _width(self) -> int | None:
        return self._given_width or _usual_width(self._readers.values())

    @functools.cached_property
    def _readers(self) -> dict[str, Callable[[], Any]]:
        with files.reading(self.path):
            if self._is_folder:
                paths = _arrays_in(self.path)
                readers = {x.stem: functools.partial(_lazily, read_array, x) for x in paths}
            else:
                arrays = _load(self.path)
                readers = {
                    str(x): functools.partial(_lazily, arrays.__getitem__, x) for x in arrays
                }
        if not readers:
            raise UserError(f"{self.path} holds no arrays. The {self.name} features are {FORMS}.")
        return dict(readers)


def _lazily(read: Callable[[Any], Any], key: Any) -> Any:
    try:
        return read(key)
    except (UserError, *_NUMPY_ERRORS):
        raise UserError("are damaged, or are not an array of numbers") from None


def _load(path: epath.Path) -> Mapping[Any, Any]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} cannot hold features by id. Give {FORMS}.")
    if suffix == ".safetensors":
        return safetensors_file.load(path)
    try:
        if suffix == ".npz":
            arrays = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        else:
            arrays = torch_file.load(path)
    except _NUMPY_ERRORS:
        raise UserError(f"{path} is damaged, or is no .npz file.") from None
    if not isinstance(arrays, Mapping):
        raise UserError(f"{path} should hold a dict from each id to its array.")
    return arrays
