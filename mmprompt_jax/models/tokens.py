"""Defines what flows through an encoder, `Tokens`, and what a method adds to a layer, `Tuning`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

Hook = Callable[..., Any]


class Tokens(struct.PyTreeNode):
    """Holds a sequence of vectors for each example, padded to one length S.

    Attributes:
        states: The vectors. Those of padding may hold any finite numbers.
        mask: True for a real token and False for padding, which need not be at the row's end.
    """

    states: Float[Array, "B S D"]
    mask: Bool[Array, "B S"]

    @classmethod
    def of(cls, states: Float[Array, "B S D"]) -> "Tokens":
        """Returns these states as tokens that are all real."""
        return cls(states, jnp.ones(states.shape[:2], bool))

    @classmethod
    def join(cls, parts: Iterable["Tokens"]) -> "Tokens":
        """Returns several sequences one after another, each with its padding."""
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *parts)

    @property
    def positions(self) -> Int[Array, "B S"]:
        """Each token's position among the real tokens of its example, counted from 0."""
        return jnp.cumsum(self.mask, -1) - 1

    def left_aligned(self, length: int) -> "Tokens":
        """Returns the rows with all padding moved to the end, and cut to `length` tokens.

        The fused attention kernels can skip padding only there.
        """
        order = jnp.argsort(~self.mask, axis=1, stable=True)[:, :length]
        return Tokens(take(self.states, order), take(self.mask, order))

    def mean(self) -> Float[Array, "B D"]:
        """Returns the float32 mean of each row's real tokens, or zeros if it has none."""
        total = jnp.where(self.mask[..., None], self.states, 0).sum(1, dtype=jnp.float32)
        return total / jnp.maximum(self.mask.sum(1, keepdims=True), 1)


class Tuning(struct.PyTreeNode):
    """Says what a method adds to one layer. Every field is optional.

    Tokens may be added or removed only at the front of the sequence. The functions get padded rows,
    one for each example, unless `tokenwise` is set. Their `positions` [B, S] are for keying
    `context.mode.dropout`. A projection is "query", "key", "value", "output", "mlp_in" or
    "mlp_out". The fields are listed in the order in which the layer applies them.

    Attributes:
        before: A function from `Tokens` to `Tokens`, which reads or replaces the layer's input.
        tokens: An input-level prompt. It goes in front of the sequence, and stays for later layers.
        operands: By projection, a function (x, kernel, positions) -> (x, kernel), which replaces
            the two factors of the projection's product.
        deltas: By projection, a function of its input whose result is added to its output.
        keys: An attention-level prompt, which goes in front of this layer's projected keys.
        values: The matching prompt for its projected values. Give both or neither.
        after_attention: A function from states to states, between attention and the MLP.
        after_mlp: A function (branch, positions) -> branch of the MLP's output, before that is
            added to the residual stream.
        after: A function from `Tokens` to `Tokens`, which reads or replaces the layer's output.
            It can remove a prompt again.
        tokenwise: A promise about `operands`, `deltas`, `after_attention` and `after_mlp`: they
            have no side effects, and map each token on its own, by the same rule in every row. LoRA
            keeps it, and a function that reads `context.case_code` does not. They are then given
            packed tokens, whose rows are not examples, which saves unpacking in every layer.
    """

    tokens: Float[Array, "B L D"] | None = None
    keys: Float[Array, "B L D"] | None = None
    values: Float[Array, "B L D"] | None = None
    before: Hook | None = None
    after: Hook | None = None
    after_attention: Hook | None = None
    after_mlp: Hook | None = None
    deltas: Mapping[str, Hook] = struct.field(default_factory=dict)
    operands: Mapping[str, Hook] = struct.field(default_factory=dict)
    tokenwise: bool = struct.field(pytree_node=False, default=False)

    def then(self, later: "Tuning") -> "Tuning":
        """Returns a tuning that applies this one and then `later`.

        The prompts of `later` go in front of this one's, and its functions run after this one's.
        """
        return Tuning(
            tokens=_join_prompts(later.tokens, self.tokens),
            keys=_join_prompts(later.keys, self.keys),
            values=_join_prompts(later.values, self.values),
            before=_combine(_in_turn, self.before, later.before),
            after=_combine(_in_turn, self.after, later.after),
            after_attention=_combine(_in_turn, self.after_attention, later.after_attention),
            after_mlp=_combine(_in_turn, self.after_mlp, later.after_mlp),
            deltas=_combine_by_projection(_sum_of_deltas, self.deltas, later.deltas),
            operands=_combine_by_projection(_operands_in_turn, self.operands, later.operands),
            tokenwise=self.is_tokenwise and later.is_tokenwise,
        )

    @property
    def is_tokenwise(self) -> bool:
        """Whether all of its functions within the layer, if it has any, may take packed tokens."""
        has_functions = self.after_attention or self.after_mlp or self.deltas or self.operands
        return self.tokenwise or not has_functions

    def within_layer(self) -> "Tuning":
        """Returns the tuning without what the encoder applies before and after the layer."""
        return self.replace(before=None, tokens=None, after=None)


