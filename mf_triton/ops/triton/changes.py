"""The GPU code behind `ops.changes`. PyTorch sums the terms, and a kernel adds and rounds."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mf_triton.ops.changes import Term
from mf_triton.ops.tables import Table, widen
from mf_triton.ops.triton.int8 import FIRST_PLACE
from mf_triton.ops.triton.launch import launch_options
from mf_triton.ops.triton.rounding import mix
from mf_triton.ops.triton.rows import change_rows, load_rows, pools_of
from mf_triton.ops.triton.tiles import by_lane, columns, inside, row_sum
from mf_triton.ops.triton.variant import DIRECT, Variant

TILE_VALUES, WARPS = 2048, 4


class StoredRows(NamedTuple):
    """A table's pools, as in `rows.TableView`, and each row's tier and index in its pool."""

    int8: Tensor
    narrow: Tensor
    wide: Tensor
    tiers: Tensor
    indices: Tensor


def subtract_rows(table: Table, rows: Tensor, base: Table, slots: Tensor, change: Tensor) -> None:
    """Write the factors `table[rows] - base[slots]` into `change`, (rows, width) fp32."""
    change[:, : table.factors] = (table.read(rows) - base.read(slots))[:, : table.factors]
    change[:, table.factors :] = 0


def add_rows(table: Table, rows: Tensor, terms: list[Term], key: int, moved: bool) -> None:
    """Add the weighted terms to the factors of `rows`, as `ops.changes.add` describes.

    Each term's own `rows` are positions in `rows`.
    """
    total, tiers = torch.zeros(len(rows), table.width, device=table.device), table.row_tiers[rows]
    origins = table.read(rows)[:, : table.factors] if moved else None
    for term in terms:
        change, its_tiers = total.new_empty(len(term.rows), table.width), term.tiers(tiers)
        for tier, pool in enumerate(term.values.pools):
            if len(pool) == len(change):
                change = widen(pool).clone()
            elif len(pool):
                change[its_tiers == tier] = widen(pool)
        if origins is not None:
            change[:, : table.factors] -= origins[term.rows]
        total.index_add_(0, term.rows, change * term.weights[:, None])
    add_to_rows(table, rows, total, key)


def add_to_rows(table: Table, rows: Tensor, change: Tensor, key: int) -> None:
    """Add `change`, (rows, width) fp32, to distinct rows. `key` seeds any rounding noise."""
    tile_columns = triton.next_power_of_2(table.width)
    tile = table.width, tile_columns, TILE_VALUES // tile_columns, table.precision
    variant = Variant(*tile, pools=DIRECT.value, overwrite=True)
    stored = StoredRows(*pools_of(table), table.row_tiers, table.indices)
    launch = add_kernel[(max(1, triton.cdiv(len(rows), variant.lanes)),)]
    launch(
        stored,
        rows,
        change,
        len(rows),
        key >> 1,
        table.normalised,
        variant,
        **launch_options(WARPS),
    )


@triton.jit(do_not_specialize=["count", "key"], do_not_specialize_on_alignment=["rows"])
def add_kernel(
    table: StoredRows,
    rows: tl.tensor,
    changes: tl.tensor,
    count: tl.int32,
    key: tl.int32,
    NORMALISED: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Add a change to each of some distinct rows, and round the sum to the row's format.

    Args:
        rows: (count,) int64.
        changes: (count, V.width) fp32.
        key: 31 bits that decide the rounding noise.
        NORMALISED: whether to bring each sum to unit length.
    """
    at = tl.program_id(0) * V.lanes + by_lane(tl.arange(0, V.lanes))
    live = at < count
    row = tl.load(rows + at, live, 0)
    tier, index = tl.load(table.tiers + row, live, 0), tl.load(table.indices + row, live, 0)
    if V.int8:
        places = tl.where(tier == 0, index + FIRST_PLACE, tl.where(tier == 1, index, ~index))
    else:
        places = tl.where(tier == 0, index, ~index)
    before = load_rows(table, places, live, V)
    change = tl.load(changes + at.to(tl.int64) * V.width + columns(V), inside(live, V), 0.0)
    if NORMALISED:
        after = before + change
        change = after * tl.rsqrt(row_sum(after * after) + 1e-30) - before
    change_rows(table, places, before, change, live, mix(key, at), V)
