"""Carries out a sweep: checks every cell of its grid, and then trains the unfinished runs.

The modules that train are imported where they are used, so that listing a grid is quick.
"""

import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath
from ml_collections import ConfigDict

from data_pipelines import progress
from data_pipelines.dataset import DataRules
from data_pipelines.errors import UserError
from mmprompt_jax.errors import Stopped
from mmprompt_jax.experiments import cell_runs, former_runs, sweep_file, workers
from mmprompt_jax.experiments.cell_runs import Run
from mmprompt_jax.experiments.grid import Grid, describe, expand
from mmprompt_jax.pretrained.revisions import StoredBackbone
from mmprompt_jax.runs import lock
from mmprompt_jax.runs.folder import FAILURE, MANIFEST, RESULTS, RunFolder

if TYPE_CHECKING:
    from mmprompt_jax.engine.resources import Resources

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Outcome:
    """Records what became of this worker's runs, by the names of their folders."""

    trained: list[str] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)  # They were finished already.
    elsewhere: list[str] = dataclasses.field(default_factory=list)  # Another worker took them.
    failed: dict[str, str] = dataclasses.field(default_factory=dict)  # Each has its cause.
    # The user's code that they use had been edited. Each is also in one of the lists above.
    stale: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        counts = f"Runs: {len(self.trained)} trained"
        if retrained := set(self.trained).intersection(self.stale):
            counts += f" ({len(retrained)} of them again, since their code was edited)"
        counts += f", {len(self.skipped)} already finished"
        if self.elsewhere:
            counts += f", {len(self.elsewhere)} left to other workers"
        if not self.failed:
            return f"{counts}."
        causes = "".join(f"\n  {name}: {cause}" for name, cause in self.failed.items())
        return f"{counts}, {len(self.failed)} failed:{causes}"


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Holds a grid whose cells have been given their runs in a folder, and can train them."""

    workdir: RunFolder
    grid: Grid
    runs: Sequence[Run]  # One for each cell, so a run that cells share is repeated.
    shard_runs: Sequence[Run]  # This worker's share of the runs, each once and in working order.

    @classmethod
    def create(cls, grid: Grid, workdir: epath.PathLike, shard: str | None) -> "Sweep":
        """Returns the sweep of a grid in a folder, without writing anything.

        Args:
          grid: The cells, from `expand`.
          workdir: The sweep's folder, which may be new or hold runs from an earlier launch.
          shard: This worker's share as "I/N". None takes it from Slurm, or else takes all.
        """
        folder = RunFolder(workdir)
        shard_index, shard_count = workers.shard_of(shard)
        if folder.is_local and folder.path.is_file():
            raise UserError(f"The workdir {folder.path} is a file.")
        if folder.has(MANIFEST):
            raise UserError(f"{folder.path} holds a single run. Give the sweep its own workdir.")
        runs = cell_runs.assign(grid.cells, folder)
        shard_runs = cell_runs.in_working_order(runs)[shard_index::shard_count]
        return cls(folder, grid, runs, shard_runs)

    def listing(self) -> str:
        """Returns the text of a dry run: each of this worker's cells with its state, and totals."""
        states = {
            run.name: "stale" if run.edited_files() else cell_runs.state_of(run.folder)
            for run in self.shard_runs
        }
        lines = [
            f"{states[run.name]:9}{describe(cell.axes)}"
            for cell, run in zip(self.grid.cells, self.runs, strict=True)
            if run.name in states
        ]
        return "\n".join([*lines, f"{len(lines)} cells in {len(states)} runs."])

    def validate(self, resources: "Resources") -> None:
        """Raises an error that names the first cell that does not suit its data or backbone."""
        from data_pipelines.store import prepare
        from mmprompt_jax.tasks.scoring_rules import scored_by
        from mmprompt_jax.training import setup

        task_of = functools.cache(prepare.task_of)
        for cell, run in zip(self.grid.cells, self.runs, strict=True):
            try:
                setup.validate(cell.settings, resources, run.folder)
                if (metric := cell.settings.train.metric) != "auto":
                    scored_by(task_of(cell.settings.data), metric)
            except UserError as error:
                raise UserError(f"In the cell {describe(cell.axes)}: {error}") from None

    def run(self) -> Outcome:
        """Checks the whole grid, writes sweep.json, and trains this worker's unfinished runs."""
        from mmprompt_jax.engine.resources import Resources
        from mmprompt_jax.runtime import processes

        launch_time = time.time()
        resources = Resources()
        processes.start(self.runs[0].settings.runtime)
        unfinished = [run for run in self.shard_runs if not run.is_done()]
        # This is settled at the launch, so that a sweep which is still running on older code
        # never sets aside what a later launch has trained meanwhile.
        stale = [run.name for run in unfinished if run.edited_files()]
        for run in self.runs:  # New runs use the models that the others did, wherever the hub is.
            if run.folder.has(MANIFEST):
                resources.hub_commits |= run.folder.read_manifest().hub_commits
        self.validate(resources)
        inherited_rules = self._inherited_rules()
        self._check_existing_runs(resources, inherited_rules)
        folders = [run.folder for run in self.runs]
        processes.on_leader(lambda: sweep_file.write(self.workdir, self.grid, folders))
        existing = {folder.path.name for folder in cell_runs.existing_runs(self.workdir)}
        if outside := existing - {run.name for run in self.runs}:
            logger.info(
                "%d runs here are not in this grid, so its report leaves them out.", len(outside)
            )

        skipped = [run.name for run in self.shard_runs if run not in unfinished]
        outcome = Outcome(skipped=skipped, stale=stale)
        for number, run in enumerate(progress.Bar("Sweep", unfinished, unit="runs"), 1):
            place = f"{number} of {len(unfinished)}"
            resources.data_rules = inherited_rules.get(cell_runs.data_and_backbone(run.settings))
            _try_to_train(run, resources, outcome, launch_time, place)
            gc.collect()  # A finished job's arrays are held in reference cycles.
        return outcome

    def _inherited_rules(self) -> dict[Hashable, DataRules]:
        """Returns the data rules of existing runs of version 2, by `cell_runs.data_and_backbone`.

        New runs in the sweep take these over, since later versions read and split the same data
        differently. Version 1 is not passed on, since it may put duplicates into different splits.
        """
        rules = {}
        for run in self.runs:
            manifest = run.manifest_to_resume()
            if manifest and manifest.data_rules.version == 2:
                rules[cell_runs.data_and_backbone(run.settings)] = manifest.data_rules
        return rules

    def _check_existing_runs(
        self, resources: "Resources", inherited_rules: Mapping[Hashable, DataRules]
    ) -> None:
        """Raises an error if a run that was started earlier can no longer be compared."""
        inputs_of_new_runs = {
            cell_runs.data_and_backbone(run.settings)
            for run in self.runs
            if run.manifest_to_resume() is None
        }
        # Going backwards leaves `resources` holding what the first run needs.
        for run in reversed(cell_runs.in_working_order(self.runs)):
            inputs = cell_runs.data_and_backbone(run.settings)
            beside_new_runs = inputs in inputs_of_new_runs
            _check_up_to_date(run, resources, beside_new_runs, inherited_rules.get(inputs))


