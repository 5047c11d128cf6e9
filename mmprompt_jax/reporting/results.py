"""Reads what the cells of a sweep have scored, and groups the cells that differ only in seed."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from data_pipelines.errors import UserError
from mmprompt_jax.config import Settings, defaults, schema, sections
from mmprompt_jax.experiments import cell_runs
from mmprompt_jax.experiments.grid import FOLD, Cell, keys_of
from mmprompt_jax.reporting import bootstrap, results_file, wording
from mmprompt_jax.reporting.wording import METHOD, METHOD_AXES
from mmprompt_jax.runs import calibration, masks, training_rows
from mmprompt_jax.runs.calibration import Calibration
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import FAILURE, Manifest, RunFolder, may_change_on_resuming
from mmprompt_jax.tasks import metrics, scoring

# Scores on different data, or by different metrics, never share a panel.
DATA_AXES = ("data.name", "data.path", "train.metric")
# The coordinate of a setting that is None, and so leaves the choice to the code. A coordinate of
# None means that the axis does not apply.
AUTOMATIC = "auto"
ALL_FOLDS = "all"  # The fold of a cell that pools those of a cross-validation.


@dataclasses.dataclass(frozen=True)
class FinishedCell:
    """Holds a cell whose run has finished, with its scores."""

    cell: Cell
    folder: RunFolder
    manifest: Manifest
    results_json: dict[str, Any]
    split: str  # "test", or "val" for a run that was not tested.
    # That split's `scoring.summarize` at the cell's own missing rule, which may not be the run's.
    summary: dict[str, Any]

    @property
    def calibrated_score(self) -> float | None:
        """Returns the score of all examples after calibration, or None if the cell has none."""
        return self.summary.get("calibrated", {}).get("all")

    @property
    def caveats(self) -> list[str]:
        """Returns a sentence for each thing that may distort the score."""
        return scoring.caveats(self.results_json, self.split)

    @property
    def method_share(self) -> float:
        """Returns the fraction of all the model's parameters that its methods add."""
        counts = self.results_json["parameters"]
        added = counts["trainable"] - counts.get("head", 0) - counts.get("backbone", 0)
        return added / max(counts["trainable"] + counts["frozen"], 1)

    def logits(self) -> CaseLogits:
        """Reads the test examples' logits in every missing case."""
        return stored_logits(self.folder)

    def cases(self) -> Int[np.ndarray, "N"]:
        """Returns each test example's missing case, under the cell's own rule."""
        return scored_cases(self.cell.settings, self.manifest, self.logits())

    def scorer(self) -> metrics.Scorer:
        """Returns the scorer of the test predictions in those cases, by the main metric."""
        logits = self.logits()
        assert logits.index.labels is not None
        return metrics.scorer(self.manifest.task, logits.select(self.cases()), logits.index.labels)

    def independent_units(self) -> Int[np.ndarray, "N"]:
        """Returns the unit of each test example, such as its group, which is resampled whole."""
        return bootstrap.independent_units(self.logits().index)

    def calibration(self) -> Calibration | None:
        """Returns the calibration that the cell's settings ask for, if any."""
        return _calibration_for(self.cell.settings, self.folder, self.manifest)


@dataclasses.dataclass(frozen=True)
class UnfinishedCell:
    """Holds a cell that has no usable results, and says why."""

    cell: Cell
    folder: RunFolder
    state: str  # "new", "started", "failed", "stale", "replaced" or "imported".
    cause: str = ""


@dataclasses.dataclass
class SeedGroup:
    """Holds the cells that differ only in their seed. They make one score in a table or figure."""

    # The group's value on each axis that varies in the sweep. It is None on an axis that has no
    # meaning for the group, as the prompt length has none without prompts.
    coordinates: dict[str, Any]
    settings: Settings  # Those of its first cell.
    seeds: int = 0  # The number of its cells, whether finished or not.
    finished: list[FinishedCell] = dataclasses.field(default_factory=list)

    def at(self, axes: Iterable[str]) -> tuple[Any, ...]:
        """Returns the group's coordinates on these axes."""
        return tuple(self.coordinates[axis] for axis in axes)

    @property
    def metric(self) -> wording.MetricFormat:
        """Returns how the group's main metric is written. It needs a finished cell."""
        return wording.MetricFormat(self.finished[0].manifest.task.metric)

    @property
    def tested(self) -> bool:
        """Returns whether all its finished cells were scored on the test split."""
        return all(cell.split == "test" for cell in self.finished)

    @property
    def trained_on_hidden_inputs(self) -> bool:
        """Returns whether its method read, in training, the inputs that the missing rule hid."""
        return any(cell.results_json.get("trained_on_hidden_inputs") for cell in self.finished)

    @property
    def folds(self) -> int:
        """Returns the number of folds that each of its scores pools, or 0 if none are pooled."""
        is_pooled = self.finished and self.finished[0].cell.axes.get(FOLD) == ALL_FOLDS
        return self.settings.data.folds if is_pooled else 0

    @functools.cached_property
    def interval(self) -> bootstrap.Estimate | None:
        """Returns the mean pooled score with its 95% interval, or None without pooled folds."""
        if not self.folds:
            return None
        scorers = [cell.scorer() for cell in self.finished]
        return bootstrap.mean_over_seeds(scorers, self.finished[0].independent_units())

    def scores(self, case: str = "all") -> Float[np.ndarray, "seeds"]:
        """Returns each finished cell's main score in a missing case, or NaN where it has none."""
        return np.array([cell.summary["scores"][case] for cell in self.finished], float)


