"""Builds an export's forward pass, which takes one flat mapping of weights, with LoRA merged."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jaxtyping import Array

from data_pipelines.batching.collate import Batch
from mmprompt_jax.engine import auxiliary, named_outputs
from mmprompt_jax.engine.model import Model
from mmprompt_jax.engine.named_outputs import Outputs
from mmprompt_jax.models.context import Context
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.network import Network
from mmprompt_jax.models.tokens import Tokens, Tuning
from mmprompt_jax.pretrained.parts import Params

# These begin the stored names of two kinds of weights that a run's parameters do not have.
MERGED = "merged"  # Matrices that a method's linear deltas, such as LoRA's, have been added to.
CONSULTED = "consulted"  # The weights of an auxiliary encoder.

Weights = dict[str, Any]  # By their paths in the tree of parameters, joined with "/".

_PLAIN = Mode()  # In float32, without dropout or a fused kernel.


@dataclasses.dataclass(frozen=True)
class _MergingContext(Context):
    """Makes the model multiply by one merged matrix in place of a kernel and its linear deltas.

    A merged matrix that `merged_kernels` lacks is computed when it is first needed, and added.
    """

    merged_kernels: Weights = dataclasses.field(default_factory=dict)

    def tune(self, encoder: str, tokens: Tokens) -> list[Tuning]:
        """Returns each layer's tuning, with merged kernels in place of the deltas that allow it."""
        mergeable_by_layer = self._tunings(encoder, tokens, merges=True)
        other_by_layer = self._tunings(encoder, tokens, merges=False)
        layers = enumerate(zip(mergeable_by_layer, other_by_layer, strict=True))
        tunings = []
        for layer, (mergeable, other) in layers:
            deltas = dict(mergeable.deltas)
            operands = {}
            # Another method that changes a kernel has to be given the one that it was trained on.
            for name in sorted(deltas.keys() - other.operands.keys()):
                path = f"{MERGED}/{encoder}/{layer}/{name}"
                operands[name] = self._merged_operands(path, deltas.pop(name))
            tunings.append(other.then(Tuning(deltas=deltas, operands=operands)))
        return tunings

    def _tunings(self, encoder: str, tokens: Tokens, merges: bool) -> list[Tuning]:
        """Returns each layer's tuning from only the methods with this value of `merges`."""
        methods = [method for method in self.methods if method.merges == merges]
        return Context.tune(dataclasses.replace(self, methods=methods), encoder, tokens)

    def _merged_operands(self, path: str, delta: Callable[[Array], Array]) -> Callable[..., Any]:
        """Returns a hook for `Tuning.operands` that swaps a kernel for a merged matrix.

        That matrix is the kernel plus the matrix of the linear function `delta`. It is kept in
        `merged_kernels` under `path`.
        """

        def operands(x: Array, kernel: Array, positions: Array) -> tuple[Array, Array]:
            if path not in self.merged_kernels:
                # A linear function's matrix is what it makes of the identity.
                delta_matrix = delta(jnp.eye(len(kernel))[None])[0]
                self.merged_kernels[path] = kernel + delta_matrix
            return x, self.merged_kernels[path]

        return operands


def apply(
    model: Model, weights: Weights, batch: Batch, mode: Mode = _PLAIN, tower: str | None = None
) -> tuple[Outputs, Weights]:
    """Runs the model with merged kernels, and returns its outputs and those kernels.

    The outputs are those of `named_outputs`, or given `tower` just the output of that input's
    tower. The merging comes from intercepting the modules' calls, so that the model need know
    nothing of exports.
    """
    merged_kernels = {
        path: weight for path, weight in weights.items() if path.startswith(f"{MERGED}/")
    }

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, call: Any) -> Any:
        """Runs a Flax method, and swaps in the merging context."""
        result = method(*args, **kwargs)
        if isinstance(call.module, Network) and isinstance(result, Context):
            return _MergingContext(**vars(result), merged_kernels=merged_kernels)
        return result

    params = traverse_util.unflatten_dict(weights, sep="/")
    with nn.intercept_methods(intercept), jax.default_matmul_precision("highest"):
        if "consulted" in batch:
            batch = batch | {"consulted": _run_auxiliary_encoder(model, params[CONSULTED], batch)}
        function: Callable[..., Any]
        if tower is None:
            function = named_outputs.function_for(model, batch)
        else:
            function = named_outputs.OneTower(tower)
        outputs: Any = model.module.apply({"params": params}, batch, mode, method=function)[0]
    return outputs, merged_kernels


def auxiliary_encoder(model: Model) -> auxiliary.AuxiliaryEncoder | None:
    """Returns the second frozen model, such as a retriever, that a method uses, if any."""
    return getattr(model.layout, "encoder", None)


def _run_auxiliary_encoder(model: Model, params: Params, batch: Batch) -> dict[str, Array]:
    """Returns the auxiliary encoder's embedding [B, D] of each input, and zeros where it is absent.

    A run computes these before the model sees a batch. An export does so within its programs.
    """
    encoder = auxiliary_encoder(model)
    assert encoder
    context = Context(model.module.problem, batch)
    embeddings = {}
    for name, arrays_by_kind in batch["consulted"].items():
        ((kind, arrays),) = arrays_by_kind.items()
        embedding = auxiliary.run_tower(encoder.towers[kind].tower, kind, params[kind], arrays)
        embeddings[name] = jnp.where(context.has(name)[:, None], embedding, 0)
    return embeddings


def forward_pass(
    model: Model, unused: Weights, mode: Mode = _PLAIN, tower: str | None = None
) -> Callable[[Weights, Batch], Outputs]:
    """Returns the function from an export's weights and a batch of any size to `apply`'s outputs.

    Args:
        model: The model.
        unused: The shapes and dtypes of the weights that the export leaves out.
        mode: How the pass is carried out.
        tower: The input whose tower is to run alone, if any.
    """

    def forward(weights: Weights, batch: Batch) -> Outputs:
        # Flax still looks the unused weights up, though nothing is computed from them.
        placeholders = {path: jnp.zeros(spec.shape, spec.dtype) for path, spec in unused.items()}

        # The model sees one row, so neither it nor a user's method has to allow symbolic shapes.
        def forward_row(row: Batch) -> Outputs:
            batch_of_one = jax.tree.map(lambda array: array[None], row)
            outputs, _ = apply(model, weights | placeholders, batch_of_one, mode, tower)
            return jax.tree.map(jnp.ravel, outputs)

        return jax.vmap(forward_row)(batch)

    return forward
