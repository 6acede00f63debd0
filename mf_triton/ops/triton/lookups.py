"""Looking up any rows of a table, and changing them, with no wait for the host."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mf_triton.ops.optimisers import RowStep
from mf_triton.ops.tables import Table
from mf_triton.ops.triton.changes import TILE_VALUES, WARPS
from mf_triton.ops.triton.index import group_table, search
from mf_triton.ops.triton.launch import launch_options
from mf_triton.ops.triton.rounding import mix
from mf_triton.ops.triton.rows import change_rows, load_rows, pools_of
from mf_triton.ops.triton.tiles import by_lane, columns, row_max, row_sum
from mf_triton.ops.triton.variant import SEARCHED, Variant, pools_in_use


class GroupedRows(NamedTuple):
    """A table's pools and its table of groups, as in `rows.TableView`."""

    int8: Tensor
    narrow: Tensor
    wide: Tensor
    groups: Tensor


def gather(table: Table, rows: Tensor) -> Tensor:
    """Return the (n, factors) fp32 values of (n,) int64 rows."""
    values = torch.empty(len(rows), table.factors, dtype=torch.float32, device=table.device)
    stored, variant = _stored(table)
    launch = gather_kernel[(triton.cdiv(len(rows), variant.lanes),)]
    launch(stored, rows, values, len(rows), table.factors, variant, **launch_options(WARPS))
    return values


def scatter(table: Table, rows: Tensor, values: Tensor, key: int, step: RowStep | None) -> None:
    """Sum each row's (n, factors) fp32 values. Add that to the row, or take `step` against it."""
    ascending = rows.sort().values
    sums = torch.zeros_like(values).index_add_(0, torch.searchsorted(ascending, rows), values)
    stored, variant = _stored(table)
    squares, *rates = step or (sums, 0, 0, 0)
    scatter_kernel[(triton.cdiv(len(rows), variant.lanes),)](
        *(stored, ascending, sums, len(rows), key, squares, *map(float, rates)),
        *(step is not None, table.factors, variant),
        **launch_options(WARPS),
    )


def _stored(table: Table) -> tuple[GroupedRows, Variant]:
    tile_columns, slots = map(triton.next_power_of_2, (table.width, len(table.ends)))
    tile = table.width, tile_columns, TILE_VALUES // tile_columns, table.precision
    pools = pools_in_use([table], SEARCHED.value)
    stored = GroupedRows(*pools_of(table), group_table(table, slots))
    return stored, Variant(*tile, slots=slots, pools=pools, overwrite=True)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows"])
def gather_kernel(
    table: GroupedRows,
    rows: tl.tensor,
    values: tl.tensor,
    count: tl.int64,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Write the (count,) int64 `rows` of a table into the (count, K) fp32 `values`."""
    at = tl.program_id(0).to(tl.int64) * V.lanes + by_lane(tl.arange(0, V.lanes))
    live = at < count
    places = search(table.groups, tl.load(rows + at, live, 0).to(tl.int32), V)[1]
    x = load_rows(table, places, live, V)
    tl.store(values + at * K + columns(V), x, live & (columns(V) < K))


@triton.jit(do_not_specialize=["count", "key"])
def scatter_kernel(
    table: GroupedRows,
    rows: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    key: tl.int32,
    squares: tl.tensor,
    lr: tl.float32,
    eps: tl.float32,
    weight_decay: tl.float32,
    ADAGRAD: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Change each of some rows once, and round it to its format.

    Args:
        rows: (count,) int64, ascending. A row may come several times.
        sums: (count, K) fp32: at each row's first place, its change or its gradient.
        key: 31 bits that decide the rounding noise.
        squares, lr, eps, weight_decay: with ADAGRAD, the `RowStep`.
    """
    at = tl.program_id(0).to(tl.int64) * V.lanes + by_lane(tl.arange(0, V.lanes))
    row = tl.load(rows + at, at < count, 0)
    live = (at < count) & (row != tl.load(rows + at - 1, (at > 0) & (at < count), -1))
    places = search(table.groups, row.to(tl.int32), V)[1]
    x = load_rows(table, places, live, V)
    change = tl.load(sums + at * K + columns(V), live & (columns(V) < K), 0.0)
    if ADAGRAD:
        g = change + weight_decay * x
        square = row_sum(g * g) * (1.0 / K)
        total = square + tl.atomic_add(squares + row, square, live, sem="relaxed")
        change = g * (-lr / (tl.sqrt(tl.where(live, total, 1.0)) + eps))
    moves = row_max(tl.abs(change)) > 0  # Rounding a row that stays would only add noise.
    change_rows(table, places, x, change, live & moves, mix(key, row), V)
