"""Says how rows are batched for the forward pass that reuses their towers' outputs."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from data_pipelines import missing
from data_pipelines.batching.collate import Batch, Collator
from data_pipelines.batching.shaping import Sizes
from data_pipelines.dataset import Index
from data_pipelines.inputs import TOWERS
from mmprompt_jax.prediction.description import ModelDescription, length_buckets

TowerOutputs = dict[str, Float[np.ndarray, "N width"]]  # By input.


@dataclasses.dataclass(frozen=True)
class TowerReuse:
    """Describes the pass that predicts a row again, with fewer inputs, without running its towers.

    Attributes:
        inputs: The inputs whose towers' outputs are reused.
        widths: How many numbers each of those outputs has for one row.
        unread: The bits of those of them that nothing else reads, so that batches leave them out.
        skipped: The bits of the other inputs whose towers are skipped where they are absent.
        lengths: Each (group, length) that rows are padded to, as in `ModelDescription`.
        tower_lengths: Each (group, length) that a tower's input is padded to, where the towers run
            apart from the head and this pass follows them. It is empty if the model runs whole.
    """

    inputs: tuple[str, ...]
    widths: tuple[int, ...]
    unread: int
    skipped: int
    lengths: tuple[tuple[int, int], ...]
    tower_lengths: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(
        cls,
        description: ModelDescription,
        towers: Mapping[str, tuple[int, bool, bool]],
        runs_encoder: bool,
    ) -> "TowerReuse":
        """Returns the description of that pass for a model.

        Args:
            description: The model.
            towers: The `named_outputs.ReusableTower` of each input whose tower is reused.
            runs_encoder: Whether any encoder still has to run. If only the head does, padding
                costs so little that one length will do.
        """
        layout = description.layout
        names = description.preprocessor.names
        bit_of = {name: 1 << number for number, name in enumerate(names)}
        unread = sum(bit_of[name] for name, (_, is_read, _) in towers.items() if not is_read)
        skipped = layout.skipped & ~sum(bit_of[name] for name in towers)
        lengths = []
        for group in sorted({unread | case & skipped for case in range(missing.case_count(names))}):
            has_arrays = group.bit_count() < len(layout.modalities)
            buckets = length_buckets(layout, group) if has_arrays else [0]
            lengths += [(group, length) for length in (buckets if runs_encoder else buckets[-1:])]
        widths = tuple(width for width, _, _ in towers.values())
        reuse = cls(tuple(towers), widths, unread, skipped, tuple(lengths))
        shares_weights = any(are_weights_read for _, _, are_weights_read in towers.values())
        if shares_weights or not reuse.leaves_only_head(description):
            return reuse
        return dataclasses.replace(reuse, tower_lengths=reuse.lengths_of_towers(description))

    def leaves_only_head(self, description: ModelDescription) -> bool:
        """Returns whether no encoder is left to run once the towers' outputs are reused."""
        data = description.data
        encoded = {entry.name for entry in data.modalities if entry.kind in TOWERS}
        # A template is for a language model.
        return not data.template and encoded == set(self.inputs)

    def lengths_of_towers(
        self, description: ModelDescription, most: int | None = None
    ) -> tuple[tuple[int, int], ...]:
        """Returns (group, length) pairs for each input alone, with at most so many for each."""
        return tuple(
            (group, length)
            for group in map(description.group_with_only, self.inputs)
            for length in length_buckets(description.layout, group, most)
        )

    def sizes(self, layout: Collator, index: Index) -> Sizes:
        """Returns the group and the length of each example in that pass."""
        _, lengths = layout.sizes(index, index.cases | self.unread)
        return Sizes(self.unread | index.cases & self.skipped, lengths)

    def with_outputs(self, batch: Batch, outputs: TowerOutputs | None = None) -> Batch:
        """Returns a micro-batch with the towers' outputs for its first rows, padded with zeros."""
        padded = {}
        for name, width in zip(self.inputs, self.widths, strict=True):
            padded[name] = np.zeros((len(batch["case"]), width), np.float32)
            if outputs:
                padded[name][: len(outputs[name])] = outputs[name]
        return batch | {"tower_outputs": padded}
