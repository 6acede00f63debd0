"""Taking changes from a table and adding them to one, on whichever device it is."""

from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from mf_triton.storage.tables import Packed, Table


class Term(NamedTuple):
    """Values for distinct rows of a table, and what each is multiplied by."""

    rows: Tensor
    values: Packed  # all in fp32, or else each in the format of its row
    weights: Tensor  # (rows,) fp32

    def tiers(self, row_tiers: Tensor) -> Tensor:
        """The pool that each value is in, given the tiers of the rows that `rows` picks from."""
        tiers, pools = row_tiers.index_select(0, self.rows), self.values.pools
        return tiers.fill_(len(pools) - 1) if len(pools[-1]) == len(tiers) else tiers


def _kernels(table: Table) -> ModuleType:
    backend = "cpu" if table.device.type == "cpu" else "triton"
    return import_module(f"mf_triton.kernels.{backend}.changes")


def subtract(table: Table, rows: Tensor, base: Table, slots: Tensor, change: Packed) -> None:
    """Write some rows of a table, less those at the slots of a base, into `change` in fp32."""
    _kernels(table).subtract_rows(table, rows, base, slots, change.pools[-1])
    for name, difference in zip(table.columns, change.columns, strict=True):
        torch.sub(table.columns[name][rows], base.columns[name][slots], out=difference)


def add(table: Table, terms: list[Term], random: torch.Generator, *, moved: bool = False) -> Tensor:
    """Add the terms to their rows, rounding each row once. Returns a mask of those rows.

    The terms' values are changes or, if `moved`, what the rows have become elsewhere. The rows
    of a normalised table are brought back to unit length.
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
    _kernels(table).add_rows(table, rows, terms, key, moved)
    return changed


def add_to_rows(table: Table, rows: Tensor, change: Tensor, key: int) -> None:
    """Add (rows, width) fp32 to the factors of distinct rows. `key` decides any rounding noise."""
    _kernels(table).add_to_rows(table, rows, change, key)
