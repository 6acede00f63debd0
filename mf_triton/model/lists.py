"""A scorer's inputs and outputs: filters on the items, and top-N lists.

A query is the row that a list is made for: a user's, or an item's when its neighbours are wanted.
Queries are numbered from 0 within a call, and items by their position in the scorer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError

Positions = NDArray[np.integer]


@dataclass(frozen=True)
class Lists:
    """Top-N lists as parallel arrays, with one entry for each listed item.

    Entries are sorted by query, then by descending score, then by item.
    """

    queries: Positions
    items: Positions
    scores: NDArray[np.float32]
    ranks: Positions  # The best item has rank 1.

    @classmethod
    def empty(cls) -> Self:
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing.astype(np.float32), nothing)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the parts in order, without sorting or renumbering their queries."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def hits(self, queries: Positions, items: Positions) -> NDArray[np.bool_]:
        """Return a mask of the entries that are among these pairs. An item of -1 matches none."""
        return np.isin(Boosts.keys_of(self.queries, self.items), Boosts.keys_of(queries, items))


class ItemSets(NamedTuple):
    """A set of items for each query: query q has `items[starts[q] : ends[q]]`, in any order."""

    items: Positions
    starts: Positions
    ends: Positions

    @classmethod
    def of_rows(cls, offsets: Positions, items: Positions, rows: Positions) -> Self:
        """Return the given rows of a CSR matrix, without copying `items`. Row -1 is empty."""
        starts = offsets[np.maximum(rows, 0)]
        return cls(items, starts, np.where(rows >= 0, offsets[rows + 1], starts))

    @classmethod
    def of_pairs(cls, owners: Positions, items: Positions, asked: Positions) -> Self:
        """Group (owner, item) pairs into one set for each owner in `asked`.

        `owners` and `items` are parallel arrays. Pairs whose item is -1 are dropped.
        """
        order = np.flatnonzero(items >= 0)
        order = order[np.argsort(owners[order], kind="stable")]
        starts, ends = (np.searchsorted(owners[order], asked, side) for side in ("left", "right"))
        return cls(items[order], starts, ends)

    @classmethod
    def one_each(cls, items: Positions) -> Self:
        """Return sets in which query q has only `items[q]`."""
        starts = np.arange(len(items))
        return cls(items, starts, starts + 1)

    def take(self, queries: slice | Positions) -> "ItemSets":
        """Return the sets of some of the queries, without copying `items`."""
        return ItemSets(self.items, self.starts[queries], self.ends[queries])

    def pairs(self) -> tuple[Positions, Positions]:
        """Return every (query, item) pair, as two parallel arrays sorted by query."""
        counts = self.ends - self.starts
        queries = np.repeat(np.arange(len(counts)), counts)
        shifts = self.ends - counts.cumsum()
        return queries, self.items[np.arange(len(queries)) + shifts[queries]]


class Boosts(NamedTuple):
    """Values for some (query, item) pairs, such as what is added to their scores."""

    keys: NDArray[np.int64]  # ascending, as `keys_of` makes them
    values: NDArray[np.float32]  # (pairs,) or (pairs, any)

    @staticmethod
    def keys_of(queries: Positions, items: Positions) -> NDArray[np.int64]:
        """Return one number for each pair, by which pairs sort by query and then by item."""
        return (queries.astype(np.int64) << 32) + items

    def pairs(self) -> tuple[Positions, Positions]:
        """Return the queries and the items."""
        return self.keys >> 32, self.keys & 0xFFFFFFFF

    def take(self, queries: slice) -> "Boosts":
        """Return the values of a slice of the queries, which are renumbered from 0."""
        first, end = self.keys.searchsorted([queries.start << 32, queries.stop << 32])
        return Boosts(self.keys[first:end] - (queries.start << 32), self.values[first:end])

    def at(self, queries: Positions, items: Positions) -> NDArray[np.float32]:
        """Return the values of these pairs, with zeros for those that have none."""
        wanted = self.keys_of(queries, items)
        found = np.zeros((len(wanted), *self.values.shape[1:]), np.float32)
        is_here = np.isin(wanted, self.keys)
        found[is_here] = self.values[self.keys.searchsorted(wanted[is_here])]
        return found


class Filters(NamedTuple):
    """Limits on each query's list. An item is listed only if it passes all three filters."""

    candidates: Positions | None = None  # the items that any query may be given, ascending
    allowed: ItemSets | None = None  # the items that each query may be given
    left_out: Sequence[ItemSets] = ()  # each query's excluded items, such as those already seen
    boosts: Boosts | None = None  # added to the scores; only the scorer on the CPU takes them

    def take(self, queries: slice) -> "Filters":
        """Return the filters for a slice of the queries."""
        allowed = self.allowed and self.allowed.take(queries)
        left_out = [sets.take(queries) for sets in self.left_out]
        return Filters(
            self.candidates, allowed, left_out, self.boosts and self.boosts.take(queries)
        )

    def columns(self, items: int) -> NDArray[np.int32] | None:
        """Return each item's position among the candidates, or -1 if it is not a candidate.

        `items` is the number of items. The result is None if every item is a candidate.
        """
        return None if self.candidates is None else places_of(self.candidates, items)


class Scorer(Protocol):
    """Finds the best items for queries, and keeps the items on the device that scores them.

    A score is the inner product of the query and the item, plus the item's bias.
    """

    def top(self, queries: Any, rows: Positions, n: int, filters: Filters, threads: int) -> Lists:
        """Return up to n items for each of the given rows of `queries`.

        `queries` is a `Matrix` or, on a device, a `DeviceMatrix`. A row of -1 counts as zeros. Ties
        go to the earlier item. `threads` applies only to scoring on the CPU.
        """


# Makes a `Scorer` of some items and their biases. With the keyword `cosine`, items and queries are
# scaled to unit length. It is hashable, and stands for the device that scores.
ScorerMaker = Callable[..., Scorer]


def check_length(n: Any) -> None:
    """Raise unless n is a valid length for a top-N list."""
    if not isinstance(n, Integral) or int(n) < 1:
        raise UserError(f"n is the length of a list, and must be a whole number from 1, not {n!r}.")


def places_of(chosen: Positions, size: int) -> NDArray[np.int32]:
    """Return the place in `chosen` of each position below `size`, or -1 if it is not there."""
    places = np.full(size, -1, np.int32)
    places[chosen] = np.arange(len(chosen))
    return places