def read(cell: Cell, folder: RunFolder) -> FinishedCell | UnfinishedCell:
    """Returns a cell's scores from its run's folder, or the reason why that has none for it."""
    state = cell_runs.state_of(folder)
    if state == "failed":
        cause = folder.read_json(FAILURE).get("cause", "")
        return UnfinishedCell(cell, folder, state, str(cause))
    if state != "finished":
        return UnfinishedCell(cell, folder, state)

    manifest = folder.read_manifest()
    results_json = results_file.read(folder)
    if not folder.is_current(results_json.get("checkpoint", "")):
        cause = "Its results are of other checkpoints than those now in its folder."
        return UnfinishedCell(cell, folder, "replaced", cause)
    if edited_files := cell_runs.edited_files(manifest.settings, cell.settings):
        cause = f"{edited_files} has been edited since the run in its folder was trained."
        return UnfinishedCell(cell, folder, "stale", cause)
    if key := _first_differing_key(cell.settings, manifest.settings):
        cause = f"The run in its folder was trained with a different {key}."
        return UnfinishedCell(cell, folder, "replaced", cause)
    requested = [name for name, is_on in vars(cell.settings.calibration).items() if is_on]
    if not all(getattr(manifest.settings.calibration, name) for name in requested):
        return UnfinishedCell(cell, folder, "started", "Its run is not calibrated yet.")

    split = "test" if cell.settings.train.test and "test" in results_json else "val"
    if split == "test" or calibration.applies(cell.settings.calibration, manifest.task):
        summary = summarize(folder, manifest, cell.settings, split)
    else:  # A run stores the logits of its validation split only for calibration.
        summary = {
            "scores": results_json["val"],
            "metrics": results_json["metrics"]["val"],
            "counts": results_json["counts"]["val"],
        }
    return FinishedCell(cell, folder, manifest, results_json, split, summary)


def summarize(
    folder: RunFolder, manifest: Manifest, settings: Settings, split: str = "test"
) -> dict[str, Any]:
    """Scores a run's stored logits by the missing rule and the calibration of `settings`.

    These are a cell's settings, which may differ from those of the run that it shares.
    """
    logits = stored_logits(folder, split)
    cases = scored_cases(settings, manifest, logits, split)
    summary = logits.summarize(manifest.task, manifest.modalities, cases)
    if fitted := _calibration_for(settings, folder, manifest):
        summary["calibrated"] = fitted.scores(manifest.task, manifest.modalities, logits, cases)
    return summary


def stored_logits(folder: RunFolder, split: str = "test") -> CaseLogits:
    """Reads a run's logits for a split. They are not kept, since a sweep's can fill the memory."""
    logits = CaseLogits.load(folder, split)
    if logits is None:
        raise UserError(
            f"{folder.path} has lost its logits. `evaluate --split={split}` writes them again."
        )
    return logits


def scored_cases(
    settings: Settings, manifest: Manifest, logits: CaseLogits, split: str = "test"
) -> Int[np.ndarray, "N"]:
    """Returns the missing case of each example of a split, under these settings' rule and seed."""
    return masks.cases_of(settings, logits.index, manifest.modalities, split, settings.seed)


def check_comparable(cells: Iterable[FinishedCell]) -> None:
    """Raises an error if runs that name the same data and backbone did not get the same ones."""
    first_by_inputs: dict[object, FinishedCell] = {}
    for cell in cells:
        first = first_by_inputs.setdefault(cell_runs.data_and_backbone(cell.cell.settings), cell)
        if cell.manifest.data_fingerprint != first.manifest.data_fingerprint:
            part = "data"
        elif cell.manifest.backbone_fingerprint != first.manifest.backbone_fingerprint:
            part = "backbone"
        else:
            continue
        raise UserError(
            f"The {part} changed between {first.folder.path} and {cell.folder.path}. "
            "Delete the runs that are out of date, and run the sweep again."
        )


