"""Compiled passes over all the ratings: numbering ids, ordering by user, finding repeats.

Throughout, `codes` is an (n,) int32 array of values below `size`. `order` and `offsets` are the
arrays that `order_by` returns.
"""

from dataclasses import replace

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.data.peers import ALONE, Peers
from mf_triton.data.ratings import Ratings, select
from mf_triton.errors import UserError
from mf_triton.machine import in_threads, usable_cores
from mf_triton.ops.grouping import FOR_A_THREAD, Columns, equal_slices, group_columns, offsets_of
from mf_triton.pieces import read_only

BATCH = 2**22  # rows
DIGIT_ZERO = ord("0")  # Numba is slow to compile a call of `ord`.


@compiled
def plain_numbers(text: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Parse strings to int64, giving -1 for any that is not up to nine digits with no leading zero.

    `text` and `ends` are an Arrow string array's uint8 bytes and its (strings + 1,) int64 offsets.
    """
    numbers = np.empty(len(ends) - 1, np.int64)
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
def number_in_order(
    values: np.ndarray, table: np.ndarray, known: int, codes: np.ndarray, new: np.ndarray
) -> int:
    """Write to `codes` a code for each int64 value, from 0 in order of first appearance.

    `table[value]` holds the value's code plus 1, or 0 if it has none yet, and `known` is the number
    of codes given out so far. Values that get a code are written to `new`. Return their number, or
    -1 if a value is outside the table, which is then of no further use.
    """
    added = 0
    for at in range(len(values)):
        value = np.uint64(values[at])
        if value >= np.uint64(len(table)):
            return -1
        if table[value] == 0:
            new[added] = value
            added += 1
            table[value] = known + added
        codes[at] = table[value] - 1
    return added


def order_by(codes: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts the codes stably, and where each code's range starts in it.

    The order is (n,) int32, and the offsets are (size + 1,) int64.
    """
    counts, (order,) = group_columns(codes, size, [np.arange(len(codes), dtype=np.int32)])
    return order, offsets_of(counts)


def items_by_user(ratings: Ratings) -> tuple[np.ndarray, np.ndarray]:
    """Return where each user's ratings start, and the ratings' items grouped by user."""
    counts, (items,) = group_columns(ratings.users, len(ratings.user_ids), [ratings.items])
    return offsets_of(counts), items


def any_repeat(parts: list[tuple[np.ndarray, np.ndarray]], size: int) -> bool:
    """Return whether any owner has a code twice, within one of the parts or across them.

    Each part is its owners' offsets, and its codes grouped by owner.
    """
    offsets, codes = (tuple(map(read_only, column)) for column in zip(*parts, strict=True))
    shares = equal_slices(len(offsets[0]) - 1, min(usable_cores(), len(codes[0]) // FOR_A_THREAD))
    return any(in_threads(lambda x: _any_repeat(offsets, codes, x.start, x.stop, size), shares))


@compiled
def _any_repeat(offsets: Columns, codes: Columns, first: int, end: int, size: int) -> bool:
    last_owner, found = np.full(size, -1, np.int32), False
    for owner in range(first, end):
        for part in range(len(codes)):
            for code in codes[part][offsets[part][owner] : offsets[part][owner + 1]]:
                found |= last_owner[np.uint32(code)] == owner
                last_owner[np.uint32(code)] = owner
    return found


def _has_repeats(ratings: Ratings) -> bool:
    """Return whether a pair repeats. Rows that are in the order of either side are not grouped."""
    sides = (ratings.users, len(ratings.user_ids)), (ratings.items, len(ratings.item_ids))
    for (owners, count), (codes, size) in (sides, sides[::-1]):
        if _ascends(owners):
            starts = np.searchsorted(owners, np.arange(count + 1, dtype=owners.dtype))
            return any_repeat([(starts, codes)], size)
    return any_repeat([items_by_user(ratings)], len(ratings.item_ids))


def _ascends(codes: np.ndarray) -> bool:
    batches = (codes[first : first + BATCH + 1] for first in range(0, len(codes), BATCH))
    return all((batch[1:] >= batch[:-1]).all() for batch in batches)


@compiled
def _repeats(
    order: np.ndarray, offsets: np.ndarray, items: np.ndarray, item_count: int, backwards: bool
) -> np.ndarray:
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
def _pair_numbers(
    order: np.ndarray, offsets: np.ndarray, items: np.ndarray, item_count: int
) -> np.ndarray:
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


def pair_numbers(ratings: Ratings) -> np.ndarray:
    """Number the distinct (user, item) pairs from 0, and return each rating's int32 number."""
    by_user = order_by(ratings.users, len(ratings.user_ids))
    return _pair_numbers(*by_user, ratings.items, len(ratings.item_ids))


def by_user_in_time(ratings: Ratings) -> tuple[np.ndarray, np.ndarray]:
    """Return `order_by` for the users, with each user's ratings in order of time.

    If there are no times, the ratings stay in the order in which they were read.
    """
    if ratings.times is None:
        return order_by(ratings.users, len(ratings.user_ids))
    in_time = np.argsort(ratings.times, kind="stable").astype(np.int32)
    order, offsets = order_by(ratings.users[in_time], len(ratings.user_ids))
    return in_time[order], offsets


def deciding_rows(ratings: Ratings, keep: str) -> np.ndarray:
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
    if not peers.sum(_has_repeats(ratings)):  # Asking is far quicker than finding them.
        return replace(ratings, duplicates=0)
    # An error names the first repeat in the file, whether or not the times were read.
    order, offsets = by_user_in_time(replace(ratings, times=None) if keep == "error" else ratings)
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
def locate_pairs(
    offsets: np.ndarray,
    items: np.ndarray,
    item_count: int,
    wanted: Columns,
    wanted_items: np.ndarray,
) -> np.ndarray:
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
