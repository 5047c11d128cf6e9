"""The case of each example of a split, as the `missing.*` settings have it."""

import numpy as np
from jaxtyping import Int

from data_pipelines import missing
from data_pipelines.dataset import Index
from mmprompt_jax.config import Settings
from mmprompt_jax.config.settings import MissingRule


def rule_of(settings: Settings, split: str) -> MissingRule:
    """Of many inputs, "both" hides any one, so that scoring need not go through every case."""
    rule = getattr(settings.missing, split)
    is_one = rule.type == "both" and settings.data.has_many_inputs
    return MissingRule("one", rule.rate) if is_one else rule


def cases_of(
    settings: Settings, index: Index, modalities: tuple[str, ...], split: str, seed: int
) -> Int[np.ndarray, "N"]:
    rule, tables = rule_of(settings, split), settings.missing.tables
    if tables:
        from data_pipelines.sources.benchmarks import stored_masks

        dataset = settings.data.name
        return stored_masks.stored_cases(tables, dataset, split, rule.type, rule.rate, index)
    return missing.draw_cases(
        index, modalities, missing_type=rule.type, rate=rule.rate, seed=seed, split=split
    )
