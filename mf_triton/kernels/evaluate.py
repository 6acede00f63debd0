"""The evaluation kernel, which reads the pools where they are."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from mf_triton.kernels.rows import load_rows
from mf_triton.kernels.tiles import by_lane, lane_zeros, row_sum


class Scored(NamedTuple):
    """One table, and the rows of it that the pairs name (-1 if unknown)."""

    narrow: torch.Tensor
    wide: torch.Tensor
    places: torch.Tensor
    biases: torch.Tensor
    rows: torch.Tensor


@triton.jit
def _read(side: Scored, at: tl.tensor, inside: tl.tensor, V: tl.constexpr) -> tl.tuple:
    rows = tl.load(side.rows + at, inside, -1)
    factors = load_rows(side, tl.load(side.places + tl.maximum(rows, 0)), rows >= 0, V)
    return rows >= 0, factors, tl.load(side.biases + rows, rows >= 0, 0.0)


@triton.jit(do_not_specialize=["count"])
def evaluate_kernel(
    users: Scored,
    items: Scored,
    values: tl.tensor,
    count: tl.int64,
    fallback: tl.float32,
    low: tl.float32,
    high: tl.float32,
    sums: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Add the pairs' squared errors to sums[0], and their rows' squared norms to sums[1]."""
    errors = lane_zeros(V).to(tl.float64)
    norms = tl.zeros_like(errors)
    first = tl.program_id(0).to(tl.int64) * V.lanes
    while first < count:
        at = first + by_lane(tl.arange(0, V.lanes))
        user_known, p, b_u = _read(users, at, at < count, V)
        item_known, q, b_i = _read(items, at, at < count, V)
        known = user_known & item_known
        prediction = tl.where(known, row_sum(p * q), fallback) + b_u + b_i
        # The last term keeps a prediction that is not finite from being clipped to a fair one.
        prediction = tl.minimum(tl.maximum(prediction, low), high) + prediction * 0.0
        e = tl.load(values + at, at < count, 0.0) - prediction
        errors += tl.where(at < count, e * e, 0.0)
        norms += tl.where(known, row_sum(p * p + q * q), 0.0)
        first += tl.num_programs(0) * V.lanes
    tl.atomic_add(sums, tl.sum(errors), sem="relaxed")
    tl.atomic_add(sums + 1, tl.sum(norms), sem="relaxed")
