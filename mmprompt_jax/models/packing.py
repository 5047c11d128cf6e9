"""Two ways to hold the tokens within an encoder: in padded rows, or end to end on each device.

Both have the same methods, so a layer is written once. G counts the devices, T the tokens that
each has room for, and n the sequences. A *slot* is a row of attention's blocks.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from data_pipelines.batching.pictures import NOWHERE
from data_pipelines.batching.shaping import Block, Pack
from mmprompt_jax.models.mode import Mode
from mmprompt_jax.models.tokens import Tokens, Tuning, prepend, take

Tree = TypeVar("Tree")
States = Float[Array, "rows tokens D"]  # [B, S, D] if padded, and [G, T, D] if packed.

jax.tree_util.register_static(Pack)  # It travels in the batch.


class Padded(struct.PyTreeNode):
    """The plain way, in which attention has one block: the rows as they are."""

    mask: Bool[Array, "B S"]
    places: Int[Array, "B S"]

    @classmethod
    def of(cls, tokens: Tokens) -> tuple[Self, States]:
        return cls(tokens.mask, tokens.places), tokens.states

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    @property
    def blocks(self) -> list["Padded"]:
        return [self]

    def split(self, x: States) -> list[Float[Array, "rows length D"]]:
        """Returns each block's rows; `join` is the inverse."""
        return [x]

    def join(self, blocks: Sequence[Float[Array, "rows length D"]]) -> States:
        return blocks[0]

    def by_block(self, tree: Tree) -> list[Tree]:
        """Returns, of arrays [B, ...], the rows that belong to each block."""
        return [tree]

    def by_token(self, mode: Mode) -> Mode:
        """Returns the mode for dropout on `States`."""
        return mode

    def unpacked(self, x: Array) -> Array:
        """Returns padded rows, as methods know them; `packed` is the inverse."""
        return x

    def packed(self, x: Array) -> Array:
        return x

    def in_one_block(self) -> Self:
        """For few queries, whose padded keys cost less than further blocks would."""
        return self

    def select(self, wanted: Int[Array, "B Q"] | None) -> tuple[Self, Callable[[States], States]]:
        """Returns the arrangement of some positions alone, and what takes them from `States`."""
        return jax.tree.map(lambda x: take(x, wanted), self), lambda x: take(x, wanted)

    def prepend(self, prompt: Float[Array, "B L D"], x: States) -> tuple[Self, States]:
        return self.of(prepend(prompt, Tokens(x, self.mask)))

    def through(self, hook: Callable[[Tokens], Tokens], x: States) -> tuple[Self, States]:
        return self.of(hook(Tokens(x, self.mask)))

    def result(self, x: States) -> Float[Array, "B S D"]:
        return x


