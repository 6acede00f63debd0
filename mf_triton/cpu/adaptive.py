"""The arithmetic of `afp`: three quantisers a hand, each refitted when its check is due."""

from typing import Any, NamedTuple

import numpy as np

from mf_triton.cpu.arithmetic import backward, residual
from mf_triton.cpu.fixed_point import (
    HALF,
    LIMIT_8BIT,
    ONE,
    ZERO,
    Grid,
    grid_dot,
    grid_rule,
    power_below,
)
from mf_triton.cpu.jit import inlined
from mf_triton.cpu.rows import zeros
from mf_triton.cpu.vectors import floor, highest, magnitude, maximum, total
from mf_triton.precision.formats import DIFF_WEIGHT, INTERVAL_LEAD, LONGEST_INTERVAL
from mf_triton.precision.step import BACKWARD_8BIT, ITEM_8BIT, USER_8BIT

USER, ITEM, BACKWARD = range(3)
SCALE, LIMIT, RANGE, WAIT = range(4)  # a quantiser's state, all zero before its first check
QUANTISERS = (3, 4)
UNLIMITED = np.float32(np.inf)  # 16-bit values do not saturate


class Refitted(NamedTuple):
    quantisers: Any  # fp32, of the shape QUANTISERS
    eager: Any  # (1,) int64: for this many more steps every one is a check
    stochastic: bool
    tolerance: np.float32
    momentum: np.float32
    patience: np.float32


@inlined
def _largest(row: Any) -> Any:
    largest = zeros(row)
    for c in range(len(row)):
        largest = maximum(largest, magnitude(row[c]))
    return highest(largest)


@inlined
def _sizes(row: Any, scale: Any) -> Any:
    """sum|x| and sum|x| - sum|x^|, both in grid steps."""
    size = lost = zeros(row)
    for c in range(len(row)):
        x = row[c] * scale
        size, lost = size + magnitude(x), lost + (magnitude(x) - magnitude(floor(x + HALF)))
    return total(size), total(lost)


@inlined
def _scale_8bit(largest: Any) -> Any:
    return power_below((LIMIT_8BIT - ONE) / largest)


@inlined
def _refit(arithmetic: Any, which: int, largest: Any, size: Any, lost: Any) -> None:
    state = arithmetic.quantisers[which]
    diff = np.log2(ONE + abs(lost) / size) if size > 0 else ZERO
    before = state[RANGE] if state[SCALE] > 0 else largest
    if diff <= arithmetic.tolerance:
        state[SCALE], state[LIMIT] = _scale_8bit(largest), LIMIT_8BIT
    else:
        state[SCALE], state[LIMIT] = power_below(np.float32(32767) / largest), UNLIMITED
    drift = arithmetic.momentum * (largest - before)
    state[RANGE] = before + drift
    interval = arithmetic.patience / max(np.float32(DIFF_WEIGHT) * diff * diff, abs(drift))
    state[WAIT] = min(max(np.floor(interval - INTERVAL_LEAD), 1), LONGEST_INTERVAL)


@inlined
def _is_due(arithmetic: Any, which: int) -> Any:
    return arithmetic.quantisers[which, WAIT] <= 0 or arithmetic.eager[0] > 0


@inlined
def _use(arithmetic: Any, which: int, totals: Any, counter: int) -> Any:
    state = arithmetic.quantisers[which]
    state[WAIT] -= ONE
    totals[counter] += state[LIMIT] == LIMIT_8BIT
    return Grid(state[SCALE], state[LIMIT])


@inlined
def _row_grid(arithmetic: Any, which: int, row: Any, totals: Any, counter: int) -> Any:
    if _is_due(arithmetic, which):
        largest = _largest(row)
        size, lost = _sizes(row, _scale_8bit(largest))
        _refit(arithmetic, which, largest, size, lost)
    return _use(arithmetic, which, totals, counter)


@residual.register(Refitted)
def _residual(
    arithmetic: Any, p: Any, q: Any, products: Any, rating: Any, key: Any, totals: Any
) -> Any:
    grid_p = _row_grid(arithmetic, USER, p, totals, USER_8BIT)
    grid_q = _row_grid(arithmetic, ITEM, q, totals, ITEM_8BIT)
    return rating - grid_dot(p, q, grid_p, grid_q, arithmetic.stochastic, key), zeros(p)


@backward.register(Refitted)
def _backward(
    arithmetic: Any, p: Any, q: Any, e: Any, reg: Any, nth: Any, key: Any, totals: Any
) -> Any:
    if _is_due(arithmetic, BACKWARD):
        largest = max(_largest(p), _largest(q), abs(e), reg)
        scale = _scale_8bit(largest)
        (size_p, lost_p), (size_q, lost_q) = _sizes(p, scale), _sizes(q, scale)
        size = (abs(e) + reg) * scale
        lost = size - abs(np.floor(e * scale + HALF)) - np.floor(reg * scale + HALF)
        _refit(arithmetic, BACKWARD, largest, size_p + size_q + size, lost_p + lost_q + lost)
    arithmetic.eager[0] -= 1
    grid = _use(arithmetic, BACKWARD, totals, BACKWARD_8BIT)
    return grid_rule(p, grid, e, reg, arithmetic.stochastic, key)
