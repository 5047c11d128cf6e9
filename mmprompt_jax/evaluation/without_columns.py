"""Predicts test rows with each column of a table input left empty in turn.

A table is one input, so the stored logits of the missing cases say nothing of its columns. This
takes a pass over the rows for each column. So it is done for the first report and not in training,
and the result is kept with the run.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import progress
from data_pipelines.dataset import Example, Index, Split
from data_pipelines.errors import UserError
from data_pipelines.modalities.table import schema_of
from data_pipelines.store import prepare
from mmprompt_jax.config import sections
from mmprompt_jax.engine import inference
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.engine.resources import Resources
from mmprompt_jax.runs import trained
from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import LOGITS, CannotWrite, Manifest, RunFolder
from mmprompt_jax.runtime import processes

MOST_ROWS = 2000  # Of more test rows, a random sample is taken.


@dataclasses.dataclass(frozen=True)
class ColumnLogits:
    """Holds the logits of the test rows that have a table input, with and without each column.

    Attributes:
        positions: The rows' positions in the test split.
        whole: Their logits with all that they have in the data.
        without: Their logits with one column empty, for each column in order.
    """

    positions: Int[np.ndarray, "n"]
    whole: Float[np.ndarray, "n C"]
    without: Float[np.ndarray, "columns n C"]


@dataclasses.dataclass(frozen=True)
class _WithEmptyColumn:
    """Wraps a `Split` of which only rows with a table input are read, and empties one column."""

    split: Split
    table: str
    column: int
    empty_row: Float[np.ndarray, "columns 2"]  # The encoding of a row of empty cells.

    @property
    def index(self) -> Index:
        """The index of the wrapped split."""
        return self.split.index

    def read(self, requests: Iterable[tuple[int, int]]) -> Iterator[Example]:
        """Yields each (position, case) with the column empty."""
        for example in self.split.read(requests):
            cells = np.array(example[self.table])
            cells[self.column] = self.empty_row[self.column]
            yield {**example, self.table: cells}

    def text(self, position: int, modality: str = "text") -> str:
        """Returns a text of the wrapped split."""
        return self.split.text(position, modality)


def columns_by_table(manifest: Manifest) -> dict[str, list[str]]:
    """Returns the names of the columns of each table input that has more than one."""
    fitted = dict(manifest.data_rules.fitted)
    names = {}
    for modality in manifest.settings.data.modalities:
        if modality.kind == "table":
            names[modality.name] = [each.name for each in schema_of(fitted[modality.name]).columns]
    return {table: columns for table, columns in names.items() if len(columns) > 1}


def column_logits(
    folder: RunFolder, manifest: Manifest, test_logits: CaseLogits, table: str, trust_code: bool
) -> ColumnLogits:
    """Returns the logits without each column of a table input, from the run's folder if it can.

    Args:
        folder: The run's folder.
        manifest: The result of `trained.read_manifest` for it.
        test_logits: Its stored logits of the test split, in which some row has the input.
        table: The name of the input.
        trust_code: Whether code of the user's that the run names may be imported.

    Raises:
        UserError: If they are not stored, and the model or its data cannot be opened.
    """
    bit = manifest.modalities.index(table)
    name = f"{LOGITS}/columns_of_input_{bit}.npz"
    origin = f"{test_logits.origin}, checkpoint {test_logits.checkpoint}"
    if folder.has(name):
        arrays = folder.read_arrays(name, "make the report again")
        if str(arrays.pop("origin")) == origin:
            return ColumnLogits(**arrays)

    with_table = np.flatnonzero(test_logits.index.cases >> bit & 1 == 0)
    positions = np.sort(np.random.default_rng(0).permutation(with_table)[:MOST_ROWS])
    computed = _compute(folder, manifest, table, positions, trust_code)
    with contextlib.suppress(CannotWrite):
        folder.write_arrays(name, {"origin": origin, **vars(computed)})
    return computed


def _compute(
    folder: RunFolder,
    manifest: Manifest,
    table: str,
    positions: Int[np.ndarray, "n"],
    trust_code: bool,
) -> ColumnLogits:
    """Opens the run, and predicts the test rows at these positions without each column."""
    settings = manifest.settings
    prepare.open_source(settings.data)  # Refuses a bad path before any weights are read.
    sections.import_user_code(settings, trust_code)
    processes.use_compilation_cache(settings.runtime)
    resources = Resources()
    run = trained.open_run(folder, manifest, resources)
    # The fingerprint alone could find the same rows prepared for another tokenizer or length.
    dataset = resources.dataset(settings.data, run.preprocessor)
    if dataset.fingerprint != manifest.data_fingerprint:
        raise UserError("The data has changed since the run was trained.")

    schema = schema_of(dict(manifest.data_rules.fitted)[table])
    test = dataset.splits["test"]
    # All the passes share one plan, and so their compiled programs and the encoders' outputs.
    loop = inference.plan_inference(
        run.engine,
        run.params,
        test,
        test.index.cases[positions],
        positions=positions,
        cache=ActivationCache(settings, manifest.backbone_fingerprint, dataset),
        shapes_from=[test, dataset.splits["val"]],
    )
    empty_row = schema.array([column.encode("", lambda: False) for column in schema.columns])
    without = []
    for column in progress.Bar("Ranking", range(len(schema.columns)), unit="columns"):
        split = _WithEmptyColumn(loop.split, table, column, empty_row)
        without.append(dataclasses.replace(loop, split=split).run(run.params))
    return ColumnLogits(positions, loop.run(run.params), np.array(without))