class Packed(struct.PyTreeNode):
    """The same methods. The planner has seen to the room, and the device finds the order itself."""

    pack: Pack = struct.field(pytree_node=False)
    live: Bool[Array, "B"]
    order: Int[Array, "G n"]  # The row in each slot, longest first.
    rank: Int[Array, "G rows"]  # The slot of each row.
    slots: Padded  # As arrays [G, n, S].
    index: Int[Array, "G n S"]  # Where each slot's tokens are.
    slot: Int[Array, "G T"]  # And where each token is in that table.
    column: Int[Array, "G T"]
    fits: Bool[Array, "G"]
    # The tokens are the table row by row, so that nothing but whole rows has to be gathered.
    is_full: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def of(cls, tokens: Tokens, live: Bool[Array, "B"], pack: Pack) -> tuple[Self, States]:
        """Keeps each `live` row up to its last real token."""
        devices, width = max(jax.sharding.get_abstract_mesh().size, 1), tokens.mask.shape[1]
        blocks = tuple(Block(rows, min(length, width)) for rows, length in pack.blocks)
        limits = _each_slot(blocks)
        pack = Pack(pack.encoder, min(pack.tokens, int(limits.sum())), blocks)

        by_row = (_lengths(tokens.mask) * live).reshape(devices, -1)
        order, rank = _longest_first(by_row, pack.sequences)
        mask, lengths = pick(tokens.mask.reshape(*rank.shape, width), order), pick(by_row, order)
        fits = (lengths <= limits).all(-1) & (lengths.sum(-1) <= pack.tokens)
        fits &= (by_row > 0).sum(-1) <= pack.sequences
        columns = jnp.arange(width)
        slots = Padded(mask | (lengths[..., None] == 0) & (columns == 0), mask.cumsum(-1) - 1)
        if is_full := pack.tokens == pack.sequences * width:
            index, slot, column = _in_order(mask.shape)
        else:
            ends = (lengths[:, None] * np.tri(pack.sequences, dtype=int)).sum(-1)
            each = jnp.arange(pack.tokens)
            index = (ends - lengths)[..., None] + columns
            index = jnp.where(columns < lengths[..., None], index, NOWHERE)
            passed = each[:, None] >= ends[:, None]
            slot, column = passed.sum(-1), each - (passed * lengths[:, None]).sum(-1)
            slot = jnp.where(slot < pack.sequences, slot, NOWHERE)
        self = cls(pack, live, order, rank, slots, index, slot, column, fits, is_full=is_full)
        return self, self.packed(tokens.states)

    @property
    def length(self) -> int:
        return self.index.shape[-1]

    @property
    def places(self) -> Int[Array, "G T"]:
        return pick(_flat(self.slots.places), self._at(self.slot, self.length))

    @property
    def blocks(self) -> list[Padded]:
        """A slot without a sequence has one token, which attention needs."""
        masks, places = (map(_rows, self._cut(x)) for x in (self.slots.mask, self.slots.places))
        return list(map(Padded, masks, places))

    def split(self, x: States) -> list[Float[Array, "rows length D"]]:
        ends = itertools.accumulate(rows * length for rows, length in self.pack.blocks[:-1])
        parts = jnp.split(x if self.is_full else _move(x, *self._to_blocks), list(ends), axis=1)
        lengths = (length for _, length in self.pack.blocks)
        return [y.reshape(-1, n, y.shape[-1]) for y, n in zip(parts, lengths, strict=True)]

    def join(self, blocks: Sequence[Float[Array, "rows length D"]]) -> States:
        x = jnp.concatenate([y.reshape(len(self.order), -1, y.shape[-1]) for y in blocks], axis=1)
        return x if self.is_full else _move(x, *self._to_blocks[::-1])

    def by_block(self, tree: Tree) -> list[Tree]:
        tree, ends = jax.tree.map(self._in_slots, tree), self._ends
        return [jax.tree.map(lambda x: _rows(x[:, a:b]), tree) for a, b in ends]  # noqa: B023

    def by_token(self, mode: Mode) -> Mode:
        if mode.dropout_keys is None:
            return mode
        return mode.replace(dropout_keys=pick(self._in_slots(mode.dropout_keys), self.slot))

    def unpacked(self, x: Array) -> Array:
        if self.is_full:
            return _rows(_move(x.reshape(*self.index.shape, *x.shape[2:]), self.rank, self.order))
        return _move(x, *self._to_rows).reshape(-1, self.length, *x.shape[2:])

    def packed(self, x: Array) -> Array:
        if self.is_full:
            return _flat(self._in_slots(x))
        return _move(x.reshape(len(self.order), -1, *x.shape[2:]), *self._to_rows[::-1])

    def in_one_block(self) -> Self:
        block = Block(self.pack.sequences, self.pack.blocks[0].length)
        return self.replace(pack=dataclasses.replace(self.pack, blocks=(block,)))

    def select(self, wanted: Int[Array, "B Q"] | None) -> tuple[Self, Callable[[States], States]]:
        if wanted is None:
            return self, lambda x: x
        wanted = self._in_slots(wanted)
        slots, index = jax.tree.map(
            lambda x: jnp.take_along_axis(x, wanted, 2, mode="clip"), (self.slots, self.index)
        )
        blocks = tuple(Block(rows, wanted.shape[-1]) for rows, _ in self.pack.blocks)
        own, slot, column = _in_order(wanted.shape)
        pack = Pack(self.pack.encoder, slot.shape[1], blocks)
        chosen = self.replace(
            pack=pack, slots=slots, index=own, slot=slot, column=column, is_full=True
        )
        return chosen, lambda x: pick(x, _flat(index))

    def prepend(self, prompt: Float[Array, "B L D"], x: States) -> tuple[Self, States]:
        """The new tokens go behind all others, and only the tables say that they are in front."""
        rows, added = _flat(self._in_slots(prompt.astype(x.dtype))), prompt.shape[1]
        index, slot, column = _in_order((*self.order.shape, added))
        front = Padded(jnp.ones(index.shape, bool), column.reshape(index.shape))
        behind = self.slots.replace(places=self.slots.places + added)
        old, new = (behind, self.index), (front, index + x.shape[1])
        slots, index = jax.tree.map(lambda *y: jnp.concatenate(y, -1), new, old)
        return self.replace(
            pack=self.pack.longer(added),
            is_full=False,
            slots=slots,
            index=index,
            slot=jnp.concatenate([self.slot, slot], -1),
            column=jnp.concatenate([self.column + added, column], -1),
        ), jnp.concatenate([x, rows], axis=1)

    def through(self, hook: Callable[[Tokens], Tokens], x: States) -> tuple[Self, States]:
        mask = pick(self.slots.mask, self.rank)
        tokens = hook(Tokens(self.result(x), _rows(mask)))
        # In a new order, since the tokens from the cache owe nothing to those before them.
        return self.of(tokens, self.live, self.pack.longer(tokens.mask.shape[1] - self.length))

    def result(self, x: States) -> Float[Array, "B S D"]:
        """It is NaN if a method has made real tokens of padding, for which no room was planned."""
        return self.unpacked(jnp.where(self.fits[:, None, None], x, jnp.nan))

    @property
    def _ends(self) -> list[tuple[int, int]]:
        """The range of slots in each block."""
        ends = itertools.accumulate((rows for rows, _ in self.pack.blocks), initial=0)
        return list(itertools.pairwise(ends))

    def _cut(self, table: Any) -> list[Any]:
        """Returns each block's part of a table [G, n, S]."""
        blocks = zip(self._ends, self.pack.blocks, strict=True)
        return [table[:, start:end, :length] for (start, end), (_, length) in blocks]

    def _in_slots(self, x: Array) -> Array:
        return _move(x.reshape(*self.rank.shape, *x.shape[1:]), self.order, self.rank)

    def _at(self, row: Int[Array, "G T"], length: int) -> Int[Array, "G T"]:
        return jnp.where(row < NOWHERE, row * length + self.column, NOWHERE)

    @property
    def _to_rows(self) -> tuple[Array, Array]:
        rows = self._at(pick(self.order, self.slot, NOWHERE), self.length)
        return _flat(pick(self.index, self.rank, NOWHERE)), rows

    @property
    def _to_blocks(self) -> tuple[Array, Array]:
        lengths = _each_slot(self.pack.blocks)
        starts = jnp.take(np.int32(lengths.cumsum() - lengths), self.slot, fill_value=NOWHERE)
        table = np.arange(self.index[0].size).reshape(1, *self.index.shape[1:])
        sources = _flat(self.index)[:, np.concatenate([x.ravel() for x in self._cut(table)])]
        return sources, starts + self.column


