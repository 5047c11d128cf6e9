"""Every example's logits in every case. Any missing type, rate and seed is a selection of them."""

import dataclasses
import io
import zipfile
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import missing
from data_pipelines.dataset import Index, Task
from data_pipelines.errors import UserError
from mmprompt_jax.runs.folder import FORMAT_VERSION, RunFolder, check_version
from mmprompt_jax.tasks import metrics, scoring


@dataclasses.dataclass(frozen=True)
class CaseLogits:
    index: Index
    logits: Float[np.ndarray, "N K C"]  # NaN where an example really lacks what the case needs.
    origin: str  # The checkpoint and the data that they came from.

    def select(self, cases: Int[np.ndarray, "N"]) -> Float[np.ndarray, "N C"]:
        return self.logits[np.arange(len(cases)), cases]

    def summarize(
        self, task: Task, modalities: tuple[str, ...], cases: Int[np.ndarray, "N"]
    ) -> dict[str, Any]:
        """Adds "every_case" to the summary: the score of all complete examples in each case."""
        labels, complete = self.index.labels, self.index.cases == missing.COMPLETE
        assert labels is not None
        found = scoring.summarize(task, modalities, self.select(cases), labels, cases)
        found["every_case"] = {
            name: metrics.scores(task, self.logits[complete, case], labels[complete])[task.metric]
            for case, name in enumerate(missing.case_names(modalities))
            if complete.any()
        }
        if self.index.kinds is not None:
            found["by_type"] = metrics.scores_by_kind(
                task, self.select(cases), labels, self.index.kinds
            )
        return found

    def save(self, folder: RunFolder, split: str) -> None:
        columns = {f.name: getattr(self.index, f.name) for f in dataclasses.fields(self.index)}
        arrays: dict[str, Any] = {name: x for name, x in columns.items() if x is not None}
        data = io.BytesIO()
        np.savez(
            data, format_version=FORMAT_VERSION, logits=self.logits, origin=self.origin, **arrays
        )
        folder.write_bytes(f"logits/{split}.npz", data.getvalue())

    @classmethod
    def load(cls, folder: RunFolder, split: str) -> "CaseLogits | None":
        path = folder.path / f"logits/{split}.npz"
        if not path.exists():
            return None
        try:
            stored = dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
        except (zipfile.BadZipFile, ValueError, EOFError):
            raise UserError(f"{path} is damaged. Delete it, and evaluate the run again.") from None
        check_version(stored.pop("format_version"), path)
        logits, origin = stored.pop("logits"), str(stored.pop("origin"))
        return cls(Index(**stored), logits, origin)
