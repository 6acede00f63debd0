"""Reading and changing tiles of rows, in whichever pool they live.

A row is addressed by its place, an int32: its index in the 16-bit pool, or ~index in the fp32 pool.
An int8 row's place is its index plus `int8.FIRST_PLACE`; if all rows are int8, its index will do.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mf_triton.ops.tables import Table
from mf_triton.ops.triton.int8 import is_int8, load_int8, store_int8
from mf_triton.ops.triton.rounding import narrow, stochastic, widen
from mf_triton.ops.triton.tiles import by_lane, columns, in_first_thread, inside, row_sum
from mf_triton.ops.triton.variant import INTERPRETED, NARROW, WIDE

# Sorting by count puts the hottest rows side by side, so in a column each has a 32-byte sector to
# itself, or their atomics would form one queue.
COLUMN_STRIDE = tl.constexpr(8)
STRIPES = tl.constexpr(32)  # copies of the groups' sums, to spread the atomics on them
SUMS_MARGIN = tl.constexpr(8)  # columns after a group's gradient sum; the first sums the norms


class TableView(NamedTuple):
    """One table as the kernels see it."""

    int8: torch.Tensor  # (its rows, width + 4), or empty
    narrow: torch.Tensor  # (its rows, width) in 16 bits
    wide: torch.Tensor  # (its rows, width) fp32
    places: torch.Tensor  # (rows,) int32
    groups: torch.Tensor  # (2, slots) int32; see `index`
    column: torch.Tensor  # (rows, COLUMN_STRIDE) fp32: the optimiser's column, then gaps
    shares: torch.Tensor  # (rows,) fp32: how often a row is expected in a step
    sums: torch.Tensor  # (STRIPES, slots, width + SUMS_MARGIN) fp32


def pools_of(table: Table) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the table's int8, 16-bit and fp32 pools, the first three fields of a `TableView`."""
    *int8, sixteen_bit, wide = table.pools
    return int8[0] if int8 else wide.new_empty(0, dtype=torch.int8), sixteen_bit, wide


@triton.jit
def _pointers(pool: tl.tensor, indices: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return pool + indices.to(tl.int64) * V.width + columns(V)


@triton.jit
def _load(pool: tl.tensor, indices: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    # L1 is not coherent between multiprocessors, so rows are cached in L2 alone.
    return tl.load(_pointers(pool, indices, V), inside(mask, V), 0.0, cache_modifier=".cg")


@triton.jit
def _has_16_bits(places: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return (places >= 0) & ~is_int8(places, V) if V.int8 else places >= 0


@triton.jit
def load_rows(pools: TableView, places: tl.tensor, live: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Load the live lanes' rows as fp32, with zeros in other lanes and past the rows' width."""
    if V.pools == NARROW and V.int8:
        return load_int8(pools.int8, places, live, V)
    elif V.pools == NARROW:
        return widen(_load(pools.narrow, places, live, V), V)
    elif V.pools == WIDE:
        return _load(pools.wide, ~places, live, V)
    else:
        rows = widen(_load(pools.narrow, places, live & _has_16_bits(places, V), V), V)
        if V.int8:
            rows += load_int8(pools.int8, places, live, V)
        return rows + _load(pools.wide, ~places, live & (places < 0), V)


@triton.jit
def _add_narrow(pointers: tl.tensor, change: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> None:
    """Add a change atomically to 16-bit values."""
    if INTERPRETED and V.bf16:  # The interpreter has no bf16 atomics, so lanes take turns.
        lanes = tl.arange(0, V.lanes)[:, None] if V.matrix else by_lane(tl.arange(0, V.lanes))
        for lane in range(V.lanes):
            turn = mask & (lanes == lane)
            total = widen(tl.load(pointers, turn), V) + widen(narrow(change, V), V)
            tl.store(pointers, narrow(total, V), turn)
    else:
        tl.atomic_add(pointers, narrow(change, V), mask, sem="relaxed")


@triton.jit
def change_rows(
    side: TableView,
    places: tl.tensor,
    rows: tl.tensor,
    change: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Add a change to the live lanes' rows, which were read as `rows`."""
    if V.pools != NARROW:
        pointers, mask = _pointers(side.wide, ~places, V), inside(live & (places < 0), V)
        if V.overwrite:
            tl.store(pointers, rows + change, mask)
        else:
            tl.atomic_add(pointers, change, mask, sem="relaxed")
    if V.pools != WIDE and V.int8:
        store_int8(side.int8, places, rows + change, live, keys, V)
    if V.pools != WIDE and not (V.int8 and V.pools == NARROW):
        pointers, mask = (
            _pointers(side.narrow, places, V),
            inside(live & _has_16_bits(places, V), V),
        )
        if V.stochastic:
            change = stochastic(rows + change, keys, V) - rows
        if V.overwrite:
            tl.store(pointers, narrow(rows + change, V), mask)
        else:
            _add_narrow(pointers, change, mask, V)


@triton.jit
def column_of(side: TableView, rows: tl.tensor) -> tl.tensor:
    """Return pointers to the rows' entries in the view's column: the bias, or Adagrad's sum."""
    return side.column + rows.to(tl.int64) * COLUMN_STRIDE


@triton.jit
def load_bias(side: TableView, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(column_of(side, rows), live, 0.0, cache_modifier=".cg")


@triton.jit
def change_bias(
    side: TableView,
    rows: tl.tensor,
    bias: tl.tensor,
    change: tl.tensor,
    live: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Add a change to the live lanes' biases, which were read as `bias`."""
    pointers, mask = in_first_thread(column_of(side, rows), live, V)
    if V.overwrite:
        tl.store(pointers, bias + change, mask)
    else:
        tl.atomic_add(pointers, change, mask, sem="relaxed")


@triton.jit
def gather_sums(
    side: TableView, groups: tl.tensor, gradients: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Add gradients to their groups' sums. Returns where their squared norms are to be added."""
    stripe = tl.program_id(0) % STRIPES
    sums = side.sums + (stripe * V.slots + groups) * (V.width + SUMS_MARGIN)
    tl.atomic_add(sums + columns(V), gradients, inside(live, V), sem="relaxed")
    return sums + V.width


@triton.jit
def gather_statistics(
    side: TableView, groups: tl.tensor, gradients: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> None:
    """Add gradients, and their squared norms, to their groups' sums."""
    pointers, mask = in_first_thread(gather_sums(side, groups, gradients, live, V), live, V)
    tl.atomic_add(pointers, row_sum(gradients * gradients), mask, sem="relaxed")
