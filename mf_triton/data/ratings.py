"""Ratings in memory: codes, values, and the ids that the codes stand for."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MOST_RATINGS = 2**31 - 1024  # positions are int32


@dataclass(frozen=True, eq=False, repr=False)
class Ratings:
    """Ratings in the order they were read.

    Attributes:
        duplicates: how many repeated (user, item) pairs were found.
        skipped: how many bad rows were left out.
    """

    users: NDArray[np.int32]  # positions in user_ids
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    user_ids: pa.Array
    item_ids: pa.Array
    times: NDArray[np.float64] | None = None  # only their order matters
    duplicates: int = 0
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return (
            f"<{len(self):,} ratings: {len(self.user_ids):,} users, {len(self.item_ids):,} items>"
        )

    def to_arrow(self) -> pa.Table:
        """A table of user, item and rating, with the ids as they were written."""
        users, items = self.user_ids.take(self.users), self.item_ids.take(self.items)
        return pa.table({"user": users, "item": items, "rating": self.values})


def select(ratings: Ratings, which: NDArray[Any]) -> Ratings:
    """Some of the ratings, by mask or position, with the same codes."""
    columns = {name: getattr(ratings, name) for name in ("users", "items", "values", "times")}
    return replace(ratings, **{name: x[which] for name, x in columns.items() if x is not None})
