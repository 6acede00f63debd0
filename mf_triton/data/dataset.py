"""A data set ready to train on: training ratings grouped by user, and the held-out parts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mf_triton.data.features import Features
from mf_triton.data.ids import alike, find
from mf_triton.data.ordering import copy_users, count, offsets_of
from mf_triton.data.timelines import Timelines
from mf_triton.machine import usable_cores
from mf_triton.pieces import pieces, read_only, release

BATCH = 2**22  # values processed at a time, where a whole copy in float64 would be large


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


@dataclass
class Metadata:
    """Statistics and notes about a data set, kept so that they need no further pass over it."""

    mean: float
    deviation: float
    low: float
    high: float
    duplicates: int = 0
    skipped: int = 0
    implicit: bool = False  # whether the values are counts of events
    fingerprint: str = ""  # a checksum, set when a run loads the data set
    outlier: str = ""  # a warning about an extreme rating, if there is one
    # The next three are copied from `Ratings`, with `columns` as text.
    note: str = ""
    columns: str = ""
    definition: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The last two are for events that are judged on later ones.
    horizon: str = ""  # "period" or "event", if the data set has timelines
    has_repeats: bool = False  # whether users come back to the same items


@dataclass(eq=False)
class Split:
    """Training ratings grouped by user, and the held-out parts. Ids are codes from 0."""

    offsets: NDArray[np.int64]  # user u has ratings offsets[u] to offsets[u + 1]
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    held_out: dict[str, HeldOut]  # "valid" and "test", where they have ratings

    def __post_init__(self) -> None:
        """Make the arrays read-only, as memory-mapped ones are.

        Numba would otherwise compile once for mapped arrays, and again for writable ones.
        """
        for name in ("offsets", "items", "values"):
            setattr(self, name, read_only(getattr(self, name)))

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


@dataclass(eq=False)
class Dataset(Split):
    """A `Split` with the ids that its codes stand for, its metadata and any features."""

    user_ids: pa.Array  # only those with a training rating
    item_ids: pa.Array
    metadata: Metadata
    # The original id of each held-out code of -1, in order, under keys such as "test.users".
    unknown_ids: dict[str, pa.Array]
    features: dict[str, Features] = field(default_factory=dict)  # under "user" or "item", if given
    timelines: Timelines | None = None  # the training events, if their order is to be modelled
    # Other events, when they are split by time, have these two for their baselines: every pair of
    # the test period, including repeats, and each item's recent popularity.
    later: HeldOut | None = None
    trend: NDArray[np.float32] | None = None

    @property
    def parts(self) -> dict[str, HeldOut]:
        """Return the held-out parts by name, together with any "later" one."""
        return self.held_out | ({"later": self.later} if self.later else {})

    @property
    def ids(self) -> dict[str, pa.Array]:
        return {"user": self.user_ids, "item": self.item_ids}

    def cold_rows(self) -> int:
        """Return the number of users and items that have features but no training rating."""
        cold = (
            x.described & (find(x.ids, self.ids[side]) < 0) for side, x in self.features.items()
        )
        return sum(map(np.count_nonzero, cold))

    def as_table(self, name: str) -> pa.Table:
        """Return a held-out part as a table, with the original ids in place of codes."""
        part, columns = self.parts[name], {}
        sides = ("user", part.users, self.user_ids), ("item", part.items, self.item_ids)
        for side, codes, known in sides:
            ids = pa.concat_arrays(alike(known, self.unknown_ids[f"{name}.{side}s"]))
            columns[side] = ids.take(
                np.where(codes < 0, len(known) + (codes < 0).cumsum() - 1, codes)
            )
        return pa.table(columns | {"count" if self.metadata.implicit else "rating": part.values})

    def sizes(self) -> dict[str, int]:
        """Return the numbers of users, items, ratings in each part, duplicates and skipped rows.

        "unseen_valid" and "unseen_test" count the ratings whose user or item is not in training.
        """
        sizes = {
            "train": len(self.values),
            "users": len(self.user_ids),
            "items": len(self.item_ids),
        }
        for name in ("valid", "test"):
            sizes[name] = sizes[f"unseen_{name}"] = 0
            for batch in self.held_out[name].batches() if name in self.held_out else ():
                sizes[name] += len(batch.values)
                sizes[f"unseen_{name}"] += int(np.count_nonzero(~batch.seen))
        return sizes | {"duplicates": self.metadata.duplicates, "skipped": self.metadata.skipped}
