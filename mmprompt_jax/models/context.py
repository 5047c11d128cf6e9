"""Describes a forward pass to the parts of a model, and connects the backbone to the methods."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, PyTree

from data_pipelines import missing
from data_pipelines.batching.batches import PACKS
from data_pipelines.dataset import FeatureSpec, Task
from data_pipelines.errors import UserError
from mmprompt_jax.models.encoder import EncoderSpec
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning, resized
from mmprompt_jax.tasks.objectives import ClassWeights

Arrays = Mapping[str, Array]  # One input's arrays, such as a text's "tokens" and "length".
Batch = Mapping[str, Any]  # A micro-batch on the devices. `batching/collate.py` lists its keys.
Encoded = TypeVar("Encoded", Tokens, Array)  # An array has one vector for each row.


@dataclasses.dataclass(frozen=True)
class Problem:
    """Holds what is known about the task and the backbone before any example is seen.

    Attributes:
        task: The kind of task, and its classes.
        modalities: The inputs' names. Number m has bit m in a missing case.
        encoders: The architecture of each transformer that methods can tune, by its name. ViLT's
            is "joint", and a tower has the name of its input.
        features: The size of each input that comes as vectors, or that a language model reads so.
        adds_absences: Whether a case's parameters are a sum, as `Context.case_code` explains.
            That is so for a model with `data.inputs`, which may have thousands of cases.
    """

    task: Task
    modalities: tuple[str, ...]
    encoders: Mapping[str, EncoderSpec] = dataclasses.field(hash=False)
    features: tuple[FeatureSpec, ...] = ()
    adds_absences: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def cases(self) -> int:
        """The number of rows in a table of parameters for the cases: K in `Context.case_code`."""
        if self.adds_absences:
            return 1 + len(self.modalities)
        return missing.case_count(self.modalities)


@dataclasses.dataclass(frozen=True)
class Context:
    """Holds the state of one forward pass. Every hook, tower and head is given it.

    The members up to `entered` are for methods, and those after it for backbones.

    Attributes:
        problem: The task, the inputs' names and the encoders' sizes.
        micro_batch: The arrays of this pass: "inputs", "case", "item", and in training "label" and
            "weight". `data_pipelines/batching/collate.py` describes them.
        mode: The precision and the dropout. Use `mode.dropout` for dropout of your own.
        methods: The methods, bound to their parameters, in the order in which they run.
        tokens: Each input's tokens as `Method.fuse` first gets them, filled in as they are made.
        unscaled: Each tower's mean output before it is scaled. It is there once the tower has run,
            and has arbitrary values in the rows that lack the input.
        feature_widths: The name and the width of each part of the head's features, in their order.
            It is there once the backbone has run.
        embed: For each text input, a function from (ids [B, T], lengths [B]) to the `Tokens` that
            would enter the encoder, without dropout and padded to the longest possible text.
        shared: Anything that one hook leaves for a later hook or for the head, under any key.
        losses: What each method, or the head, has added to each example's training loss.
        caller: The key of `losses` under which `add_loss` records.
        compared: The arrays that methods have given to `compare`, in order.
        counted: False on the rows that lack the input whose tower is running. They add no loss.
        cached_activations: Arrays [B, parts, ...] that replace activations of the backbone. An
            encoder's output has the encoder's name, and a layer's input a name such as "image/6".
        activation_to_record: While the cache is being filled, the name of the activation it wants.
        recorded: Receives the value of that activation, each time that the pass reaches it.
        first_tuned_layers: By encoder, the first layer that any method has tuned so far. Only what
            comes before it can be cached.
        class_weights: The weights of `loss.balance`, for adding a loss like the task's. Without
            that setting they are empty or all ones.
    """

    problem: Problem
    micro_batch: Batch
    mode: Mode = dataclasses.field(default_factory=Mode)
    methods: Sequence[Any] = ()
    tokens: dict[str, Tokens] = dataclasses.field(default_factory=dict)
    unscaled: dict[str, Float[Array, "B D"]] = dataclasses.field(default_factory=dict)
    feature_widths: dict[str, int] = dataclasses.field(default_factory=dict)
    embed: dict[str, Callable[..., Tokens]] = dataclasses.field(default_factory=dict)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    losses: dict[str, Float[Array, "B"]] = dataclasses.field(default_factory=dict)
    caller: str = "head"
    compared: list[PyTree] = dataclasses.field(default_factory=list)
    counted: Bool[Array, "B"] | bool = True
    cached_activations: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    activation_to_record: str = ""
    recorded: list[Any] = dataclasses.field(default_factory=list)
    first_tuned_layers: dict[str, int] = dataclasses.field(default_factory=dict)
    class_weights: ClassWeights = ()

    @property
    def inputs(self) -> Mapping[str, Any]:
        """Each input's `Arrays`, by its name. An input that no row has may be left out."""
        return self.micro_batch["inputs"]

    @property
    def batch(self) -> Mapping[str, Any]:
        """The `inputs` and the other entries of `micro_batch`, such as "item", on one level.

        An input hides an entry of the same name. So `batch[modality]` is always that input, and a
        method that is to work with inputs of any name reads the other entries from `micro_batch`.
        """
        return {**self.micro_batch, **self.inputs}

    @property
    def case(self) -> Int[Array, "B"]:
        """Each row's missing case, in which bit m is set if modality m is absent."""
        return self.micro_batch["case"]

    @property
    def present(self) -> Bool[Array, "B modalities"]:
        """Whether each row has each modality."""
        bits = jnp.arange(len(self.problem.modalities))
        return (self.case[:, None] >> bits) & 1 == 0

    @property
    def case_code(self) -> Float[Array, "B K"]:
        """Weights with which `case_code @ table` picks each row's parameters from a table [K, ...].

        For the paper's text and image, they are one-hot over the K = 3 cases. With `data.inputs`
        they are [1, input 0 is absent, input 1 is absent, ...]. A case then gets the complete
        case's parameters plus a term for each absence, so a case that training never saw has some.
        """
        if self.problem.adds_absences:
            return jnp.pad(1.0 - self.present, [(0, 0), (1, 0)], constant_values=1)
        return jax.nn.one_hot(self.case, self.problem.cases)

    def has(self, modality: str) -> Bool[Array, "B"]:
        """Returns which rows have a modality."""
        return self.present[:, self.problem.modalities.index(modality)]

    def split_features(self, features: Float[Array, "B D"]) -> dict[str, Float[Array, "B _"]]:
        """Returns the parts of the features that a head is given, by name.

        With towers there is a part for each input. ViLT's one part is "joint", and a language
        model's is "text".
        """
        ends = list(itertools.accumulate(self.feature_widths.values()))
        return dict(zip(self.feature_widths, jnp.split(features, ends[:-1], axis=-1), strict=True))

    def add_loss(self, loss: Float[Array, "#B"]) -> None:
        """Adds a value for each example, or one for all, to the examples' training losses."""
        self._record_loss(jnp.where(self.counted, loss, 0))

    def compare(self, method: Any, rows: PyTree) -> None:
        """Adds a loss that compares all the examples of a step, such as a contrastive one.

        A step may be split into micro-batches. Training then runs them all once to collect their
        `rows`, so a method that calls this must do so in every forward pass.

        Args:
            method: The caller. Its `batch_loss` is given the rows of the whole step.
            rows: Float arrays [B, ...], with a row for each example of this micro-batch.

        Raises:
            UserError: If the task is multiple choice.
        """
        if self.problem.task.kind == "multiple_choice":
            raise UserError(f"{method.title} compares examples, which cannot have candidates.")
        self.compared.append(rows)
        is_training = "weight" in self.micro_batch
        if not is_training:
            return
        weight = self.micro_batch["weight"]
        is_real = weight > 0
        if whole_step := self.micro_batch.get("whole"):
            # The collected rows are constants. This micro-batch's are put in again with gradients.
            slots = self.micro_batch["slot"]

            def insert(collected: Array, differentiable: Array) -> Array:
                return collected.at[slots].set(differentiable, mode="drop")

            is_real = whole_step["real"]
            rows = jax.tree.map(insert, whole_step["rows"][len(self.compared) - 1], rows)
        loss = method.batch_loss(rows, is_real)
        # Once weighted and summed, the micro-batches give the value once, and each its gradient.
        value = jax.lax.stop_gradient(loss)
        self._record_loss(value + (loss - value) / jnp.maximum(weight.sum(), 1e-9))

    def entered(self, tokens: Tokens) -> Tokens:
        """Returns an encoder's input with the padding that the encoder adds at its end.

        Every layer's sequence ends with these tokens, whatever has been put in front of them.
        """
        length = tokens.mask.shape[1]
        padded_length = length + -length % self.mode.multiple
        return jax.tree.map(lambda array: resized(array, padded_length), tokens)

    def tune(self, encoder: str, tokens: Tokens) -> list[Tuning]:
        """Returns, for each layer of an encoder, what all the methods together add to it.

        This is where prompts enter a backbone, which calls it just before it runs the encoder.

        Args:
            encoder: The encoder's name in `problem.encoders`.
            tokens: The encoder's input.

        Raises:
            UserError: If a method tunes a layer that the cache skips.
        """
        depth = self.problem.encoders[encoder].depth
        tunings, first_uncached = self._cache_tunings(encoder, depth)
        for method in self.methods:
            with jax.named_scope("prompts"):
                by_layer = method.tune(encoder, tokens, self.for_caller(method.name))
            for layer, tuning in by_layer.items():
                tunings[layer] = tunings[layer].then(tuning)
                first = min(layer % depth, self.first_tuned_layers.get(encoder, depth))
                self.first_tuned_layers[encoder] = first
                if first < first_uncached:
                    raise UserError(
                        f"{method.title} tunes layer {first} of {encoder!r} only in some batches, "
                        "so that layer was taken for frozen. Set runtime.cache_outputs=false."
                    )
        return tunings

    def fuse(self, tokens: dict[str, Tokens]) -> dict[str, Tokens]:
        """Returns the inputs' tokens as the methods' `fuse` hooks leave them, ready to join."""
        self.tokens.update(tokens)
        for method in self.methods:
            tokens = method.fuse(tokens, self.for_caller(method.name))
        return tokens

    def encoded(self, encoder: str, compute: Callable[[], Encoded]) -> Encoded:
        """Returns an encoder's output: from the cache if that has it, and otherwise `compute()`.

        The output's shape must be the same for inputs of any length.
        """
        # The compiler drops what is computed and not used, but tracing it takes time too.
        is_cached = encoder in self.cached_activations
        if is_cached and not any(method.sees_encoders for method in self.methods):
            return self._through_cache(encoder, None)
        return self._through_cache(encoder, compute())

    def mode_of(self, encoder: str, added_length: int = 0) -> Mode:
        """Returns the mode for one encoder, with its sizes for packing if the batch is packed.

        Args:
            encoder: The encoder's name.
            added_length: How many tokens the methods' `fuse` hooks have added to each row.
        """
        if encoder not in self.micro_batch.get(PACKS, ()) or self.mode.padded:
            return self.mode
        pack, live = self.micro_batch[PACKS][encoder]
        return self.mode.replace(pack=pack.longer(added_length), live=live)

    def share_text_embeddings(
        self, modality: str, embeddings: Any, type_vector: Array | float = 0.0
    ) -> None:
        """Lets methods embed other texts with a backbone's `TextEmbeddings`, through `embed`."""

        def embed(ids: Int[Array, "B T"], lengths: Int[Array, "B"]) -> Tokens:
            ids = jnp.where(jnp.arange(ids.shape[1]) < lengths[:, None], ids, 0)
            tokens = embeddings(resized(ids, embeddings.spec.positions), lengths, Mode())
            return tokens.replace(states=tokens.states + type_vector)

        self.embed[modality] = embed

    def for_caller(self, name: str) -> "Context":
        """Returns a view of this context whose added losses are recorded under a name."""
        return dataclasses.replace(self, caller=name)

    def _record_loss(self, loss: Array) -> None:
        self.losses[self.caller] = self.losses.get(self.caller, 0.0) + loss

    def _cache_tunings(self, encoder: str, depth: int) -> tuple[list[Tuning], int]:
        """Returns tunings that only replace, or record, the layer inputs that the cache names.

        With them comes the first layer that methods may tune, since the cache skips those before.
        """
        tunings = [Tuning()] * depth
        first_uncached = depth if encoder in self.cached_activations else 0
        for layer in range(depth):
            name = f"{encoder}/{layer}"
            if name in self.cached_activations:
                first_uncached = layer
            if name in self.cached_activations or name == self.activation_to_record:
                hook = functools.partial(self._through_cache, name)
                tunings[layer] = Tuning(before=Partial(hook))
        return tunings, first_uncached

    def _through_cache(self, name: str, computed: Any) -> Any:
        """Returns an activation's cached value if there is one, and otherwise the computed one.

        While the cache is being filled, this also records the activation that it has asked for.
        """
        if name in self.cached_activations:
            # To an encoder, each part of an example (a frame, or a window of sound) is a row.
            cached = self.cached_activations[name]
            return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), cached)
        if name == self.activation_to_record:
            self.recorded.append(computed)
        return computed
