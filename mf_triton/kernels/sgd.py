"""The SGD kernel. Each program takes chunks in turn; each lane of a chunk is one user's run."""

import triton
import triton.language as tl

from mf_triton.kernels.arithmetic import adaptive, count_8bit, fixed_point, loss_scaled
from mf_triton.kernels.index_cache import load_cache, locate, look_up, pick
from mf_triton.kernels.layout import Runs
from mf_triton.kernels.quantisers import fresh_quantiser
from mf_triton.kernels.rounding import mix
from mf_triton.kernels.rows import (
    Side,
    change_bias,
    change_rows,
    gather_statistics,
    load_record,
    load_rows,
)
from mf_triton.kernels.tiles import by_lane, lane_zeros, row_sum
from mf_triton.kernels.variant import ADAPTIVE, FIXED_POINT, LOSS_SCALED, PLAIN
from mf_triton.precision import step as tally

SQUARED_ERROR = tl.constexpr(tally.SQUARED_ERROR)
OVERFLOWS = tl.constexpr(tally.OVERFLOWS)
USER_8BIT = tl.constexpr(tally.USER_8BIT)


@triton.jit(do_not_specialize=["first", "end", "eager_end", "run_length", "key"])
def sgd_kernel(
    runs: Runs,
    order: tl.tensor,  # the epoch's order of chunks, of which this launch takes first to end
    first: tl.int32,
    end: tl.int32,
    eager_end: tl.int32,
    run_length: tl.int32,
    key: tl.int32,
    users: Side,
    items: Side,
    totals: tl.tensor,
    lr: tl.float32,
    bias_lr: tl.float32,
    reg: tl.float32,
    constants: tl.tuple,  # the arithmetic's own three
    V: tl.constexpr,
) -> None:
    user_cache, item_cache = load_cache(users.groups, V), load_cache(items.groups, V)
    lanes, slots = tl.arange(0, V.lanes), tl.arange(0, V.steps * V.lanes)
    zeros = lane_zeros(V)
    squared_error, overflows, coarse_steps = zeros, zeros, (zeros, zeros, zeros)
    quantisers = fresh_quantiser(V), fresh_quantiser(V), fresh_quantiser(V)

    turn = first + tl.program_id(0)
    while turn < end:
        run = tl.load(order + turn).to(tl.int64) * V.lanes
        start = run * run_length

        # The index cache is consulted once, for all the rows of the chunk.
        chunk_items = tl.load(runs.items + start + slots, slots < run_length * V.lanes, 0)
        found_items = look_up(item_cache, tl.maximum(chunk_items, 0), V)
        found_users = look_up(user_cache, tl.load(runs.users + run + lanes), V)

        user = tl.load(runs.users + run + by_lane(lanes))
        found = by_lane(found_users[0]), by_lane(found_users[1])
        user_group, user_place = locate(users.groups, found, user, V)
        p_read = load_rows(users, user_place, V)
        b_read, user_damping = load_record(users, user)
        p, b_u = p_read, b_read

        slot = 0
        while slot < run_length * V.lanes:
            at = start + slot + by_lane(lanes)
            item, r, keys = tl.load(runs.items + at), tl.load(runs.ratings + at), mix(key, at)
            live, item = item >= 0, tl.maximum(item, 0)  # padding reads row 0, and moves nothing
            group, place = locate(items.groups, pick(found_items, slot + lanes), item, V)
            q = load_rows(items, place, V)
            b_i, damping = load_record(items, item)

            if V.arithmetic == PLAIN:
                e = r - (row_sum(p * q) + b_u + b_i)
                g_p = e * q - reg * p
                g_q = e * p - reg * q
            elif V.arithmetic == LOSS_SCALED:
                e, g_p, g_q, overflowed = loss_scaled(p, q, r, b_u + b_i, reg, constants[0], V)
                overflows += live & overflowed
            elif V.arithmetic == FIXED_POINT:
                e, g_p, g_q = fixed_point(p, q, r, b_u + b_i, reg, constants[0], keys, V)
            else:
                rules = constants[0], constants[1], constants[2], turn < eager_end, live
                e, g_p, g_q, quantisers = adaptive(
                    p, q, r, b_u + b_i, reg, quantisers, rules, keys, V
                )
                coarse_steps = count_8bit(coarse_steps, quantisers, live)

            if V.statistics:
                gather_statistics(users, user_group, g_p, live, V)
                gather_statistics(items, group, g_q, live, V)
            p += tl.where(live, lr, 0.0) * g_p
            b_u += tl.where(live, bias_lr, 0.0) * (e - reg * b_u)
            change_rows(items, place, q, damping * lr * g_q, live, keys, V)
            change_bias(
                items, item, b_i, damping * bias_lr * (e - reg * b_i), live & (bias_lr > 0), V
            )
            squared_error += tl.where(live, e * e, 0.0)
            slot += V.lanes

        live = tl.load(runs.items + start + by_lane(lanes)) >= 0
        keys = mix(key, ~(run + by_lane(lanes)))
        change_rows(users, user_place, p_read, user_damping * (p - p_read), live, keys, V)
        change_bias(users, user, b_read, user_damping * (b_u - b_read), live & (bias_lr > 0), V)
        turn += tl.num_programs(0)

    _add_total(totals + SQUARED_ERROR, squared_error)
    if V.arithmetic == LOSS_SCALED:
        _add_total(totals + OVERFLOWS, overflows)
    if V.arithmetic == ADAPTIVE:
        for which in tl.static_range(3):
            _add_total(totals + USER_8BIT + which, coarse_steps[which])


@triton.jit
def _add_total(total: tl.tensor, by_lane: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(by_lane).to(tl.float64), sem="relaxed")
