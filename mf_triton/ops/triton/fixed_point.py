"""Fixed-point grids, and the arithmetic of `muppet`, which fits a grid to every row.

A grid is (scale, limit): the values n / scale for integers n from -limit to limit - 1.
Each lane has its own.
"""

import triton
import triton.language as tl

from mf_triton.ops.arithmetics import FINEST_SCALE
from mf_triton.ops.triton.rounding import EXPONENT, bits_of, float_of, mix, noise, uniform
from mf_triton.ops.triton.tiles import row_max, row_sum

LIMIT_8BIT = tl.constexpr(128.0)
FINEST = tl.constexpr(FINEST_SCALE)


@triton.jit
def power_below(room: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return 2^floor(log2(room / size)), up to FINEST.

    The division is correctly rounded, since ties decide the result.
    """
    ratio = tl.div_rn(tl.zeros_like(size) + room, tl.maximum(size, 1e-30))
    return tl.minimum(float_of(bits_of(ratio) & EXPONENT), FINEST)


@triton.jit
def fit_grid(minus_low: tl.tensor, high: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """Return the finest grid that holds both extremes, `-minus_low` and `high`."""
    above, below = tl.abs(high), tl.abs(minus_low)
    scale = tl.minimum(power_below(limit - 0.5, above), power_below(limit + 0.5, below))
    return scale, limit + tl.zeros_like(scale)


@triton.jit
def steps(
    values: tl.tensor, grid: tl.tuple, keys: tl.tensor, stream: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """Quantise values to whole numbers of grid steps. Each operand has its own noise `stream`."""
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
    """Quantise both rows and return their dot product, summed as integers if both are 8-bit."""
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
    """Return g_p and g_q, computed with every operand quantised to one grid."""
    unit = 1.0 / (grid[0] * grid[0])
    p, q = steps(p, grid, keys, 3, V), steps(q, grid, keys, 4, V)
    minus_reg = steps(tl.zeros_like(e) - reg, grid, keys, 5, V) * unit
    e = steps(e, grid, keys, 5, V) * unit
    return e * q + minus_reg * p, e * p + minus_reg * q


@triton.jit
def fixed_point(
    p: tl.tensor,
    q: tl.tensor,
    r: tl.tensor,
    bias: tl.tensor,
    reg: tl.tensor,
    limit: tl.tensor,
    keys: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Return the error e and the gradients g_p and g_q in the arithmetic of `muppet`."""
    below_p, high_p, below_q, high_q = row_max(-p), row_max(p), row_max(-q), row_max(q)
    grid_p, grid_q = fit_grid(below_p, high_p, limit), fit_grid(below_q, high_q, limit)
    e = r - grid_dot(p, q, grid_p, grid_q, keys, V) - bias
    below = tl.maximum(tl.maximum(below_p, below_q), tl.maximum(-e, reg))
    high = tl.maximum(tl.maximum(high_p, high_q), tl.maximum(e, -reg))
    g_p, g_q = grid_gradients(p, q, e, reg, fit_grid(below, high, limit), keys, V)
    return e, g_p, g_q
