"""The SGD kernel: the loop around the steps of `sgd`, arranged so that the core seldom waits.

A step is one pass over its two rows, which also multiplies the new user row by the run's next item
and prefetches a later item. Two runs alternate, and each one's pass adds up the other's error.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numba import uint64

from mf_triton.ops.contract import LOSS
from mf_triton.ops.cpu import sgd
from mf_triton.ops.cpu.aliases import (
    Flags,
    Float,
    Floats,
    Ints,
    Key,
    Kind,
    Position,
    Record,
    Records,
    Rule,
)
from mf_triton.ops.cpu.int8 import close, opened, output
from mf_triton.ops.cpu.jit import SOURCE_HASH, inlined, kernel, rarely
from mf_triton.ops.cpu.layout import Layout
from mf_triton.ops.cpu.prefetch import prefetch_part, prefetch_record, prefetch_rest
from mf_triton.ops.cpu.rows import (
    Row,
    either_pool,
    held,
    mix,
    put,
    storage_of,
    zeros,
)
from mf_triton.ops.cpu.sgd import Rates, Terms, error
from mf_triton.ops.cpu.vectors import Vector, here, partial_sums, pin

# How far ahead a row and its record are prefetched: in ratings for an item, and in runs for a user.
ROW_AHEAD, RECORD_AHEAD = np.uint64(6), np.uint64(16)
ONE = np.uint64(1)
SPARE_ROWS = 3  # fp32 working rows: one for each lane's user, and one for an int8 item


class Work(NamedTuple):
    """The kernel's arguments for one partition of users: its data, its sums and its settings."""

    layout: Layout
    users: Records  # (slots,), from `Index`
    items: Records
    user_sums: Floats  # (groups, width + 1) fp32
    item_sums: Floats
    totals: Floats  # (len(TOTALS),) float64
    spare: Floats  # (SPARE_ROWS, width) fp32
    arithmetic: Kind
    lr: Rates
    bias_lr: Rates
    reg: Float
    key: Key


class Tile(NamedTuple):
    """One or two runs, whose ratings alternate."""

    lanes: Position
    end: Position  # the position after its last rating
    sampled: bool


class Lane(NamedTuple):
    """A run in progress."""

    user: Record
    p: Row  # the user's row in fp32, as the arithmetic holds it


@inlined
def item_at(work: Work, at: Position) -> Record:
    """Return the record of the item of the rating at position `at`."""
    return work.items[work.layout.items[at]]


@inlined
def terms_of(
    work: Work, tile: Tile, lane: Lane, q: Row, scale: Float, products: Vector, at: Position
) -> Terms:
    """Run the forward pass for the rating `at`, and return the terms of its error.

    If `at` is past the end of the tile, only the `scale` of the result is meaningful.
    """
    r, kind = work.layout.values[at], work.arithmetic
    if at < tile.end:
        r, products, kind = sgd.forward(
            kind, lane.p, q, products, r, mix(work.key, at), work.totals
        )
    biases = lane.user.bias + item_at(work, at).bias
    return Terms(r - biases, scale, here(partial_sums(products)), kind)


@either_pool
def load_user(storage: Row, home: Row, work: Work, p: Row, run: Position) -> None:
    """Copy a user's stored row, `home`, into the working row `p`, and prefetch later users."""
    coming = work.users[work.layout.users[run + ROW_AHEAD]].address
    prefetch_record(work.users[work.layout.users[run + RECORD_AHEAD]])
    for c in range(len(p)):
        put(p, c, home[c], 0)
        prefetch_part(storage, coming, c)
    prefetch_rest(storage, coming)


@either_pool
def store_user(storage: Row, home: Row, p: Row, scale: Float, key: Key) -> None:
    """Round `scale * p` into the user's stored row, `home`."""
    new = output(home, p)
    for c in range(len(p)):
        put(new, c, scale * p[c], key)
    close(home, new, key)


@either_pool
def first_terms(storage: Row, q: Row, work: Work, tile: Tile, lane: Lane, at: Position) -> Terms:
    """Return the error terms of a run's first rating, which no earlier pass has computed."""
    products = zeros(q)
    for c in range(len(q)):
        products = products + lane.p[c] * q[c]
    return terms_of(work, tile, lane, q, np.float32(1), products, at)


