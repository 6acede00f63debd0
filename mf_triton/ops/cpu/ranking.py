"""The ranking kernel: a tile of pairs (u, i) against the negatives j that it shares.

All of a tile's gradients are taken from its rows as they were at its start. They are then applied
row by row, so a row that comes twice takes two steps.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from mf_triton.ops.cpu.aliases import Flags, Float, Floats, Ints, Key, Position, Record, Records
from mf_triton.ops.cpu.exponentials import LN2, exp2, log
from mf_triton.ops.cpu.int8 import close, output
from mf_triton.ops.cpu.jit import SOURCE_HASH, called, inlined, kernel
from mf_triton.ops.cpu.matrices import WIDEST, load, multiply, store, zeros_of
from mf_triton.ops.cpu.prefetch import prefetch_record, prefetch_row
from mf_triton.ops.cpu.rows import (
    TINY,
    Row,
    dot,
    either_pool,
    mix,
    normalise,
    put,
    storage_of,
    wide,
)
from mf_triton.ops.cpu.vectors import Vector, total
from mf_triton.ops.optimisers import EPSILON

AHEAD = 6  # A row is prefetched this many rows before its use, and its record twice as many.
LANES = 16  # scores in one vector
ONE = np.float32(1)
RECORD = np.dtype(
    [("address", np.int64), ("squares", np.float32), ("group", np.uint32), ("steps", np.int32)],
    align=True,
)


class Side(NamedTuple):
    """One table as the kernel sees it."""

    records: Records  # (rows,) of RECORD
    sums: Floats  # (groups, width + 1) fp32: the sampled gradients, and their squared norms


class Scratch(NamedTuple):
    """One thread's matrices for a tile of B pairs and N negatives."""

    u: Floats  # (B, width): the users' rows, at unit length
    i: Floats  # (B, width)
    j: Floats  # (N, width)
    j_across: Floats  # (width, N): j transposed
    p: Floats  # (B, N): first the scores u.j, and then the loss's slope with respect to each
    pulls: Floats  # (B,): each row of p, summed
    g_u: Floats  # (B, width)
    g_j: Floats  # (N, width)


class Work(NamedTuple):
    """The kernel's arguments for one partition of users."""

    users: Side
    items: Side
    scratch: Scratch
    softmax: bool  # or else bpr
    temperature: Float
    lr: Float
    key: Key


@inlined
def _row(storage: Row, matrix: Floats, n: Position) -> Row:
    """Return the nth row of an fp32 matrix as a `Row`."""
    return wide(storage, matrix[n].ctypes.data)


@either_pool
def _read(storage: Row, x: Row, unit: Row) -> None:
    normalise(x, unit)  # Rounding leaves a row not quite at unit length.


@called
def _read_rows(storage: Row, side: Side, rows: Ints, matrix: Floats) -> None:
    """Copy the given rows of a table into a matrix, in fp32 and at unit length."""
    for n, row in enumerate(rows):
        prefetch_record(side.records[rows[min(n + 2 * AHEAD, len(rows) - 1)]])
        prefetch_row(storage, side.records[rows[min(n + AHEAD, len(rows) - 1)]].address)
        _read(storage, side.records[row].address, _row(storage, matrix, n))


@either_pool
def _adagrad(
    storage: Row, x: Row, g: Row, spare: Row, record: Record, lr: Float, key: Key
) -> Float:
    """Take an Adagrad step on the row `x`, and leave it at unit length.

    The component along `x` is first removed from the gradient `g`, in place. Returns the squared
    norm of what remains.
    """
    inverse, product = ONE / (dot(x, x) + TINY), dot(g, x)
    along = product * inverse
    square = max(dot(g, g) - along * product, np.float32(0))
    record.squares += square
    before = record.squares + np.float32(EPSILON)
    after = ONE / (before + lr * lr * square)  # with this, the new row has unit length
    keep, rate = np.sqrt(before * after * inverse), lr * np.sqrt(after)
    new = output(x, spare)
    for c in range(len(x)):
        put(g, c, g[c] - along * x[c], 0)
        put(new, c, keep * x[c] - rate * g[c], key)
    close(x, new, key)
    return square


