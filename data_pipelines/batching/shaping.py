"""Cuts a batch into micro-batches of a few static shapes, with as little padding as possible.

The batch is already drawn when it is sorted by length, so its gradient does not change.
Everything here is a function of stored lengths, so all hosts reach the same plan unprompted.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# A further shape has to be compiled, so it must save at least this share of the work.
MIN_GAIN = 0.005
CANDIDATE_LENGTHS = 24


class Shape(NamedTuple):
    group: int
    rows: int
    length: int


class Sizes(NamedTuple):
    """Only examples of one group, such as those that need one tower, share a micro-batch."""

    groups: Int[np.ndarray, "N"]
    lengths: Int[np.ndarray, "N"]

    def take(self, positions: Int[np.ndarray, "n"]) -> "Sizes":
        return Sizes(self.groups[positions], self.lengths[positions])

    @staticmethod
    def join(parts: Iterable["Sizes"]) -> "Sizes":
        return Sizes(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a micro-batch may hold and what it costs, counted in tokens on one device."""

    tokens: int
    overhead: int  # The fixed cost of launching one, as the tokens that would take as long.
    devices: int
    row_tokens: Callable[[int, int], int]  # From a group and a length; includes the prompts.
    # Of every chosen length. Prompts are left out, since their number differs from layer to layer.
    multiple: int = 1

    def round_up(self, length: int) -> int:
        return length + -length % self.multiple

    def device_tokens(self, shape: Shape) -> int:
        return shape.rows // self.devices * self.row_tokens(shape.group, shape.length)

    def cost(self, shape: Shape) -> int:
        return self.device_tokens(shape) + self.overhead


def plan(
    sizes: Sizes, shapes: Sequence[Shape], budget: Budget
) -> list[tuple[Shape, Int[np.ndarray, "n"]]]:
    """Returns the cheapest micro-batches that hold every example, and the members of each."""
    micro_batches = []
    for group in np.unique(sizes.groups):
        members = np.flatnonzero(sizes.groups == group)
        members = members[np.argsort(-sizes.lengths[members], kind="stable")]
        lengths = sizes.lengths[members].tolist()
        options = [(budget.cost(shape), shape) for shape in shapes if shape.group == group]
        # best[i] is the cheapest way to hold the examples from the i-th longest on.
        best: dict[int, tuple[int, Shape]] = {}
        for start in reversed(range(len(members))):
            best[start] = min(
                (cost + best.get(start + shape.rows, (0,))[0], shape)
                for cost, shape in options
                if shape.length >= lengths[start]
            )
        start = 0
        while start < len(members):
            shape = best[start][1]
            micro_batches.append((shape, members[start : start + shape.rows]))
            start += shape.rows
    return micro_batches


def choose_shapes(
    batches: Sequence[Sizes], population: Sizes, budget: Budget, limit: int
) -> tuple[Shape, ...]:
    """Picks the shapes that make sample batches cheapest, and that fit all of `population`.

    There are at most `limit`, or one for each group if that is more.
    """
    searches = [
        _GroupSearch(group, batches, population, budget)
        for group in np.unique(population.groups).tolist()
    ]
    chosen = [search.extend([]) for search in searches]
    while sum(len(choice.shapes) for choice in chosen) < limit:
        offers = [s.extend(choice.shapes) for s, choice in zip(searches, chosen, strict=True)]
        gains = [old.cost - new.cost for old, new in zip(chosen, offers, strict=True)]
        winner = int(np.argmax(gains))
        if gains[winner] <= MIN_GAIN * sum(choice.cost for choice in chosen):
            break
        chosen[winner] = offers[winner]
    return tuple(sorted(shape for choice in chosen for shape in choice.shapes))


def padding_share(batches: Sequence[Sizes], shapes: Sequence[Shape], budget: Budget) -> float:
    """Returns the share of computed tokens that belong to no example."""
    real = computed = 0
    for sizes in batches:
        real += sum(map(budget.row_tokens, sizes.groups.tolist(), sizes.lengths.tolist()))
        planned = plan(sizes, shapes, budget)
        computed += budget.devices * sum(budget.device_tokens(shape) for shape, _ in planned)
    return 1 - real / computed


class _Choice(NamedTuple):
    shapes: list[Shape]
    cost: float


class _GroupSearch:
    """A greedy search for the shapes of one group."""

    def __init__(self, group: int, batches: Sequence[Sizes], population: Sizes, budget: Budget):
        own = [np.sort(batch.lengths[batch.groups == group])[::-1] for batch in batches]
        most = max(1, *map(len, own))
        self.budget = budget
        self.longest = budget.round_up(int(population.lengths[population.groups == group].max()))
        self.lengths = np.stack([np.pad(x, (0, most - len(x)), constant_values=-1) for x in own])

        seen = np.concatenate([*own, [self.longest]])
        # Denser among the long examples, which are few but far apart.
        shares = 1 - np.linspace(0, 1, CANDIDATE_LENGTHS) ** 2
        self.candidates: list[Shape] = []
        quantiles = np.quantile(seen, shares, method="higher").tolist()
        for length in sorted(set(map(budget.round_up, quantiles))):
            fit = max(1, budget.tokens // budget.row_tokens(group, length))
            fit = min(fit, budget.round_up(math.ceil(most / budget.devices)))
            # Rows in multiples align the dense layers, whatever prompts add to the length.
            many = np.geomspace(1, max(1, fit // budget.multiple), 12).round() * budget.multiple
            for rows in np.union1d(range(1, budget.multiple), many).astype(int).tolist():
                if rows <= fit:
                    self.candidates.append(Shape(group, rows * budget.devices, length))

    def extend(self, shapes: list[Shape]) -> _Choice:
        """Returns the best set that it finds with one shape more."""
        # A shape that holds a whole batch leaves a newcomer nothing to do, so also try with halves.
        devices = self.budget.devices
        halved = [s._replace(rows=max(1, s.rows // devices // 2) * devices) for s in shapes]
        return min(map(self._grow, (shapes, halved)), key=lambda choice: choice.cost)

    def _grow(self, shapes: list[Shape]) -> _Choice:
        """Adds the best further shape, then reconsiders each earlier one in its light."""
        choice = self._add_best(shapes)
        for _ in shapes:
            choice = self._add_best(choice.shapes[1:])
        return choice

    def _add_best(self, shapes: list[Shape]) -> _Choice:
        covered = any(shape.length == self.longest for shape in shapes)
        sets = [[*shapes, new] for new in self.candidates if covered or new.length == self.longest]
        costs = self._planned_costs(sets)
        return _Choice(sets[int(costs.argmin())], float(costs.min()))

    def _planned_costs(self, sets: list[list[Shape]]) -> Float[np.ndarray, "sets"]:
        """The recurrence of `plan`, for all sets of shapes and all sample batches at once."""
        _, rows, lengths = np.array(sets).T
        costs = np.array([[self.budget.cost(s) for s in shapes] for shapes in sets], np.float32).T
        batches, most = self.lengths.shape
        best = np.zeros((most + rows.max(), len(sets), batches), np.float32)
        for start in reversed(range(most)):
            longest_left = self.lengths[:, start]
            totals = costs[..., None] + best[start + rows, np.arange(len(sets))]
            totals[lengths[..., None] < longest_left] = np.inf
            best[start] = np.where(longest_left < 0, 0, totals.min(0))
        return best[0].sum(-1)
