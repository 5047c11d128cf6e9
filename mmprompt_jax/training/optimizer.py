"""The paper's optimiser, with its own rate and decay for each group of parameters."""

from collections.abc import Mapping
from typing import Any

import optax
from flax import traverse_util

from mmprompt_jax.assembly.assemble import Model
from mmprompt_jax.config.settings import GroupSettings, OptimizerSettings
from mmprompt_jax.pretrained.parts import Params


def schedule(peak: float, warmup: float, steps: int, fall: str = "linear") -> optax.Schedule:
    """Rises linearly from 0 over the first `warmup` share of the steps, then falls to 0."""
    rising = int(warmup * steps)
    up, falling = optax.linear_schedule(0, peak, rising), max(steps - rising, 1)
    if fall == "cosine":
        down = optax.cosine_decay_schedule(peak, falling)
    else:
        down = optax.linear_schedule(peak, 0, falling)
    return optax.join_schedules([up, down], [rising]) if rising else down


def make_optimizer(
    model: Model, settings: OptimizerSettings, steps: int
) -> optax.GradientTransformation:
    def is_decayed(params: Params) -> Mapping[str, Any]:
        return traverse_util.path_aware_map(
            lambda path, _: settings.decay_biases or path[-1] != "bias", params
        )

    def labels(params: Params) -> Params:
        groups = {path: model.group_of(path) for path in traverse_util.flatten_dict(params)}
        return traverse_util.unflatten_dict(
            {path: "frozen" if group == "fixed" else group for path, group in groups.items()}
        )

    def adamw(group: GroupSettings) -> optax.GradientTransformation:
        return optax.adamw(
            schedule(group.learning_rate, settings.warmup, steps, settings.schedule),
            b1=settings.beta1,
            b2=settings.beta2,
            eps=settings.epsilon,
            weight_decay=group.weight_decay,
            mask=is_decayed,
        )

    groups = {name: x for name, x in vars(settings).items() if isinstance(x, GroupSettings)}
    for method in model.methods.values():
        groups |= method.groups()
    transforms = {"frozen": optax.set_to_zero()} | {name: adamw(x) for name, x in groups.items()}
    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    return optax.chain(clip, optax.multi_transform(transforms, labels))
