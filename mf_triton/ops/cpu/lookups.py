"""Looking up any rows of a table, and changing them. The results do not depend on the threads."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mf_triton.machine import in_threads
from mf_triton.ops.cpu.aliases import Address, Floats, Ints, Key, Position
from mf_triton.ops.cpu.changes import load_row, store_row
from mf_triton.ops.cpu.index import addresses_in
from mf_triton.ops.cpu.jit import SOURCE_HASH, inlined, kernel
from mf_triton.ops.cpu.prefetch import prefetch_row
from mf_triton.ops.cpu.rows import dot, mix, put, storage_of, wide
from mf_triton.ops.grouping import equal_slices
from mf_triton.ops.optimisers import RowStep
from mf_triton.ops.tables import Table

AHEAD = 8  # A row is prefetched this many rows before its use.
FOR_A_THREAD = 2**14  # rows; with fewer, starting a thread costs more than it saves
PLACE_BITS = 32  # `scatter` sorts one number for each value: its row, and then its place
PLACE_MASK = 2**PLACE_BITS - 1


def gather(table: Table, rows: Tensor) -> Tensor:
    """Return the (n, factors) fp32 values of (n,) int64 rows."""
    values = torch.empty(len(rows), table.width, dtype=torch.float32, device=table.device)
    read, groups = _gather_kernel(table.width, int(table.precision.format)), _groups(table)
    in_threads(lambda part: read(groups, rows.numpy()[part], values.numpy()[part]), _parts(rows))
    return values if table.width == table.factors else values[:, : table.factors].clone()


def scatter(table: Table, rows: Tensor, values: Tensor, key: int, step: RowStep | None) -> None:
    """Sum each row's (n, factors) fp32 values. Add that to the row, or take `step` against it."""
    order = np.sort(rows.numpy() << PLACE_BITS | np.arange(len(rows)))
    if table.width > table.factors:
        values = torch.nn.functional.pad(values, (0, table.width - table.factors))
    squares, *rates = step or (values.new_empty(0), 0, 0, 0)
    rule = squares.numpy(), *np.array([*rates, table.factors], np.float32)
    precision, groups = table.precision, _groups(table)
    change = _scatter_kernel(table.width, int(precision.format), int(precision.stochastic))

    def change_part(part: slice) -> None:
        """Change the rows that begin in a part of the order."""
        bounds = [
            order[at] & ~PLACE_MASK if at < len(order) else 2**62 for at in (part.start, part.stop)
        ]
        own, spare = (
            order[slice(*order.searchsorted(bounds))],
            np.empty((2, table.width), np.float32),
        )
        change(groups, own, values.numpy(), np.uint32(key), rule, spare)

    in_threads(change_part, _parts(rows))


def _parts(rows: Tensor) -> list[slice]:
    return equal_slices(len(rows), min(torch.get_num_threads(), len(rows) // FOR_A_THREAD))


def _groups(table: Table) -> Ints:
    """Return a (groups, 3) array of each group's end, its address of row 0, and its rows' bytes."""
    origins = addresses_in(table.pools, np.array(table.tiers), np.array(table.shifts))
    return np.column_stack([table.ends, origins, [*map(table.row_bytes, table.tiers)]])


@inlined
def _address(groups: Ints, row: Position) -> Address:
    """Return a row's tagged address, by a binary search for its group."""
    low, high = 0, len(groups) - 1
    while low < high:
        middle = (low + high) // 2
        if groups[middle, 0] <= row:
            low = middle + 1
        else:
            high = middle
    return groups[low, 1] + row * groups[low, 2]


@cache
def _gather_kernel(width: int, format: int) -> Callable[..., int]:
    source_hash = SOURCE_HASH

    def read(groups: Ints, rows: Ints, values: Floats) -> int:
        storage = storage_of(width, format, 0)
        for at, row in enumerate(rows):
            prefetch_row(storage, _address(groups, rows[min(at + AHEAD, len(rows) - 1)]))
            load_row(storage, _address(groups, row), wide(storage, values[at].ctypes.data))
        return source_hash

    return kernel(read)


@cache
def _scatter_kernel(width: int, format: int, stochastic: int) -> Callable[..., int]:
    source_hash = SOURCE_HASH

    def change(
        groups: Ints, order: Ints, values: Floats, key: Key, rule: tuple, spare: Floats
    ) -> int:
        """Change each row in `order`. `rule` is a `RowStep` and the number of factors.

        If it has no squares, the sums are added as they are. `spare` is two fp32 rows.
        """
        storage, at = storage_of(width, format, stochastic), 0
        squares, lr, eps, weight_decay, factors = rule
        x, g = wide(storage, spare[0].ctypes.data), wide(storage, spare[1].ctypes.data)
        while at < len(order):
            row = order[at] >> PLACE_BITS
            address, rate = _address(groups, row), np.float32(1)
            load_row(storage, address, x)
            for c in range(len(x)):
                put(g, c, weight_decay * x[c], 0)
            while at < len(order) and order[at] >> PLACE_BITS == row:
                coming = order[min(at + AHEAD, len(order) - 1)]
                prefetch_row(storage, _address(groups, coming >> PLACE_BITS))
                value = wide(storage, values[order[at] & PLACE_MASK].ctypes.data)
                for c in range(len(g)):
                    put(g, c, g[c] + value[c], 0)
                at += 1
            square = dot(g, g)
            if len(squares):
                squares[row] += square / factors
                rate = -lr / (np.sqrt(squares[row]) + eps)
            if square > 0 and rate != 0:  # Rounding a row that stays would only add noise.
                for c in range(len(x)):
                    put(x, c, x[c] + rate * g[c], 0)
                store_row(storage, address, x, mix(key, np.uint32(row)))
        return source_hash

    return kernel(change)
