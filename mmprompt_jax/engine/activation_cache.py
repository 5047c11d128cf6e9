"""Supplies a model with the activations of its frozen encoders, computing any that it lacks.

`cache_rule.py` decides what is cached, `cache_store.py` keeps it, and `cached_batches.py` puts it
into micro-batches. This file says under which keys it is kept. A store's key covers all that
decides its entries but the example, and an entry's key is a digest of the example's content. So
seeds, runs and datasets share whatever they have in common.
"""

import contextlib
import dataclasses
import functools
import logging
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from etils import epath
from flax import traverse_util
from jax.experimental import multihost_utils
from jaxtyping import Int, PyTree

import data_pipelines
from data_pipelines import missing
from data_pipelines.batching.collate import Collator
from data_pipelines.batching.example_sizes import sizes_of_examples
from data_pipelines.batching.pipelined import through_pipeline
from data_pipelines.batching.shaping import ExampleSizes
from data_pipelines.dataset import Dataset, Split
from data_pipelines.formats import files
from data_pipelines.inputs import TOWERS
from data_pipelines.modalities.modality import Modality
from mmprompt_jax.config import Settings, sections
from mmprompt_jax.engine import (
    auxiliary,
    cache_filling,
    cache_inventory,
    cache_rule,
    cached_batches,
    example_digests,
    inference,
)
from mmprompt_jax.engine.cache_filling import Computed, DoesNotFit
from mmprompt_jax.engine.cache_rule import Activation
from mmprompt_jax.engine.cache_store import CacheStore, Entry, digest_of, key_of
from mmprompt_jax.engine.cached_batches import CachedLayout, CachedSplit, Lookup
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.example_digests import ExampleDigests
from mmprompt_jax.engine.inference import LOGITS, OutputFunction
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runtime import processes

logger = logging.getLogger(__name__)

_DIGESTS_DESCRIPTION = "digests of examples and weights"
_TABLE_BYTES_PER_ENTRY = 64  # What a file spends on an entry's key and shapes.


def _digest_of_our_code() -> bytes:
    """Returns a digest of the source files that take part in computing an activation."""
    engine_folder = pathlib.Path(__file__).parent
    data_folder = pathlib.Path(data_pipelines.__file__).parent
    folders = data_folder, engine_folder, engine_folder.with_name("models")
    return key_of([path.read_bytes() for root in folders for path in sorted(root.rglob("*.py"))])


# It is taken on import, since the files may be edited while a long sweep runs.
CODE_VERSION = _digest_of_our_code()


@dataclasses.dataclass(frozen=True)
class _Request:
    """Names the examples of a split that a run will read, each in one of the cases it will have."""

    split_name: str
    split: Split
    positions: Int[np.ndarray, "n"]
    cases: Int[np.ndarray, "n"]
    digests: ExampleDigests


