"""The SGD kernel. One call trains some chunks of one block, on one thread.

A step is one pass over its two rows, which also multiplies the new user row by the run's next item
and fetches a later item. Two runs take steps in turn, so that neither waits for its own error.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from mf_triton.cpu.arithmetic import backward, gather_statistics, residual, stepped
from mf_triton.cpu.jit import SOURCE_HASH, inlined, kernel, rarely
from mf_triton.cpu.prefetch import prefetch, prefetch_record, prefetch_vector
from mf_triton.cpu.rows import dot, either_pool, in_fp32, mix, put, storage_of, wide, zeros
from mf_triton.cpu.vectors import total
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

    user: Any  # the slot
    p: Any  # the user's row, in fp32
    e: Any  # the error of its next rating


@inlined
def error(job: Any, user: Any, p: Any, q: Any, product: Any, at: Any) -> Any:
    """e = r - (p.q + b_u + b_i)"""
    r, item = job.runs.values[at], job.items[job.runs.items[at]]
    e = residual(job.arithmetic, p, q, product, r, mix(job.key, at), job.totals)
    return e - (job.users[user].bias + item.bias)


@inlined
def descend(
    storage: Any, job: Any, rule: Any, p: Any, q: Any, at: Any, into: Any, q_next: Any
) -> Any:
    """p + lr g_p goes into a row, and q += lr g_q. Returns the new p times `q_next`."""
    coming, products = job.items[job.runs.items[at + ROW_AHEAD]].address, zeros(p)
    for c in range(len(p)):
        p_new, q_new = stepped(rule, p[c], q[c], job.lr)
        put(into, c, p_new, mix(job.key, ~at))
        put(q, c, q_new, mix(job.key, at))
        products = products + p_new * q_next[c]
        prefetch_vector(storage, coming, c)
    return total(products)


@either_pool
def begin(storage: Any, q: Any, job: Any, user: Any, p: Any, at: Any) -> Any:
    return Lane(user, p, error(job, user, p, q, dot(p, q), at))


@either_pool
def go_on(
    storage: Any, q_next: Any, job: Any, rule: Any, lane: Any, q: Any, at: Any, then: Any
) -> Any:
    product = descend(storage, job, rule, lane.p, q, at, lane.p, q_next)
    return error(job, lane.user, lane.p, q_next, product, then)


@either_pool
def conclude(storage: Any, home: Any, job: Any, rule: Any, lane: Any, q: Any, at: Any) -> None:
    descend(storage, job, rule, lane.p, q, at, home, q)


@either_pool
def step(
    storage: Any, q: Any, job: Any, lane: Any, at: Any, then: Any, last: Any, sample: Any
) -> Any:
    """Train on the rating `at`. Unless it is the run's last, the next is `then`."""
    (slot, p, e), item = lane, job.items[job.runs.items[at]]
    user = job.users[slot]
    rule = backward(job.arithmetic, p, q, e, job.reg, mix(job.key, at), job.totals)
    if rarely(sample):
        gather_statistics(rule, p, q, job.user_sums[user.group], job.item_sums[item.group])
    keep = np.float32(1) - job.bias_lr * job.reg
    user.bias = keep * user.bias + job.bias_lr * e
    item.bias = keep * item.bias + job.bias_lr * e
    prefetch_record(job.items[job.runs.items[at + RECORD_AHEAD]])
    if last:
        conclude(storage, user.address, job, rule, lane, q, at)
        return lane
    q_next = job.items[job.runs.items[then]].address
    return Lane(slot, p, go_on(storage, q_next, job, rule, lane, q, at, then))


@inlined
def take(storage: Any, job: Any, run: Any, at: Any, spare: Any) -> Any:
    """Start the run whose first rating is `at`."""
    prefetch_record(job.users[job.runs.users[run + RECORD_AHEAD]])
    prefetch(storage, job.users[job.runs.users[run + ROW_AHEAD]].address)
    user, item = job.runs.users[run], job.items[job.runs.items[at]]
    p = wide(storage, in_fp32(storage, job.users[user].address, spare))
    return begin(storage, item.address, job, user, p, at)


@cache
def sgd_kernel(width: int, format: int, stochastic: int) -> Any:
    """The kernel for one storage (see `storage_of`). Numba specialises it for each arithmetic."""
    source_hash = SOURCE_HASH

    def sgd(job: Any, chunks: Any, sampled: Any) -> int:
        storage, tiles = storage_of(width, format, stochastic), job.runs.tiles
        for turn in range(len(chunks)):
            sample = sampled[turn]
            for tile in range(uint64(chunks[turn, 0]), uint64(chunks[turn, 1])):
                run, start = uint64(tiles[tile, 0]), uint64(tiles[tile, 1])
                lanes, end = uint64(tiles[tile + ONE, 0]) - run, uint64(tiles[tile + ONE, 1])
                lane = other = take(storage, job, run, start, job.spare[0])
                if lanes == 2:
                    other = take(storage, job, run + ONE, start + ONE, job.spare[1])
                squared_error = np.float32(0)
                for at in range(start, end):
                    squared_error += lane.e * lane.e
                    q, then = job.items[job.runs.items[at]].address, at + lanes
                    lane = step(storage, q, job, lane, at, then, then >= end, sample)
                    if lanes == 2:
                        lane, other = other, lane
                job.totals[SQUARED_ERROR] += squared_error
        return source_hash

    return kernel(sgd)
