"""Rows of a user, an item and a value, as a model is given them after training."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .ids import encode, find
from .timelines import Timelines


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """Ratings, or events with their counts, in the order in which they were given."""

    users: NDArray[np.int32]  # positions in user_ids
    items: NDArray[np.int32]
    values: NDArray[np.float32]
    user_ids: pa.Array
    item_ids: pa.Array
    times: NDArray[np.float64] | None = None  # NaN where a time was unreadable and not needed

    @staticmethod
    def of_ids(users: pa.Array, items: pa.Array) -> "Events":
        """Return one event for each pair of ids, without the pairs in which one is missing."""
        is_whole = users.is_valid().to_numpy(False) & items.is_valid().to_numpy(False)
        owners, user_ids = encode(users.filter(is_whole))
        codes, item_ids = encode(items.filter(is_whole))
        return Events(owners, codes, np.ones(len(owners), np.float32), user_ids, item_ids)

    def __len__(self) -> int:
        return len(self.values)

    def only(self, which: np.ndarray) -> "Events":
        """Return the rows chosen by a mask or by positions. Codes and ids do not change."""
        columns = self.users[which], self.items[which], self.values[which]
        times = None if self.times is None else self.times[which]
        return Events(*columns, self.user_ids, self.item_ids, times)

    def first_of_pairs(self) -> NDArray[np.int64]:
        """Return the position of each pair's first event, in ascending order."""
        pairs = self.users.astype(np.int64) * len(self.item_ids) + self.items
        return np.sort(np.unique(pairs, return_index=True)[1])

    def by_user(self) -> tuple[Timelines, NDArray[np.int64]]:
        """Group the events, which must be in order of time. Also return each one's position."""
        order = np.argsort(self.users, kind="stable")
        offsets = np.searchsorted(self.users[order], np.arange(len(self.user_ids) + 1))
        times = None if self.times is None else self.times[order]
        return Timelines(offsets, self.items[order], self.values[order], times), order

    def in_last_visits(self, count: int = 1) -> NDArray[np.bool_]:
        """Return `Timelines.in_last_visits` for events that are in order of time."""
        timelines, order = self.by_user()
        mask = np.empty(len(self), bool)
        mask[order] = timelines.in_last_visits(count)
        return mask

    def timelines_for(self, users: pa.Array, items: pa.Array) -> Timelines:
        """Return a timeline for each of these users, as positions in `items`, of those there."""
        found = find(self.item_ids, items)[self.items]
        own = Timelines.of_events(len(self.user_ids), self.users, found, self.values, self.times)
        return own.take(find(users, self.user_ids))
