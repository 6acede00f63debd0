"""The error and the gradients of a step, in each arithmetic.

p and q are tiles; r, bias and e have one value a lane.
"""

import triton
import triton.language as tl

from mf_triton.kernels.quantisers import (
    LIMIT_8BIT,
    advance,
    fit_grid,
    grid_dot,
    grid_gradients,
    sizes,
)
from mf_triton.kernels.rounding import nearest
from mf_triton.kernels.tiles import row_max, row_sum


@triton.jit
def loss_scaled(
    p: tl.tensor,
    q: tl.tensor,
    r: tl.tensor,
    bias: tl.tensor,
    reg: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """`mpt`. Returns e, g_p, g_q, and whether the step overflowed and was taken in fp32."""
    x, y = nearest(p, V), nearest(q, V)
    e = nearest(r, V) - nearest(row_sum(nearest(x * y, V)), V) - bias
    big_e, big_reg = nearest(scale * e, V), nearest(tl.zeros_like(e) + scale * reg, V)
    g_p = nearest(big_e * y - nearest(big_reg * x, V), V)
    g_q = nearest(big_e * x - nearest(big_reg * y, V), V)
    overflowed = row_sum(g_p * 0.0 + g_q * 0.0) != 0.0  # an infinity makes this NaN
    g_p = tl.where(overflowed, e * q - reg * p, g_p * (1.0 / scale))
    g_q = tl.where(overflowed, e * p - reg * q, g_q * (1.0 / scale))
    return e, g_p, g_q, overflowed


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
    """`muppet`. Returns e, g_p and g_q."""
    below_p, high_p, below_q, high_q = row_max(-p), row_max(p), row_max(-q), row_max(q)
    grid_p, grid_q = fit_grid(below_p, high_p, limit), fit_grid(below_q, high_q, limit)
    e = r - grid_dot(p, q, grid_p, grid_q, keys, V) - bias
    below = tl.maximum(tl.maximum(below_p, below_q), tl.maximum(-e, reg))
    high = tl.maximum(tl.maximum(high_p, high_q), tl.maximum(e, -reg))
    g_p, g_q = grid_gradients(p, q, e, reg, fit_grid(below, high, limit), keys, V)
    return e, g_p, g_q


@triton.jit
def _advance_on_row(
    quantiser: tl.tuple, row: tl.tensor, largest: tl.tensor, constants: tl.tuple
) -> tl.tuple:
    size, lost = sizes(row, largest)
    return advance(quantiser, largest, row_sum(size), row_sum(lost), constants)


@triton.jit
def adaptive(
    p: tl.tensor,
    q: tl.tensor,
    r: tl.tensor,
    bias: tl.tensor,
    reg: tl.tensor,
    quantisers: tl.tuple,
    constants: tl.tuple,
    keys: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """`afp`. Returns e, g_p, g_q, and the user, item and backward quantisers one step on."""
    largest_p, largest_q = row_max(tl.abs(p)), row_max(tl.abs(q))
    user = _advance_on_row(quantisers[0], p, largest_p, constants)
    item = _advance_on_row(quantisers[1], q, largest_q, constants)
    e = r - grid_dot(p, q, (user[0], user[1]), (item[0], item[1]), keys, V) - bias

    largest = tl.maximum(tl.maximum(largest_p, largest_q), tl.maximum(tl.abs(e), reg))
    size_p, lost_p = sizes(p, largest)
    size_q, lost_q = sizes(q, largest)
    size_e, lost_e = sizes(e, largest)
    size_reg, lost_reg = sizes(reg, largest)
    size = row_sum(size_p + size_q) + size_e + size_reg
    lost = row_sum(lost_p + lost_q) + lost_e + lost_reg
    back = advance(quantisers[2], largest, size, lost, constants)
    g_p, g_q = grid_gradients(p, q, e, reg, (back[0], back[1]), keys, V)
    return e, g_p, g_q, (user, item, back)


@triton.jit
def count_8bit(counts: tl.tuple, quantisers: tl.tuple, live: tl.tensor) -> tl.tuple:
    return (
        counts[0] + (live & (quantisers[0][1] == LIMIT_8BIT)),
        counts[1] + (live & (quantisers[1][1] == LIMIT_8BIT)),
        counts[2] + (live & (quantisers[2][1] == LIMIT_8BIT)),
    )
