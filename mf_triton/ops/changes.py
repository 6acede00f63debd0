"""Subtract rows of a factor table, and add changes to them, on the CPU or a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.ops.devices import kernels_on
from mf_triton.ops.tables import Packed, Table


class Term(NamedTuple):
    """One weighted contribution to some distinct rows of a table."""

    rows: Tensor
    values: Packed  # all in fp32, or else each in the format of its row
    weights: Tensor  # (rows,) fp32

    def tiers(self, row_tiers: Tensor) -> Tensor:
        """Return the index of the pool in `values` that holds each row's value.

        `row_tiers` has the tier of every row that `rows` can index. If all the values are in fp32,
        they are all in the last pool, whatever their rows' tiers.
        """
        tiers, pools = row_tiers.index_select(0, self.rows), self.values.pools
        return tiers.fill_(len(pools) - 1) if len(pools[-1]) == len(tiers) else tiers


def subtract(table: Table, rows: Tensor, base: Table, slots: Tensor, change: Packed) -> None:
    """Write `table[rows] - base[slots]` into `change` in fp32, for the factors and each column."""
    kernels_on(table.device, "changes").subtract_rows(table, rows, base, slots, change.pools[-1])
    for name, difference in zip(table.columns, change.columns, strict=True):
        torch.sub(table.columns[name][rows], base.columns[name][slots], out=difference)


def add(table: Table, terms: list[Term], random: torch.Generator, *, moved: bool = False) -> Tensor:
    """Add the weighted terms to their rows, and return a mask of the rows that changed.

    Each row is rounded once, after its terms are summed. The terms' values are changes or, if
    `moved`, the rows' new values as trained elsewhere, from which the current values are
    subtracted. The rows of a normalised table are brought back to unit length.
    """
    changed = torch.zeros(len(table), dtype=torch.bool, device=table.device)
    for term in terms:
        changed.index_fill_(0, term.rows, True)
    for n, column in enumerate(table.columns.values()):
        origin = column.clone()
        for rows, (_, columns), weights in terms:
            change = columns[n] - origin.index_select(0, rows) if moved else columns[n]
            column.index_add_(0, rows, weights * change)
    rows, places = changed.nonzero()[:, 0], changed.cumsum(0) - 1
    terms = [term._replace(rows=places.index_select(0, term.rows)) for term in terms]
    key = int(torch.randint(2**32, (), generator=random, device=random.device))
    kernels_on(table.device, "changes").add_rows(table, rows, terms, key, moved)
    return changed


def add_to_rows(table: Table, rows: Tensor, change: Tensor, key: int) -> None:
    """Add `change`, (rows, width) fp32, to distinct rows. `key` seeds any rounding noise."""
    kernels_on(table.device, "changes").add_to_rows(table, rows, change, key)
