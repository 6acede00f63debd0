"""The arithmetic of `afp`, which quantises to 8 or 16 bits and refits its grids at intervals.

Each partition of users has three quantisers: for user rows, item rows and the backward pass. A
*check* measures a quantiser's error on the current values, and refits its grid.
"""

from typing import NamedTuple

import numpy as np

from mf_triton.ops.arithmetics import DIFF_WEIGHT, INTERVAL_LEAD, LONGEST_INTERVAL
from mf_triton.ops.contract import BACKWARD_8BIT, ITEM_8BIT, USER_8BIT
from mf_triton.ops.cpu.aliases import Float, Floats, Ints, Key, Kind, Position, Rule
from mf_triton.ops.cpu.fixed_point import (
    HALF,
    ONE,
    ZERO,
    Grid,
    finest_scale,
    grid_dot,
    grid_rule,
)
from mf_triton.ops.cpu.jit import inlined, rarely
from mf_triton.ops.cpu.rows import Row, zeros
from mf_triton.ops.cpu.sgd import backward, forward
from mf_triton.ops.cpu.vectors import Vector, floor, highest, magnitude, maximum, total

USER, ITEM, BACKWARD = range(3)
SCALE, LIMIT, RANGE, WAIT = range(4)  # a quantiser's state, all zero before its first check
QUANTISERS = (3, 4)
LIMIT_8BIT, LIMIT_16BIT = np.float32(2**7), np.float32(2**15)
UNLIMITED = np.float32(np.inf)  # 16-bit values do not saturate


class Refitted(NamedTuple):
    """The `afp` arithmetic as the kernel takes it. `arithmetics.Adaptive` explains the settings."""

    quantisers: Floats  # fp32, of the shape QUANTISERS
    eager: Ints  # (1,) int64: the number of steps left in which every step is a check
    stochastic: bool
    tolerance: np.float32
    momentum: np.float32
    patience: np.float32


@inlined
def _largest(row: Row) -> Float:
    """Return the largest absolute value in a row."""
    largest = zeros(row)
    for c in range(len(row)):
        largest = maximum(largest, magnitude(row[c]))
    return highest(largest)


@inlined
def _sizes(row: Row, scale: Float) -> tuple[Float, Float]:
    """Return sum|x| and sum|x| - sum|x^| in grid steps, where x^ is x rounded to the grid."""
    size = lost = zeros(row)
    for c in range(len(row)):
        x = row[c] * scale
        size, lost = size + magnitude(x), lost + (magnitude(x) - magnitude(floor(x + HALF)))
    return total(size), total(lost)


@inlined
def _scale(limit: Float, largest: Float) -> Float:
    """Return the finest scale at which `largest` fits in limit - 1 steps, or 1 if it is zero."""
    return finest_scale(limit - ONE, largest) if largest > 0 else ONE


@inlined
def _refit(arithmetic: Kind, which: int, largest: Float, size: Float, lost: Float) -> None:
    """Choose 8 or 16 bits for a quantiser, fit its scale, and set the wait until its next check.

    `size` and `lost` are the two results of `_sizes` on the 8-bit grid.
    """
    state = arithmetic.quantisers[which]
    diff = np.log2(ONE + abs(lost) / size) if size > 0 else ZERO
    before = state[RANGE] if state[SCALE] > 0 else largest
    if diff <= arithmetic.tolerance:
        state[SCALE], state[LIMIT] = _scale(LIMIT_8BIT, largest), LIMIT_8BIT
    else:
        state[SCALE], state[LIMIT] = _scale(LIMIT_16BIT, largest), UNLIMITED
    drift = arithmetic.momentum * (largest - before)
    state[RANGE] = before + drift
    interval = arithmetic.patience / max(np.float32(DIFF_WEIGHT) * diff * diff, abs(drift))
    state[WAIT] = min(max(np.floor(interval - INTERVAL_LEAD), 1), LONGEST_INTERVAL)


@inlined
def _is_due(arithmetic: Kind, which: int) -> bool:
    """Return whether a quantiser must be checked at this step."""
    return rarely(arithmetic.quantisers[which, WAIT] <= 0 or arithmetic.eager[0] > 0)


@inlined
def _use(arithmetic: Kind, which: int, totals: Floats, counter: int) -> Grid:
    """Return a quantiser's grid, count down to its next check, and tally an 8-bit step."""
    state = arithmetic.quantisers[which]
    state[WAIT] -= ONE
    totals[counter] += state[LIMIT] == LIMIT_8BIT
    return Grid(state[SCALE], state[LIMIT])


@inlined
def _row_grid(arithmetic: Kind, which: int, row: Row, totals: Floats, counter: int) -> Grid:
    """Return the grid for a row, after refitting its quantiser if a check is due."""
    if _is_due(arithmetic, which):
        largest = _largest(row)
        size, lost = _sizes(row, _scale(LIMIT_8BIT, largest))
        _refit(arithmetic, which, largest, size, lost)
    return _use(arithmetic, which, totals, counter)


@forward.register(Refitted)
def _forward(
    arithmetic: Kind, p: Row, q: Row, products: Vector, r: Float, key: Key, totals: Floats
) -> tuple[Float, Vector, Kind]:
    grid_p = _row_grid(arithmetic, USER, p, totals, USER_8BIT)
    grid_q = _row_grid(arithmetic, ITEM, q, totals, ITEM_8BIT)
    return r, grid_dot(p, q, grid_p, grid_q, arithmetic.stochastic, key), arithmetic


@backward.register(Refitted)
def _backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    if _is_due(arithmetic, BACKWARD):
        largest = max(_largest(p), _largest(q), abs(e), reg)
        scale = _scale(LIMIT_8BIT, largest)
        (size_p, lost_p), (size_q, lost_q) = _sizes(p, scale), _sizes(q, scale)
        size = (abs(e) + reg) * scale
        lost = size - abs(np.floor(e * scale + HALF)) - np.floor(reg * scale + HALF)
        _refit(arithmetic, BACKWARD, largest, size_p + size_q + size, lost_p + lost_q + lost)
    arithmetic.eager[0] -= 1
    grid = _use(arithmetic, BACKWARD, totals, BACKWARD_8BIT)
    return grid_rule(p, grid, e, reg, arithmetic.stochastic, key)
