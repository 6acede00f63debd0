"""Fixed-point grids for `muppet` and `afp`.

A grid is (scale, limit): the multiples of 1 / scale, from -limit to limit - 1 of them.
Each lane has its own.
"""

import triton
import triton.language as tl

from mf_triton.kernels.rounding import EXPONENT, bits_of, float_of, mix, noise, uniform
from mf_triton.kernels.tiles import lane_zeros, row_sum
from mf_triton.precision import formats

LIMIT_8BIT = tl.constexpr(128.0)
UNLIMITED = tl.constexpr(3e38)
FINEST = tl.constexpr(formats.FINEST_SCALE)
DIFF_WEIGHT = tl.constexpr(formats.DIFF_WEIGHT)
INTERVAL_LEAD = tl.constexpr(formats.INTERVAL_LEAD)
LONGEST_INTERVAL = tl.constexpr(formats.LONGEST_INTERVAL)


@triton.jit
def power_below(room: tl.tensor, size: tl.tensor) -> tl.tensor:
    """2^floor(log2(room / size)). The division is exact, since ties decide the result."""
    ratio = tl.div_rn(room + tl.zeros_like(size), tl.maximum(size, 1e-30))
    return tl.minimum(float_of(bits_of(ratio) & EXPONENT), FINEST)


@triton.jit
def fit_grid(minus_low: tl.tensor, high: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """The finest grid that holds both extremes."""
    above, below = tl.abs(high), tl.abs(minus_low)
    scale = tl.minimum(power_below(limit - 0.5, above), power_below(limit + 0.5, below))
    return scale, limit + tl.zeros_like(scale)


@triton.jit
def steps(
    values: tl.tensor, grid: tl.tuple, keys: tl.tensor, stream: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Values as whole numbers of grid steps. Each operand of a step has its own noise stream."""
    scale, limit = grid
    if not V.stochastic:
        nudge = 0.5
    elif values.shape[2] == 1:
        nudge = uniform(mix(keys, stream))
    else:
        nudge = uniform(noise(mix(keys, stream), V))
    return tl.minimum(tl.maximum(tl.floor(values * scale + nudge), -limit), limit - 1)


@triton.jit
def grid_dot(
    p: tl.tensor, q: tl.tensor, grid_p: tl.tuple, grid_q: tl.tuple, keys: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    x, y = steps(p, grid_p, keys, 1, V), steps(q, grid_q, keys, 2, V)
    whole = row_sum(x.to(tl.int32) * y.to(tl.int32)).to(tl.float32)
    products = tl.where(tl.maximum(grid_p[1], grid_q[1]) == LIMIT_8BIT, whole, row_sum(x * y))
    return products / (grid_p[0] * grid_q[0])


@triton.jit
def grid_gradients(
    p: tl.tensor,
    q: tl.tensor,
    e: tl.tensor,
    reg: tl.tensor,
    grid: tl.tuple,
    keys: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    unit = 1.0 / (grid[0] * grid[0])
    p, q = steps(p, grid, keys, 3, V), steps(q, grid, keys, 4, V)
    minus_reg = steps(tl.zeros_like(e) - reg, grid, keys, 5, V) * unit
    e = steps(e, grid, keys, 5, V) * unit
    return e * q + minus_reg * p, e * p + minus_reg * q


@triton.jit
def fresh_quantiser(V: tl.constexpr) -> tl.tuple:
    """An adaptive quantiser before its first check: scale, limit, range and steps to wait."""
    zeros = lane_zeros(V)
    return zeros, zeros, zeros, zeros


@triton.jit
def adaptive_scale(room: tl.constexpr, largest: tl.tensor) -> tl.tensor:
    return tl.where(largest > 0, power_below(room, largest), 1.0)


@triton.jit
def sizes(values: tl.tensor, largest: tl.tensor) -> tl.tuple:
    """Elementwise |x| and |x| - |x^| on the 8-bit grid for `largest`, both in its steps."""
    scaled = values * adaptive_scale(LIMIT_8BIT - 1, largest)
    return tl.abs(scaled), tl.abs(scaled) - tl.abs(tl.floor(scaled + 0.5))


@triton.jit
def advance(
    quantiser: tl.tuple, largest: tl.tensor, size: tl.tensor, lost: tl.tensor, constants: tl.tuple
) -> tl.tuple:
    """An adaptive quantiser one step on. Every lane computes a check; those due take it."""
    scale, limit, reach, wait = quantiser
    tolerance, momentum, patience, eager, live = constants
    diff = tl.log2(1 + tl.abs(lost) / tl.maximum(size, 1e-30))
    coarse = diff <= tolerance
    before = tl.where(scale > 0, reach, largest)
    drift = momentum * (largest - before)
    change = tl.maximum(tl.maximum(DIFF_WEIGHT * diff * diff, tl.abs(drift)), 1e-30)
    interval = tl.clamp(tl.floor(patience / change - INTERVAL_LEAD), 1.0, LONGEST_INTERVAL)
    fitted = tl.where(
        coarse, adaptive_scale(LIMIT_8BIT - 1, largest), adaptive_scale(32767.0, largest)
    )
    due = (scale == 0) | (live & (eager | (wait <= 0)))
    return (
        tl.where(due, fitted, scale),
        tl.where(due, tl.where(coarse, LIMIT_8BIT, UNLIMITED), limit),
        tl.where(due, before + drift, reach),
        tl.where(due, interval, wait) - live.to(tl.float32),
    )
