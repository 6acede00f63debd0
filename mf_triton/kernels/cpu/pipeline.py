"""The SGD kernel, which keeps a core busy with the steps of `sgd`.

A step is one pass over its two rows, which also multiplies the new user row by the run's next item
and fetches a later item. Two runs alternate, and each adds up the other's error.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import uint64

from mf_triton.kernels.contract import LOSS
from mf_triton.kernels.cpu import sgd
from mf_triton.kernels.cpu.aliases import (
    Address,
    Flags,
    Float,
    Floats,
    Ints,
    Key,
    Kind,
    Position,
    Records,
    Rule,
)
from mf_triton.kernels.cpu.int8 import close, opened, staged
from mf_triton.kernels.cpu.jit import SOURCE_HASH, inlined, kernel, rarely
from mf_triton.kernels.cpu.layout import Layout
from mf_triton.kernels.cpu.prefetch import prefetch_part, prefetch_record, prefetch_rest
from mf_triton.kernels.cpu.rows import (
    Row,
    either_pool,
    in_fp32,
    mix,
    put,
    size_of,
    storage_of,
    wide,
    zeros,
)
from mf_triton.kernels.cpu.sgd import Terms, error
from mf_triton.kernels.cpu.vectors import Vector, here, partial_sums, pin

# How many ratings, or for a user runs, before their use a row and its record are fetched.
ROW_AHEAD, RECORD_AHEAD = np.uint64(6), np.uint64(16)
ONE = np.uint64(1)
# Narrow user rows stay in the first two spare rows during their runs. int8 items open in these.
ITEM, NEXT_ITEM, SPARE_ROWS = 2, 3, 4


class Work(NamedTuple):
    """What one partition of users trains on, and with."""

    layout: Layout
    users: Records  # (slots,), from `Index`
    items: Records
    user_sums: Floats  # (groups, width + 1) fp32
    item_sums: Floats
    totals: Floats  # (len(TOTALS),) float64
    spare: Floats  # (SPARE_ROWS, width) fp32
    arithmetic: Kind
    lr: Float
    bias_lr: Float
    reg: Float
    key: Key


class Tile(NamedTuple):
    """One or two runs, whose ratings alternate."""

    lanes: Position
    end: Position  # of its ratings
    sampled: bool


class Lane(NamedTuple):
    """A run in progress."""

    user: Position  # a slot of `Work.users`
    p: Row  # the user's row in fp32, as the arithmetic holds it
    terms: Terms  # of the error of its next rating


@inlined
def spare_row(storage: Row, work: Work, n: int) -> Row:
    return wide(storage, work.spare[n].ctypes.data)


@inlined
def item_at(storage: Row, work: Work, at: Position, spare: int) -> Address:
    address = work.items[work.layout.items[at]].address
    return opened(storage, address, spare_row(storage, work, spare))


@inlined
def terms_of(
    work: Work, user: Position, p: Row, q: Row, scale: Float, products: Vector, at: Position
) -> Terms:
    r, item = work.layout.values[at], work.items[work.layout.items[at]]
    r, products = sgd.forward(work.arithmetic, p, q, products, r, mix(work.key, at), work.totals)
    return Terms(r - (work.users[user].bias + item.bias), scale, here(partial_sums(products)))


@inlined
def is_time_to_add_up(row: Row, c: Position) -> bool:
    """Early in the other run's step. At its very start or end, the sum would stall the core."""
    return c == len(row) // 8


@either_pool
def load_user(
    storage: Row, q: Row, work: Work, user: Position, home: Row, p: Row, run: Position, at: Position
) -> Lane:
    """Bring a user's row from its home to `p`, and multiply it by the run's first item."""
    coming, products = work.users[work.layout.users[run + ROW_AHEAD]].address, zeros(q)
    for c in range(len(q)):
        values = home[c]
        if size_of(home) < size_of(p):
            put(p, c, values, 0)
        products = products + values * q[c]
        pin(products)
        prefetch_part(storage, coming, c)
    prefetch_rest(storage, coming)
    return Lane(user, p, terms_of(work, user, p, q, np.float32(1), products, at))


@either_pool
def step_onward(
    storage: Row,
    q_next: Row,
    work: Work,
    rule: Rule,
    lane: Lane,
    due: Terms,
    q: Row,
    at: Position,
    then: Position,
) -> tuple[Lane, Float]:
    """Take a step, and begin the error of the run's next rating, `then`."""
    coming, products = work.items[work.layout.items[at + ROW_AHEAD]].address, zeros(q)
    e = np.float32(0)
    for c in range(len(q)):
        p_new, q_new = sgd.stepped(rule, lane.p[c], q[c], work.lr)
        put(lane.p, c, p_new, 0)
        put(q, c, q_new, mix(work.key, at))
        products = products + p_new * q_next[c]
        pin(products)
        prefetch_part(storage, coming, c)
        if is_time_to_add_up(q, c):
            e = error(due)
    scale = sgd.unscaled(rule, np.float32(1))
    begun = terms_of(work, lane.user, lane.p, q_next, scale, products, then)
    prefetch_rest(storage, coming)
    return Lane(lane.user, lane.p, begun), e


