"""Writes and reads sweep.json, which lists the cells of a folder's latest sweep and their runs."""

import dataclasses
from collections.abc import Sequence

from data_pipelines.errors import UserError
from mmprompt_jax.config import schema
from mmprompt_jax.experiments.grid import Cell, Grid, Layout
from mmprompt_jax.runs.folder import SWEEP, RunFolder, with_absolute_paths


def write(workdir: RunFolder, grid: Grid, runs: Sequence[RunFolder]) -> None:
    """Stores a grid in the sweep's folder. `runs` has the folder of each cell's run."""
    cells = [
        {
            "axes": cell.axes,
            "run": run.path.name,
            "config": schema.values_of(with_absolute_paths(cell.settings)),
        }
        for cell, run in zip(grid.cells, runs, strict=True)
    ]
    workdir.write_json(SWEEP, {"layout": dataclasses.asdict(grid.layout), "cells": cells})


def read(workdir: RunFolder) -> tuple[Grid, list[RunFolder]]:
    """Returns the grid that a sweep's folder stores, and the folder of each cell's run."""
    content = workdir.read_json(SWEEP)
    try:
        entries = content["cells"]
        cells = [Cell(entry["axes"], schema.to_settings(entry["config"])) for entry in entries]
        runs = [RunFolder(workdir.path / entry["run"]) for entry in entries]
        return Grid(cells, Layout(**content["layout"])), runs
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{workdir.path / SWEEP} is damaged: {error!r}. Run the sweep again to rewrite it."
        ) from None
