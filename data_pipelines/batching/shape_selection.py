"""Selects the few static shapes in which a dataset's batches are computed.

Each group of examples gets a wide shape, which holds any example. It gets a narrow, cheaper one for
the usual examples too, if that saves more than it takes to compile. A shape's capacity is the mean
of what a device is given, plus a margin of some standard deviations. Several margins and lengths
are tried on sampled batches, and the cheapest win.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Bool, Int

from data_pipelines import seeding
from data_pipelines.batching.bin_packing import BinPacker
from data_pipelines.batching.shaping import Block, CostModel, EncoderCost, ExampleSizes, Pack, Shape

MARGINS = (0, 1, 2, 3, 4.5)  # In standard deviations.
# The narrow shape may be too short for so many examples of a batch, or for such a share of them.
TOO_LONG_IN_A_BATCH = (0, 0.05, 0.1, 0.2, 0.5, 1, 3)
TOO_LONG_SHARES = (0.05, 0.2, 0.5)
# Shapes are tried on at most about so many micro-batches, and so many examples.
SAMPLE_MICRO_BATCHES, SAMPLE_EXAMPLES = 96, 25_000
# Where a step is one micro-batch, an overflow doubles its time. One that is too rare to show in
# the sampled batches still costs about this share of a run, so a wider margin may cost as much.
UNSEEN_OVERFLOW_COST = 0.02
# A further block is more to compile and start, so it must save this share, and so many tokens.
BLOCK_GAIN, BLOCK_TOKENS = 0.003, 12
# Saving this share is always enough. A block's overhead is a GPU's cost of launching kernels, but
# bins as small as that are mostly those of a TPU slice.
SURE_BLOCK_GAIN = 0.025
# The padded inputs may have so many times `CostModel.tokens`, which bounds their memory.
MOST_PADDED = 4


def choose_shapes(
    usual: ExampleSizes,
    possible: ExampleSizes,
    batch_size: int,
    steps: int,
    cost_model: CostModel,
    limit: int = 2,
) -> BinPacker:
    """Selects the shapes that make a run cheapest.

    Args:
        usual: The examples that batches will mostly be drawn from.
        possible: Any other examples that must fit.
        batch_size: The examples in one step.
        steps: How many steps there will be, which decides whether a further shape pays.
        cost_model: What a micro-batch may hold, and what it costs.
        limit: The most shapes, except that each group always gets one.

    Returns:
        A packer that cuts batches into micro-batches of the selected shapes.
    """
    possible = ExampleSizes.join([possible, usual])
    batch_size = min(batch_size, len(usual.lengths))
    samples = _sample_batches(usual, batch_size, steps, cost_model)
    groups = np.unique(possible.groups).tolist()
    shapes: list[Shape] = []
    for group in groups:
        in_group = usual.groups == group
        possible_in_group = possible.take(possible.groups == group)
        selector = _ShapeSelector(usual, in_group, possible_in_group, batch_size, cost_model)
        batches = [usual.take(positions[in_group[positions]]) for positions in samples]
        shapes += selector.select(batches, steps, may_add_narrow=limit >= 2 * len(groups))
    return BinPacker(shapes, cost_model)


def _sample_batches(
    usual: ExampleSizes, batch_size: int, steps: int, cost_model: CostModel
) -> Int[np.ndarray, "batches batch_size"]:
    """Draws the positions of some batches to try shapes on. The draw is the same in every run."""
    micro_batches = _fewest_micro_batches(usual, batch_size, cost_model)
    # Trying shapes on more batches than will ever be run would cost more than it could save.
    count = max(min(SAMPLE_MICRO_BATCHES // micro_batches, SAMPLE_EXAMPLES // batch_size, steps), 4)
    random_numbers = seeding.draw(np.arange(count * batch_size, dtype=np.uint64), "shapes")
    positions = random_numbers % np.uint64(len(usual.lengths))
    return positions.astype(int).reshape(count, batch_size)


def _fewest_micro_batches(usual: ExampleSizes, examples: float, cost_model: CostModel) -> int:
    """Returns how many micro-batches the packed tokens of so many average examples would fill."""
    tokens = examples * (usual.sequences * usual.tokens).sum(1).mean()
    return max(1, math.ceil(tokens / (cost_model.tokens * cost_model.devices)))


@dataclasses.dataclass(frozen=True)
class _ShapeSelector:
    """Selects the shapes of one group of examples."""

    usual: ExampleSizes  # Of all groups, since the group's share of a batch matters.
    in_group: Bool[np.ndarray, "N"]
    possible: ExampleSizes  # Of this group alone.
    batch_size: int
    cost_model: CostModel

    def select(self, batches: list[ExampleSizes], steps: int, may_add_narrow: bool) -> list[Shape]:
        """Returns the group's cheapest shapes on sampled batches: a wide one, and perhaps a narrow.

        The wide shape fits any example, and comes last. The narrow one fits the usual examples, and
        is added only if it saves more over `steps` steps than it takes to compile.
        """
        known_costs: dict[frozenset[Shape], float] = {}

        def cost(*shapes: Shape) -> float:
            """Returns the cost of the sampled batches when they are packed into these shapes."""
            key = frozenset(shapes)
            if key not in known_costs:
                known_costs[key] = BinPacker(sorted(key), self.cost_model).cost(batches)
            return known_costs[key]

        longest = int(self.possible.lengths.max())
        wide_shapes = [
            self._shape(longest, margin, spare_rows) for spare_rows in (0, 1) for margin in MARGINS
        ]
        wide = min(wide_shapes, key=cost)
        steps_per_sample = steps / len(batches)
        cost_of_run = cost(wide) * steps_per_sample
        cost_of_compiling = self.cost_model.shape_overhead
        if not may_add_narrow or not self.in_group.any() or cost_of_run <= cost_of_compiling:
            return [wide]

        # The length is settled first, at a middling margin, and then the margin.
        length = min(self._narrow_lengths(), key=lambda length: cost(wide, self._shape(length, 2)))
        narrow_shapes = [self._shape(length, margin) for margin in MARGINS]
        narrow = min(narrow_shapes, key=lambda shape: cost(wide, shape))
        if cost_of_run - cost(wide, narrow) * steps_per_sample <= cost_of_compiling:
            return [wide]
        # The wide shape is now the exception, so it can afford the widest margin.
        if _fewest_micro_batches(self.usual, self.batch_size, self.cost_model) == 1:
            widest = self._shape(longest, MARGINS[-1])
            if cost(widest, narrow) <= (1 + UNSEEN_OVERFLOW_COST) * cost(wide, narrow):
                return [narrow, widest]
        return [narrow, wide]

    def _narrow_lengths(self) -> list[int]:
        """Returns the lengths to try for the narrow shape: upper quantiles of the usual ones."""
        too_long = np.append(np.divide(TOO_LONG_IN_A_BATCH, self.batch_size), TOO_LONG_SHARES)
        lengths = self.usual.lengths[self.in_group]
        return np.unique(np.quantile(lengths, 1 - too_long.clip(0, 1), method="higher")).tolist()

    def _shape(self, length: int, margin: float, spare_rows: int = 0) -> Shape:
        """Returns the shape for examples up to a length, with as many rows as memory allows."""
        cost_model = self.cost_model
        possible = self.possible.take(self.possible.lengths <= length)
        is_member = self.in_group & (self.usual.lengths <= length)
        usual = self.usual.take(is_member) if is_member.any() else possible
        # The number of such examples in a batch is binomial.
        share = is_member.mean()
        deviation = math.sqrt(self.batch_size * share * (1 - share))
        examples = np.clip(self.batch_size * share + margin * deviation, 1, self.batch_size)
        micro_batches = _fewest_micro_batches(usual, examples, cost_model)
        while True:
            bins = micro_batches * cost_model.devices
            rows = math.ceil(examples / bins)
            sizer = _BinSizer(usual, possible, rows, spare_rows, bins, margin, cost_model)
            shape = sizer.shape(cost_model.round_up(length))
            padded_tokens = cost_model.padded_tokens(shape) / MOST_PADDED
            if max(cost_model.device_tokens(shape), padded_tokens) <= cost_model.tokens:
                return shape
            if rows == 1:  # Only a single example may be over the limit, not one with a spare row.
                return self._shape(length, margin) if spare_rows else shape
            micro_batches = math.ceil(examples / ((rows - 1) * cost_model.devices))


@dataclasses.dataclass(frozen=True)
class _BinSizer:
    """Works out the capacities of a bin, which is one device's part of a micro-batch."""

    usual: ExampleSizes
    possible: ExampleSizes  # Each of these must fit.
    rows: int  # The examples in one bin.
    spare_rows: int  # Further rows, so that a bin with a very long example may hold fewer.
    bins: int  # How many bins share a batch.
    margin: float
    cost_model: CostModel

    def shape(self, length: int) -> Shape:
        """Returns the shape with such a bin on each device. It leaves out unused encoders."""
        group = int(self.possible.groups[0])
        packs = []
        for number, encoder in enumerate(self.cost_model.encoders):
            if self.possible.sequences[:, number].any():
                packs.append(self._pack(number, encoder))
            else:
                group |= encoder.bit
        images = range(self.usual.patches.shape[1])
        patches = tuple(self._patch_capacity(number, packs) for number in images)
        rows = (self.rows + self.spare_rows) * self.cost_model.devices
        return Shape(group, rows, length, tuple(packs), patches)

    def _capacity(
        self, usual: Int[np.ndarray, "N"], possible: Int[np.ndarray, "n"], margin: float
    ) -> int:
        """Returns how much of one resource a bin should have.

        Args:
            usual: How much of it each usual example takes.
            possible: How much of it each example takes that must fit.
            margin: How many standard deviations to allow above the mean load. Rebalancing evens
                the bins out, so this is the deviation of their mean.
        """
        likely = self.rows * usual.mean() + margin * usual.std() * math.sqrt(self.rows / self.bins)
        # The largest example must fit, with small ones in the other rows unless they can be empty.
        small = 0 if self.spare_rows else np.quantile(usual, 0.05, method="lower")
        least = possible.max() + (self.rows - 1) * small
        most = self.rows * possible.max()
        return int(min(max(math.ceil(likely), least), most))

    def _patch_capacity(self, number: int, packs: list[Pack]) -> int:
        """Returns how many patches of one image input a bin should have."""
        usual, possible = self.usual.patches[:, number], self.possible.patches[:, number]
        largest = int(possible.max())
        capacity = self._capacity(usual, possible, self.margin + 1)
        if self.bins > 1:  # One image more, since balancing the tokens matters more than pixels.
            capacity += largest
        if packs:  # Every patch is also a token.
            capacity = min(capacity, max(pack.tokens for pack in packs))
        return min(capacity, self.rows * largest)

    def _pack(self, number: int, encoder: EncoderCost) -> Pack:
        """Returns a bin's tokens and attention blocks for the encoder with this number."""
        sequences, tokens = self.usual.sequences[:, number], self.usual.tokens[:, number]
        all_sequences = self.possible.sequences[:, number]
        all_tokens = self.possible.tokens[:, number]
        real_lengths = all_tokens[all_sequences > 0]
        round_up = self.cost_model.round_up
        longest = round_up(int(real_lengths.max()))

        used_rows = self._capacity(sequences, all_sequences, self.margin)
        rows = used_rows + self.spare_rows * int(all_sequences.max())
        total = self._capacity(sequences * tokens, all_sequences * all_tokens, self.margin)
        total = round_up(max(total, used_rows * int(real_lengths.min())))

        # The lengths that a block may have are denser among long sequences, which lie far apart.
        lengths = np.append(tokens[sequences > 0], real_lengths.max())
        quantiles = np.quantile(lengths, 1 - np.linspace(0, 1, 48) ** 2, method="higher").tolist()
        rows_longer_than = {0: rows}
        for length in set(map(round_up, quantiles)) - {longest}:
            longer = self._capacity(
                sequences * (tokens > length),
                all_sequences * (all_tokens > length),
                1 + self.margin / 2,
            )
            rows_longer_than[length] = min(rows, longer)

        all_tokens_in_bin = total + rows * encoder.added
        overhead = min(self.cost_model.block_overhead, SURE_BLOCK_GAIN * all_tokens_in_bin)
        least_gain = max(BLOCK_GAIN * all_tokens_in_bin, BLOCK_TOKENS, overhead)
        blocks = _choose_blocks(rows_longer_than, longest, encoder, self.cost_model, least_gain)
        tokens_in_blocks = sum(block.rows * block.length for block in blocks)
        return Pack(encoder.name, min(total, tokens_in_blocks), blocks)


