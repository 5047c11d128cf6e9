"""sweep.json: the cells that the latest `sweep` in a folder asked for, and their runs."""

import dataclasses
from collections.abc import Sequence

from data_pipelines.errors import UserError
from mmprompt_jax.config import schema
from mmprompt_jax.experiments.grid import Cell, Grid, Layout
from mmprompt_jax.runs.folder import RunFolder, with_absolute_paths

SWEEP = "sweep.json"


def write(workdir: RunFolder, grid: Grid, runs: Sequence[RunFolder]) -> None:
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
    content = workdir.read_json(SWEEP)
    try:
        cells = [Cell(x["axes"], schema.to_settings(x["config"])) for x in content["cells"]]
        runs = [RunFolder(workdir.path / x["run"]) for x in content["cells"]]
        return Grid(cells, Layout(**content["layout"])), runs
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{workdir.path / SWEEP} is damaged: {error!r}. Run the sweep again to rewrite it."
        ) from None