@dataclasses.dataclass(frozen=True)
class ActivationCache:
    """Gives access to the cached activations of one backbone on one dataset."""

    settings: Settings
    backbone_fingerprint: str
    dataset: Dataset

    def attach(
        self,
        engine: Engine,
        params: Params,
        split: Split,
        positions: Int[np.ndarray, "n"],
        cases: Int[np.ndarray, "n"],
        *,
        output_fn: OutputFunction = LOGITS,
        training: bool = False,
    ) -> tuple[Engine, Split]:
        """Fills the cache for some examples, and returns an engine and a split that read from it.

        All hosts must call it together, before any loader starts.

        Args:
            engine: The model on its devices.
            params: All of its parameters, on the devices.
            split: One of the dataset's splits.
            positions: The examples that will be read, once for each case that they will have.
            cases: Those cases.
            output_fn: What will be computed. Inputs that it does not need are no longer loaded.
            training: Whether the examples are for training steps.

        Returns:
            What to run in place of `engine` and `split`, or these two if nothing can be cached.
        """
        if isinstance(engine.model.layout, auxiliary.AuxiliaryLayout):
            return engine, self.with_auxiliary_embeddings(engine, split, positions, cases, training)
        if self._root is None:  # The cache is turned off.
            return engine, split
        is_local = all(processes.gather(files.is_local(self._root)))
        # With dropout, training could not use the layers, and scoring alone does not repay them.
        has_budget = self.settings.runtime.layer_cache_gb > 0
        allow_layers = is_local and has_budget and not engine.model.dropout
        activations = cache_rule.cacheable_activations(engine, params, training, allow_layers)
        if not activations:
            return engine, split

        request = self._request(split, positions, cases)
        lookups = self._fill_activations(engine, params, activations, request)
        if not lookups:
            return engine, split
        layout = cached_layout(engine, params, tuple(lookups), output_fn, training)
        small_arrays_suffice = request.digests.can_replace_split(layout.unread)
        source = through_pipeline(split) if engine.uses_pipeline(training) else split
        cached_split = CachedSplit(
            uncached=split,
            read_inputs=request.digests.read if small_arrays_suffice else source.read,
            lookups={cached_batches.row_key(cached): lookups[cached] for cached in lookups},
            unread=layout.unread,
        )
        return with_layout(engine, layout), cached_split

    def with_auxiliary_embeddings(
        self,
        engine: Engine,
        split: Split,
        positions: Int[np.ndarray, "n"],
        cases: Int[np.ndarray, "n"],
        training: bool = True,
    ) -> Split:
        """Returns the split with the auxiliary encoder's embeddings, if the model has one.

        `attach` does this too, and takes the same arguments. With `runtime.cache_outputs=false`
        the embeddings are only kept in memory.
        """
        layout: Any = engine.model.layout
        if not isinstance(layout, auxiliary.AuxiliaryLayout):
            return split
        request = self._request(split, positions, cases)
        lookups = {
            auxiliary.row_key(modality): self._fill_embeddings(engine, modality, request)
            for modality in layout.embedded_modalities
            if modality.name in self.dataset.modalities
        }
        source = through_pipeline(split) if engine.uses_pipeline(training) else split
        return CachedSplit(split, source.read, lookups)

    @functools.cached_property
    def _root(self) -> epath.Path | None:
        """The folder of all stores, or None if the settings turn the cache off."""
        if not self.settings.runtime.cache_outputs:
            return None
        return cache_inventory.outputs_folder(self.settings.data.cache_dir)

    def _store(self, kind: str, key: bytes, description: str) -> CacheStore:
        """Returns the store with this key: on disk, or in memory if the cache is turned off."""
        if self._root is None:
            return _store_in_memory(kind, key)
        return CacheStore(self._root, kind, key, description)

    def _request(
        self, split: Split, positions: Int[np.ndarray, "n"], cases: Int[np.ndarray, "n"]
    ) -> _Request:
        """Returns the request for these examples, whose digests it loads or computes."""
        name = next(name for name, known in self.dataset.splits.items() if known is split)
        key = example_digests.store_key(self.dataset, name)
        store = self._store("contents", key, _DIGESTS_DESCRIPTION)
        digests = ExampleDigests.load(store, self.dataset, name, np.unique(positions).tolist())
        return _Request(name, split, positions, cases, digests)

    def _fill_activations(
        self, engine: Engine, params: Params, activations: Sequence[Activation], request: _Request
    ) -> dict[Activation, Lookup]:
        """Caches each activation for the requested examples, and returns the `Lookup` of each.

        The layers' inputs are left out of the result if they do not fit on the disk.
        """
        stores = {
            activation: self.store_of(engine, params, activation) for activation in activations
        }

        def fill(chosen: Sequence[Activation]) -> dict[Activation, Lookup]:
            return {
                activation: self._fill_activation(engine, params, activation, stores, request)
                for activation in chosen
            }

        lookups = fill([activation for activation in activations if activation.layer is None])
        try:
            lookups |= fill([activation for activation in activations if activation.layer])
        except DoesNotFit as error:
            message = "The frozen layers run every time for the %s split: %s"
            logger.info(message, request.split_name, error)
        return lookups

    def store_of(self, engine: Engine, params: Params, activation: Activation) -> CacheStore:
        """Returns an activation's store, whose key covers all that decides it but the example."""
        backbone = self.settings.backbone
        # A user's section has the tower's settings and the hashes of its files.
        user_towers = [
            [(key, value) for key, value in section.values if key != "folder"]
            for section in sections.user_sections(self.settings)
            if section.use in vars(backbone).values()
        ]
        key = key_of(
            activation.program,  # It shows the encoder's settings and the precision.
            self._weights_digest(params, activation),
            engine.attention,
            _collating_settings(engine.model.layout, activation.bit),
            user_towers,
            CODE_VERSION,
        )
        kinds = {spec.name: spec.kind for spec in self.settings.data.modalities}
        kind = kinds.get(activation.encoder, "")
        tower = getattr(backbone, TOWERS.get(kind, "name")) or backbone.name
        description = f"{tower} on {kind or 'all inputs'}"
        if activation.layer is None:
            return self._store("output", key, description)
        return self._store("layers", key, f"{description}, before layer {activation.layer}")

    def _weights_digest(self, params: Params, activation: Activation) -> bytes:
        """Returns a digest of the weights behind an activation, which is itself cached."""
        weights = traverse_util.flatten_dict({"backbone": params["backbone"]})
        dtypes = [str(weights[path].dtype) for path in activation.weights]
        key = key_of(sorted(weights), activation.weights, dtypes)
        store = self._store("weights", key_of(self.backbone_fingerprint), _DIGESTS_DESCRIPTION)

        def unsharded(array: jax.Array) -> Any:
            if array.is_fully_replicated:
                return array
            return multihost_utils.process_allgather(array, tiled=True)

        def compute(_: Sequence[int]) -> Computed:
            arrays = (unsharded(weights[path]) for path in activation.weights)
            yield 0, {"digest": digest_of(arrays)}

        cache_filling.fill(store, [key], compute, title="Hashing the weights")
        return store.array(key, "digest").tobytes()

    def _fill_activation(
        self,
        engine: Engine,
        params: Params,
        activation: Activation,
        stores: Mapping[Activation, CacheStore],
        request: _Request,
    ) -> Lookup:
        """Computes and stores an activation for the requested examples that the cache lacks.

        It returns the `Lookup` that finds each example's entry in the store.
        """
        keys: dict[Any, bytes]
        if activation.bit is None:
            pairs = zip(request.positions.tolist(), request.cases.tolist(), strict=True)
            keys = {pair: key_of(request.digests.digest(pair[0], None), pair[1]) for pair in pairs}
            positions, cases = np.array(list(keys), int).reshape(-1, 2).T
        else:
            # This includes the examples in which this seed hides it, since the next seed may not.
            positions = np.unique(request.positions)
            positions = positions[request.split.index.cases[positions] >> activation.bit & 1 == 0]
            case = missing.case_with_only(activation.bit, self.dataset.modalities)
            cases = np.full(len(positions), case)
            keys = {row: request.digests.digest(row, activation.bit) for row in positions.tolist()}
        backbone = cache_rule.backbone_alone(engine, activation.bit)

        def compute(lacking: Sequence[int]) -> Computed:
            """Yields (index, entry) for the examples at these indices, by running the backbone."""
            examples = request.split, positions[lacking], cases[lacking]
            if activation.layer is not None:
                self._make_space(bytes_needed(backbone, activation, *examples), stores)
            logger.info(
                "%s of %r: computing %s new outputs for the %s split.",
                f"The first {activation.layer} layers" if activation.layer else "The encoder",
                activation.encoder,
                f"{len(lacking):,}",
                request.split_name,
            )
            for number, entry in self._run_backbone(backbone, params, activation, *examples):
                yield lacking[number], entry

        store = stores[activation]
        cache_filling.fill(store, list(keys.values()), compute, activation.layer is not None)
        return Lookup(store, activation.bit, keys)

    def _make_space(self, size: int, stores: Mapping[Activation, CacheStore]) -> None:
        """Evicts other encoders' layers until `size` more bytes fit, or raises `DoesNotFit`."""
        assert self._root is not None
        budget_gb = self.settings.runtime.layer_cache_gb
        in_use = [store.name for store in stores.values()]
        fits = cache_inventory.make_space(self._root, size, budget_gb * 1e9, in_use)
        if not all(processes.gather(fits)):
            raise DoesNotFit(
                f"their output needs {cache_inventory.format_size(size)} more, which is over "
                f"runtime.layer_cache_gb={budget_gb:g} or half of the free space in {self._root}."
            )

    def _run_backbone(
        self,
        engine: Engine,
        params: Params,
        activation: Activation,
        split: Split,
        positions: Int[np.ndarray, "n"],
        cases: Int[np.ndarray, "n"],
    ) -> Computed:
        """Computes an activation for some examples, and yields (index in `positions`, entry)."""
        # The shapes are chosen for all the splits, so that these share their compiled programs.
        splits = [self.dataset.splits[name] for name in sorted(self.dataset.splits)]
        if activation.bit is None:
            packer = inference.shapes_for_splits(engine, splits)
        else:
            sizes = []
            for index in (each_split.index for each_split in splits):
                index = index.take(index.cases >> activation.bit & 1 == 0)
                alone = np.full(len(index), cases[0])
                sizes.append(
                    sizes_of_examples(engine.model.layout, index, alone, engine.cost_model)
                )
            packer = inference.shapes_for_sizes(engine, ExampleSizes.join(sizes))
        params = {"backbone": params["backbone"]}
        output_fn = cache_rule.ReadActivation(activation.name)
        loop = inference.plan_inference(
            engine,
            params,
            split,
            cases,
            positions=positions,
            output_fn=output_fn,
            shapes_from=packer,
        )
        with contextlib.closing(loop.stream(params)) as results:
            for numbers, values in results:
                yield from zip(numbers.tolist(), _entries_of(values, activation), strict=True)

    def _fill_embeddings(self, engine: Engine, modality: Modality, request: _Request) -> Lookup:
        """Caches the auxiliary encoder's embeddings of a modality, and returns their `Lookup`."""
        layout: Any = engine.model.layout
        encoder: auxiliary.AuxiliaryEncoder = layout.encoder
        key = key_of(encoder.settings_for(modality), np.dtype(engine.dtype).name, CODE_VERSION)
        store = self._store("output", key, f"{encoder.name} on {modality.name}, for a method")
        bit = self.dataset.modalities.index(modality.name)
        absent = request.cases | request.split.index.cases[request.positions]
        positions = np.unique(request.positions[absent >> bit & 1 == 0]).tolist()
        keys = {position: request.digests.digest(position, bit) for position in positions}
        case = missing.case_with_only(bit, self.dataset.modalities)

        def embed(indices: Sequence[int]) -> Iterator[Entry]:
            examples = request.split.read([(positions[index], case) for index in indices])
            return encoder.embed(engine, modality, (example[modality.name] for example in examples))

        def compute(lacking: Sequence[int]) -> Computed:
            message = "%s on %r: computing %s new outputs for the %s split."
            logger.info(
                message, encoder.name, modality.name, f"{len(lacking):,}", request.split_name
            )
            return cache_filling.shared_among_hosts(lacking, embed)

        cache_filling.fill(store, list(keys.values()), compute)
        return Lookup(store, bit, keys)


