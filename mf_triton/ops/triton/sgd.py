"""The SGD kernel. Each program takes chunks in turn; each lane of a chunk is one user's run."""

from typing import NamedTuple

import triton
import triton.language as tl

from mf_triton.ops import contract
from mf_triton.ops.triton.adaptive import adaptive, count_8bit, fresh_quantiser
from mf_triton.ops.triton.damping import damping
from mf_triton.ops.triton.fixed_point import fixed_point
from mf_triton.ops.triton.index import load_cache, locate, look_up
from mf_triton.ops.triton.int8 import unless_int8
from mf_triton.ops.triton.layout import Layout
from mf_triton.ops.triton.loss_scaled import loss_scaled
from mf_triton.ops.triton.rounding import mix
from mf_triton.ops.triton.rows import (
    TableView,
    change_bias,
    change_rows,
    gather_statistics,
    load_bias,
    load_rows,
)
from mf_triton.ops.triton.tiles import by_lane, lane_zeros, pick, row_sum

LOSS = tl.constexpr(contract.LOSS)
OVERFLOWS = tl.constexpr(contract.OVERFLOWS)
USER_8BIT = tl.constexpr(contract.USER_8BIT)
_RUN_TIME = ["chunks", "stride", "shift", "first", "end", "tiles", "run_length", "key"]


class Rates(NamedTuple):
    """One side's learning rates, and the constant of its damping."""

    lr: float
    bias_lr: float
    pace: float  # the constant of the damping


@triton.jit(do_not_specialize=_RUN_TIME)
def sgd_kernel(
    layout: Layout,
    tiles: tl.int32,
    run_length: tl.int32,
    chunks: tl.int32,
    stride: tl.int32,
    shift: tl.int32,
    first: tl.int32,
    end: tl.int32,
    taken: tl.tensor,
    key: tl.int32,
    users: TableView,
    items: TableView,
    totals: tl.tensor,
    user_rates: Rates,
    item_rates: Rates,
    reg: tl.float32,
    arithmetic: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Take one step on each rating of some chunks.

    Args:
        layout: the ratings, (chunks, tiles, run_length, V.lanes), and the user of each run.
        chunks, stride, shift: the epoch's `Order`, of which this launch takes `first` to `end`.
        taken: (1,) int32, zero. Counts the chunks that are handed out after each program's first.
        key: 31 bits that decide the rounding noise.
        users, items: the tables, which are changed in place.
        totals: (len(TOTALS),) float64, added to.
        arithmetic: the step's, of the class that V names.
    """
    user_cache, item_cache = load_cache(users.groups, V), load_cache(items.groups, V)
    lanes, slots = by_lane(tl.arange(0, V.lanes)), tl.arange(0, V.steps * V.lanes)
    chunk_runs, chunk_slots = tiles * V.lanes, tiles * run_length * V.lanes
    zeros, biased = lane_zeros(V), user_rates.bias_lr > 0
    squared_error, overflows, coarse_steps = zeros, zeros, (zeros, zeros, zeros)
    quantisers = fresh_quantiser(V), fresh_quantiser(V), fresh_quantiser(V)

    upcoming = first + tl.program_id(0)
    while upcoming < end:
        current = upcoming
        chunk = (current.to(tl.int64) * stride + shift) % chunks
        first_run, start = chunk * chunk_runs, chunk * chunk_slots

        # All that a step needs before its rows is fetched here, at once for the whole chunk.
        chunk_users = tl.load(layout.users + first_run + slots, slots < chunk_runs, -1)
        chunk_items = tl.load(layout.items + start + slots, slots < chunk_slots, -1)
        chunk_ratings = tl.load(layout.ratings + start + slots, slots < chunk_slots, 0.0)
        upcoming = first + tl.num_programs(0) + tl.atomic_add(taken, 1, sem="relaxed")
        found_users = look_up(users, user_cache, chunk_users, V)
        found_items = look_up(items, item_cache, chunk_items, V)
        user_dampings = damping(users.shares, chunk_users, user_rates.pace * run_length, V)
        item_dampings = damping(items.shares, chunk_items, item_rates.pace, V)
        item_lrs, item_bias_lrs = item_dampings * item_rates.lr, item_dampings * item_rates.bias_lr

        run, slot = 0, 0
        while run < chunk_runs:
            user = pick(chunk_users, run, V)
            busy = user >= 0  # Padding reads zeros, and moves nothing.
            user_group, user_place = locate(users, found_users, run, user, V)
            p_read, b_read = load_rows(users, user_place, busy, V), load_bias(users, user, busy)
            p, b_u = p_read, b_read

            run_end = slot + run_length * V.lanes
            while slot < run_end:
                item, r = pick(chunk_items, slot, V), pick(chunk_ratings, slot, V)
                live, keys = item >= 0, mix(key, start + slot + lanes)
                group, place = locate(items, found_items, slot, item, V)
                q, b_i = load_rows(items, place, live, V), load_bias(items, item, live)

                if V.arithmetic == "Plain":
                    e = r - (row_sum(p * q) + b_u + b_i)
                    g_p = e * q - reg * p
                    g_q = e * p - reg * q
                elif V.arithmetic == "LossScaled":
                    e, g_p, g_q, overflowed = loss_scaled(
                        p, q, r, b_u + b_i, reg, arithmetic.scale, V
                    )
                    overflows += live & overflowed
                elif V.arithmetic == "FixedPoint":
                    e, g_p, g_q = fixed_point(p, q, r, b_u + b_i, reg, arithmetic.limit, keys, V)
                else:
                    eager = current < (chunks * arithmetic.eager_share).to(tl.int32)
                    e, g_p, g_q, quantisers = adaptive(
                        p, q, r, b_u + b_i, reg, quantisers, (arithmetic, eager, live), keys, V
                    )
                    coarse_steps = count_8bit(coarse_steps, quantisers, live)

                if V.statistics:
                    gather_statistics(users, user_group, g_p, live, V)
                    gather_statistics(items, group, g_q, live, V)
                moves = live.to(tl.float32)  # A `where` for each rate costs a fifth more registers.
                p += moves * user_rates.lr * g_p
                b_u += moves * user_rates.bias_lr * (e - reg * b_u)
                change = unless_int8(pick(item_lrs, slot, V), place, V, item_rates.lr) * g_q
                change_rows(items, place, q, change, live, keys, V)
                bias_change = pick(item_bias_lrs, slot, V) * (e - reg * b_i)
                change_bias(items, item, b_i, bias_change, live & biased, V)
                squared_error += tl.where(live, e * e, 0.0)
                slot += V.lanes

            damped, keys = pick(user_dampings, run, V), mix(key, ~(first_run + run + lanes))
            moved = unless_int8(damped, user_place, V) * (p - p_read)
            change_rows(users, user_place, p_read, moved, busy, keys, V)
            change_bias(users, user, b_read, damped * (b_u - b_read), busy & biased, V)
            run += V.lanes

    _add_total(totals + LOSS, squared_error)
    if V.arithmetic == "LossScaled":
        _add_total(totals + OVERFLOWS, overflows)
    if V.arithmetic == "Adaptive":
        for which in tl.static_range(3):
            _add_total(totals + USER_8BIT + which, coarse_steps[which])


@triton.jit
def _add_total(total: tl.tensor, by_lane: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(by_lane).to(tl.float64), sem="relaxed")
