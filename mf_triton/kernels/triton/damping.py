"""The damping of `objective/optimisers.py`, for the writers that a launch expects on a row."""

import triton
import triton.language as tl

SERIES_BELOW = tl.constexpr(1 / 16)  # where 1 - exp(-x) has lost 4 bits, and the series none


@triton.jit
def _mean_progress(x: tl.tensor) -> tl.tensor:
    """(1 - exp(-x)) / x."""
    series = 1.0 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24)))
    return tl.where(x < SERIES_BELOW, series, (1.0 - tl.exp(-x)) / tl.maximum(x, SERIES_BELOW))


@triton.jit
def damping(shares: tl.tensor, rows: tl.tensor, pace: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """For a flat tensor of rows. `pace` is that of all the steps between a read and a write."""
    if V.overwrite:
        return tl.full(rows.shape, 1.0, tl.float32)
    else:
        others = (tl.num_programs(0) * V.lanes - 1) * tl.load(shares + rows, rows >= 0, 0.0)
        return _mean_progress(pace + pace * others) * (1.0 / _mean_progress(pace))
