"""The damping of `ops/optimisers.py`, using the expected number of writers to each row."""

import triton
import triton.language as tl

# Below this, use the series: 1 - exp(-x) has lost 4 bits to cancellation, and the series none.
SERIES_BELOW = tl.constexpr(1 / 16)


@triton.jit
def _mean_progress(x: tl.tensor) -> tl.tensor:
    """Return (1 - exp(-x)) / x."""
    series = 1.0 - x * (1 / 2 - x * (1 / 6 - x * (1 / 24)))
    return tl.where(x < SERIES_BELOW, series, (1.0 - tl.exp(-x)) / tl.maximum(x, SERIES_BELOW))


@triton.jit
def damping(shares: tl.tensor, rows: tl.tensor, pace: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Return the factor that scales the change to each of a flat tensor of rows.

    `shares` has the chance that another rating is of the same row. `pace` is `Step.pace` times the
    steps between reading a row and writing it. The factor is 1 if changes overwrite each other.
    """
    if V.overwrite:
        return tl.full(rows.shape, 1.0, tl.float32)
    else:
        others = (tl.num_programs(0) * V.lanes - 1) * tl.load(shares + rows, rows >= 0, 0.0)
        return _mean_progress(pace + pace * others) * (1.0 / _mean_progress(pace))
