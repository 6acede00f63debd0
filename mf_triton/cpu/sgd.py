"""The SGD kernel. One call trains some chunks of one block, on one thread."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from mf_triton.cpu.arithmetic import backward, gather_statistics, residual, stepped
from mf_triton.cpu.jit import SOURCE_HASH, inlined, kernel
from mf_triton.cpu.layout import LANES
from mf_triton.cpu.rows import (
    copy,
    in_fp32,
    is_narrow,
    mix,
    narrow,
    prefetch,
    put,
    storage_of,
    wide,
)
from mf_triton.precision.step import SQUARED_ERROR

AHEAD = 2 * LANES  # ratings, or for a user runs, between a row's prefetch and its use


class Side(NamedTuple):
    """One table as a thread sees it."""

    addresses: Any  # (rows,) int64, with NARROW set for a 16-bit row
    biases: Any  # (rows,) fp32
    groups: Any  # (rows,) int32
    sums: Any  # (groups, width + 1) fp32, the thread's own


class Rates(NamedTuple):
    lr: np.float32
    bias_lr: np.float32
    reg: np.float32
    key: np.uint32


class Scratch(NamedTuple):
    """A thread's working memory. Each lane holds one user."""

    held: Any  # (LANES,) int64, the address of each lane's fp32 row
    held_biases: Any  # (LANES,) fp32
    errors: Any  # (LANES,) fp32
    spare: Any  # (LANES, width) fp32, where 16-bit rows stay during their runs
    totals: Any  # (TOTALS,) float64


@inlined
def descend(p: Any, q: Any, rule: Any, lr: Any, key: Any) -> None:
    for c in range(len(p)):
        p_new, q_new = stepped(rule, p[c], q[c], lr)
        put(p, c, p_new, key)
        put(q, c, q_new, key)


@cache
def sgd_kernel(width: int, format: int, stochastic: int) -> Any:
    """The kernel for one storage (see `storage_of`). Numba specialises it for each arithmetic."""
    source_hash = SOURCE_HASH

    def sgd(
        runs: Any,
        chunks: Any,
        sampled: Any,
        users: Any,
        items: Any,
        arithmetic: Any,
        rates: Any,
        scratch: Any,
    ) -> int:
        storage = storage_of(width, format, stochastic)
        lr, bias_lr, reg, block_key = rates
        bias_keep = np.float32(1) - bias_lr * reg
        held, held_biases, errors, spare, totals = scratch

        def update(p: Any, q: Any, e: Any, run: Any, item: Any, sample: Any, key: Any) -> None:
            rule = backward(arithmetic, p, q, e, reg, key, totals)
            if sample:
                user_sums = users.sums[users.groups[runs.users[run]]]
                gather_statistics(rule, p, q, user_sums, items.sums[items.groups[item]])
            descend(p, q, rule, lr, key)

        for turn in range(len(chunks)):
            for tile in range(chunks[turn, 0], chunks[turn, 1]):
                first, lanes = runs.tiles[tile, 0], runs.tiles[tile + 1, 0] - runs.tiles[tile, 0]
                squared_error, sample = np.float32(0), sampled[turn]

                # Each lane takes its user's row, in fp32, for the length of the run.
                for lane in range(lanes):
                    user = runs.users[uint64(first + lane)]
                    held[lane] = in_fp32(storage, users.addresses[user], spare[lane])
                    held_biases[lane] = users.biases[user]
                    prefetch(storage, users.addresses[runs.users[uint64(first + lane + AHEAD)]])

                for step in range(runs.tiles[tile, 1], runs.tiles[tile + 1, 1], lanes):
                    # e = r - (p.q + b_u + b_i), in every lane before any needs its result.
                    for lane in range(lanes):
                        at = uint64(step + lane)
                        item, r, key = runs.items[at], runs.values[at], mix(block_key, at)
                        p, q = wide(storage, held[lane]), items.addresses[item]
                        if is_narrow(storage, q):
                            e = residual(arithmetic, p, narrow(storage, q), r, key, totals)
                        else:
                            e = residual(arithmetic, p, wide(storage, q), r, key, totals)
                        errors[lane] = e - (held_biases[lane] + items.biases[item])

                    # p += lr (e q - reg p), q += lr (e p - reg q), and the biases likewise.
                    for lane in range(lanes):
                        at = uint64(step + lane)
                        item, e, key = runs.items[at], errors[lane], mix(block_key, at)
                        p, q = wide(storage, held[lane]), items.addresses[item]
                        prefetch(storage, items.addresses[runs.items[at + uint64(AHEAD)]])
                        if is_narrow(storage, q):
                            update(p, narrow(storage, q), e, first + lane, item, sample, key)
                        else:
                            update(p, wide(storage, q), e, first + lane, item, sample, key)
                        held_biases[lane] = bias_keep * held_biases[lane] + bias_lr * e
                        items.biases[item] = bias_keep * items.biases[item] + bias_lr * e
                        squared_error += e * e

                for lane in range(lanes):
                    user = runs.users[uint64(first + lane)]
                    users.biases[user] = held_biases[lane]
                    if is_narrow(storage, users.addresses[user]):
                        key = mix(block_key, ~(first + lane))
                        copy(wide(storage, held[lane]), narrow(storage, users.addresses[user]), key)
                totals[SQUARED_ERROR] += squared_error
        return source_hash

    return kernel(sgd)