@either_pool
def pass_over(
    storage: Row,
    q_next: Row,
    work: Work,
    tile: Tile,
    lane: Lane,
    q: Row,
    rule: Rule,
    due: Terms,
    at: Position,
) -> tuple[Terms, Float]:
    """Update the user's and the item's row in one pass.

    Returns the error terms of this run's next rating, whose item row is `q_next`, and the error
    that the terms `due` add up to.
    """
    coming, key = item_at(work, at + ROW_AHEAD).address, mix(work.key, at)
    new, products, e = opened(q, held(storage, work.spare[2])), zeros(q), np.float32(0)
    for c in range(len(q)):
        p_new, q_new = sgd.stepped(rule, lane.p[c], new[c], work.lr)
        put(lane.p, c, p_new, 0)
        put(new, c, q_new, key)
        products = products + p_new * q_next[c]
        pin(products)
        prefetch_part(storage, coming, c)
        if c == len(q) // 8:  # At the pass's very start or end, the sum would stall the core.
            e = error(due)
    close(q, new, key)
    scale = sgd.unscaled(rule, np.float32(1))
    begun = terms_of(work, tile, lane, q_next, scale, products, at + tile.lanes)
    prefetch_rest(storage, coming)
    return begun, e


@either_pool
def step(
    storage: Row,
    q: Row,
    work: Work,
    tile: Tile,
    lane: Lane,
    own: Terms,
    due: Terms,
    e: Float,
    at: Position,
    nth: Position,
) -> tuple[Terms, Float]:
    """Train on the rating `at`, which is the nth of its run and has the error `e`.

    `own` has this rating's error terms, and `due` those of the other lane. Returns the terms of
    this run's next rating, and the other lane's error.
    """
    item, key = item_at(work, at), mix(work.key, at)
    prefetch_record(item_at(work, at + RECORD_AHEAD))
    sgd.step_biases(lane.user, item, e, work.bias_lr, work.reg)
    rule = sgd.backward(own.arithmetic, lane.p, q, e, work.reg, nth, key, work.totals)
    if rarely(tile.sampled):
        sums = work.user_sums[lane.user.group], work.item_sums[item.group]
        sgd.gather_statistics(rule, lane.p, q, *sums)
    return pass_over(
        storage, item_at(work, at + tile.lanes).address, work, tile, lane, q, rule, due, at
    )


@inlined
def train_tile(storage: Row, work: Work, index: Position, sampled: bool) -> None:
    """Train a tile's one or two runs, alternating their steps, and add to the total loss."""
    tiles, users = work.layout.tiles, work.layout.users
    run, at = uint64(tiles[index, 0]), uint64(tiles[index, 1])
    tile = Tile(uint64(tiles[index + ONE, 0]) - run, uint64(tiles[index + ONE, 1]), sampled)
    alone = tile.lanes == 1
    kind, spare = work.arithmetic, work.spare
    left = Lane(work.users[users[run]], sgd.user_row(kind, storage, spare[0]))
    right = Lane(work.users[users[run + tile.lanes - ONE]], sgd.user_row(kind, storage, spare[1]))
    load_user(storage, left.user.address, work, left.p, run)
    load_user(storage, right.user.address, work, right.p, run + ONE)
    a = b = first_terms(storage, item_at(work, at).address, work, tile, left, at)
    if not rarely(alone):
        b = first_terms(storage, item_at(work, at + ONE).address, work, tile, right, at + ONE)
    # The step is written out for each lane, so that each one's row stays in its registers.
    squared_error, e, nth = np.float32(0), error(a), uint64(0)
    while True:
        squared_error += e * e
        a, e = step(storage, item_at(work, at).address, work, tile, left, a, b, e, at, nth)
        if rarely(alone):
            e = error(a)
        else:
            squared_error += e * e
            q = item_at(work, at + ONE).address
            b, e = step(storage, q, work, tile, right, b, a, e, at + ONE, nth)
        if at + tile.lanes >= tile.end:
            break
        at, nth = at + tile.lanes, nth + ONE
    store_user(storage, left.user.address, left.p, a.scale, mix(work.key, ~at))
    if not rarely(alone):
        store_user(storage, right.user.address, right.p, b.scale, mix(work.key, ~(at + ONE)))
    work.totals[LOSS] += squared_error


@cache
def sgd_kernel(width: int, format: int, stochastic: int) -> Callable[..., int]:
    """Return the SGD kernel for a row width, format and rounding (see `storage_of`).

    Numba specialises it further for each arithmetic.
    """
    source_hash = SOURCE_HASH

    def train(work: Work, chunks: Ints, sampled: Flags) -> int:
        """Train the chunks, (chunks, 2) ranges of tiles, and sum the `sampled` ones' gradients."""
        storage = storage_of(width, format, stochastic)
        for chunk, sample in enumerate(sampled):
            for tile in range(uint64(chunks[chunk, 0]), uint64(chunks[chunk, 1])):
                train_tile(storage, work, tile, sample)
        return source_hash

    return kernel(train)
