"""The case of each example of a split, as the `missing.*` settings have it."""

import numpy as np
from jaxtyping import Int

from data_pipelines import missing
from data_pipelines.dataset import Index
from mmprompt_jax.config import Settings
from mmprompt_jax.config.settings import MissingRule


def rule_of(settings: Settings, split: str) -> MissingRule:
    return getattr(settings.missing, split)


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