Arrangement = Padded | Packed


def arrange(tokens: Tokens, mode: Mode) -> tuple[Arrangement, States]:
    if mode.pack is None or mode.live is None:
        return Padded.of(tokens)
    return Packed.of(tokens, mode.live, mode.pack)


def enter(tuning: Tuning, rows: Arrangement, x: States) -> tuple[Arrangement, States]:
    rows, x = rows.through(tuning.before, x) if tuning.before else (rows, x)
    return (rows, x) if tuning.tokens is None else rows.prepend(tuning.tokens, x)


def leave(tuning: Tuning, rows: Arrangement, x: States) -> tuple[Arrangement, States]:
    return rows.through(tuning.after, x) if tuning.after else (rows, x)


def within(tuning: Tuning, rows: Arrangement) -> Tuning:
    """Returns the tuning whose functions within a layer take `States`, and not padded rows."""
    if tuning.tokenwise or isinstance(rows, Padded):
        return tuning

    def on_rows(hook: Any) -> Any:
        return hook and (lambda *x: rows.packed(hook(*map(rows.unpacked, x))))

    def operands(hook: Any) -> Any:
        def on_states(x: Array, kernel: Array, places: Array) -> tuple[Array, Array]:
            x, kernel = hook(rows.unpacked(x), kernel, rows.unpacked(places))
            return rows.packed(x), kernel

        return on_states

    return tuning.replace(
        after_attention=on_rows(tuning.after_attention),
        after_mlp=on_rows(tuning.after_mlp),
        deltas={name: on_rows(x) for name, x in tuning.deltas.items()},
        operands={name: operands(x) for name, x in tuning.operands.items()},
    )


