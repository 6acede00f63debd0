"""Reading and changing tiles of rows, in whichever pool they live.

Rows are addressed by `places`, one int32 a lane, as in `FactorTable`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mf_triton.kernels.rounding import narrow, stochastic, widen
from mf_triton.kernels.tiles import by_lane, columns, row_sum
from mf_triton.kernels.variant import INTERPRETED, NARROW, WIDE

# A row's record is its bias, then its damping. Sorting by count puts the hottest biases side by
# side, so each record fills a 32-byte sector and their atomics do not queue behind one another.
RECORD = tl.constexpr(8)
STRIPES = tl.constexpr(32)  # copies of the groups' sums, to spread the atomics on them
SUMS_MARGIN = tl.constexpr(8)  # columns after a group's gradient sum; the first sums the norms


class Side(NamedTuple):
    """One table as the SGD kernel sees it."""

    narrow: torch.Tensor
    wide: torch.Tensor
    records: torch.Tensor  # (rows, RECORD) fp32
    groups: torch.Tensor  # see index_cache
    sums: torch.Tensor  # (STRIPES, slots, width + SUMS_MARGIN) fp32


@triton.jit
def _pointers(pool: tl.tensor, indices: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return pool + indices.to(tl.int64) * V.width + columns(V)


@triton.jit
def _inside(mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.width < V.columns:
        return mask & (columns(V) < V.width)
    else:
        return mask


@triton.jit
def _load(pool: tl.tensor, indices: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    # L1 is not coherent between multiprocessors, so rows are cached in L2 alone.
    return tl.load(_pointers(pool, indices, V), _inside(mask, V), cache_modifier=".cg")


@triton.jit
def load_rows(pools: Side, places: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The rows as fp32, with zeros past their width."""
    everywhere = tl.full(places.shape, True, tl.int1)
    if V.pools == NARROW:
        rows = widen(_load(pools.narrow, places, everywhere, V), V)
    elif V.pools == WIDE:
        rows = _load(pools.wide, ~places, everywhere, V)
    else:
        rows = widen(_load(pools.narrow, places, places >= 0, V), V)
        rows = tl.where(places >= 0, rows, _load(pools.wide, ~places, places < 0, V))
    return tl.where(_inside(everywhere, V), rows, 0.0)


@triton.jit
def _add_narrow(pointers: tl.tensor, change: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> None:
    if INTERPRETED and V.bf16:  # It has no atomics in bf16, so take the lanes in turn.
        for lane in range(V.lanes):
            turn = mask & (by_lane(tl.arange(0, V.lanes)) == lane)
            total = widen(tl.load(pointers, turn), V) + widen(narrow(change, V), V)
            tl.store(pointers, narrow(total, V), turn)
    else:
        tl.atomic_add(pointers, narrow(change, V), mask, sem="relaxed")


@triton.jit
def change_rows(
    side: Side,
    places: tl.tensor,
    rows: tl.tensor,
    change: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Add a change to the live lanes' rows, which were read as `rows`."""
    if V.pools != NARROW:
        pointers, mask = _pointers(side.wide, ~places, V), _inside(live & (places < 0), V)
        if V.overwrite:
            tl.store(pointers, rows + change, mask)
        else:
            tl.atomic_add(pointers, change, mask, sem="relaxed")
    if V.pools != WIDE:
        pointers, mask = _pointers(side.narrow, places, V), _inside(live & (places >= 0), V)
        if V.stochastic:
            change = stochastic(rows + change, keys, V) - rows
        if V.overwrite:
            tl.store(pointers, narrow(rows + change, V), mask)
        else:
            _add_narrow(pointers, change, mask, V)


@triton.jit
def load_record(side: Side, rows: tl.tensor) -> tl.tuple:
    """The bias and the damping of the lanes' rows."""
    records = side.records + rows.to(tl.int64) * RECORD
    return tl.load(records, cache_modifier=".cg"), tl.load(records + 1)


@triton.jit
def change_bias(
    side: Side,
    rows: tl.tensor,
    bias: tl.tensor,
    change: tl.tensor,
    live: tl.tensor,
    V: tl.constexpr,
) -> None:
    records = side.records + rows.to(tl.int64) * RECORD
    if V.overwrite:
        tl.store(records, bias + change, live)
    else:
        tl.atomic_add(records, change, live, sem="relaxed")


@triton.jit
def gather_statistics(
    side: Side, groups: tl.tensor, gradients: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> None:
    """Add gradients, and their squared norms, to their groups' sums."""
    stripe = tl.program_id(0) % STRIPES
    sums = side.sums + (stripe * V.slots + groups) * (V.width + SUMS_MARGIN)
    tl.atomic_add(sums + columns(V), gradients, _inside(live, V), sem="relaxed")
    norms = row_sum(gradients * gradients)
    tl.atomic_add(sums + V.width, norms, live, sem="relaxed")
