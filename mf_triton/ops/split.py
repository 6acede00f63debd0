"""Training ratings grouped by user, and the held-out parts, with ids as codes from 0."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from mf_triton.machine import usable_cores
from mf_triton.ops.grouping import copy_users, count, offsets_of
from mf_triton.pieces import pieces, read_only, release

BATCH = 2**22  # values processed at a time, where a whole copy in float64 would be large

Derived = TypeVar("Derived")


class HeldOut(NamedTuple):
    """Validation or test ratings, in the training set's codes. An id that it lacks is -1."""

    users: NDArray[np.int32]
    items: NDArray[np.int32]
    values: NDArray[np.float32]

    @classmethod
    def unpack(cls, name: str, arrays: dict[str, Any]) -> "HeldOut":
        """Rebuild the part called `name` from the arrays that `pack` returned."""
        return cls(*(arrays[f"{name}.{column}"] for column in cls._fields))

    def pack(self, name: str) -> dict[str, Any]:
        """Return the columns under keys such as "test.users", for storing in a file."""
        return {f"{name}.{column}": array for column, array in self._asdict().items()}

    def select(self, which: Any) -> "HeldOut":
        """Return the ratings chosen by a mask, a slice or an array of positions."""
        return HeldOut(self.users[which], self.items[which], self.values[which])

    @property
    def seen(self) -> NDArray[np.bool_]:
        """Return a mask of the ratings whose user and item are both in the training set."""
        return (self.users >= 0) & (self.items >= 0)

    def batches(self) -> Iterator["HeldOut"]:
        """Yield the ratings in batches, releasing each one's mapped memory after use."""
        return map(self.select, pieces(*self))


@dataclass(eq=False)
class Split:
    """Training ratings grouped by user, and the held-out parts. Ids are codes from 0."""

    offsets: NDArray[np.int64]  # user u has ratings offsets[u] to offsets[u + 1]
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    held_out: dict[str, HeldOut]  # "valid" and "test", where they have ratings
    # What `derive` has built, by name, each with its key. A copy by `replace` starts without it.
    derived: dict[str, tuple[Any, Any]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        """Make the arrays read-only, as memory-mapped ones are.

        Numba would otherwise compile once for mapped arrays, and again for writable ones.
        """
        for name in ("offsets", "items", "values"):
            setattr(self, name, read_only(getattr(self, name)))

    def derive(self, name: str, key: object, build: Callable[[], Derived]) -> Derived:
        """Return `build()`, or what it returned the last time if `key` is the same.

        This lets the jobs of a sweep share a pass over the ratings. `key` must hold all that the
        result depends on beside them, and nobody may change the result.
        """
        if name not in self.derived or self.derived[name][0] != key:
            self.derived.pop(name, None)  # Free the old one first.
            self.derived[name] = key, build()
        return self.derived[name][1]

    def batches(self) -> Iterator[tuple[slice, slice]]:
        """Yield a slice of users and the slice of their ratings, about `BATCH` ratings at a time.

        Each batch's mapped memory is released once it has been used.
        """
        cuts = self.cuts(-(-len(self.items) // BATCH))
        for first, end in pairwise(cuts):
            ratings = slice(self.offsets[first], self.offsets[end])
            yield slice(first, end), ratings
            release(self.items[ratings], self.values[ratings])

    def cuts(self, ranges: int) -> list[int]:
        """Return the bounds of `ranges` ranges of users with about equal numbers of ratings."""
        starts = np.arange(ranges) * len(self.items) // max(ranges, 1)
        return [*np.searchsorted(self.offsets, starts).tolist(), len(self.offsets) - 1]

    def of_users(self, users: NDArray[np.integer]) -> "Split":
        """Return the training ratings of `users`, which must be ascending, as a new `Split`.

        Each user's new code is its position in `users`. Items keep their codes.
        """
        offsets = offsets_of(self.offsets[users + 1] - self.offsets[users])
        items, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
        for batch, _ in self.batches():
            own = slice(*np.searchsorted(users, [batch.start, batch.stop]))
            source = self.offsets, self.items, self.values
            copy_users(source, users[own].astype(np.int64), offsets[own.start], items, values)
        return Split(offsets, items, values, {})

    def item_counts(self, items: int) -> NDArray[np.int64]:
        """Return each item's number of training ratings. `items` is the number of items."""
        counts = np.zeros(items, np.int64)
        for part in pieces(self.items, size=max(BATCH * usable_cores(), 8 * items)):
            counts += count(self.items[part], items)
        return counts

    def triples(self) -> HeldOut:
        """Return the training ratings as columns of users, items and values."""
        users = np.arange(len(self.offsets) - 1, dtype=np.int32).repeat(np.diff(self.offsets))
        return HeldOut(users, self.items, self.values)
