"""The CPU's index of a table: for each row, all that a step needs besides its factors."""

from typing import Any

import numpy as np
import torch

from mf_triton.cpu.rows import NARROW
from mf_triton.precision.tables import FactorTable

# The address has NARROW set for a 16-bit row.
RECORD = np.dtype([("address", np.int64), ("bias", np.float32), ("group", np.uint32)], align=True)
PAGE = 4096


class Index:
    """A page is left free wherever the hand changes, so no core prefetches what another writes.

    Attributes:
        hands: each row's hand.
        slots: each row's position in `records`.
    """

    def __init__(self, table: FactorTable, hands: Any) -> None:
        self.table, self.hands = table, hands
        changes = np.cumsum(np.diff(hands, prepend=hands[:1]) != 0)
        self.slots = np.arange(len(table)) + changes * (PAGE // RECORD.itemsize)
        self.records = np.zeros(self.slots.max(initial=0) + 1, RECORD)
        self.records["group"][self.slots] = table.per_row(range(len(table.ends))).numpy()
        self._placed: torch.Tensor | None = None

    def addresses(self) -> Any:
        """Each row's address, renewed when the pools have moved."""
        table = self.table
        if self._placed is not table.places:
            self._placed = table.places
            places = table.places.numpy().astype(np.int64)
            narrow = table.narrow.data_ptr() + places * table.width * 2 + NARROW
            wide = table.wide.data_ptr() + ~places * table.width * 4
            self._addresses = np.where(places < 0, wide, narrow)
            self.records["address"][self.slots] = self._addresses
        return self._addresses

    def load(self) -> Any:
        """The records, brought up to date with the table."""
        self.addresses()
        self.records["bias"][self.slots] = self.table.biases.numpy()
        return self.records

    def store(self) -> None:
        """Give the table the biases that were trained in the records."""
        self.table.biases.numpy()[:] = self.records["bias"][self.slots]
