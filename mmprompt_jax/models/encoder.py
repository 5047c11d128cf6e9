"""The transformer encoder behind every backbone, and the two places where prompts join it.

Lee et al. (CVPR 2023, Section 3.3) attach a prompt to a layer in one of two ways. An input-level
prompt joins the sequence, in `enter_layer`. An attention-level prompt joins the keys and
values, in `join_prompts`. A method hands over either kind in a `Tuning`.

On a first reading, take `rows` for the padding mask of a batch [B, S, D], with one row for each
example, and attention for having a single block. That is the plain case, `packing.Padded`.
`_run_layers` and `_group_alike_layers` only save time in compiling, and can be skipped.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from mmprompt_jax.models import attention, packing
from mmprompt_jax.models.activations import ACTIVATIONS, layer_norm
from mmprompt_jax.models.mode import Mode, Site, site_key
from mmprompt_jax.models.packing import Arrangement, Packed, Padded, States
from mmprompt_jax.models.tokens import Projection, Tokens, Tuning, resized, take
from mmprompt_jax.runtime import mesh

PROJECTIONS = ("query", "key", "value", "output", "mlp_in", "mlp_out")  # In each layer.
DROPOUT_SITES = ("attention", "hidden", "mlp", "weights")  # In each layer.


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    """The architecture of a transformer encoder."""

    width: int
    depth: int
    heads: int
    mlp_width: int
    epsilon: float  # LayerNorm's.
    pre_norm: bool  # Whether LayerNorm comes before each branch (ViT) or after its sum (BERT).
    activation: Literal["gelu", "quick_gelu", "gelu_pytorch_tanh"] = "gelu"
    causal: bool = False
    # Both residual branches always have dropout; these are the further sites.
    mlp_dropout: bool = False
    attention_dropout: bool = False
    longest: int = 0  # With relative positions, the limit of the whole sequence.
    gated: bool = False  # Half of the MLP's first product gates the other half.
    first_norm: bool = True  # False where the embeddings' LayerNorm serves the first attention.
    relative_bias: bool = False
    rotary: tuple[float, ...] = ()  # Each layer's base of rotary positions.
    windows: tuple[int, ...] = ()  # How far each layer looks to either side; 0 for no limit.

    def can_fuse_attention(self, has_dropout: bool, window: int) -> bool:
        """Returns whether a fused kernel has all that a layer with this window needs."""
        return not (window or self.relative_bias or (self.attention_dropout and has_dropout))


class Encoder(nn.Module):
    """A stack of transformer layers, each of which methods may adapt with a `Tuning`."""

    spec: EncoderSpec
    left_aligned: bool = False  # Whether each row's padding is known to follow its real tokens.

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        tunings: Sequence[Tuning],
        mode: Mode,
        read_at: Int[Array, "B Q"] | None = None,
    ) -> Float[Array, "B Q D"]:
        """Runs the layers, and returns the final states of the input's tokens.

        Args:
            tokens: The embedded input, in padded rows.
            tunings: What the methods add to each layer.
            mode: The precision, dropout and packing of this forward pass.
            read_at: The indices of the input tokens whose states are wanted; None for all.
        """
        spec = self.spec
        input_length = tokens.mask.shape[1]
        length = input_length + -input_length % mode.multiple
        tokens = tokens.replace(states=tokens.states.astype(mode.dtype))
        tokens = jax.tree.map(lambda array: resized(array, length), tokens)
        rows, x = packing.arrange(tokens, mode, self.left_aligned)
        # No later layer reads the last one's other tokens, so it skips their queries and MLP.
        last_layer_selects = read_at is not None and not (mode.padded or tunings[-1].after)

        for numbers in self._group_alike_layers(tunings, mode, last_layer_selects):
            rows, x = enter_layer(tunings[numbers[0]], rows, x)
            prompt_length = rows.length - length
            selected = None
            if read_at is not None and last_layer_selects and numbers == [spec.depth - 1]:
                selected = read_at + prompt_length
            rows, x = self._run_layers(numbers, tunings, rows, x, mode, prompt_length, selected)
            rows, x = leave_layer(tunings[numbers[-1]], rows, x)

        if spec.pre_norm:
            x = layer_norm(spec.epsilon, jnp.float32, "final_norm")(x)
        states = rows.result(x).astype(jnp.float32)
        if last_layer_selects:
            return states
        return take(states[:, -length:][:, :input_length], read_at)

    @nn.nowrap
    def _run_layers(
        self,
        numbers: Sequence[int],
        tunings: Sequence[Tuning],
        rows: Arrangement,
        x: States,
        mode: Mode,
        prompt_length: int,
        selected: Int[Array, "B Q"] | None,
    ) -> tuple[Arrangement, States]:
        """Runs one layer, or several alike ones, which are then traced only once."""
        settings = (self.spec, *self._layer_settings(numbers[0]), prompt_length)
        names = [f"layer_{number}" for number in numbers]
        sites = [
            {site: site_key("/".join((*self.path, name, site))) for site in DROPOUT_SITES}
            for name in names
        ]
        inner_tunings = [tunings[number].within_layer() for number in numbers]
        bias_table = self._relative_bias_table()
        if len(numbers) == 1:
            layer = (nn.remat(Layer) if mode.remat else Layer)(*settings, name=names[0])
            return layer(x, rows, inner_tunings[0], sites[0], mode, selected, bias_table)

        params: list[Any] = [self.get_variable("params", name) for name in names]
        each_layer = list(zip(params, inner_tunings, sites, strict=True))
        shared = {"rows": rows, "mode": mode, "bias_table": bias_table}
        run: Any = functools.partial(_apply_layer, Layer(*settings, parent=None), **shared)
        if mode.remat:
            run = jax.checkpoint(run)
        if mode.scan:
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *each_layer)
            return rows, jax.lax.scan(run, x, stacked)[0]
        for name, layer_values in zip(names, each_layer, strict=True):
            with jax.named_scope(name):
                x, _ = run(x, layer_values)
        return rows, x

    @nn.nowrap
    def _relative_bias_table(self) -> Float[Array, "buckets H"] | None:
        """Returns MPNet's table, which all layers share, or None for any other model."""
        if not self.spec.relative_bias:
            return None
        if self.has_variable("params", "relative_bias"):
            return jnp.asarray(self.get_variable("params", "relative_bias"))
        shape = (attention.BUCKETS, self.spec.heads)
        return self.param("relative_bias", nn.initializers.zeros, shape)

    @nn.nowrap
    def _layer_settings(self, number: int) -> tuple[bool, float, int]:
        """Returns a layer's `norms_input`, `rotary_base` and `window`."""
        spec = self.spec
        norms_input = spec.pre_norm and (number > 0 or spec.first_norm)
        rotary_base = spec.rotary[number] if spec.rotary else 0
        window = spec.windows[number] if spec.windows else 0
        return norms_input, rotary_base, window

    @nn.nowrap
    def _group_alike_layers(
        self, tunings: Sequence[Tuning], mode: Mode, last_layer_selects: bool
    ) -> list[list[int]]:
        """Returns the layers' numbers in order, with neighbours together if one trace serves both.

        This only saves time in tracing and compiling: a group computes what its layers would.
        """

        def signature(number: int) -> Any:
            leaves, structure = jax.tree.flatten(tunings[number].within_layer())
            return self._layer_settings(number), structure, [(x.shape, x.dtype) for x in leaves]

        groups = [[0]]
        for number, (previous, tuning) in enumerate(itertools.pairwise(tunings), 1):
            changes_tokens = previous.after or tuning.before or tuning.tokens is not None
            selects = last_layer_selects and number == self.spec.depth - 1
            # Any other function may close over one layer's values, or have effects.
            are_pure = previous.is_tokenwise and tuning.is_tokenwise
            have_params = self.has_variable("params", f"layer_{number}")
            may_join = have_params and are_pure and not (mode.padded or changes_tokens or selects)
            if may_join and signature(number) == signature(number - 1):
                groups[-1].append(number)
            else:
                groups.append([number])
        return groups