@functools.lru_cache(maxsize=8)  # Enough for three splits' digests and their embeddings.
def _store_in_memory(kind: str, key: bytes) -> CacheStore:
    """Returns a store that writes nothing, but is shared by the runs of one process."""
    return CacheStore(None, kind, key, "")


def _collating_settings(layout: Any, bit: int | None) -> list[object]:
    """Returns the settings by which modality number `bit`, or all for None, becomes arrays."""

    def settings_of(part: Any, ignored: Sequence[str]) -> object:
        names = [field.name for field in dataclasses.fields(part) if field.name not in ignored]
        return type(part).__name__, [(name, getattr(part, name)) for name in names]

    # An input's name has no effect, and the digest of its tokens covers the tokenizer.
    modalities = layout.modalities if bit is None else [layout.modalities[bit]]
    settings = [settings_of(modality, ["name", "tokenizer"]) for modality in modalities]
    if bit is None:  # The layout has the placeholders for absent modalities.
        settings.append(settings_of(layout, ["modalities", "added_tokens"]))
    return settings


def bytes_needed(
    engine: Engine,
    activation: Activation,
    split: Split,
    positions: Int[np.ndarray, "n"],
    cases: Int[np.ndarray, "n"],
) -> int:
    """Returns about how much disk space a layer's input takes for these examples."""
    layout = engine.model.layout
    groups, lengths = layout.sizes(split.index.take(positions), cases)
    tokens = sum(map(layout.row_tokens, groups.tolist(), lengths.tolist()))
    bytes_per_token = activation.shape[-1] * activation.dtype.itemsize + 1  # With its mask.
    return tokens * bytes_per_token + _TABLE_BYTES_PER_ENTRY * len(positions)


