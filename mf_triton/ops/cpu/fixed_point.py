"""Fixed-point grids, and the arithmetic of `muppet`, which fits a grid to every row."""

from typing import NamedTuple

import numpy as np

from mf_triton.ops.arithmetics import FINEST_SCALE
from mf_triton.ops.cpu.aliases import Float, Floats, Key, Kind, Position, Rule
from mf_triton.ops.cpu.jit import inlined
from mf_triton.ops.cpu.rounding import EXPONENT
from mf_triton.ops.cpu.rows import Row, mix, uniform, zeros
from mf_triton.ops.cpu.sgd import Rates, backward, forward, gradients, stepped
from mf_triton.ops.cpu.vectors import Vector, floor, highest, maximum, minimum

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
FINEST = np.float32(FINEST_SCALE)


class Fitted(NamedTuple):
    """The `muppet` arithmetic as the kernel takes it."""

    limit: np.float32  # 2^(bits - 1)
    stochastic: bool
    reach: Float = ZERO  # the larger `_reach` of the two rows, kept from the forward pass


class Grid(NamedTuple):
    """A fixed-point grid, with the values n / scale for integers n from -limit to limit - 1."""

    scale: Float
    limit: Float


class GridRule(NamedTuple):
    """The inputs of an update whose operands are all quantised to one grid."""

    grid: Grid
    noise_p: Vector
    noise_q: Vector
    e: Vector  # quantised, and divided by the scale, since it multiplies counts of steps
    minus_reg: Vector


@inlined
def _bits(value: Float) -> np.uint32:
    return np.float32(value).view(np.uint32)


@inlined
def power_below(a: Float, b: Float) -> Float:
    """Return 2^floor(log2(a / b)) for positive a and b.

    It subtracts their bit patterns, which is quicker than dividing.
    """
    return np.uint32((_bits(a) + _bits(ONE) - _bits(b)) & EXPONENT).view(np.float32)


@inlined
def finest_scale(room: Float, reach: Float) -> Float:
    """Return the largest power of two, up to `FINEST`, for which reach * scale <= room."""
    return power_below(room, max(reach, room / FINEST))


@inlined
def steps(values: Vector, grid: Grid, noise: Vector) -> Vector:
    """Quantise values to whole numbers of grid steps, saturating at the grid's limits."""
    return minimum(maximum(floor(values * grid.scale + noise), -grid.limit), grid.limit - ONE)


@inlined
def noise_for(row: Row, stochastic: bool, key: Key, stream: int) -> Vector:
    """Return the offset to add before flooring: uniform noise, or 0.5 to round to nearest.

    Each operand of a step uses a different `stream`, so that it has noise of its own.
    """
    return uniform(row, mix(key, stream)) if stochastic else zeros(row) + HALF


@inlined
def grid_dot(p: Row, q: Row, grid_p: Grid, grid_q: Grid, stochastic: bool, key: Key) -> Vector:
    """Quantise both rows, and return a vector whose total is their dot product.

    At 8 bits, summing in fp32 gives exactly the integer sum up to k = 1024.
    """
    noise_p, noise_q = noise_for(p, stochastic, key, 1), noise_for(q, stochastic, key, 2)
    products = zeros(p)
    for c in range(len(p)):
        products = products + steps(p[c], grid_p, noise_p) * steps(q[c], grid_q, noise_q)
    return products * power_below(ONE, grid_p.scale * grid_q.scale)


@inlined
def grid_rule(row: Row, grid: Grid, e: Float, reg: Float, stochastic: bool, key: Key) -> GridRule:
    """Quantise the error and the weight decay, and draw the rows' noise for the backward pass."""
    noise_p, noise_q = noise_for(row, stochastic, key, 3), noise_for(row, stochastic, key, 4)
    noise = np.float32(mix(key, 5) >> 19) * np.float32(2.0**-13) if stochastic else HALF
    zero, unit = zeros(row), power_below(ONE, grid.scale * grid.scale)
    e, minus_reg = steps(zero + e, grid, noise), steps(zero - reg, grid, noise)
    return GridRule(grid, noise_p, noise_q, e * unit, minus_reg * unit)


@gradients.register(GridRule)
def _gradients(rule: Rule, p: Vector, q: Vector) -> tuple[Vector, Vector]:
    x, y = steps(p, rule.grid, rule.noise_p), steps(q, rule.grid, rule.noise_q)
    return rule.e * y + rule.minus_reg * x, rule.e * x + rule.minus_reg * y


@stepped.register(GridRule)
def _stepped(rule: Rule, p: Vector, q: Vector, lr: Rates) -> tuple[Vector, Vector]:
    """Return the updated vectors. The rates are multiplied in first, so only once for each step."""
    x, y = steps(p, rule.grid, rule.noise_p), steps(q, rule.grid, rule.noise_q)
    return (
        p + lr.user * rule.e * y + lr.user * rule.minus_reg * x,
        q + lr.item * rule.e * x + lr.item * rule.minus_reg * y,
    )


@inlined
def _mirrored(low: Vector, limit: Float) -> Vector:
    """Return the positive value that needs as wide a grid as the negative value `low`."""
    return low * ((HALF - limit) / (HALF + limit))


@inlined
def _reach(row: Row, limit: Float) -> Float:
    """Return the magnitude that a row's grid must cover.

    Negative values are mirrored first, so that one reduction serves for both signs.
    """
    low = high = row[0]
    for c in range(1, len(row)):
        low, high = minimum(low, row[c]), maximum(high, row[c])
    return highest(maximum(high, _mirrored(low, limit)))


@inlined
def _fit_grid(reach: Float, limit: Float) -> Grid:
    """Return the finest grid that covers `reach`."""
    return Grid(finest_scale(limit - HALF, reach), limit)


@forward.register(Fitted)
def _forward(
    arithmetic: Kind, p: Row, q: Row, products: Vector, r: Float, key: Key, totals: Floats
) -> tuple[Float, Vector, Kind]:
    limit, stochastic, _ = arithmetic
    reach_p, reach_q = _reach(p, limit), _reach(q, limit)
    products = grid_dot(p, q, _fit_grid(reach_p, limit), _fit_grid(reach_q, limit), stochastic, key)
    return r, products, Fitted(limit, stochastic, max(reach_p, reach_q))


@backward.register(Fitted)
def _backward(
    arithmetic: Kind, p: Row, q: Row, e: Float, reg: Float, nth: Position, key: Key, totals: Floats
) -> Rule:
    limit, stochastic, reach = arithmetic
    grid = _fit_grid(max(reach, e, _mirrored(min(e, -reg), limit)), limit)
    return grid_rule(p, grid, e, reg, stochastic, key)