@called
def _step_rows(
    storage: Row, side: Side, rows: Ints, gradients: Floats, work: Work, key: Key, sampled: bool
) -> None:
    """Step each row against its gradient and, if `sampled`, add that to its group's sums."""
    spare = _row(storage, work.scratch.j, 0)  # This matrix is no longer needed, so reuse it.
    for n, row in enumerate(rows):
        g, record = _row(storage, gradients, n), side.records[row]
        square = _adagrad(storage, record.address, g, spare, record, work.lr, mix(key, n))
        record.steps += 1
        if sampled:
            sums = _row(storage, side.sums, record.group)
            for c in range(len(g)):
                put(sums, c, sums[c] + g[c], 0)
            side.sums[record.group, -1] += square


@inlined
def _slopes(work: Work, n: Position, own: Float, weight: Float, count: int) -> tuple[Float, Float]:
    """Replace the nth pair's scores u.j by the loss's slopes, given its positive score `own`.

    Returns the pair's weighted loss, and the sum of its slopes.
    """
    p, zero, sharpness = work.scratch.p, zeros_of(LANES), ONE / (work.temperature * np.float32(LN2))
    slopes = losses = zero
    for at in range(0, count, LANES):
        odds = exp2((load(p, n, at, zero) - own) * sharpness)
        if not work.softmax:
            losses, odds = losses + log(1 + odds), odds / (1 + odds)
        store(p, n, at, odds)
        slopes = slopes + odds
    summed = total(slopes)
    if work.softmax:
        loss, scale = np.log1p(summed), weight / (ONE + summed)
    else:
        loss, scale = total(losses) / np.float32(count), weight / np.float32(count)
    for at in range(0, count, LANES):
        store(p, n, at, scale * load(p, n, at, zero))
    return weight * loss, scale * summed


@inlined
def _train_tile(
    storage: Row, work: Work, pairs: Records, negatives: Ints, key: Key, sampled: bool, zero: Vector
) -> float:
    """Train a tile of pairs against its negatives, and return the loss.

    `zero` only sets the size of the vectors with which the gradients are multiplied out.
    """
    u, i, j, j_across, p, pulls, g_u, g_j = work.scratch
    size, count, width = len(pairs), len(negatives), len(j_across)
    _read_rows(storage, work.users, pairs["user"], u)
    _read_rows(storage, work.items, pairs["item"], i)
    _read_rows(storage, work.items, negatives, j)
    for first in range(0, count, LANES):
        for c in range(width):
            for n in range(first, first + LANES):
                j_across[c, np.uint64(n)] = j[np.uint64(n), c]

    loss = 0.0
    multiply(u, j_across, p, (size, width, count), zeros_of(WIDEST))
    for n in range(size):
        own = dot(_row(storage, u, n), _row(storage, i, n))
        part, pulls[n] = _slopes(work, n, own, pairs[n].weight, count)
        loss += part
    multiply(p, j, g_u, (size, count, width), zero)
    multiply(p.T, u, g_j, (count, size, width), zero)
    for n in range(size):
        user, item, gradient = _row(storage, u, n), _row(storage, i, n), _row(storage, g_u, n)
        for c in range(len(user)):
            put(gradient, c, gradient[c] - pulls[n] * item[c], 0)
            put(item, c, -pulls[n] * user[c], 0)  # From here on, `i` holds the items' gradients.

    _step_rows(storage, work.users, pairs["user"], g_u, work, mix(key, 0), sampled)
    _step_rows(storage, work.items, pairs["item"], i, work, mix(key, 1), sampled)
    _step_rows(storage, work.items, negatives, g_j, work, mix(key, 2), sampled)
    return loss


@cache
def ranking_kernel(width: int, format: int, stochastic: int) -> Callable[..., tuple[float, int]]:
    """Return the ranking kernel for a row width, format and rounding (see `storage_of`)."""
    source_hash, lanes = SOURCE_HASH, min(WIDEST, 1 << (width - 1).bit_length())

    def train(
        work: Work, pairs: Records, tiles: Ints, negatives: Ints, sampled: Flags
    ) -> tuple[float, int]:
        """Train (tiles, 2) ranges of pairs against (tiles, N) negatives. Returns their loss."""
        storage, loss = storage_of(width, format, stochastic), 0.0
        for n, (first, end) in enumerate(tiles):
            key, zero = mix(work.key, n), zeros_of(lanes)
            loss += _train_tile(
                storage, work, pairs[first:end], negatives[n], key, sampled[n], zero
            )
        return loss, source_hash

    return kernel(train)
