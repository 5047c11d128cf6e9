"""Decides what the report of a run or a sweep holds, and has its files written."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from data_pipelines.errors import UserError
from mmprompt_jax.experiments import sweep_file
from mmprompt_jax.experiments.grid import Cell, Layout, Values, describe
from mmprompt_jax.reporting import (
    baselines,
    cross_validation,
    overview,
    page,
    results,
    results_csv,
    score_table,
    single_run,
    sweep_figures,
    sweep_tables,
    wording,
)
from mmprompt_jax.reporting.axis_names import AxisNames
from mmprompt_jax.reporting.figures import Figure
from mmprompt_jax.reporting.report_table import ReportTable
from mmprompt_jax.reporting.results import FinishedCell, SeedGroup, UnfinishedCell
from mmprompt_jax.runs.folder import MANIFEST, PAGE, SWEEP, RunFolder


@dataclasses.dataclass(frozen=True)
class ReportContent:
    """Holds all that a report shows, before any of it is drawn or written."""

    facts: Mapping[str, str]  # The short list at the top of the page, by heading.
    parts: Sequence[page.Part]
    cells: Sequence[FinishedCell | UnfinishedCell]  # Each is a row of results.csv.


def report(
    workdir: epath.PathLike,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    against: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
) -> epath.Path:
    """Writes the report of a run or a sweep into its folder, from whatever has finished.

    Args:
      workdir: The folder of a run or of a sweep.
      overrides: For a single run, the settings that say where its data or backbone has moved.
      trust_code: For a single run, whether to check and import the user's classes that it names.
        A report needs them only to rank the columns of a table input.
      against: For a sweep, the values of the baseline cell, as in `{"prompt.kind": "input"}`.
      names: For a sweep, new names for its axes and their values, by the text that the report
        would show, as in `{"No prompts": "Baseline"}`. An axis may also be given by its key.

    Returns:
      The path of report.html. Beside it are results.csv, figures/ and tables/.
    """
    folder = RunFolder(workdir)
    if folder.has(SWEEP):
        if overrides:
            raise UserError("A sweep's report reads only its own folder, and takes no settings.")
        content = of_sweep(folder, against, names)
    elif folder.has(MANIFEST):
        if against:
            raise UserError(f"{folder.path} is a single run, with no cells to compare against.")
        if names:
            raise UserError(f"{folder.path} is a single run, with no axes to rename.")
        content = of_run(folder, overrides or {}, trust_code)
    else:
        raise UserError(
            f"{folder.path} is neither a run nor a sweep: it has no {MANIFEST} or {SWEEP}."
        )
    page.write(folder, content.facts, content.parts)
    results_csv.write(folder, content.cells)
    return folder.path / PAGE


def of_sweep(
    folder: RunFolder, against: Values | None = None, renamed: Mapping[str, str] | None = None
) -> ReportContent:
    """Returns the content of a sweep's report. `renamed` is what `report` calls `names`."""
    grid, run_folders = sweep_file.read(folder)
    cells = list(map(results.read, grid.cells, run_folders))
    finished = [cell for cell in cells if isinstance(cell, FinishedCell)]
    results.check_comparable(finished)
    by_seed = cross_validation.pool(cells)
    groups = results.group_by_seed(by_seed)
    names = AxisNames.of(groups, {**grid.layout.names, **(renamed or {})})
    # The layout's names are not checked, since the user may have narrowed its grid.
    names.check_known(list(renamed or {}), groups)
    comparisons = baselines.compare(groups, _baseline_values(groups, against, grid.layout, names))
    cell_settings = [cell.settings for cell in grid.cells]

    parts: list[ReportTable | Figure] = [
        score_table.scores(groups, comparisons, grid.layout, names)
    ]
    if any(group.finished for group in groups):  # A seed needs all its folds for a score.
        parts += [
            sweep_figures.scores(groups, grid.layout, names),
            sweep_tables.published(groups, names),
            sweep_tables.against_baseline(groups, comparisons, names),
            *sweep_figures.robustness_curves(groups, names),
            sweep_tables.cases(groups, names),
        ]
    parts += [
        sweep_tables.unfinished(cells),
        overview.settings_table(cell_settings, names.modalities),
    ]
    not_empty = [part for part in parts if isinstance(part, Figure) or part.rows]
    facts = overview.facts(cell_settings, names.modalities)
    facts["Cells"] = f"{len(finished)} of {len(cells)} finished"
    pooled = [cell for cell in by_seed if isinstance(cell, cross_validation.PooledCell)]
    return ReportContent(facts, not_empty, [*cells, *pooled])


def of_run(folder: RunFolder, overrides: Values, trust_code: bool = False) -> ReportContent:
    """Returns the content of a single run's report. The arguments are as for `report`."""
    from mmprompt_jax.runs import trained

    settings = folder.read_manifest().settings  # The report shows these, without the overrides.
    manifest = trained.read_manifest(folder, overrides, trust_code or None)
    cell = results.read(Cell({"seed": settings.seed}, manifest.settings), folder)
    facts = overview.facts([settings], manifest.modalities)
    facts["Method"] = wording.method_of(settings)
    if isinstance(cell, FinishedCell):
        counts = cell.results_json["parameters"]
        facts["Parameters"] = f"{counts['trainable']:,} trained, {counts['frozen']:,} frozen"
    else:
        if manifest.data_fingerprint is None:  # Its weights came from elsewhere, with no data.
            cell = dataclasses.replace(cell, state="imported")
        facts["State"] = f"{cell.state}: {cell.cause}" if cell.cause else cell.state

    parts: list[page.Part] = list(single_run.parts(folder, manifest, trust_code))
    published = sweep_tables.published(
        results.group_by_seed([cell]), AxisNames(manifest.modalities, {})
    )
    if published.rows:
        parts.insert(1, published)  # It follows the run's own scores.
    parts.append(overview.settings_table([settings], manifest.modalities))
    return ReportContent(facts, parts, [cell])


def _baseline_values(
    groups: Sequence[SeedGroup], against: Values | None, layout: Layout, names: AxisNames
) -> Values:
    """Returns the values that baselines must have: the user's choice, the grid's, or none.

    Raises:
      UserError: If the user's choice leaves nothing to compare, as all groups have it or none.
    """
    if not against:
        # The user may have narrowed the grid to cells that do not include its own choice.
        is_present = any(baselines.matches(group, layout.against) for group in groups)
        return layout.against if is_present else {}
    if wording.METHOD in against:  # The user may have copied a title that was renamed.
        titles = [wording.method_of(group.settings) for group in groups]
        originals = {names.value(wording.METHOD, title): title for title in titles}
        requested = against[wording.METHOD]
        against = {**against, wording.METHOD: originals.get(requested, requested)}
    matching = [group for group in groups if baselines.matches(group, against)]
    if len(matching) in (0, len(groups)):
        available = dict.fromkeys(
            describe({axis: value})
            for group in groups
            for axis, value in group.coordinates.items()
            if value is not None
        )
        raise UserError(
            f"To compare against {describe(against)}, some cells must have that and some not. "
            f"They have: {', '.join(available)}."
        )
    return against