def pick(x: Array, positions: Int[Array, "G M"], fill: int = 0) -> Array:
    """Selects along the second axis, on each device apart. `NOWHERE` gives `fill`."""
    positions = positions.reshape(*positions.shape, *[1] * (x.ndim - 2))
    return jnp.take_along_axis(x, positions, 1, "fill", fill, wrap_negative_indices=False)


@jax.custom_vjp
def _move(x: Array, sources: Int[Array, "G M"], targets: Int[Array, "G N"]) -> Array:
    """Takes each item to at most one place. So its gradient is a gather too, and no scatter."""
    return pick(x, sources)


_move.defvjp(
    lambda x, sources, targets: (pick(x, sources), (sources, targets)),
    lambda places, gradient: (_move(gradient, *places[::-1]), None, None),
)


def _longest_first(
    lengths: Int[Array, "G rows"], slots: int
) -> tuple[Int[Array, "G n"], Int[Array, "G rows"]]:
    """Returns `order` and `rank`, which leave out the empty rows."""
    rows = lengths.shape[1]
    ahead = np.tri(rows, k=-1, dtype=bool)  # Equal rows keep their order.
    rank = (lengths[:, None] + ahead > lengths[..., None]).sum(-1, dtype=jnp.int32)
    rank = jnp.where(lengths > 0, rank, NOWHERE)
    holds = rank[:, None] == jnp.arange(slots)[:, None]
    return jnp.where(holds.any(-1), (holds * jnp.arange(rows)).sum(-1), NOWHERE), rank


def _lengths(mask: Bool[Array, "... S"]) -> Int[Array, "..."]:
    return jnp.where(mask, jnp.arange(1, mask.shape[-1] + 1), 0).max(-1)


def _each_slot(blocks: Sequence[Block]) -> Int[np.ndarray, "n"]:
    return np.repeat([x.length for x in blocks], [x.rows for x in blocks])


def _in_order(shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Returns `index`, `slot` and `column` for tokens that fill a table [G, n, S]."""
    each = np.tile(np.arange(shape[1] * shape[2], dtype=np.int32), (shape[0], 1))
    return each.reshape(shape), each // shape[2], each % shape[2]


def _flat(x: Array) -> Array:
    return jax.lax.collapse(x, 1, 3)


def _rows(x: Array) -> Array:
    return jax.lax.collapse(x, 0, 2)
