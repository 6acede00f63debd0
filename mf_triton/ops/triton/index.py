"""Finding a row's group and place in the table of group boundaries.

The table is (2, slots) int32: each group's end, then twice its shift plus 1 if it is in the wide
pool. A row's place (see `rows`) is row + shift, inverted if wide.
"""

import torch
import triton
import triton.language as tl

from mf_triton.model.formats import Format
from mf_triton.ops.tables import Table
from mf_triton.ops.transfers import upload
from mf_triton.ops.triton.int8 import FIRST_PLACE
from mf_triton.ops.triton.rows import TableView
from mf_triton.ops.triton.tiles import pick
from mf_triton.ops.triton.variant import CACHED, DIRECT, NARROW, SEARCHED, WIDE


def group_table(table: Table, slots: int) -> torch.Tensor:
    """Build the (2, slots) table of groups on the device. Unused slots end after every row."""
    spare = slots - len(table.ends)
    rows = [table.ends + [2**31 - 1] * spare, _entries(table) + [0] * spare]
    return upload(rows, table.device, torch.int32)


def places_of(table: Table) -> torch.Tensor:
    """Return every row's place, as (rows,) int32."""
    entries = table.per_row(_entries(table))
    return (torch.arange(len(table), device=table.device).int() + (entries >> 1)) ^ -(entries & 1)


def _entries(table: Table) -> list[int]:
    """Return the second row of the table of groups: 2 * shift, plus 1 for a group in fp32."""
    return [
        2 * (shift + FIRST_PLACE.value * (format == Format.INT8)) + (format == Format.FP32)
        for shift, format in zip(table.shifts, table.formats, strict=True)
    ]


@triton.jit
def load_cache(table: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Load the whole table of groups on chip. The compiler drops this where it is unused."""
    slots = tl.arange(0, V.slots)
    return tl.load(table + slots), tl.load(table + V.slots + slots)


@triton.jit
def _place(rows: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Return the rows' places, given their groups' entries in the table."""
    return (rows + (entries >> 1)) ^ -(entries & 1)


@triton.jit
def look_up(side: TableView, cache: tl.tuple, rows: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the groups and places of a flat tensor of rows, from the cache or by a direct read."""
    ends, entries = cache
    groups = tl.zeros_like(rows)
    if V.pools == CACHED or V.statistics:
        for level in tl.static_range(1, 11):
            if V.slots >> level > 0:
                probe = groups + (V.slots >> level)
                groups = tl.where(tl.gather(ends, probe - 1, 0) <= rows, probe, groups)
    if V.pools == DIRECT:
        return groups, tl.load(side.places + rows, rows >= 0)
    else:
        return groups, _place(rows, tl.gather(entries, groups, 0))


@triton.jit
def search(table: tl.tensor, rows: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the rows' groups and places by a binary search whose every probe bypasses L1."""
    groups = tl.zeros_like(rows)
    for level in tl.static_range(1, 11):
        if V.slots >> level > 0:
            probe = groups + (V.slots >> level)
            end = tl.load(table + probe - 1, cache_modifier=".cg")
            groups = tl.where(end <= rows, probe, groups)
    return groups, _place(rows, tl.load(table + V.slots + groups, cache_modifier=".cg"))


@triton.jit
def locate(
    side: TableView, found: tl.tuple, first: tl.tensor, rows: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Return the groups and places of the lanes' rows.

    `found` is the result of `look_up` for the chunk, in which these rows start at `first`.
    """
    if V.pools == NARROW:
        return pick(found[0], first, V), rows
    elif V.pools == WIDE:
        return pick(found[0], first, V), ~rows
    elif V.pools == SEARCHED:
        return search(side.groups, rows, V)
    else:
        return pick(found[0], first, V), pick(found[1], first, V)
