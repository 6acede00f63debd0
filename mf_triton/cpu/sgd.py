"""The SGD kernel. One call trains some chunks of one block, on one thread.

A step is one pass over its two rows, which also multiplies the new user row by the run's next item
and fetches a later item. Two runs take steps in turn, and each finishes the other's error.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from mf_triton.cpu.arithmetic import backward, gather_statistics, residual, stepped, unscaled
from mf_triton.cpu.jit import SOURCE_HASH, inlined, kernel, rarely
from mf_triton.cpu.prefetch import prefetch_part, prefetch_record, prefetch_rest
from mf_triton.cpu.rows import either_pool, in_fp32, mix, put, size_of, storage_of, zeros
from mf_triton.cpu.vectors import folded, here, pin, total
from mf_triton.precision.step import SQUARED_ERROR

# How many ratings, or for a user runs, before their use a row and its record are fetched.
ROW_AHEAD, RECORD_AHEAD = np.uint64(6), np.uint64(16)
ONE = np.uint64(1)


class Job(NamedTuple):
    """What one hand of users trains on, and with."""

    runs: Any
    users: Any  # `Index.records`
    items: Any
    user_sums: Any  # (groups, width + 1) fp32
    item_sums: Any
    totals: Any  # (TOTALS,) float64
    spare: Any  # (LANES, width) fp32, where 16-bit user rows stay during their runs
    arithmetic: Any
    lr: np.float32
    bias_lr: np.float32
    reg: np.float32
    key: np.uint32


class Tile(NamedTuple):
    """One or two runs, whose ratings alternate."""

    lanes: Any
    end: Any  # of its ratings
    sampled: Any


class Error(NamedTuple):
    """known - scale * total(products): an error whose last additions are still to be done."""

    known: Any
    scale: Any
    products: Any


class Lane(NamedTuple):
    """A run in progress."""

    user: Any  # a slot of `Job.users`
    p: Any  # the user's row in fp32, as the arithmetic holds it
    error: Any  # of its next rating


@inlined
def error(job: Any, user: Any, p: Any, q: Any, scale: Any, products: Any, at: Any) -> Any:
    """e = r - (p.q + b_u + b_i)"""
    r, item = job.runs.values[at], job.items[job.runs.items[at]]
    r, products = residual(job.arithmetic, p, q, products, r, mix(job.key, at), job.totals)
    return Error(r - (job.users[user].bias + item.bias), scale, here(folded(products)))


@inlined
def settled(error: Any) -> Any:
    return here(error.known - error.scale * total(here(error.products)))


@inlined
def is_time_to_settle(row: Any, c: Any) -> Any:
    """Early in the other run's step. At its very start or end, the sum would stall the core."""
    return c == len(row) // 8


@either_pool
def begin(storage: Any, q: Any, job: Any, user: Any, home: Any, p: Any, run: Any, at: Any) -> Any:
    """Bring a user's row from its home to `p`, and multiply it by the run's first item."""
    coming, products = job.users[job.runs.users[run + ROW_AHEAD]].address, zeros(q)
    for c in range(len(q)):
        values = home[c]
        if size_of(home) < size_of(p):
            put(p, c, values, 0)
        products = products + values * q[c]
        pin(products)
        prefetch_part(storage, coming, c)
    prefetch_rest(storage, coming)
    return Lane(user, p, error(job, user, p, q, np.float32(1), products, at))


@either_pool
def go_on(
    storage: Any, q_next: Any, job: Any, rule: Any, lane: Any, due: Any, q: Any, at: Any, then: Any
) -> Any:
    """Take a step, and begin the error of the run's next rating, `then`."""
    coming, products = job.items[job.runs.items[at + ROW_AHEAD]].address, zeros(q)
    e = np.float32(0)
    for c in range(len(q)):
        p_new, q_new = stepped(rule, lane.p[c], q[c], job.lr)
        put(lane.p, c, p_new, 0)
        put(q, c, q_new, mix(job.key, at))
        products = products + p_new * q_next[c]
        pin(products)
        prefetch_part(storage, coming, c)
        if is_time_to_settle(q, c):
            e = settled(due)
    begun = error(job, lane.user, lane.p, q_next, unscaled(rule, np.float32(1)), products, then)
    prefetch_rest(storage, coming)
    return Lane(lane.user, lane.p, begun), e