def enter_layer(tuning: Tuning, rows: Arrangement, x: States) -> tuple[Arrangement, States]:
    """Applies a tuning's `before` function, and then joins its input-level prompt to the tokens.

    The prompt goes in front of each example, and stays for all later layers (Section 3.3).
    """
    if tuning.before:
        rows, x = rows.apply_hook(tuning.before, x)
    if tuning.tokens is not None:
        rows, x = rows.prepend(tuning.tokens, x)
    return rows, x


def leave_layer(tuning: Tuning, rows: Arrangement, x: States) -> tuple[Arrangement, States]:
    """Applies a tuning's `after` function, if it has one."""
    return rows.apply_hook(tuning.after, x) if tuning.after else (rows, x)


class AttentionBlock(NamedTuple):
    """Describes some padded rows, each of one example, on which attention runs at once."""

    queries: Padded
    keys: Padded  # Without the prompts below.
    key_prompts: Float[Array, "B L D"] | None  # These rows of `Tuning.keys`.
    value_prompts: Float[Array, "B L D"] | None
    mode: Mode  # With these rows' dropout keys.
    reads_padding_gradient: bool = True  # Whether anything uses that of its padded keys and values.


def attention_blocks(
    query_rows: Arrangement, key_rows: Arrangement, tuning: Tuning, mode: Mode
) -> list[AttentionBlock]:
    """Returns attention's blocks, each with the attention-level prompts of its own examples."""
    key_prompts, value_prompts = tuning.keys, tuning.values
    by_block = key_rows.by_block((key_prompts, value_prompts, mode))
    return [
        AttentionBlock(query_block, key_block, *prompts_and_mode)
        for query_block, key_block, prompts_and_mode in zip(
            query_rows.blocks, key_rows.blocks, by_block, strict=True
        )
    ]


