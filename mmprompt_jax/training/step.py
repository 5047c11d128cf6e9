"""Takes one training step: the loss, its gradient, and the optimiser's update.

The paper's objective (Section 3.2) is the task's loss L_task(x; θ_t, θ_p), minimised over the
task's layers θ_t and the prompts θ_p while the transformer stays frozen. If a whole batch fitted
on the devices at once, a step would be:

    loss, grads = jax.value_and_grad(weighted_loss)(params, frozen, batch, engine)
    updates, optimizer_state = optimizer.update(grads, optimizer_state, params)
    params = optax.apply_updates(params, updates)

Here `params` holds θ_t and θ_p, and `frozen` the transformer; `engine/optimizer.py` splits them.
A batch is really run as several micro-batches, so the first line is compiled as `accumulate`, which
runs once for each, and the other two as `update`. `train_step` calls both.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from data_pipelines.batching.batches import MicroBatch
from data_pipelines.batching.shaping import Shape
from mmprompt_jax.config.settings import OptimizerSettings, TrainSettings
from mmprompt_jax.engine import compiling
from mmprompt_jax.engine.engine import Engine
from mmprompt_jax.engine.optimizer import (
    Hyperparameters,
    gradient_norm,
    learning_rates,
    make_optimizer,
    merge_params,
)
from mmprompt_jax.pretrained.parts import Params
from mmprompt_jax.runtime import allocator, mesh
from mmprompt_jax.tasks import objectives
from mmprompt_jax.tasks.objectives import ClassWeights
from mmprompt_jax.training import whole_batch

# What each method, or the head, adds to the task's loss. The paper's prompts add nothing.
MethodLosses = dict[str, Float[Array, ""]]


class State(NamedTuple):
    """Holds all that training changes. The frozen parameters are no part of it."""

    params: Params
    optimizer: optax.OptState


class GradAccumulator(NamedTuple):
    """Holds the sums of the loss and of its gradient over the micro-batches of a step so far."""

    loss: Float[Array, ""]
    grads: Params


class StepMetrics(NamedTuple):
    """Holds what a step reports. The values stay on the devices until something reads them."""

    loss: Float[Array, ""]
    finite: Bool[Array, ""]  # Whether the loss and all the updated parameters are finite.
    gradient_norm: Float[Array, ""]  # Before any clipping.
    learning_rates: dict[str, Float[Array, ""]]  # By optimiser group.
    method_losses: tuple[MethodLosses, ...] = ()  # Each micro-batch's part of them.


def weighted_loss(
    params: Params,
    frozen: Params,
    batch: Any,
    engine: Engine,
    class_weights: ClassWeights = (),
    remat: bool = False,
) -> Float[Array, ""]:
    """Returns these examples' part of their step's mean loss.

    Args:
        params: The trainable parameters. With the paper's settings, the prompts and the head.
        frozen: All other parameters.
        batch: The model's inputs, and for each of the B rows a "label" and a "weight". The weight
            is the row's own (`data.columns.weight`, by default 1) over the examples in the step,
            or 0 in a row of padding. So the results of a step's micro-batches add up to its mean
            loss, however it was divided.
        engine: The model, with the precision and the devices to run it with.
        class_weights: A factor for each class's loss; empty if all are 1, as in the paper.
        remat: Whether to compute activations again in the backward pass, to save memory.
    """
    loss, _ = _loss_with_parts(params, frozen, batch, engine, class_weights, remat)
    return loss


def _loss_with_parts(
    params: Params,
    frozen: Params,
    batch: Any,
    engine: Engine,
    class_weights: ClassWeights,
    remat: bool,
) -> tuple[Float[Array, ""], MethodLosses]:
    """Returns `weighted_loss`, and how much of it each method has added."""
    batch = {**batch, "class_weights": class_weights}  # For a head that adds a loss of its own.
    output, added_losses = engine.apply(
        merge_params(frozen, params), batch, remat, method="with_method_losses"
    )
    with jax.named_scope("loss"):
        task_loss = objectives.loss(engine.model.task, output.logits, batch["label"], class_weights)
        weight = batch["weight"]
        loss = ((task_loss + output.penalty) * weight).sum()
        return loss, {name: (added * weight).sum() for name, added in added_losses.items()}


@compiling.jit(static=["remat"], donated=["total"])
def accumulate(
    total: GradAccumulator,
    params: Params,
    frozen: Params,
    batch: dict[str, Array],
    engine: Engine,
    class_weights: ClassWeights = (),
    remat: bool = False,
) -> tuple[GradAccumulator, MethodLosses]:
    """Adds one micro-batch's loss and gradient to `total`, whose buffers it reuses.

    Only `params` is differentiated, so no gradient of a frozen weight is ever computed. Each device
    has some of the rows, and the compiler adds the all-reduce that sums over them. The other
    arguments are those of `weighted_loss`.

    Returns:
        The new sums, and what each method has added to this micro-batch's loss.
    """
    differentiate = jax.value_and_grad(_loss_with_parts, has_aux=True)
    (loss, method_losses), grads = differentiate(
        params, frozen, batch, engine, class_weights, remat
    )
    total = jax.tree.map(jnp.add, total, GradAccumulator(loss, grads))
    return mesh.keep_state((total, method_losses), engine.mesh)


@compiling.jit(donated=["state", "total"])
def update(
    state: State, total: GradAccumulator, engine: Engine, hyperparameters: Hyperparameters
) -> tuple[State, GradAccumulator, StepMetrics]:
    """Applies a step's summed gradient with the optimiser, reusing the buffers of both arguments.

    Returns:
        The new state, sums of zero for the next step, and this step's metrics.
    """
    model = engine.model
    with jax.named_scope("optimizer"):
        optimizer = make_optimizer(model, hyperparameters)
        updates, optimizer_state = optimizer.update(total.grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)

    with jax.named_scope("metrics"):
        # A sum of floats like the norm, so that under FSDP one all-reduce can serve both.
        non_finite_count = sum(
            jnp.sum(~jnp.isfinite(values), dtype=jnp.float32)
            for values in jax.tree.leaves((total.loss, params))
        )
        metrics = StepMetrics(
            loss=total.loss,
            finite=jnp.equal(non_finite_count, 0),
            gradient_norm=gradient_norm(model, total.grads),
            learning_rates=learning_rates(model, hyperparameters, params, state.optimizer),
        )
    results = State(params, optimizer_state), optax.tree.zeros_like(total), metrics
    return mesh.keep_state(results, engine.mesh)


@dataclasses.dataclass(frozen=True)
class StepConstants:
    """Holds the arguments that are the same in every step of a run, with arrays on the devices."""

    engine: Engine
    frozen: Params
    hyperparameters: Hyperparameters
    class_weights: Float[Array, "C"]
    batch_size: int  # Needed only by a loss that compares the examples of a batch.

    def accumulate_arguments(
        self, total: GradAccumulator, params: Params, shape: Shape, batch: dict[str, Array]
    ) -> tuple:
        """Returns all the arguments of `accumulate` for a micro-batch of this shape."""
        remat = self.engine.needs_remat(shape)
        return total, params, self.frozen, batch, self.engine, self.class_weights, remat


def train_step(
    constants: StepConstants,
    state: State,
    total: GradAccumulator,
    micro_batches: Iterable[tuple[MicroBatch, dict[str, Array]]],
) -> tuple[State, GradAccumulator, StepMetrics]:
    """Gives the devices the work of one step, and returns without waiting for it to be done.

    Args:
        constants: The model, its frozen parameters and the optimiser's settings.
        state: The state before the step. It cannot be used afterwards, and neither can `total`.
        total: Sums of zero, from `init_state` or from the step before.
        micro_batches: The plan and the arrays of each of this step's micro-batches.

    Returns:
        The new state, sums of zero for the next step, and this step's metrics.
    """
    engine = constants.engine
    if whole_batch.is_needed(engine):  # Not for the paper's method.
        all_params = merge_params(constants.frozen, state.params)
        micro_batches = whole_batch.attach(engine, all_params, micro_batches, constants.batch_size)

    method_losses = []
    for plan, batch in micro_batches:
        arguments = constants.accumulate_arguments(total, state.params, plan.shape, batch)
        total, added = accumulate(*arguments)
        method_losses.append(added)
        allocator.limit_kept_memory()
    state, total, metrics = update(state, total, engine, constants.hyperparameters)
    return state, total, metrics._replace(method_losses=tuple(method_losses))


@jax.jit(static_argnames="engine")
def init_state(
    params: Params, engine: Engine, hyperparameters: Hyperparameters
) -> tuple[State, GradAccumulator]:
    """Returns the state before the first step, and sums of zero for that step."""
    state = State(params, make_optimizer(engine.model, hyperparameters).init(params))
    total = GradAccumulator(jnp.zeros(()), optax.tree.zeros_like(params))
    return mesh.keep_state((state, total), engine.mesh)


def prepare(
    engine: Engine,
    settings: OptimizerSettings,
    steps: int,
    params: Params,
    frozen: Params,
    batch_size: int = TrainSettings.batch_size,
) -> tuple[StepConstants, State, GradAccumulator]:
    """Returns the first three arguments of `train_step` for a new run, on the devices.

    Args:
        engine: The model on its devices.
        settings: The optimiser's settings.
        steps: The length of the run, over which the learning rate rises and falls.
        params: The starting values of the trainable parameters, on the host.
        frozen: The other parameters, as `Engine.place_frozen` returns them.
        batch_size: The most examples in one step.
    """
    model = engine.model
    # A run without class weights gets ones, and so shares its programs with runs that have them.
    class_weights = np.array(model.class_weights or [1] * len(model.task.classes), np.float32)
    hyperparameters = jax.tree.map(np.asarray, Hyperparameters.of(model, settings, steps))
    constants = StepConstants(
        engine=engine,
        frozen=frozen,
        hyperparameters=mesh.place_state(hyperparameters, engine.mesh),
        class_weights=mesh.place_state(class_weights, engine.mesh),
        batch_size=batch_size,
    )
    placed_params = mesh.place_state(params, engine.mesh)
    state, total = init_state(placed_params, engine, constants.hyperparameters)
    return constants, state, total
