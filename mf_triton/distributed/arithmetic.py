"""Taking changes from a table and adding them to one.

PyTorch does each in several passes over memory. A GPU has the bandwidth for that, but on a CPU
those passes slow every sync, so it has kernels that make one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mf_triton.cpu.changes import add_kernel, subtract_kernel
from mf_triton.cpu.index import addresses_of
from mf_triton.precision.tables import FactorTable


class Term(NamedTuple):
    """Changes to distinct rows of a table, and what each is multiplied by."""

    rows: Tensor
    change: Tensor  # (rows, factors + 1) fp32, contiguous
    weights: Tensor  # (rows,) fp32


def _is_compiled(table: FactorTable) -> bool:
    return table.device.type == "cpu"


def subtract(
    table: FactorTable, rows: Tensor, base: FactorTable, slots: Tensor, change: Tensor
) -> None:
    """Write `table.read(rows) - base.read(slots)` into `change`."""
    if not _is_compiled(table):
        torch.sub(table.read(rows), base.read(slots), out=change)
        return
    subtract_kernel(table.width, int(table.precision.format))(
        addresses_of(table, rows),
        addresses_of(base, slots),
        (table.biases[rows] - base.biases[slots]).numpy(),
        change.numpy(),
        np.empty((2, table.width), np.float32),
    )


def add(table: FactorTable, terms: list[Term], random: torch.Generator) -> Tensor:
    """Add the terms to their rows, rounding each row once. Returns a mask of those rows."""
    changed = torch.zeros(len(table), dtype=torch.bool, device=table.device)
    for term in terms:
        changed.index_fill_(0, term.rows, True)
    rows, places = changed.nonzero()[:, 0], changed.cumsum(0) - 1
    terms = [term._replace(rows=places.index_select(0, term.rows)) for term in terms]
    (_add_compiled if _is_compiled(table) else _add_in_torch)(table, rows, terms, random)
    return changed


def _add_in_torch(
    table: FactorTable, rows: Tensor, terms: list[Term], random: torch.Generator
) -> None:
    values = table.read(rows)
    for places, change, weights in terms:
        values.index_add_(0, places, change * weights[:, None])
    table.write(rows, values, random)


def _add_compiled(
    table: FactorTable, rows: Tensor, terms: list[Term], random: torch.Generator
) -> None:
    changes = np.zeros((len(rows), len(terms)), np.int64)
    weights, biases = np.zeros(changes.shape, np.float32), table.biases[rows]
    for n, term in enumerate(terms):
        places, size = term.rows.numpy(), 4 * (table.factors + 1)
        changes[places, n] = term.change.data_ptr() + np.arange(len(places)) * size
        weights[places, n] = term.weights.numpy()
    add_kernel(table.width, int(table.precision.format), int(table.precision.stochastic))(
        *(addresses_of(table, rows), biases.numpy(), changes, weights, table.factors),
        np.uint32(torch.randint(2**32, (), generator=random).item()),
        np.empty(table.width, np.float32),
    )
    table.biases[rows] = biases