@either_pool
def conclude(
    storage: Any, home: Any, job: Any, rule: Any, lane: Any, due: Any, q: Any, at: Any
) -> Any:
    """Take a run's last step, which puts the user's row back in its pool."""
    coming, e = job.items[job.runs.items[at + ROW_AHEAD]].address, np.float32(0)
    for c in range(len(q)):
        p_new, q_new = stepped(rule, lane.p[c], q[c], job.lr)
        put(home, c, unscaled(rule, p_new), mix(job.key, ~at))
        put(q, c, q_new, mix(job.key, at))
        prefetch_part(storage, coming, c)
        if is_time_to_settle(q, c):
            e = settled(due)
    prefetch_rest(storage, coming)
    return lane, e


@either_pool
def step(
    storage: Any, q: Any, job: Any, tile: Any, lane: Any, due: Any, e: Any, at: Any, nth: Any
) -> Any:
    """Train on the rating `at`, its run's nth. Returns the lane, and the `due` error settled."""
    user, item = job.users[lane.user], job.items[job.runs.items[at]]
    prefetch_record(job.items[job.runs.items[at + RECORD_AHEAD]])
    # b += lr (e - reg b)
    keep = np.float32(1) - job.bias_lr * job.reg
    user.bias = keep * user.bias + job.bias_lr * e
    item.bias = keep * item.bias + job.bias_lr * e
    # p += lr (e q - reg p) and q += lr (e p - reg q), by the arithmetic's rule
    rule = backward(job.arithmetic, lane.p, q, e, job.reg, nth, mix(job.key, at), job.totals)
    if rarely(tile.sampled):
        sums = job.user_sums[user.group], job.item_sums[item.group]
        gather_statistics(rule, lane.p, q, *sums)
    then = at + tile.lanes
    if then < tile.end:
        q_next = job.items[job.runs.items[then]].address
        return go_on(storage, q_next, job, rule, lane, due, q, at, then)
    return conclude(storage, user.address, job, rule, lane, due, q, at)


@either_pool
def take(storage: Any, home: Any, job: Any, run: Any, at: Any, spare: Any) -> Any:
    """Start the run whose first rating is `at`."""
    prefetch_record(job.users[job.runs.users[run + RECORD_AHEAD]])
    q = job.items[job.runs.items[at]].address
    return begin(storage, q, job, job.runs.users[run], home, in_fp32(home, spare), run, at)


@inlined
def train_tile(storage: Any, job: Any, index: Any, sampled: Any) -> None:
    tiles, users, items = job.runs.tiles, job.runs.users, job.runs.items
    run, start = uint64(tiles[index, 0]), uint64(tiles[index, 1])
    tile = Tile(uint64(tiles[index + ONE, 0]) - run, uint64(tiles[index + ONE, 1]), sampled)
    a = b = take(storage, job.users[users[run]].address, job, run, start, job.spare[0])
    if tile.lanes == 2:
        home = job.users[users[run + ONE]].address
        b = take(storage, home, job, run + ONE, start + ONE, job.spare[1])
    # The step is written out for each lane, as swapping the two costs a twentieth of the speed.
    squared_error, e, nth = np.float32(0), settled(a.error), uint64(0)
    for at in range(start, tile.end, tile.lanes):
        squared_error += e * e
        a, e = step(storage, job.items[items[at]].address, job, tile, a, b.error, e, at, nth)
        if rarely(tile.lanes == 1):  # b is then a stand-in
            e = settled(a.error)
        else:
            squared_error += e * e
            q = job.items[items[at + ONE]].address
            b, e = step(storage, q, job, tile, b, a.error, e, at + ONE, nth)
        nth += ONE
    job.totals[SQUARED_ERROR] += squared_error


@cache
def sgd_kernel(width: int, format: int, stochastic: int) -> Any:
    """The kernel for one storage (see `storage_of`). Numba specialises it for each arithmetic."""
    source_hash = SOURCE_HASH

    def sgd(job: Any, chunks: Any, sampled: Any) -> int:
        storage = storage_of(width, format, stochastic)
        for chunk, sample in enumerate(sampled):
            for tile in range(uint64(chunks[chunk, 0]), uint64(chunks[chunk, 1])):
                train_tile(storage, job, tile, sample)
        return source_hash

    return kernel(sgd)