def join_prompts(
    block: AttentionBlock, key: Float[Array, "B S D"], value: Float[Array, "B S D"]
) -> tuple[Padded, Float[Array, "B L+S D"], Float[Array, "B L+S D"]]:
    """Puts an attention-level prompt in front of the projected keys and values.

    The queries get none, so the layer's output is as long as its input (Section 3.3).

    Returns:
        The description of the longer keys, then the keys and the values.
    """
    if block.key_prompts is None or block.value_prompts is None:
        return block.keys, key, value
    key = jnp.concatenate([block.key_prompts.astype(key.dtype), key], axis=1)  # [p_k; K]
    value = jnp.concatenate([block.value_prompts.astype(value.dtype), value], axis=1)  # [p_v; V]
    return block.keys.longer(block.key_prompts.shape[1]), key, value


class Layer(nn.Module):
    """One transformer layer: self-attention and then an MLP, each with a residual connection."""

    spec: EncoderSpec
    norms_input: bool  # Whether its attention begins with a LayerNorm.
    rotary_base: float  # 0 for no rotary positions.
    window: int  # How far a token looks to either side; 0 for no limit.
    prompt_length: int  # How many tokens methods have put in front of the encoder's input.

    @nn.compact
    def __call__(
        self,
        x: States,
        rows: Arrangement,
        tuning: Tuning,
        sites: Mapping[str, Site],
        mode: Mode,
        selected: Int[Array, "B Q"] | None,
        bias_table: Float[Array, "buckets H"] | None,
    ) -> tuple[Arrangement, States]:
        """Returns the new states of the `selected` tokens, or of all, with their arrangement."""
        spec = self.spec
        attention_norm = layer_norm(spec.epsilon, mode.dtype, "attention_norm", recompute=True)
        mlp_norm = layer_norm(spec.epsilon, mode.dtype, "mlp_norm", recompute=True)
        if selected is not None:  # For so few queries, further blocks cost more than they save.
            rows = rows.in_one_block()
        queries, select = rows.select(selected)
        hooks = packing.adapt_hooks(tuning, queries)
        dropout = functools.partial(queries.by_token(mode).dropout, positions=queries.positions)
        # The backward pass hashes again, which costs less than storing the mask and reading it.
        drop_branch = jax.checkpoint(dropout)

        with jax.named_scope("attention"):
            normalize = attention_norm if self.norms_input else lambda x: x
            x = mesh.keep_rows(x)
            source = normalize(x)
            x = select(x)
            query_source = source if selected is None else normalize(x)
            attend = functools.partial(self._attend, site=sites["weights"], bias_table=bias_table)
            branch = self._self_attention(query_source, source, queries, rows, tuning, mode, attend)
            x += drop_branch(branch, sites["attention"])
            if not spec.pre_norm:
                x = attention_norm(x)
        if hooks.after_attention:
            x = hooks.after_attention(x)

        @jax.checkpoint  # Cheaper to compute again than to store.
        def activate(hidden: Array) -> Array:
            """Applies the MLP's activation in float32, with any gate and dropout."""
            hidden = hidden.astype(jnp.float32)
            if spec.gated:
                hidden, gate = jnp.split(hidden, 2, axis=-1)
                hidden = ACTIVATIONS[spec.activation](hidden) * gate
            else:
                hidden = ACTIVATIONS[spec.activation](hidden)
            if spec.mlp_dropout:
                hidden = dropout(hidden, sites["hidden"])
            return hidden.astype(mode.dtype)

        with jax.named_scope("mlp"):
            hidden_width = 2 * spec.mlp_width if spec.gated else spec.mlp_width
            mlp_in = Projection(hidden_width, mode.dtype, name="mlp_in")
            mlp_out = Projection(spec.width, mode.dtype, name="mlp_out")
            hidden = mlp_in(mlp_norm(x) if spec.pre_norm else x, hooks, queries.positions)
            branch = mlp_out(activate(hidden), hooks, queries.positions)
            if hooks.after_mlp:
                branch = hooks.after_mlp(branch, queries.positions)
            x += drop_branch(branch, sites["mlp"])
            return queries, x if spec.pre_norm else mlp_norm(x)

    @nn.nowrap
    def _self_attention(
        self,
        query_source: States,
        source: States,
        queries: Arrangement,
        rows: Arrangement,
        tuning: Tuning,
        mode: Mode,
        attend: Callable[[Array, Array, Array, AttentionBlock], Array],
    ) -> States:
        """Projects queries, keys and values, attends in each block, and projects the output.

        The plain way projects all tokens and then splits them into blocks. On the large batches
        of an accelerator it splits them first, which gives the same result with less copying.
        """
        to_query, to_key, to_value, to_output = (
            Projection(self.spec.width, mode.dtype, name=name)
            for name in ("query", "key", "value", "output")
        )
        blocks = attention_blocks(queries, rows, tuning, mode)
        threshold = mode.block_projection_tokens * len(blocks)
        # An export's length may be symbolic, and cannot then be compared with infinity.
        blocks_are_large = threshold < math.inf and source.shape[1] >= threshold
        if blocks_are_large and tuning.is_tokenwise and queries is rows:
            # One array is then copied into blocks, not three, but its padding is projected too.
            outputs = []
            # Packing drops the padding's gradient again, unless a trained weight's sums over it.
            is_dropped = isinstance(rows, Packed) and not rows.is_full
            is_read = not is_dropped or mode.trains_projections or tuning.deltas or tuning.operands
            for block, states in zip(blocks, rows.split(source), strict=True):
                block = block._replace(reads_padding_gradient=bool(is_read))
                positions = block.keys.positions
                for_query, for_key, for_value = _three_uses(states)
                q = to_query(for_query, tuning, positions)
                k = to_key(for_key, tuning, positions)
                v = to_value(for_value, tuning, positions)
                outputs.append(to_output(attend(q, k, v, block), tuning, positions))
            return rows.join(outputs)

        query_hooks = packing.adapt_hooks(tuning, queries)
        key_hooks = packing.adapt_hooks(tuning, rows)
        query = queries.split(to_query(query_source, query_hooks, queries.positions))
        key = rows.split(to_key(source, key_hooks, rows.positions))
        value = rows.split(to_value(source, key_hooks, rows.positions))
        attended = queries.join(list(map(attend, query, key, value, blocks)))
        return to_output(attended, query_hooks, queries.positions)

    @nn.nowrap
    def _attend(
        self,
        query: Float[Array, "B Q D"],
        key: Float[Array, "B S D"],
        value: Float[Array, "B S D"],
        block: AttentionBlock,
        site: Site,
        bias_table: Float[Array, "buckets H"] | None,
    ) -> Float[Array, "B Q D"]:
        """Returns multi-head attention within one block, by a fused kernel where one applies."""
        spec, mode = self.spec, block.mode
        key_rows, key, value = join_prompts(block, key, value)
        key_prompt_length = key_rows.length - block.keys.length
        q, k, v = (x.reshape(*x.shape[:2], spec.heads, -1) for x in (query, key, value))
        # The input keeps the positions that it was pretrained with, so prompts have negative ones.
        query_positions = block.queries.positions - self.prompt_length
        key_positions = key_rows.positions - self.prompt_length - key_prompt_length
        if self.rotary_base:
            q = attention.rotate(q, query_positions, self.rotary_base)
            k = attention.rotate(k, key_positions, self.rotary_base)

        # A kernel's causal mask compares indices, which must then be the positions.
        indices_are_positions = block.queries.lengths is not None and not key_prompt_length
        can_fuse = spec.can_fuse_attention(mode.has_dropout, self.window) and q.shape[1] != 1
        if mode.attention != "plain" and can_fuse and (indices_are_positions or not spec.causal):
            lengths = key_rows.lengths
            if lengths is None:
                k, v, lengths = attention.real_keys_first(k, v, key_rows.mask)
            if block.reads_padding_gradient:
                k, v = (attention.zero_gradient_beyond(array, lengths) for array in (k, v))
            attended = attention.fused_attention(mode.attention, q, k, v, lengths, spec.causal)
            return attended.reshape(query.shape)

        mask = key_rows.mask[:, None]
        offsets = key_positions[:, None] - query_positions[..., None]
        if spec.causal:
            mask &= offsets <= 0
        if self.window:  # Prompts see and are seen from afar, or they would miss most of a text.
            involves_prompt = (key_positions[:, None] < 0) | (query_positions[..., None] < 0)
            mask &= (jnp.abs(offsets) <= self.window) | involves_prompt
        bias = 0.0 if bias_table is None else attention.relative_bias(bias_table, offsets)
        drop = functools.partial(drop_attention_weights, mode, site, block.queries, key_rows)
        drops_weights = spec.attention_dropout and mode.has_dropout
        attended = attention.plain_attention(q, k, v, mask, drop if drops_weights else None, bias)
        return attended.reshape(query.shape)