def _entries_of(values: PyTree, activation: Activation) -> Iterator[Entry]:
    """Returns a cache entry for each row of an activation's values on a micro-batch."""
    states = values[..., None, :] if activation.is_pooled else values.states
    mask = np.ones(states.shape[:-1], bool) if activation.is_pooled else values.mask
    mask = mask.reshape(len(mask), -1, mask.shape[-1])  # [rows, parts, tokens]
    return map(cached_batches.entry_of, states.reshape(*mask.shape, -1), mask)


def cached_layout(
    engine: Engine,
    params: Params,
    activations: tuple[Activation, ...],
    output_fn: OutputFunction,
    training: bool,
) -> CachedLayout:
    """Returns the layout that supplies these activations, and no input that is no longer read."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    layer_size = functools.cache(functools.partial(cache_rule.parts_and_tokens, engine, shapes))
    with_all_inputs = CachedLayout(engine.model.layout, activations, 0, layer_size)
    read = cache_rule.modalities_read(
        with_layout(engine, with_all_inputs), params, output_fn, training
    )
    modalities = engine.model.modalities
    unread = sum(1 << bit for bit, name in enumerate(modalities) if name not in read)
    unread &= cached_batches.modality_bits(activations, len(modalities))
    skips_encoders = not any(method.sees_encoders for method in engine.model.methods.values())
    return dataclasses.replace(with_all_inputs, unread=unread, skips_encoders=skips_encoders)


def with_layout(engine: Engine, layout: CachedLayout) -> Engine:
    """Returns the engine whose model reads the cache through this layout."""
    model = engine.model
    # Packing would limit a micro-batch to the tokens that the encoder could take, were it to run.
    costs = tuple(cost for cost in model.encoder_costs if not cost.bit & layout.unencoded_texts)
    new_model = dataclasses.replace(model, layout=cast(Collator, layout), encoder_costs=costs)
    return dataclasses.replace(engine, model=new_model)