def _join_prompts(front: Array | None, back: Array | None) -> Array | None:
    """Returns two prompts [B, L, D] as one. Either may be None."""
    if front is None or back is None:
        return back if front is None else front
    return jnp.concatenate([front, back], axis=1)


def _combine(rule: Hook, first: Hook | None, second: Hook | None) -> Any:
    """Returns a hook that calls `rule(first, second, ...)`, or the only one of the two that is set.

    A new hook is wrapped in `Partial`, so that the tuning stays a pytree that can enter `remat`.
    """
    if second and not isinstance(second, Partial):
        second = Partial(second)
    if first and second:
        return Partial(rule, first, second)
    return first or second


def _combine_by_projection(
    rule: Hook, first: Mapping[str, Hook], second: Mapping[str, Hook]
) -> dict[str, Hook]:
    """Returns `_combine` of the two hooks of each projection that has any."""
    return {name: _combine(rule, first.get(name), second.get(name)) for name in {**first, **second}}


def _in_turn(first: Hook, second: Hook, value: Any, *other_arguments: Any) -> Any:
    """Passes a value through two hooks, one after the other."""
    return second(first(value, *other_arguments), *other_arguments)


def _sum_of_deltas(first: Hook, second: Hook, x: Array) -> Array:
    """Returns what two `deltas` hooks together add to a projection of `x`."""
    return first(x) + second(x)


def _operands_in_turn(
    first: Hook, second: Hook, x: Array, kernel: Array, positions: Array
) -> tuple[Array, Array]:
    """Passes a projection's input and kernel through two `operands` hooks."""
    x, kernel = first(x, kernel, positions)
    return second(x, kernel, positions)


class Projection(nn.Module):
    """A dense map in a transformer layer, which a `Tuning` changes by the module's name."""

    width: int
    dtype: Any

    @nn.compact
    def __call__(
        self, x: Array, tuning: Tuning, positions: Int[Array, "B S"] | None = None
    ) -> Array:
        """Returns `x @ kernel + bias`, with the tuning's `operands` and `deltas` if it has any."""
        name = str(self.name)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        operand = x.astype(self.dtype)
        kernel = kernel.astype(self.dtype)
        if name in tuning.operands:
            operand, kernel = tuning.operands[name](operand, kernel, positions)
        output = Linear(kernel, bias)(operand.astype(self.dtype))
        return output + tuning.deltas[name](x) if name in tuning.deltas else output


class Linear(NamedTuple):
    """Holds a linear map as a plain value, which a `Tuning` can carry into a recomputed layer."""

    kernel: Float[Array, "inputs outputs"]
    bias: Float[Array, "outputs"]

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return x @ self.kernel.astype(x.dtype) + self.bias.astype(x.dtype)


class NewLinear(nn.Module):
    """Makes the parameters of a `Linear` that is not pretrained.

    Attributes:
        uniform: Whether they start as PyTorch's do, uniform within 1 / sqrt(inputs). Otherwise
            they start as BERT's do, with a kernel from normal(0, 0.02) and a bias of zero.
    """

    uniform: bool = False

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> Linear:
        """Returns a linear map between vectors of these two widths."""
        kernel_init: Callable[..., Array] = nn.initializers.normal(0.02)
        bias_init: Callable[..., Array] = nn.initializers.zeros
        if self.uniform:
            kernel_init = bias_init = within(inputs**-0.5)
        kernel = self.param("kernel", kernel_init, (inputs, outputs))
        return Linear(kernel, self.param("bias", bias_init, (outputs,)))


def within(bound: float) -> Callable[..., Array]:
    """Returns the initialiser that is uniform from -bound to bound."""
    return functools.partial(jax.random.uniform, minval=-bound, maxval=bound)


def take(x: Array, positions: Int[Array, "B Q"] | None) -> Array:
    """Selects positions along the sequence axis, separately for each row; None selects all."""
    if positions is None:
        return x
    positions = positions.reshape(*positions.shape, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, positions, axis=1, mode="clip")


def resized(x: Array, length: int) -> Array:
    """Returns an array [B, S, ...] with its sequence axis cut, or zero-padded, to a length."""
    padding = [(0, 0, 0)] * x.ndim
    padding[1] = (0, length - x.shape[1], 0)  # Negative padding cuts.
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


def prepend(prompt: Float[Array, "B L D"] | None, tokens: Tokens) -> Tokens:
    """Returns the tokens with a prompt, if there is one, in front of each row."""
    if prompt is None:
        return tokens
    return Tokens.join([Tokens.of(prompt.astype(tokens.states.dtype)), tokens])