def drop_attention_weights(
    mode: Mode, site: Site, queries: Padded, keys: Padded, weights: attention.AttentionWeights
) -> attention.AttentionWeights:
    """Applies dropout to attention weights, keyed by the head and both tokens' positions."""
    heads = jnp.arange(weights.shape[1])[:, None, None]
    query_positions = queries.positions[:, None, :, None]
    return mode.dropout_at(weights, site, heads, query_positions, keys.positions[:, None, None])


@jax.jit(static_argnames="layer")
def _apply_layer(
    layer: Layer,
    x: States,
    layer_values: tuple[Any, Tuning, Mapping[str, Site]],
    rows: Arrangement,
    mode: Mode,
    bias_table: Array | None,
) -> tuple[States, None]:
    """Runs a layer on its parameters, tuning and dropout sites, as a step of `jax.lax.scan`."""
    params, tuning, sites = layer_values
    result: Any = layer.apply({"params": params}, x, rows, tuning, sites, mode, None, bias_table)
    return result[1], None


@jax.custom_vjp
def _three_uses(x: Array) -> tuple[Array, Array, Array]:
    """Returns an array three times, and sums their gradients in the order that XLA can fuse.

    Each matrix product then adds to the one before it, which saves a pass over the tokens.
    """
    return x, x, x


_three_uses.defvjp(
    lambda x: ((x, x, x), None),
    lambda _, gradients: (gradients[0] + (gradients[1] + gradients[2]),),
)
