"""Compiled passes over all the ratings: counting, grouping by user, finding repeats."""

from dataclasses import replace
from typing import Any

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.data.ratings import Ratings, select
from mf_triton.errors import UserError


@compiled
def count(codes: Any, size: int, chosen: Any = None) -> Any:
    """How often each code occurs, among the chosen positions if there is such a mask."""
    counts = np.zeros(size, np.int64)
    for at in range(len(codes)):
        if chosen is None or chosen[at]:
            counts[codes[at]] += 1
    return counts


def offsets_of(counts: Any) -> Any:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


@compiled
def _order_by(codes: Any, offsets: Any) -> Any:
    order, cursors = np.empty(len(codes), np.int32), offsets[:-1].copy()
    for at, code in enumerate(codes):
        order[cursors[code]] = at
        cursors[code] += 1
    return order


def order_by(codes: Any, size: int) -> tuple[Any, Any]:
    """A stable order that brings equal codes together, and where each code's range starts."""
    offsets = offsets_of(count(codes, size))
    return _order_by(codes, offsets), offsets


@compiled
def gather_by_user(
    users: Any, items: Any, values: Any, chosen: Any, starts: Any, item_codes: Any, total: int
) -> Any:
    """The chosen ratings' new item codes and values, with each user's from `starts[user]` on."""
    grouped_items, grouped_values = np.empty(total, np.int32), np.empty(total, np.float32)
    cursors = starts.copy()
    for at, user in enumerate(users):
        if chosen[at]:
            grouped_items[cursors[user]] = item_codes[items[at]]
            grouped_values[cursors[user]] = values[at]
            cursors[user] += 1
    return grouped_items, grouped_values


@compiled
def _repeats(order: Any, offsets: Any, items: Any, item_count: int, backwards: bool) -> Any:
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
    """A number from 0 for each rating, which the repeats of its pair share."""
    by_user = order_by(ratings.users, len(ratings.user_ids))
    return _pair_numbers(*by_user, ratings.items, len(ratings.item_ids))


def deciding_rows(ratings: Ratings, keep: str) -> Any:
    """For each rating, the position of the one of its pair that `dataset.duplicates` keeps."""
    positions = np.arange(len(ratings), dtype=np.int32)
    if keep not in ("first", "last"):
        return positions
    pairs = pair_numbers(ratings)
    kept = np.empty(pairs.max() + 1, np.int32)
    kept[pairs] = positions
    (np.minimum if keep == "first" else np.maximum).at(kept, pairs, positions)
    return kept[pairs]


def settle_repeats(ratings: Ratings, keep: str) -> Ratings:
    """Count the repeated pairs, and deal with them as `dataset.duplicates` says.

    The one that is kept of a pair's events has the sum of their counts.
    """
    order, offsets = order_by(ratings.users, len(ratings.user_ids))
    repeated = _repeats(order, offsets, ratings.items, len(ratings.item_ids), keep == "last")
    ratings = replace(ratings, duplicates=int(np.count_nonzero(repeated)))
    if not ratings.duplicates or keep == "keep":
        return ratings
    if keep == "error":
        at = repeated.argmax()
        user, item = ratings.user_ids[ratings.users[at]], ratings.item_ids[ratings.items[at]]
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
    """For ratings grouped by user, where each wanted pair is, or -1.

    `wanted` is the `order_by` of the wanted pairs' users.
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
