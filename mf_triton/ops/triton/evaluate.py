"""The evaluation kernel, which reads rows in place, in their stored formats."""

import triton
import triton.language as tl

from mf_triton.ops.triton.rows import TableView, load_rows
from mf_triton.ops.triton.tiles import by_lane, lane_zeros, row_sum


@triton.jit
def _read(
    side: TableView, biases: tl.tensor, rows: tl.tensor, live: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """Return the factors and biases of the rows whose numbers are stored at the pointers `rows`."""
    row = tl.load(rows, live, 0)
    factors = load_rows(side, tl.load(side.places + row, live, 0), live, V)
    return factors, tl.load(biases + row, live, 0.0)


@triton.jit(do_not_specialize=["count"])
def evaluate_kernel(
    pairs: tl.tuple,  # `Pairs`, whose columns are (count,)
    count: tl.int64,
    users: TableView,
    items: TableView,
    biases: tl.tuple,  # the two tables' own columns, (rows,) fp32
    sums: tl.tensor,  # (2,) float64
    V: tl.constexpr,
) -> None:
    """Add the pairs' squared errors to sums[0], and their rows' squared norms to sums[1]."""
    errors = lane_zeros(V).to(tl.float64)
    norms = tl.zeros_like(errors)
    first = tl.program_id(0).to(tl.int64) * V.lanes
    while first < count:
        at = first + by_lane(tl.arange(0, V.lanes))
        p, b_u = _read(users, biases[0], pairs.users + at, at < count, V)
        q, b_i = _read(items, biases[1], pairs.items + at, at < count, V)
        score = row_sum(p * q) + b_u + b_i
        # The last term keeps a score that is not finite from being clipped to a fair one.
        score = tl.minimum(tl.maximum(score, pairs.low), pairs.high) + score * 0.0
        e = tl.load(pairs.ratings + at, at < count, 0.0) - score
        errors += tl.where(at < count, e * e, 0.0)
        norms += row_sum(p * p + q * q)
        first += tl.num_programs(0) * V.lanes
    tl.atomic_add(sums, tl.sum(errors), sem="relaxed")
    tl.atomic_add(sums + 1, tl.sum(norms), sem="relaxed")
