"""Fixed-point grids, and the arithmetic of `muppet`, which fits a grid to every row."""

from typing import NamedTuple

import numpy as np

from mf_triton.kernels.cpu.aliases import Float, Floats, Key, Kind, Position, Rule
from mf_triton.kernels.cpu.jit import inlined
from mf_triton.kernels.cpu.rounding import EXPONENT
from mf_triton.kernels.cpu.rows import Row, mix, uniform, zeros
from mf_triton.kernels.cpu.sgd import backward, forward, gradients
from mf_triton.kernels.cpu.vectors import (
    Vector,
    floor,
    highest,
    lowest,
    maximum,
    minimum,
    total,
)
from mf_triton.objective.arithmetics import FINEST_SCALE

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
LIMIT_8BIT = np.float32(128)
FINEST = np.float32(FINEST_SCALE)


class Fitted(NamedTuple):
    limit: np.float32  # 2^(bits - 1)
    stochastic: bool
    low: Float = ZERO  # of both rows, from the forward pass
    high: Float = ZERO


class Grid(NamedTuple):
    """The multiples of 1 / scale, from -limit to limit - 1 of them."""

    scale: Float
    limit: Float


class GridRule(NamedTuple):
    grid: Grid
    noise_p: Vector
    noise_q: Vector
    e: Vector  # quantised, and divided by the scale, since it multiplies counts of steps
    minus_reg: Vector


@inlined
def power_below(ratio: Float) -> Float:
    """2^floor(log2(ratio)), or 1 for the infinite ratio of values that are all zero."""
    power = np.uint32(np.float32(ratio).view(np.uint32) & EXPONENT).view(np.float32)
    return min(power, FINEST) if ratio < np.inf else ONE


@inlined
def fit_grid(low: Float, high: Float, limit: Float) -> Grid:
    return Grid(power_below(min((limit - HALF) / abs(high), (limit + HALF) / abs(low))), limit)


@inlined
def steps(values: Vector, grid: Grid, noise: Vector) -> Vector:
    """Values as whole numbers of grid steps."""
    return minimum(maximum(floor(values * grid.scale + noise), -grid.limit), grid.limit - ONE)


@inlined
def noise_for(row: Row, stochastic: bool, key: Key, stream: int) -> Vector:
    """What is added before the floor. Each operand of a step has a stream of its own."""
    return uniform(row, mix(key, stream)) if stochastic else zeros(row) + HALF


@inlined
def grid_dot(p: Row, q: Row, grid_p: Grid, grid_q: Grid, stochastic: bool, key: Key) -> Float:
    """At 8 bits fp32 gives the integers' own sum, up to k = 1024, and needs no conversions."""
    noise_p, noise_q = noise_for(p, stochastic, key, 1), noise_for(q, stochastic, key, 2)
    products = zeros(p)
    for c in range(len(p)):
        products = products + steps(p[c], grid_p, noise_p) * steps(q[c], grid_q, noise_q)
    return total(products) / (grid_p.scale * grid_q.scale)


@inlined
def grid_rule(row: Row, grid: Grid, e: Float, reg: Float, stochastic: bool, key: Key) -> GridRule:
    noise_p, noise_q = noise_for(row, stochastic, key, 3), noise_for(row, stochastic, key, 4)
    noise = np.float32(mix(key, 5) >> 19) * np.float32(2.0**-13) if stochastic else HALF
    zero, unit = zeros(row), ONE / (grid.scale * grid.scale)
    e, minus_reg = steps(zero + e, grid, noise), steps(zero - reg, grid, noise)
    return GridRule(grid, noise_p, noise_q, e * unit, minus_reg * unit)


@gradients.register(GridRule)
def _gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    p, q = steps(p, rule.grid, rule.noise_p), steps(q, rule.grid, rule.noise_q)
    return rule.e * q + rule.minus_reg * p, rule.e * p + rule.minus_reg * q


@inlined
def extremes(row: Row) -> tuple[Float, Float]:
    low = high = row[0]
    for c in range(1, len(row)):
        low, high = minimum(low, row[c]), maximum(high, row[c])
    return lowest(low), highest(high)


@forward.register(Fitted)
def _forward(
    arithmetic: Kind, p: Row, q: Row, products: Vector, r: Float, key: Key, totals: Floats
) -> tuple[Float, Vector, Kind]:
    (low_p, high_p), (low_q, high_q) = extremes(p), extremes(q)
    limit, stochastic, _, _ = arithmetic
    grid_p, grid_q = fit_grid(low_p, high_p, limit), fit_grid(low_q, high_q, limit)
    fitted = Fitted(limit, stochastic, min(low_p, low_q), max(high_p, high_q))
    return r - grid_dot(p, q, grid_p, grid_q, stochastic, key), zeros(p), fitted


@backward.register(Fitted)
def _backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    low, high = min(arithmetic.low, e, -reg), max(arithmetic.high, e, -reg)
    return grid_rule(p, fit_grid(low, high, arithmetic.limit), e, reg, arithmetic.stochastic, key)
