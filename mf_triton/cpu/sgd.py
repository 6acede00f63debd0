"""The SGD kernel. One call trains some chunks of one block, on one thread.

A step is one pass over its two rows, which also multiplies the new user row by the run's next item
and fetches a later item. Two runs take steps in turn, so that neither waits for its own error.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from mf_triton.cpu.arithmetic import backward, gather_statistics, residual, stepped, unscaled
from mf_triton.cpu.jit import SOURCE_HASH, inlined, kernel, rarely
from mf_triton.cpu.prefetch import prefetch, prefetch_part, prefetch_record, prefetch_rest
from mf_triton.cpu.rows import dot, either_pool, in_fp32, mix, put, storage_of, wide, zeros
from mf_triton.cpu.vectors import pin, total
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


class Lane(NamedTuple):
    """A run in progress."""

    user: Any  # a slot of `Job.users`
    p: Any  # the user's row in fp32, as the arithmetic holds it
    e: Any  # the error of its next rating


@inlined
def error(job: Any, user: Any, p: Any, q: Any, product: Any, at: Any) -> Any:
    """e = r - (p.q + b_u + b_i)"""
    r, item = job.runs.values[at], job.items[job.runs.items[at]]
    e = residual(job.arithmetic, p, q, product, r, mix(job.key, at), job.totals)
    return e - (job.users[user].bias + item.bias)


@either_pool
def begin(storage: Any, q: Any, job: Any, user: Any, p: Any, at: Any) -> Any:
    return Lane(user, p, error(job, user, p, q, dot(p, q), at))


@either_pool
def go_on(
    storage: Any, q_next: Any, job: Any, rule: Any, lane: Any, q: Any, at: Any, then: Any
) -> Any:
    """Take a step, and find the error of the rating after it."""
    coming, products = job.items[job.runs.items[at + ROW_AHEAD]].address, zeros(q)
    for c in range(len(q)):
        p_new, q_new = stepped(rule, lane.p[c], q[c], job.lr)
        put(lane.p, c, p_new, 0)
        put(q, c, q_new, mix(job.key, at))
        products = products + p_new * q_next[c]
        pin(products)
        prefetch_part(storage, coming, c)
    prefetch_rest(storage, coming)
    e = error(job, lane.user, lane.p, q_next, unscaled(rule, total(products)), then)
    return Lane(lane.user, lane.p, e)


@either_pool
def conclude(storage: Any, home: Any, job: Any, rule: Any, lane: Any, q: Any, at: Any) -> None:
    """Take a run's last step, which puts the user's row back in its pool."""
    coming = job.items[job.runs.items[at + ROW_AHEAD]].address
    for c in range(len(q)):
        p_new, q_new = stepped(rule, lane.p[c], q[c], job.lr)
        put(home, c, unscaled(rule, p_new), mix(job.key, ~at))
        put(q, c, q_new, mix(job.key, at))
        prefetch_part(storage, coming, c)
    prefetch_rest(storage, coming)


@either_pool
def step(
    storage: Any, q: Any, job: Any, lane: Any, at: Any, nth: Any, then: Any, end: Any, sample: Any
) -> Any:
    """Train on the rating `at`, its run's nth. The next is `then`, if that is before the end."""
    user, item, e = job.users[lane.user], job.items[job.runs.items[at]], lane.e
    prefetch_record(job.items[job.runs.items[at + RECORD_AHEAD]])
    # b += lr (e - reg b)
    keep = np.float32(1) - job.bias_lr * job.reg
    user.bias = keep * user.bias + job.bias_lr * e
    item.bias = keep * item.bias + job.bias_lr * e
    # p += lr (e q - reg p) and q += lr (e p - reg q), by the arithmetic's rule
    rule = backward(job.arithmetic, lane.p, q, e, job.reg, nth, mix(job.key, at), job.totals)
    if rarely(sample):
        sums = job.user_sums[user.group], job.item_sums[item.group]
        gather_statistics(rule, lane.p, q, *sums)
    if then < end:
        return go_on(storage, job.items[job.runs.items[then]].address, job, rule, lane, q, at, then)
    conclude(storage, user.address, job, rule, lane, q, at)
    return lane


@inlined
def take(storage: Any, job: Any, run: Any, at: Any, spare: Any) -> Any:
    """Start the run whose first rating is `at`."""
    prefetch_record(job.users[job.runs.users[run + RECORD_AHEAD]])
    prefetch(storage, job.users[job.runs.users[run + ROW_AHEAD]].address)
    user, item = job.runs.users[run], job.items[job.runs.items[at]]
    p = wide(storage, in_fp32(storage, job.users[user].address, spare))
    return begin(storage, item.address, job, user, p, at)


@inlined
def train_tile(storage: Any, job: Any, tile: Any, sample: Any) -> None:
    tiles = job.runs.tiles
    run, start = uint64(tiles[tile, 0]), uint64(tiles[tile, 1])
    lanes, end = uint64(tiles[tile + ONE, 0]) - run, uint64(tiles[tile + ONE, 1])
    lane = other = take(storage, job, run, start, job.spare[0])
    if lanes == 2:
        other = take(storage, job, run + ONE, start + ONE, job.spare[1])
    squared_error = np.float32(0)
    for at in range(start, end):
        squared_error += lane.e * lane.e
        q = job.items[job.runs.items[at]].address
        nth = (at - start) >> (lanes - ONE)
        lane = step(storage, q, job, lane, at, nth, at + lanes, end, sample)
        if lanes == 2:
            lane, other = other, lane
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
