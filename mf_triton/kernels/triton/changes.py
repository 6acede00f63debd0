"""The rows' part of `kernels.changes`. A GPU has the bandwidth for PyTorch's several passes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mf_triton.kernels.changes import Term
from mf_triton.kernels.triton.rounding import mix, stochastic
from mf_triton.kernels.triton.tiles import by_lane, columns
from mf_triton.kernels.triton.variant import Variant
from mf_triton.storage.tables import Table, widen

TILE_VALUES = 2048


def subtract_rows(table: Table, rows: Tensor, base: Table, slots: Tensor, change: Tensor) -> None:
    change[:, : table.factors] = (table.read(rows) - base.read(slots))[:, : table.factors]
    change[:, table.factors :] = 0


def add_rows(table: Table, rows: Tensor, terms: list[Term], key: int, moved: bool) -> None:
    sums, tiers, k = table.read(rows), table.row_tiers[rows], table.factors
    origins = sums.clone() if moved else None
    for term in terms:
        change, its_tiers = sums.new_empty(len(term.rows), k), term.tiers(tiers)
        for tier, pool in enumerate(term.values.pools):
            change[its_tiers == tier] = widen(pool)[:, :k]
        if origins is not None:
            change -= origins[term.rows, :k]
        sums[:, :k].index_add_(0, term.rows, change * term.weights[:, None])
    if table.normalised:
        sums[:, :k] = torch.nn.functional.normalize(sums[:, :k])
    if table.precision.stochastic:
        tile_columns = triton.next_power_of_2(k)
        V = Variant(k, tile_columns, TILE_VALUES // tile_columns, table.precision)
        launch = _round_kernel[(max(1, triton.cdiv(len(rows), V.lanes)),)]
        with torch.cuda.device_of(sums):  # A server's thread has a current device of its own.
            launch(sums, sums.stride(0), tiers, len(rows), key >> 1, V, enable_fp_fusion=True)
    table.write(rows, sums, torch.Generator(table.device).manual_seed(key))


@triton.jit(do_not_specialize=["count", "key"])
def _round_kernel(
    values: tl.tensor,  # (count, stride) fp32, of which V.width columns are rounded in place
    stride: tl.int32,
    tiers: tl.tensor,  # (count,) uint8; only the rows of the 16-bit tier are rounded
    count: tl.int32,
    key: tl.int32,
    V: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * V.lanes + by_lane(tl.arange(0, V.lanes))
    pointers = values + rows.to(tl.int64) * stride + columns(V)
    mask = (tl.load(tiers + rows, rows < count, 1) == 0) & (columns(V) < V.width)
    tl.store(pointers, stochastic(tl.load(pointers, mask, 0.0), mix(key, rows), V), mask)
