"""The arithmetic of `afp`: three quantisers a lane, each refitted when its check is due."""

import triton
import triton.language as tl

from mf_triton.ops import arithmetics
from mf_triton.ops.triton.fixed_point import LIMIT_8BIT, grid_dot, grid_gradients, power_below
from mf_triton.ops.triton.tiles import lane_zeros, row_max, row_sum

UNLIMITED = tl.constexpr(3e38)
DIFF_WEIGHT = tl.constexpr(arithmetics.DIFF_WEIGHT)
INTERVAL_LEAD = tl.constexpr(arithmetics.INTERVAL_LEAD)
LONGEST_INTERVAL = tl.constexpr(arithmetics.LONGEST_INTERVAL)


@triton.jit
def fresh_quantiser(V: tl.constexpr) -> tl.tuple:
    """Return a quantiser's state before its first check: scale, limit, range and steps to wait."""
    zeros = lane_zeros(V)
    return zeros, zeros, zeros, zeros


@triton.jit
def adaptive_scale(room: tl.constexpr, largest: tl.tensor) -> tl.tensor:
    """Return the finest scale at which `largest` fits in `room` steps, or 1 if it is zero."""
    return tl.where(largest > 0, power_below(room, largest), 1.0)


@triton.jit
def sizes(values: tl.tensor, largest: tl.tensor) -> tl.tuple:
    """Return |x| and |x| - |x^| in grid steps, with x^ rounded to the 8-bit grid for `largest`."""
    scaled = values * adaptive_scale(LIMIT_8BIT - 1, largest)
    return tl.abs(scaled), tl.abs(scaled) - tl.abs(tl.floor(scaled + 0.5))


@triton.jit
def advance(
    quantiser: tl.tuple, largest: tl.tensor, size: tl.tensor, lost: tl.tensor, rules: tl.tuple
) -> tl.tuple:
    """Return a quantiser's state after one more step.

    Every lane computes a refit, and only the lanes whose check is due keep it. `rules` is the
    `Adaptive` settings, whether every step is a check, and the mask of live lanes.
    """
    scale, limit, reach, wait = quantiser
    settings, eager, live = rules
    diff = tl.log2(1 + tl.abs(lost) / tl.maximum(size, 1e-30))
    coarse = diff <= settings.tolerance
    before = tl.where(scale > 0, reach, largest)
    drift = settings.momentum * (largest - before)
    change = tl.maximum(tl.maximum(diff * DIFF_WEIGHT * diff, tl.abs(drift)), 1e-30)
    interval = tl.clamp(tl.floor(settings.patience / change - INTERVAL_LEAD), 1.0, LONGEST_INTERVAL)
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


@triton.jit
def _advance_on_row(
    quantiser: tl.tuple, row: tl.tensor, largest: tl.tensor, rules: tl.tuple
) -> tl.tuple:
    size, lost = sizes(row, largest)
    return advance(quantiser, largest, row_sum(size), row_sum(lost), rules)


@triton.jit
def adaptive(
    p: tl.tensor,
    q: tl.tensor,
    r: tl.tensor,
    bias: tl.tensor,
    reg: tl.tensor,
    quantisers: tl.tuple,
    rules: tl.tuple,
    keys: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Return e, g_p and g_q in the arithmetic of `afp`, and the advanced quantisers.

    The quantisers are those of the user, the item and the backward pass, in that order.
    """
    largest_p, largest_q = row_max(tl.abs(p)), row_max(tl.abs(q))
    user = _advance_on_row(quantisers[0], p, largest_p, rules)
    item = _advance_on_row(quantisers[1], q, largest_q, rules)
    e = r - grid_dot(p, q, (user[0], user[1]), (item[0], item[1]), keys, V) - bias

    largest = tl.maximum(tl.maximum(largest_p, largest_q), tl.maximum(tl.abs(e), reg))
    size_p, lost_p = sizes(p, largest)
    size_q, lost_q = sizes(q, largest)
    size_e, lost_e = sizes(e, largest)
    size_reg, lost_reg = sizes(reg, largest)
    size = row_sum(size_p + size_q) + size_e + size_reg
    lost = row_sum(lost_p + lost_q) + lost_e + lost_reg
    back = advance(quantisers[2], largest, size, lost, rules)
    g_p, g_q = grid_gradients(p, q, e, reg, (back[0], back[1]), keys, V)
    return e, g_p, g_q, (user, item, back)


@triton.jit
def count_8bit(counts: tl.tuple, quantisers: tl.tuple, live: tl.tensor) -> tl.tuple:
    """Add 1 to each quantiser's count in the live lanes where it is using 8 bits."""
    return (
        counts[0] + (live & (quantisers[0][1] == LIMIT_8BIT)),
        counts[1] + (live & (quantisers[1][1] == LIMIT_8BIT)),
        counts[2] + (live & (quantisers[2][1] == LIMIT_8BIT)),
    )
