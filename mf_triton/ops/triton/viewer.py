"""Build and maintain the `rows.TableView` through which the kernels see a table."""

import numpy as np
import torch
import triton

from mf_triton.ops.contract import Sums
from mf_triton.ops.tables import Table
from mf_triton.ops.triton.index import group_table, places_of
from mf_triton.ops.triton.rows import COLUMN_STRIDE, STRIPES, SUMS_MARGIN, TableView, pools_of

FEWEST_SLOTS = 128  # so that the usual group counts share one compiled kernel


def group_slots(tables: dict[str, Table]) -> int:
    """Return the length of the table of groups: a power of two that fits either side's groups."""
    groups = max(len(table.ends) for table in tables.values())
    return max(FEWEST_SLOTS, triton.next_power_of_2(groups))


class Viewer:
    """Keeps the kernels' view of a table up to date with the table.

    `column` names the table's column that the kernel trains: the bias, or Adagrad's sum. The kernel
    works on a copy of it whose values are spread apart (see `rows.COLUMN_STRIDE`).
    """

    def __init__(self, table: Table, column: str, shares: torch.Tensor, slots: int) -> None:
        self._table, self._name, self._slots = table, column, slots
        spread = torch.zeros(len(table), COLUMN_STRIDE.value, device=table.device)
        sums = spread.new_zeros(STRIPES.value, slots, table.width + SUMS_MARGIN.value)
        self._own = spread, shares.float(), sums  # These survive a promotion.
        self._column, self._sums = spread[:, 0], sums[:, : len(table.ends), : table.width + 1]
        self._view: TableView | None = None

    def view(self) -> TableView:
        """Return the view, rebuilding it if a promotion has replaced the table's pools."""
        table = self._table
        if self._view is None or self._view.wide is not table.pools[-1]:  # as after a promotion
            groups = group_table(table, self._slots)
            self._view = TableView(*pools_of(table), places_of(table), groups, *self._own)
        return self._view

    def load(self) -> None:
        """Copy the table's column into the view, before a launch."""
        self._column.copy_(self._table.columns[self._name])

    def store(self) -> None:
        """Copy the trained column back to the table, after a launch."""
        self._table.columns[self._name].copy_(self._column)

    def take_sums(self, sampled: bool) -> Sums:
        """Return the groups' gradient sums, (groups, width + 1), and reset them to zero."""
        if not sampled:
            return np.zeros(self._sums.shape[1:])
        sums = self._sums.sum(0, dtype=torch.float64)
        self._sums.zero_()
        return sums.cpu().numpy()
