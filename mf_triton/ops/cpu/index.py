"""The CPU's index of a table: for each row, all that a step needs besides its factors."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np
import torch

from mf_triton.ops.cpu.aliases import Ints, Records
from mf_triton.ops.cpu.rows import BYTES, FP32, NARROW
from mf_triton.ops.tables import BIAS, Table

TAGS = {1: BYTES, 2: NARROW, 4: 0}  # the tag added to a row's address, by its bytes per value
RECORD = np.dtype([("address", np.int64), ("bias", np.float32), ("group", np.uint32)], align=True)
PAGE = 4096
GAP = PAGE // RECORD.itemsize


def addresses_in(pools: list[torch.Tensor], tiers: Ints, indices: Ints) -> Ints:
    """Return each row's tagged address, given its pool (`tiers`) and its index in that pool."""
    starts = np.array([pool.data_ptr() + TAGS[pool.itemsize] for pool in pools])
    strides = np.array([pool.shape[1] * pool.itemsize for pool in pools])
    return starts[tiers] + strides[tiers] * indices


def addresses_of(table: Table, rows: Ints | slice) -> Ints:
    """Return the tagged addresses of some rows of a table."""
    return addresses_in(table.pools, table.row_tiers.numpy()[rows], table.indices.numpy()[rows])


def storage_of_tables(tables: Collection[Table]) -> tuple[int, int, int]:
    """Return (width, format, stochastic), which select the kernel for the tables as they are now.

    These are the arguments of `rows.storage_of`. The format is FP32 if every row is in fp32.
    """
    table = next(iter(tables))
    if not any(len(pool) for each in tables for pool in each.pools[:-1]):
        return table.width, FP32, 0
    return table.width, int(table.precision.format), int(table.precision.stochastic)


class Index:
    """Holds a record for each row of a table, with the row's address, bias and group.

    A stripe is a range of adjacent rows in one partition. A page is left free between the records
    of different stripes, so that no core prefetches what another writes.

    Attributes:
        partitions: each row's partition.
        slots: each row's position in `records`.
    """

    def __init__(self, table: Table, partitions: Ints) -> None:
        self.table, self.partitions = table, partitions
        cuts = [0, *(np.flatnonzero(np.diff(partitions)) + 1), len(table)]
        self._stripes = [
            (slice(first, end), slice(first + n * GAP, end + n * GAP))
            for n, (first, end) in enumerate(pairwise(cuts))
        ]
        self.slots = np.concatenate([np.r_[slots] for _, slots in self._stripes])
        self.records = np.zeros(self.slots.max(initial=0) + 1, RECORD)
        self.records["group"][self.slots] = table.per_row(range(len(table.ends))).numpy()
        self._placed: torch.Tensor | None = None

    def load(self) -> Records:
        """Bring the records' addresses and biases up to date with the table, and return them."""
        if self._placed is not self.table.indices:
            self._placed = self.table.indices
            self.records["address"][self.slots] = addresses_of(self.table, slice(None))
        for rows, slots in self._stripes:
            self.records["bias"][slots] = self.table.columns[BIAS].numpy()[rows]
        return self.records

    def by_row(self) -> Records:
        """Return an up-to-date copy of the records without the gaps, so that rows index it."""
        words = self.load().view(np.int64).reshape(-1, 2)  # NumPy copies records field by field.
        parts = [words[slots] for _, slots in self._stripes]
        return np.concatenate(parts).view(RECORD).ravel()

    def store(self) -> None:
        """Copy the trained biases from the records back to the table."""
        for rows, slots in self._stripes:
            self.table.columns[BIAS].numpy()[rows] = self.records["bias"][slots]
