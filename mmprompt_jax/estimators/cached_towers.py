"""Lets an estimator's predictions share the encoders' cached outputs with its fits.

Other folds have encoded a fold's test rows already, or will need them. So however many fits a
search makes, it encodes each row once.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from data_pipelines.dataset import Dataset, Example
from mmprompt_jax.engine import cached_batches
from mmprompt_jax.engine.activation_cache import ActivationCache
from mmprompt_jax.engine.cache_rule import Activation
from mmprompt_jax.engine.cache_store import CacheStore, Entry
from mmprompt_jax.prediction.tower_reuse import TowerOutputs
from mmprompt_jax.prediction.tower_runner import TowerRunner, digests_by_row
from mmprompt_jax.runs.trained import TrainedRun


@dataclasses.dataclass(frozen=True)
class CachedTowerRunner(TowerRunner):
    """Runs a tower only on the inputs that the cache has no output for, and adds those outputs.

    Attributes:
        stores: The store of each tower's output that can be cached. It keeps in memory what has
            been read from it, so a runner should serve only one call of `predict`.
    """

    stores: Mapping[Activation, CacheStore]

    @classmethod
    def of(
        cls, towers: TowerRunner, activations: Sequence[Activation], run: TrainedRun
    ) -> "CachedTowerRunner":
        """Returns a runner of a run's towers, which caches these of their outputs."""
        manifest = run.manifest
        no_data = Dataset(manifest.task, manifest.modalities, {}, "", {})
        cache = ActivationCache(manifest.settings, manifest.backbone_fingerprint, no_data)
        stores = {each: cache.store_of(run.engine, run.params, each) for each in activations}
        return cls(**vars(towers), stores=stores)

    def outputs(self, examples: Sequence[Example], is_warm: bool) -> TowerOutputs:
        """Returns what `TowerRunner.outputs` does, up to rounding."""
        keys = {each.encoder: digests_by_row(each.encoder, examples) for each in self.stores}
        uncached = [dict(example) for example in examples]
        for activation, store in self.stores.items():
            store.load(keys[activation.encoder].values())
            for row, key in keys[activation.encoder].items():
                if key in store:
                    del uncached[row][activation.encoder]

        outputs = super().outputs(uncached, is_warm)
        for activation, store in self.stores.items():
            tower_outputs = outputs[activation.encoder]
            new_entries = {}
            for row, key in keys[activation.encoder].items():
                if key in store:
                    tower_outputs[row] = _output_in(store[key], activation)
                else:
                    new_entries[key] = _entry_of(tower_outputs[row], activation)
            if new_entries:
                store.add(new_entries)
        return outputs


def _entry_of(output: Float[np.ndarray, "D+1"], activation: Activation) -> Entry:
    """Returns a tower's output, whose last number is its mask, as the cache holds it."""
    states = output[None, None, :-1].astype(activation.dtype)
    return cached_batches.entry_of(states, mask=np.ones((1, 1), bool))


def _output_in(entry: Entry, activation: Activation) -> Float[np.ndarray, "D+1"]:
    """Undoes `_entry_of`."""
    return np.append(entry["states"].view(activation.dtype).astype(np.float32), 1)