@either_pool
def step_last(
    storage: Row, home: Row, work: Work, rule: Rule, lane: Lane, due: Terms, q: Row, at: Position
) -> tuple[Lane, Float]:
    """Take a run's last step, which puts the user's row back in its pool."""
    coming, e = work.items[work.layout.items[at + ROW_AHEAD]].address, np.float32(0)
    for c in range(len(q)):
        p_new, q_new = sgd.stepped(rule, lane.p[c], q[c], work.lr)
        put(home, c, sgd.unscaled(rule, p_new), mix(work.key, ~at))
        put(q, c, q_new, mix(work.key, at))
        prefetch_part(storage, coming, c)
        if is_time_to_add_up(q, c):
            e = error(due)
    prefetch_rest(storage, coming)
    return lane, e


@either_pool
def step(
    storage: Row,
    q: Row,
    work: Work,
    tile: Tile,
    lane: Lane,
    due: Terms,
    e: Float,
    at: Position,
    nth: Position,
) -> tuple[Lane, Float]:
    """Train on the rating `at`, its run's nth. Returns the lane, and the error from `due`."""
    user, item = work.users[lane.user], work.items[work.layout.items[at]]
    prefetch_record(work.items[work.layout.items[at + RECORD_AHEAD]])
    sgd.step_biases(user, item, e, work.bias_lr, work.reg)
    key = mix(work.key, at)
    rule = sgd.backward(work.arithmetic, lane.p, q, e, work.reg, nth, key, work.totals)
    if rarely(tile.sampled):
        sums = work.user_sums[user.group], work.item_sums[item.group]
        sgd.gather_statistics(rule, lane.p, q, *sums)
    then = at + tile.lanes
    if then < tile.end:
        q_next = item_at(storage, work, then, NEXT_ITEM)
        result = step_onward(storage, q_next, work, rule, lane, due, q, at, then)
    else:
        home = staged(storage, user.address, lane.p)
        result = step_last(storage, home, work, rule, lane, due, q, at)
        close(storage, user.address, lane.p, mix(work.key, ~at))
    close(storage, item.address, spare_row(storage, work, ITEM), key)
    return result


@either_pool
def start_run(
    storage: Row, home: Row, work: Work, run: Position, at: Position, spare: Floats
) -> Lane:
    """Start the run whose first rating is `at`."""
    prefetch_record(work.users[work.layout.users[run + RECORD_AHEAD]])
    q = item_at(storage, work, at, NEXT_ITEM)
    return load_user(storage, q, work, work.layout.users[run], home, in_fp32(home, spare), run, at)


@inlined
def train_tile(storage: Row, work: Work, index: Position, sampled: bool) -> None:
    tiles, users = work.layout.tiles, work.layout.users
    run, start = uint64(tiles[index, 0]), uint64(tiles[index, 1])
    tile = Tile(uint64(tiles[index + ONE, 0]) - run, uint64(tiles[index + ONE, 1]), sampled)
    home = opened(storage, work.users[users[run]].address, spare_row(storage, work, 0))
    a = b = start_run(storage, home, work, run, start, work.spare[0])
    if tile.lanes == 2:
        home = opened(storage, work.users[users[run + ONE]].address, spare_row(storage, work, 1))
        b = start_run(storage, home, work, run + ONE, start + ONE, work.spare[1])
    # The step is written out for each lane, as swapping the two costs a twentieth of the speed.
    squared_error, e, nth = np.float32(0), error(a.terms), uint64(0)
    for at in range(start, tile.end, tile.lanes):
        squared_error += e * e
        a, e = step(storage, item_at(storage, work, at, ITEM), work, tile, a, b.terms, e, at, nth)
        if rarely(tile.lanes == 1):  # b is then a stand-in
            e = error(a.terms)
        else:
            squared_error += e * e
            q = item_at(storage, work, at + ONE, ITEM)
            b, e = step(storage, q, work, tile, b, a.terms, e, at + ONE, nth)
        nth += ONE
    work.totals[LOSS] += squared_error


@cache
def sgd_kernel(width: int, format: int, stochastic: int) -> Callable[..., int]:
    """The kernel for one storage (see `storage_of`). Numba specialises it for each arithmetic."""
    source_hash = SOURCE_HASH

    def train(work: Work, chunks: Ints, sampled: Flags) -> int:
        """Train (chunks, 2) ranges of tiles, summing the gradients of the (chunks,) sampled."""
        storage = storage_of(width, format, stochastic)
        for chunk, sample in enumerate(sampled):
            for tile in range(uint64(chunks[chunk, 0]), uint64(chunks[chunk, 1])):
                train_tile(storage, work, tile, sample)
        return source_hash

    return kernel(train)