def sweep(
    config: str | ConfigDict,
    workdir: epath.PathLike,
    overrides: Mapping[str, Any] | None = None,
    axes: Mapping[str, Sequence[Any]] | None = None,
    shard: str | None = None,
    folds: int | None = None,
) -> Outcome:
    """Trains every cell of a grid that is not finished yet, or whose code has been edited.

    Args:
      config: A config file, a shipped config's name or a ConfigDict. A file may declare a grid.
      workdir: The sweep's folder, in which each run gets a folder of its own.
      overrides: Values by dotted key for every cell.
      axes: The values to try for each key, which are crossed with the config's own grid.
      shard: This worker's share of the runs, as "I/N".
      folds: If given, every cell is cross-validated in so many folds.

    Returns:
      What became of each run. One that fails is listed there, and does not stop the others.
    """
    return Sweep.create(expand(config, overrides, axes, folds), workdir, shard).run()


def _check_up_to_date(
    run: Run, resources: "Resources", beside_new_runs: bool, new_rules: DataRules | None
) -> None:
    """Raises an error if an existing run's data or backbone has changed since it was trained.

    A run from an earlier release keeps that release's way of reading them. If new runs are to be
    compared with it (`beside_new_runs`), their way must give the same data and backbone too. They
    read the data by `new_rules`, or without those by today's.
    """
    manifest = run.manifest_to_resume()
    if manifest is None:
        return

    def what_differs(backbone: StoredBackbone | None, rules: DataRules | None) -> str | None:
        """Returns "backbone", "data" or None. The arguments choose a run's rules, or today's."""
        pretrained = resources.pretrained(run.settings, backbone)
        if manifest.backbone_fingerprint != pretrained.fingerprint:
            return "backbone"
        preprocessor = pretrained.preprocessor(pretrained.tokenizer)
        data = resources.dataset(run.settings.data, dataclasses.replace(preprocessor, rules=rules))
        is_same = data.rules.white_level == manifest.data_rules.white_level
        return None if is_same and data.fingerprint == manifest.data_fingerprint else "data"

    if part := what_differs(manifest.backbone, manifest.data_rules):
        raise UserError(
            f"The {part} has changed since {run.folder.path} was trained, so its results are out "
            f"of date. Choose another workdir, or go back to the former {part}."
        )
    # New runs that start from another read the backbone as that one did, and so as this one does.
    new_backbone = manifest.backbone if run.settings.train.init_from else None
    if beside_new_runs and (part := what_differs(new_backbone, new_rules)):
        raise UserError(
            f"{run.folder.path} keeps an earlier release's rules for the {part}, so new runs "
            "could not be compared with it. Choose another workdir for the whole sweep."
        )


