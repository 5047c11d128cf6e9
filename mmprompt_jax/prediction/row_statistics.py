"""Holds what a run's rows tell about its predictions, in a form that holds none of those rows."""

import dataclasses
from typing import Any

from data_pipelines.errors import UserError
from mmprompt_jax.evaluation.conformal import Conformal
from mmprompt_jax.evaluation.gains import GainModel


@dataclasses.dataclass(frozen=True)
class RowStatistics:
    """Holds what `coverage` and `explain` need besides the model. An older model lacks some.

    Attributes:
        prior_logits: The logits that predict the training rows' mean label.
        conformal: Makes sets and intervals. It is fitted on held-out rows, as is the next.
        gain_model: Estimates the gain from collecting an absent input.
        why_not_fitted: Where those two are None, the reason and the remedy, in whole sentences.
    """

    prior_logits: list[float] | None = None
    conformal: Conformal | None = None
    gain_model: GainModel | None = None
    why_not_fitted: str = ""

    def conformal_for(self, coverage: float) -> Conformal:
        """Returns what makes sets and intervals, and raises if it cannot at this coverage."""
        if self.conformal is None:
            raise UserError(f"This model cannot give a coverage. {self.why_not_fitted}")
        self.conformal.check(coverage)
        return self.conformal

    def to_json(self) -> dict[str, Any]:
        """Returns the values that an export stores. The reason is left out, as it names a path."""
        return {
            "prior_logits": self.prior_logits,
            "conformal": self.conformal and self.conformal.to_json(),
            "gains": self.gain_model and self.gain_model.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RowStatistics":
        """Rebuilds what `to_json` returned."""
        return cls(
            stored["prior_logits"],
            stored["conformal"] and Conformal.from_json(stored["conformal"]),
            stored["gains"] and GainModel.from_json(stored["gains"]),
            "Its run had not been scored when it was exported. Evaluate that, and export it again.",
        )
