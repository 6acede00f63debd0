"""Users' latest events, weighted by how recent they are."""

from typing import NamedTuple

import numpy as np

from .lists import Positions
from .matrices import Floats, Matrix
from .timelines import Timelines

NEGLIGIBLE = 0.001  # Events whose weight has faded below this are not read.

ROWS_AT_ONCE = 2**14


class Latest(NamedTuple):
    """Some users' latest events, as parallel arrays in the order of the users."""

    owners: Positions
    items: Positions
    weights: Floats

    @classmethod
    def of(cls, events: Timelines, fade: float) -> "Latest":
        """Weigh each event by its strength, and by `fade` for each later event of its user."""
        fades = events.fades(fade, NEGLIGIBLE)
        (at,) = fades.nonzero()
        weights = fades[at] * np.log2(1 + events.counts[at])
        owners = events.offsets.searchsorted(at, "right") - 1
        return cls(owners, events.items[at], weights.astype(np.float32))

    def summed(self, matrix: Matrix, users: int) -> Floats:
        """Return each user's weighted sum of their events' rows of `matrix`, as (users, k)."""
        sums = np.zeros((users, matrix.shape[1]), np.float32)
        for first in range(0, len(self.items), ROWS_AT_ONCE):
            part = slice(first, first + ROWS_AT_ONCE)
            owners, items, weights = self.owners[part], self.items[part], self.weights[part]
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            sums[owners[starts]] += np.add.reduceat(matrix[items] * weights[:, None], starts)
        return sums