def _choose_blocks(
    rows_longer_than: Mapping[int, int],
    longest: int,
    encoder: EncoderCost,
    cost_model: CostModel,
    least_gain: float,
) -> tuple[Block, ...]:
    """Splits attention's rows into blocks of different lengths, one split at a time.

    Args:
        rows_longer_than: For 0 and each length that a block may have, how many longer sequences
            there must be rows for.
        longest: The length of the first block.
        encoder: What attention costs.
        cost_model: The most blocks to make, and how slow attention is.
        least_gain: The work that a further block has to save.

    Returns:
        The blocks, the longest first.
    """

    def blocks_split_at(splits: Iterable[int]) -> tuple[Block, ...]:
        """Returns the attention blocks, longest first, whose lengths divide at `splits`."""
        blocks: list[Block] = []
        length = longest
        for split in sorted(splits, reverse=True):
            rows = rows_longer_than[split] - sum(block.rows for block in blocks)
            if rows > 0:
                blocks.append(Block(rows, length))
            length = split
        return tuple(blocks)

    def work(splits: Iterable[int]) -> float:
        """Returns the cost of attention in those blocks, which goes by their pairs of tokens."""
        pairs = sum(
            rows * (length + encoder.added) ** 2 for rows, length in blocks_split_at(splits)
        )
        return cost_model.attention_slowdown * encoder.pair * pairs

    splits = {0}
    while len(splits) < cost_model.blocks:
        better = min((splits | {length} for length in sorted(rows_longer_than)), key=work)
        if work(splits) - work(better) < least_gain:
            break
        splits = better
    return blocks_split_at(splits)
