"""The CPU's index of a table: for each row, all that a step needs besides its factors."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from mf_triton.cpu.rows import NARROW
from mf_triton.precision.tables import FactorTable, Stored

# The address has NARROW set for a 16-bit row.
RECORD = np.dtype([("address", np.int64), ("bias", np.float32), ("group", np.uint32)], align=True)
PAGE = 4096
GAP = PAGE // RECORD.itemsize


def addresses_in(pools: FactorTable | Stored, places: Any) -> Any:
    """Of the rows at some places, as `FactorTable.places` gives them."""
    places, width = places.astype(np.int64), pools.wide.shape[1]
    narrow = pools.narrow.data_ptr() + NARROW + places * (width * 2)
    return np.where(places < 0, pools.wide.data_ptr() + ~places * (width * 4), narrow)


class Index:
    """A page is left free wherever the hand changes, so no core prefetches what another writes.

    Attributes:
        hands: each row's hand.
        slots: each row's position in `records`.
    """

    def __init__(self, table: FactorTable, hands: Any) -> None:
        self.table, self.hands = table, hands
        cuts = [0, *(np.flatnonzero(np.diff(hands)) + 1), len(table)]
        self._stripes = [
            (slice(first, end), slice(first + n * GAP, end + n * GAP))
            for n, (first, end) in enumerate(pairwise(cuts))
        ]
        self.slots = np.concatenate([np.r_[slots] for _, slots in self._stripes])
        self.records = np.zeros(self.slots.max(initial=0) + 1, RECORD)
        self.records["group"][self.slots] = table.per_row(range(len(table.ends))).numpy()
        self._placed: torch.Tensor | None = None

    def load(self) -> Any:
        """The records, brought up to date with the table."""
        if self._placed is not self.table.places:
            self._placed = self.table.places
            self.records["address"][self.slots] = addresses_in(self.table, self._placed.numpy())
        for rows, slots in self._stripes:
            self.records["bias"][slots] = self.table.biases.numpy()[rows]
        return self.records

    def by_row(self) -> Any:
        """A copy of the up-to-date records, without the gaps, and with a blank one at the end."""
        words = self.load().view(np.int64).reshape(-1, 2)  # NumPy copies records field by field.
        parts = [*(words[slots] for _, slots in self._stripes), np.zeros((1, 2), np.int64)]
        return np.concatenate(parts).view(RECORD).ravel()

    def store(self) -> None:
        """Give the table the biases that were trained in the records."""
        for rows, slots in self._stripes:
            self.table.biases.numpy()[rows] = self.records["bias"][slots]
