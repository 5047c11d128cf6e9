"""Stores the training rows' out-of-fold logits, for a head that is fitted by cross-validation.

A row's logits come from models that were fitted without its fold. So they are about as good as
those of a new row, which the final model's logits for its own training rows are not.
"""

from mmprompt_jax.runs.case_logits import CaseLogits
from mmprompt_jax.runs.folder import RunFolder

_NAME = "out_of_fold"


def save(folder: RunFolder, logits: CaseLogits) -> None:
    """Writes the logits beside those of the splits."""
    logits.save(folder, _NAME)


def load(folder: RunFolder) -> CaseLogits | None:
    """Returns a run's out-of-fold logits, or None if its head makes none.

    The cases of their index are those of training, so an input that was hidden counts as absent.
    """
    return CaseLogits.load(folder, _NAME)
