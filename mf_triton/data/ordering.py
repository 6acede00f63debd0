"""Compiled passes over all the ratings: counting, grouping by user, finding repeats.

Throughout, `codes` is an (n,) int32 array of values below `size`, and `chosen` is an (n,) mask of
the rows to use, or None for all. `order` and `offsets` are the arrays that `order_by` returns.
"""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import Ratings, select
from mf_triton.errors import UserError
from mf_triton.machine import in_threads, usable_cores

BATCH, BUCKETS = 2**22, 128  # the most rows in a batch of `_scatter`, and its buckets
# A thread gets at least FOR_A_THREAD codes, and at least CODES_TO_A_COUNT for each of its counters.
FOR_A_THREAD, CODES_TO_A_COUNT = 2**20, 8
DIGIT_ZERO = ord("0")  # Numba is slow to compile a call of `ord`.


def count(codes: Any, size: int, chosen: Any = None) -> Any:
    """Return how often each code occurs in the chosen rows, as a (size,) int64 array."""
    return sum(_counts_by_thread(codes, size, chosen)[1])


def _counts_by_thread(codes: Any, size: int, chosen: Any) -> tuple[list[slice], list[Any]]:
    """Count equal slices of the codes in threads, and return the slices and each one's counts.

    The number of threads is limited so that their counts take little memory beside the codes.
    """
    threads = max(1, min(usable_cores(), len(codes) // max(FOR_A_THREAD, CODES_TO_A_COUNT * size)))
    parts = [
        slice(len(codes) * n // threads, len(codes) * (n + 1) // threads) for n in range(threads)
    ]
    return parts, in_threads(
        lambda x: _count(codes[x], size, None if chosen is None else chosen[x]), parts
    )


@compiled
def _count(codes: Any, size: int, chosen: Any) -> Any:
    counts = np.zeros(size, np.int64)
    for at in range(len(codes)):
        if chosen is None or chosen[at]:
            counts[codes[at]] += 1
    return counts


@compiled
def plain_numbers(text: Any, ends: Any) -> Any:
    """Parse strings to int32, giving -1 for any that is not up to nine digits with no leading zero.

    `text` and `ends` are an Arrow string array's uint8 bytes and its (strings + 1,) int64 offsets.
    """
    numbers = np.empty(len(ends) - 1, np.int32)
    for at in range(len(numbers)):
        start, size, value = np.uint64(ends[at]), ends[at + 1] - ends[at], 0
        plain = size == 1 or (1 < size <= 9 and text[start] != DIGIT_ZERO)
        for place in range(size if plain else 0):
            digit = text[start + np.uint64(place)] - DIGIT_ZERO
            plain &= (digit >= 0) & (digit <= 9)
            value = 10 * value + digit
        numbers[at] = value if plain else -1
    return numbers


@compiled
def number_in_order(values: Any, table: Any, known: int) -> int:
    """Replace each value, in place, by a code from 0 in order of first appearance.

    `table[value]` holds the value's code plus 1, or 0 if it has none yet. `known` is the number of
    codes given out so far, and the new number is returned.
    """
    for at, value in enumerate(values):
        if table[value] == 0:
            known += 1
            table[value] = known
        values[at] = table[value] - 1
    return known


def offsets_of(counts: Any) -> Any:
    """Return where each group starts, followed by the total, as (groups + 1,) int64."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def group_columns(
    codes: Any, size: int, columns: list[Any], chosen: Any = None
) -> tuple[Any, list[Any]]:
    """Sort the chosen rows of `columns` by code, and return each code's count and the new columns.

    The columns must have 4-byte values. The sort is stable: each thread takes a slice of the rows,
    and writes a code's rows after those from the slices before.
    """
    parts, cursors = _counts_by_thread(codes, size, chosen)
    counts: Any = sum(cursors)
    ends = offsets_of(counts)[:-1]
    for own in cursors:
        ends += own
        np.subtract(ends, own, out=own)
    grouped = [np.empty(counts.sum(), column.dtype) for column in columns]

    def scatter(task: tuple[int, int]) -> None:
        part, values, into = parts[task[0]], columns[task[1]], grouped[task[1]]
        mask = None if chosen is None else chosen[part]
        _scatter(
            codes[part],
            cursors[task[0]].copy(),
            values[part].view(np.int32),
            mask,
            into.view(np.int32),
        )

    in_threads(scatter, product(range(len(parts)), range(len(columns))))
    return counts, grouped


def group_by(codes: Any, offsets: Any) -> Any:
    """Return the rows' positions sorted stably by code, given where each code's range starts."""
    grouped = np.empty(offsets[-1], np.int32)  # NumPy asks for huge pages, which Numba does not.
    _scatter(codes, offsets.copy(), None, None, grouped)
    return grouped


@compiled
def _scatter(codes: Any, cursors: Any, values: Any, chosen: Any, grouped: Any) -> None:
    """Write each chosen row's value to `grouped` at its code's cursor, and advance that cursor.

    `values` and `grouped` are int32; if `values` is None, the row's position is written. Each batch
    is first sorted roughly into buckets, which halves the time, since far writes miss the TLB.
    """
    shift = max(0, int(np.log2(len(cursors) / BUCKETS)) + 1)
    size = min(BATCH, len(codes) // 4 + 1)  # so that all the threads' buffers stay small
    rough, index = np.empty((size, 2), np.int32), np.uint64  # Indices are never negative.
    for start in range(0, len(codes), size):
        batch, ends = codes[start : start + size], np.zeros(BUCKETS + 1, np.int64)
        for at, code in enumerate(batch):
            ends[index(code >> shift) + index(1)] += chosen is None or chosen[index(start + at)]
        for bucket in range(BUCKETS):
            ends[bucket + 1] += ends[bucket]
        for at, code in enumerate(batch):
            if chosen is None or chosen[index(start + at)]:
                place = index(ends[index(code >> shift)])
                rough[place, 0] = code
                rough[place, 1] = start + at if values is None else values[index(start + at)]
                ends[index(code >> shift)] += 1
        for at in range(ends[-1]):
            code = index(rough[at, 0])
            grouped[index(cursors[code])] = rough[at, 1]
            cursors[code] += 1


@compiled
def copy_users(source: Any, users: Any, to: int, items: Any, values: Any) -> None:
    """Copy the ratings of `users` into `items` and `values`, starting at the position `to`.

    `source` is a `Split`'s offsets, items and values.
    """
    offsets, all_items, all_values = source
    for user in users:
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            items[np.uint64(to)], values[np.uint64(to)] = all_items[at], all_values[at]
            to += 1


def order_by(codes: Any, size: int) -> tuple[Any, Any]:
    """Return the order that sorts the codes stably, and where each code's range starts in it.

    The order is (n,) int32, and the offsets are (size + 1,) int64.
    """
    offsets = offsets_of(count(codes, size))
    return group_by(codes, offsets), offsets


@compiled
def _any_repeat(grouped_items: Any, offsets: Any, item_count: int) -> bool:
    """Return whether any user has an item twice. The items must be grouped by user."""
    last_user = np.full(item_count, -1, np.int32)
    for user in range(len(offsets) - 1):
        for item in grouped_items[offsets[user] : offsets[user + 1]]:
            if last_user[item] == user:
                return True
            last_user[item] = user
    return False


@compiled
def _repeats(order: Any, offsets: Any, items: Any, item_count: int, backwards: bool) -> Any:
    """Return a mask of the ratings whose pair already came earlier in `order`.

    With `backwards`, mark those whose pair comes again later instead.
    """
    repeated, last_user = np.zeros(len(items), np.bool_), np.full(item_count, -1, np.int32)
    for user in range(len(offsets) - 1):
        positions = order[offsets[user] : offsets[user + 1]]
        for at in positions[:: -1 if backwards else 1]:
            if last_user[items[at]] == user:
                repeated[at] = True
            last_user[items[at]] = user
    return repeated


@compiled
def _pair_numbers(order: Any, offsets: Any, items: Any, item_count: int) -> Any:
    """Number the distinct pairs from 0, and return each rating's number. `order` is by user."""
    numbers, latest, pairs = np.empty(len(items), np.int32), np.full(item_count, -1, np.int32), 0
    for user in range(len(offsets) - 1):
        first = pairs
        for at in order[offsets[user] : offsets[user + 1]]:
            if latest[items[at]] < first:
                latest[items[at]] = pairs
                pairs += 1
            numbers[at] = latest[items[at]]
    return numbers


def pair_numbers(ratings: Ratings) -> Any:
    """Number the distinct (user, item) pairs from 0, and return each rating's int32 number."""
    by_user = order_by(ratings.users, len(ratings.user_ids))
    return _pair_numbers(*by_user, ratings.items, len(ratings.item_ids))


def by_user_in_time(ratings: Ratings) -> tuple[Any, Any]:
    """Return `order_by` for the users, with each user's ratings in order of time.

    If there are no times, the ratings stay in the order in which they were read.
    """
    if ratings.times is None:
        return order_by(ratings.users, len(ratings.user_ids))
    in_time = np.argsort(ratings.times, kind="stable").astype(np.int32)
    order, offsets = order_by(ratings.users[in_time], len(ratings.user_ids))
    return in_time[order], offsets


def deciding_rows(ratings: Ratings, keep: str) -> Any:
    """Return, for each rating, the position of the rating that is kept for its pair.

    `keep` is `dataset.duplicates`. Unless it is "first" or "last", each rating stands for itself.
    """
    if keep not in ("first", "last"):
        return np.arange(len(ratings), dtype=np.int32)
    by_user = *by_user_in_time(ratings), ratings.items, len(ratings.item_ids)
    pairs, kept = _pair_numbers(*by_user), np.flatnonzero(~_repeats(*by_user, keep == "last"))
    of_pair = np.empty(len(kept), np.int32)
    of_pair[pairs[kept]] = kept
    return of_pair[pairs]


def settle_repeats(ratings: Ratings, keep: str, peers: Peers = ALONE) -> Ratings:
    """Count the repeated pairs, and treat them as `keep`, which is `dataset.duplicates`, says.

    For events, the row that is kept for a pair gets the sum of that pair's counts.
    """
    counts, (items,) = group_columns(ratings.users, len(ratings.user_ids), [ratings.items])
    offsets = offsets_of(counts)
    # Asking whether there are any is far quicker than finding them.
    if not peers.sum(_any_repeat(items, offsets, len(ratings.item_ids))):
        return replace(ratings, duplicates=0)
    del items
    order = by_user_in_time(ratings)[0]
    repeated = _repeats(order, offsets, ratings.items, len(ratings.item_ids), keep == "last")
    ratings = replace(ratings, duplicates=int(peers.sum(np.count_nonzero(repeated))))
    if keep == "keep":
        return ratings
    if keep == "error":
        first = select(ratings, np.flatnonzero(repeated)[:1])
        places = [0] if first.positions is None else first.positions
        own = zip(places, *first.to_arrow().to_pydict().values(), strict=True)
        _, user, item, _ = min(row for found in peers.gather([*own]) for row in found)
        raise UserError(
            f"{ratings.duplicates:,} ratings repeat a pair, the first being user {user} and item "
            f"{item}. Remove them, or set dataset.duplicates to last, first or keep."
        )
    settled = select(ratings, ~repeated)
    if ratings.implicit:
        numbers = _pair_numbers(order, offsets, ratings.items, len(ratings.item_ids))
        settled.values[:] = np.bincount(numbers, ratings.values)[numbers[~repeated]]
    return settled


@compiled
def locate_pairs(offsets: Any, items: Any, item_count: int, wanted: Any, wanted_items: Any) -> Any:
    """Return each wanted pair's position among ratings that are grouped by user, or -1.

    `offsets` and `items` are the ratings, as in a `Split`. `wanted` is what `order_by` returns for
    the wanted pairs' users, and `wanted_items` holds their items.
    """
    order, wanted_offsets = wanted
    found, seen_at = np.full(len(order), -1, np.int64), np.full(item_count, -1, np.int64)
    for user in range(len(offsets) - 1):
        for at in range(offsets[user], offsets[user + 1]):
            seen_at[items[at]] = at
        for pair in order[wanted_offsets[user] : wanted_offsets[user + 1]]:
            if seen_at[wanted_items[pair]] >= offsets[user]:
                found[pair] = seen_at[wanted_items[pair]]
    return found
