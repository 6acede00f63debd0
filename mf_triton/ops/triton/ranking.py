"""The ranking kernel. Each program takes tiles of pairs in turn, and their negatives in blocks.

The products are on tensor cores, in fp16 with fp32 sums, which suits rows of unit length. The
scores never leave the chip: the softmax computes them once for its totals and again for its slopes.
"""

import triton
import triton.language as tl

from mf_triton.ops import optimisers
from mf_triton.ops.triton.layout import Layout
from mf_triton.ops.triton.rounding import mix
from mf_triton.ops.triton.rows import TableView, change_rows, column_of, gather_sums, load_rows
from mf_triton.ops.triton.tiles import columns
from mf_triton.ops.triton.variant import NARROW, WIDE

EPSILON = tl.constexpr(optimisers.EPSILON)
# The spare columns after each gradient in the scratch. The first holds the sum of the pair's
# slopes.
MARGIN = tl.constexpr(8)
_RUN_TIME = ["draws", "count", "chunks", "stride", "shift", "first", "middle", "end", "key"]


@triton.jit(do_not_specialize=_RUN_TIME)
def ranking_kernel(
    layout: Layout,
    negatives: tl.tensor,
    draws: tl.int32,
    count: tl.int32,
    chunks: tl.int32,
    stride: tl.int32,
    shift: tl.int32,
    first: tl.int32,
    middle: tl.int32,
    end: tl.int32,
    key: tl.int32,
    users: TableView,
    items: TableView,
    groups: tl.tuple,
    scratch: tl.tensor,
    total: tl.tensor,
    lr: tl.float32,
    sharpness: tl.float32,
    SOFTMAX: tl.constexpr,
    J: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Take one step on each tile of a part of an epoch.

    Args:
        layout: the pairs, (chunks, V.lanes), with their weights in place of ratings.
        negatives: (draws, count) int32 item rows. The epoch's nth tile takes draw n % draws.
        chunks, stride, shift: the epoch's `Order`, of which this launch takes `first` to `end`.
        middle: the gradients of the tiles before this one are added to their groups' sums.
        key: 31 bits that decide the rounding noise.
        users, items: the tables, which are changed in place. Their column is Adagrad's sum.
        groups: for each of the two tables, (rows,) int32: each row's group.
        scratch: (programs, V.lanes, V.columns + MARGIN) fp32. Gradients pass through here, or the
            optimiser would inherit the tensor cores' layout, which spreads a row over all warps.
        total: (1,) float64, to which the loss is added.
        sharpness: 1 / temperature.
        SOFTMAX: whether the loss is the softmax, and not bpr.
        J, V: the variants for a block of rows, and for the tile of pairs.
    """
    pairs, block = tl.arange(0, V.lanes), tl.arange(0, J.lanes)
    pitch: tl.constexpr = V.columns + MARGIN
    scratch += tl.program_id(0).to(tl.int64) * V.lanes * pitch
    losses = tl.full([V.lanes], 0.0, tl.float32)
    nth = first + tl.program_id(0)
    while nth < end:
        start = (nth.to(tl.int64) * stride + shift) % chunks * V.lanes
        weight = tl.load(layout.ratings + start + pairs)  # 0 for padding, whose rows are -1
        drawn = negatives + (nth % draws).to(tl.int64) * count + block
        u = _read(users, tl.load(layout.users + start + pairs), V)[0]
        own = tl.sum(u * _read(items, tl.load(layout.items + start + pairs), V)[0], 1)[:, None]
        u, step = u.to(tl.float16), (lr, nth < middle, mix(key, nth))

        if SOFTMAX:
            z, done = tl.full([V.lanes], 1.0, tl.float32), 0
            while done < count:
                j = _read(items, tl.load(drawn + done), J)[0].to(tl.float16)
                z += tl.sum(tl.exp((tl.dot(u, tl.trans(j)) - own) * sharpness), 1)
                done += J.lanes
            losses += weight * tl.log(z)

        # Weights could overflow fp16, so the products take them relative to the tile's largest.
        largest = tl.max(weight)
        share, pulls = (weight / largest)[:, None], tl.full([V.lanes], 0.0, tl.float32)
        pushes, done = tl.full([V.lanes, V.columns], 0.0, tl.float32), 0
        while done < count:
            negative = tl.load(drawn + done)
            j, length = _read(items, negative, J)
            odds = tl.exp((tl.dot(u, tl.trans(j.to(tl.float16))) - own) * sharpness)
            if SOFTMAX:  # The bound matters if a row has moved since the first pass.
                p = tl.minimum(odds * (1.0 / z)[:, None], 1.0)
            else:
                p = odds / ((1.0 + odds) * count)
                losses += weight * tl.sum(tl.log(1.0 + odds), 1) / count
            p = (share * p).to(tl.float16)
            pulls += tl.sum(p.to(tl.float32), 1)
            pushes = tl.dot(p, j.to(tl.float16), pushes)
            # Taken this way round, all three products are split among the warps by their rows.
            handed = scratch + block[:, None] * pitch + columns(J)
            _hand_over(handed, tl.trans(tl.dot(tl.trans(u), p)))
            g_j = largest * tl.load(handed)
            _adagrad(items, groups[1], negative, j, length, g_j, step, done, J)
            done += J.lanes

        tl.debug_barrier()
        tl.store(scratch + pairs * pitch + V.columns, pulls)
        _hand_over(scratch + pairs[:, None] * pitch + columns(V), pushes)
        for at in range(0, V.lanes, J.lanes):
            user, item = (
                tl.load(layout.users + start + at + block),
                tl.load(layout.items + start + at + block),
            )
            x, x_length = _read(users, user, J)
            i, i_length = _read(items, item, J)
            rows = scratch + (at + block)[:, None] * pitch
            pull = largest * tl.load(rows + V.columns)
            g_u = largest * tl.load(rows + columns(J)) - pull * i
            _adagrad(users, groups[0], user, x, x_length, g_u, step, count + at, J)
            _adagrad(items, groups[1], item, i, i_length, -pull * x, step, count + V.lanes + at, J)
        nth += tl.num_programs(0)
    tl.atomic_add(total, tl.sum(losses).to(tl.float64), sem="relaxed")


@triton.jit
def _hand_over(pointers: tl.tensor, values: tl.tensor) -> None:
    """Store values after all the threads have read the old ones, and before any reads again."""
    tl.debug_barrier()
    tl.store(pointers, values)
    tl.debug_barrier()


@triton.jit
def _places(side: TableView, rows: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.pools == NARROW:
        return rows[:, None]
    elif V.pools == WIDE:
        return ~rows[:, None]
    else:
        return tl.load(side.places + rows, rows >= 0, 0)[:, None]


@triton.jit
def _read(side: TableView, rows: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Return the rows scaled to unit length, and their lengths as stored."""
    x = load_rows(side, _places(side, rows, V), rows[:, None] >= 0, V)
    length = tl.sqrt(tl.sum(x * x, 1) + 1e-30)
    return x * (1.0 / length)[:, None], length


@triton.jit
def _adagrad(
    side: TableView,
    groups: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    length: tl.tensor,
    g: tl.tensor,
    step: tl.tuple,
    position: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Step rows, which `_read` gave as `x` and `length`, against their gradients.

    `position` is the first one's among the tile's rows, which gives each its own rounding noise.
    """
    lr, sampled, key = step
    live = rows >= 0
    g -= tl.sum(g * x, 1)[:, None] * x
    square = tl.sum(g * g, 1)
    squares = square + tl.atomic_add(column_of(side, rows), square, live, sem="relaxed")
    rate = lr * tl.rsqrt(tl.where(live, squares, 0.0) + EPSILON)
    # Each of a row's concurrent writers would restore its unit length, so each does its share.
    writers = 1.0 + tl.num_programs(0) * tl.load(side.shares + rows, live, 0.0)
    scale = length + (tl.rsqrt(1.0 + rate * rate * square) - length) / writers
    change = (scale - length)[:, None] * x - (scale * rate)[:, None] * g
    keys = mix(key, position + tl.arange(0, V.lanes))[:, None]
    change_rows(side, _places(side, rows, V), length[:, None] * x, change, live[:, None], keys, V)
    if sampled:
        norms = gather_sums(side, tl.load(groups + rows, live, 0)[:, None], g, live[:, None], V)
        tl.atomic_add(norms, square[:, None], live[:, None], sem="relaxed")