def group_by_seed(cells: Sequence[FinishedCell | UnfinishedCell]) -> list[SeedGroup]:
    """Gathers the cells that differ only in their seed into groups, in the order of the grid.

    Any folds must have been pooled first, by `cross_validation.pool`, or they count as an axis.
    """
    axes = dict.fromkeys(axis for entry in cells for axis in _axes_of_group(entry.cell))
    points = [_coordinates(entry.cell, axes) for entry in cells]
    varied = [axis for axis in points[0] if _tells_apart(axis, points, cells[0].cell.settings)]
    if all(axis in DATA_AXES for axis in varied):  # A figure needs something for its x axis.
        varied.append(METHOD)

    groups: dict[tuple[Any, ...], SeedGroup] = {}
    counted = set()
    for entry, point in zip(cells, points, strict=True):
        coordinates = {axis: point[axis] for axis in varied}
        key = tuple(coordinates.values())
        group = groups.setdefault(key, SeedGroup(coordinates, entry.cell.settings))
        # A grid may reach one model by two ways, as by a switch that has no effect on some method.
        seed = entry.cell.settings.seed
        if (key, seed) in counted:
            continue
        counted.add((key, seed))
        group.seeds += 1
        if isinstance(entry, FinishedCell):
            group.finished.append(entry)
    return list(groups.values())


def value_on(axis: str, cell: Cell, if_automatic: Any = None) -> Any:
    """Returns a cell's value on an axis of its sweep, or None if the axis does not apply to it.

    A cell that was not declared with this axis has the value in its settings. The axis does not
    apply if it is a setting of a method that is switched off, as `prompt.length` is in a baseline
    without prompts. For a setting that applies and is None, it returns `if_automatic`.
    """
    if axis in cell.axes:
        value = cell.axes[axis]
    elif _applies(axis, cell.settings):
        # An axis such as `missing.rate` sets one key for each split. The first is that of training.
        value = schema.values_of(cell.settings)[keys_of(axis)[0]]
    else:
        return None
    return if_automatic if value is None else value


def _applies(axis: str, settings: Settings) -> bool:
    """Returns whether an axis names a setting that exists, and whose method is switched on."""
    if axis in sections.idle_keys(settings) or keys_of(axis)[0] not in schema.values_of(settings):
        return False
    # A key can have an effect though its method is off: the enlarged head sizes itself by
    # `prompt.length`. That cell has no prompts all the same, and so no prompt length.
    section = axis.partition(".")[0]
    is_off = section in defaults.METHODS and not sections.methods(settings, [section])
    return not is_off or axis in sections.switches()


def _axes_of_group(cell: Cell) -> list[str]:
    """Returns a cell's axes, without the seed and any pooled folds."""
    is_pooled = cell.axes.get(FOLD) == ALL_FOLDS
    repeats = ("seed", FOLD) if is_pooled else ("seed",)
    return [axis for axis in cell.axes if axis not in repeats]


def _coordinates(cell: Cell, axes: Iterable[str]) -> dict[str, Any]:
    """Returns a cell's value on each axis, with those that choose methods merged into `METHOD`."""
    other_axes = [axis for axis in axes if axis not in METHOD_AXES]
    coordinates = {axis: value_on(axis, cell, AUTOMATIC) for axis in other_axes}
    for section in sections.user_sections(cell.settings):
        if not section.title:  # It is off, so the cell is a baseline for all of its values.
            coordinates |= {axis: None for axis in axes if axis.startswith(f"{section.name}.")}
    return coordinates | {METHOD: wording.method_of(cell.settings)}


def _tells_apart(axis: str, points: Sequence[dict[str, Any]], settings: Settings) -> bool:
    """Returns whether a report needs an axis to tell these points apart.

    It does not need a method's setting of which each method has at most one value, such as a weight
    that is 0 for off and 1 for on. `METHOD` then says the same, and keeps the points in one panel.
    """
    if not wording.is_of_section(axis, settings):
        return len({point[axis] for point in points}) > 1
    values_by_method: dict[str, set[Any]] = {}
    for point in points:
        if point[axis] is not None:
            values_by_method.setdefault(point[METHOD], set()).add(point[axis])
    return any(len(values) > 1 for values in values_by_method.values())


def _first_differing_key(requested: Settings, trained: Settings) -> str | None:
    """Returns a key by which a run was trained otherwise than requested, if there is one."""
    trained_values = cell_runs.training_values(trained)
    for key, value in cell_runs.training_values(requested).items():
        if value != trained_values.get(key) and not may_change_on_resuming(key):
            return key
    return None


def _calibration_for(
    settings: Settings, folder: RunFolder, manifest: Manifest
) -> Calibration | None:
    """Returns the calibration that `settings` ask for: the run's stored one, or one fitted now."""
    if settings.calibration == manifest.settings.calibration:
        return Calibration.load(folder)
    if not calibration.applies(settings.calibration, manifest.task):
        return None
    val_logits = stored_logits(folder, "val")
    return calibration.fit(
        settings.calibration,
        manifest.task,
        val_logits,
        scored_cases(settings, manifest, val_logits, "val"),
        manifest.class_weights,
        training_rows.prior_logits(folder),
    )
