"""Writes the sentences that several captions of a report share, from the settings of its runs."""

from collections.abc import Sequence

from mmprompt_jax.config import Settings
from mmprompt_jax.reporting import wording
from mmprompt_jax.reporting.axis_names import AxisNames
from mmprompt_jax.reporting.results import SeedGroup
from mmprompt_jax.runs.masks import rule_of


def seeds(groups: Sequence[SeedGroup], spread: str = "± one standard deviation") -> str:
    """Returns the sentence on how many seeds a score is from. `spread` says how they are shown."""
    most_seeds = max(group.seeds for group in groups)
    if most_seeds == 1:
        return "Each score is from one seed."
    is_uniform = all(group.seeds == most_seeds for group in groups)
    count = most_seeds if is_uniform else f"up to {most_seeds}"
    return f"Each score is the mean over {count} seeds, {spread}."


def folds(groups: Sequence[SeedGroup]) -> list[str]:
    """Returns the sentence on cross-validation, if these groups' scores come from one."""
    counts = [group.folds for group in groups if group.folds]
    if not counts:
        return []
    finished = [group for group in groups if group.finished]
    subject = "Scores" if len(counts) == len(finished) else "Scores with folds"
    return [
        f"{subject} are cross-validated: the test examples are the held-out rows of "
        f"{wording.listed(counts, 'or')} folds, scored together."
    ]


def use_of_hidden_inputs(groups: Sequence[SeedGroup], names: AxisNames) -> list[str]:
    """Returns the sentence that names any methods which trained on what the missing rule hid."""
    titles = [
        f"“{names.value(wording.METHOD, wording.method_of(group.settings))}”"
        for group in groups
        if group.trained_on_hidden_inputs
    ]
    return [f"{wording.listed(titles)} also trained on the hidden inputs."] if titles else []


def method(groups: Sequence[SeedGroup], names: AxisNames) -> list[str]:
    """Returns the sentence that names these groups' one method, unless an axis shows it."""
    if wording.METHOD in groups[0].coordinates:
        return []
    title = names.value(wording.METHOD, wording.method_of(groups[0].settings))
    return [f"{names.title(wording.METHOD)}: {title}."]


def metrics(groups: Sequence[SeedGroup], names: AxisNames) -> str:
    """Returns the sentence that names the metric of these groups, or that of each dataset."""
    finished = [group for group in groups if group.finished]
    titles = [group.metric.title for group in finished]
    if len(set(titles)) > 1 and "data.name" in groups[0].coordinates:
        for number, group in enumerate(finished):
            titles[number] += f" for {names.value('data.name', group.coordinates['data.name'])}"
        return f"The metric is {wording.listed(titles)}."
    return f"The metric is {wording.listed(titles, 'or')}."


def hidden_inputs(cell_settings: Sequence[Settings], modalities: tuple[str, ...]) -> str:
    """Returns in words which inputs these runs hide in training and in testing."""
    training = _common_clause(cell_settings, "train", modalities)
    testing = _common_clause(cell_settings, "test", modalities)
    if training == testing:
        return f"In training and in testing, {training}."
    return f"In training, {training}. In testing, {testing}."


def _common_clause(
    cell_settings: Sequence[Settings], split: str, modalities: tuple[str, ...]
) -> str:
    """Returns what holds for all these runs of the inputs that they hide in one split."""
    rules = [rule_of(settings, split) for settings in cell_settings]
    clauses = {wording.missing_rule_clause(rule, modalities) for rule in rules}
    if len({rule.rate for rule in rules}) > 1:
        lost = "inputs"
        if len({rule.type for rule in rules}) == 1:
            lost = wording.missing_inputs(rules[0].type, modalities)
        clause = f"the missing rate is the share of the complete examples that lose {lost}"
    elif len(clauses) > 1:
        clause = f"{100 * rules[0].rate:g}% of the complete examples lose an input"
    else:
        clause = clauses.pop()

    resamples = [settings.missing.resample for settings in cell_settings]
    if split != "train" or not any(resamples) or len(modalities) == 1:
        return clause
    if not all(resamples):
        return f"{clause}, except that resampling also hides inputs at random, anew in each epoch"
    if all(rule.rate == 0 for rule in rules):
        return "inputs are hidden at random, anew in each epoch"
    return f"{clause}, and the others lose inputs at random, anew in each epoch"
