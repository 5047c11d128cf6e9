"""Scores a split as more and more of its incomplete rows get their hidden inputs back.

That shows what it is worth to collect inputs in the order of their expected gain. Like the
robustness curves, it selects among stored logits and needs no forward pass.
"""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from data_pipelines import missing
from mmprompt_jax.evaluation import robustness
from mmprompt_jax.evaluation.gains import GainModel
from mmprompt_jax.evaluation.held_out import HeldOut
from mmprompt_jax.runs.calibration import adjust
from mmprompt_jax.runs.case_logits import CaseLogits

SHARES = tuple(tenths / 10 for tenths in range(11))  # Of the rows that a mask makes incomplete.
BY_GAIN = "by gain"
AT_RANDOM = "at random"


def curves(
    held_out: HeldOut, model: GainModel, stored: CaseLogits, masks: Int[np.ndarray, "masks N"]
) -> dict[str, Float[np.ndarray, "shares masks"]]:
    """Returns the score of `predict` at each of `SHARES`, in the orders `BY_GAIN` and `AT_RANDOM`.

    Args:
        held_out: The run's held-out rows, for its task and its calibration.
        model: What was fitted on them.
        stored: The logits of the split to score. Rows that really lack an input stay as they are.
        masks: The case of each of its rows, for each of several trials. Each trial draws a new
            random order of the rows, so repeating a mask averages over more orders.
    """
    task = held_out.task
    natural_cases = stored.index.cases
    adjusted_columns = []
    gain_columns = []
    for column, case in enumerate(
        missing.simulated_cases(held_out.modalities, stored.leave_one_out)
    ):
        cases = np.where(natural_cases == missing.COMPLETE, case, natural_cases)
        logits = np.nan_to_num(stored.logits[:, column])
        adjusted = adjust(logits, cases, held_out.class_weights, held_out.calibration)
        is_loss = task.metric == "loss"
        adjusted_columns.append(adjusted.for_probabilities if is_loss else adjusted.for_decisions)
        gain_columns.append(np.nansum(model.gains(task, adjusted, cases), axis=1))
    gains = np.stack(gain_columns, axis=1)

    rng = np.random.default_rng(0)
    shape = (len(SHARES), *masks.shape)
    completed = {order: np.broadcast_to(masks, shape).copy() for order in (BY_GAIN, AT_RANDOM)}
    for trial, cases in enumerate(masks):
        at_random = rng.permutation(np.flatnonzero(cases != natural_cases))
        expected = gains[at_random, stored.columns(cases[at_random])]
        by_gain = at_random[np.argsort(-expected, kind="stable")]  # Ties stay in random order.
        for point, share in enumerate(SHARES):
            count = round(share * len(at_random))
            completed[BY_GAIN][point, trial, by_gain[:count]] = missing.COMPLETE
            completed[AT_RANDOM][point, trial, at_random[:count]] = missing.COMPLETE
    as_predicted = dataclasses.replace(stored, logits=np.stack(adjusted_columns, axis=1))
    return dict(robustness.curves(task, as_predicted, completed))
