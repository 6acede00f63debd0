"""What a scorer is told about the items that each query may have, and what it gives back.

A query is the row that a list is made for: a user's, or an item's when its neighbours are wanted.
Queries are numbered from 0 within a call, and items by their position in the scorer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.integer]


@dataclass(frozen=True)
class Lists:
    """One entry for each listed item, sorted by query, then by falling score, then by item."""

    queries: Positions
    items: Positions
    scores: NDArray[np.float32]
    ranks: Positions  # from 1

    @classmethod
    def empty(cls) -> Self:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing.astype(np.float32), nothing)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


class ItemSets(NamedTuple):
    """Some items for each query: query q has `items[starts[q] : ends[q]]`, in any order."""

    items: Positions
    starts: Positions
    ends: Positions

    @classmethod
    def of_rows(cls, offsets: Positions, items: Positions, rows: Positions) -> Self:
        """Some rows of a CSR matrix, with no copy of its items. A row of -1 has none."""
        starts = offsets[np.maximum(rows, 0)]
        return cls(items, starts, np.where(rows >= 0, offsets[rows + 1], starts))

    @classmethod
    def of_pairs(cls, owners: Positions, items: Positions, asked: Positions) -> Self:
        """For each of the asked, the items that it owns in two columns. -1 is no item."""
        order = np.flatnonzero(items >= 0)
        order = order[np.argsort(owners[order], kind="stable")]
        starts, ends = (np.searchsorted(owners[order], asked, side) for side in ("left", "right"))
        return cls(items[order], starts, ends)

    @classmethod
    def one_each(cls, items: Positions) -> Self:
        starts = np.arange(len(items))
        return cls(items, starts, starts + 1)

    def take(self, queries: slice) -> "ItemSets":
        return ItemSets(self.items, self.starts[queries], self.ends[queries])

    def pairs(self) -> tuple[Positions, Positions]:
        """Every query and item, as two columns that are sorted by query."""
        counts = self.ends - self.starts
        queries = np.repeat(np.arange(len(counts)), counts)
        shifts = self.ends - counts.cumsum()
        return queries, self.items[np.arange(len(queries)) + shifts[queries]]


class Filters(NamedTuple):
    """An item may be in a query's list only if it passes all three."""

    candidates: Positions | None = None  # ascending: the only items for any query
    allowed: ItemSets | None = None  # the only items for each query
    left_out: Sequence[ItemSets] = ()  # such as the items that each user has seen

    def take(self, queries: slice) -> "Filters":
        allowed = self.allowed and self.allowed.take(queries)
        return Filters(self.candidates, allowed, [sets.take(queries) for sets in self.left_out])

    def columns(self, items: int) -> NDArray[np.int32] | None:
        """Each item's position among the candidates, or -1; or None if all are candidates."""
        if self.candidates is None:
            return None
        columns = np.full(items, -1, np.int32)
        columns[self.candidates] = np.arange(len(self.candidates))
        return columns