def _try_to_train(
    run: Run, resources: "Resources", outcome: Outcome, launch_time: float, place: str
) -> None:
    """Trains a run unless another worker has taken it, and records in `outcome` what happened.

    A failure is written into the run's folder and not raised, so that the sweep goes on.
    """
    import jax

    from mmprompt_jax.runtime import processes
    from mmprompt_jax.training import job

    folder = run.folder
    is_single_host = jax.process_count() == 1
    # Hosts that work as one must all take the same path, so they leave this to the run's lock.
    if is_single_host and (run.is_done() or _failed_since(folder, launch_time)):
        outcome.elsewhere.append(run.name)
        return
    logger.info("Run %s: %s", place, run.name)
    try:
        if run.name in outcome.stale:
            processes.on_leader(lambda: former_runs.set_aside(run))
        had_results = folder.has(RESULTS)
        results = job.train(run.settings, folder.path, resources)
    except lock.Busy:
        logger.info("Another worker has it.")
        outcome.elsewhere.append(run.name)
    except Stopped:
        raise
    except Exception as error:
        is_user_error = isinstance(error, UserError)
        if not (is_single_host or is_user_error):
            raise  # The other hosts know nothing of it, and are waiting inside this run.
        cause = str(error) if is_user_error else repr(error)
        outcome.failed[run.name] = cause
        if processes.is_leader():
            logger.error("It failed: %s", cause, exc_info=not is_user_error)
            folder.write_json(FAILURE, {"cause": cause, "time": time.time()})
    else:
        # Only the job can tell that a run has no test scores because the data has no test labels.
        if had_results and "test" not in results:
            outcome.skipped.append(run.name)
        else:
            outcome.trained.append(run.name)
        if processes.is_leader():
            (folder.path / FAILURE).unlink(missing_ok=True)


def _failed_since(folder: RunFolder, launch_time: float) -> bool:
    """Returns whether the run has failed during this launch. A later launch tries it again."""
    return folder.has(FAILURE) and folder.read_json(FAILURE)["time"] > launch_time
