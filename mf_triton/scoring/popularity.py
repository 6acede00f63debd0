"""The baselines that need no training: the most popular items, and each user's own favourites."""

from collections.abc import Sequence

import numpy as np

from mf_triton.scoring.lists import Boosts, ItemSets, Lists, Positions

QUERIES_AT_ONCE = 2**13


def most_popular(counts: np.ndarray, seen: Sequence[ItemSets], n: int) -> Lists:
    """Return each query's n most popular unseen items, with their counts as scores.

    `counts` has each item's number of interactions, and `seen` needs at least one `ItemSets`. All
    queries share one order of the items, so only one sort by popularity is needed.
    """
    order = np.argsort(-counts, kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    n, parts = min(n, len(order)), [Lists.empty()]
    for first in range(0, len(seen[0].starts), QUERIES_AT_ONCE):
        part = slice(first, first + QUERIES_AT_ONCE)
        unseen = _first_unseen(places, [sets.take(part) for sets in seen], n)
        queries, ranks = np.nonzero(unseen < len(order))
        items = order[unseen[queries, ranks]]
        parts.append(Lists(queries + first, items, counts[items].astype(np.float32), ranks + 1))
    return Lists.joined(parts)


def own_favourites(
    owners: Positions,
    items: Positions,
    counts: np.ndarray,
    popularity: np.ndarray,
    left_out: Sequence[ItemSets],
    n: int,
) -> Lists:
    """Return the n items that each query's user has had most often, given their events.

    Ties go to the more popular item, and a list that is short is filled with popular items.
    """
    popular = most_popular(popularity, left_out, n)
    keys = np.append(Boosts.keys_of(owners, items), Boosts.keys_of(popular.queries, popular.items))
    keys, pairs = np.unique(keys, return_inverse=True)
    totals = np.bincount(pairs[: len(owners)], counts, len(keys)).astype(np.float32)
    banned = np.concatenate([Boosts.keys_of(*sets.pairs()) for sets in left_out])
    is_offered = np.isin(keys, banned, invert=True)
    offered = Boosts(keys[is_offered], totals[is_offered])
    queries, items = offered.pairs()
    order = np.lexsort((-popularity[items], -offered.values, queries))
    ranks = np.arange(len(queries)) - np.searchsorted(queries, queries)
    kept = order[ranks < n]
    return Lists(queries[kept], items[kept], offered.values[kept], ranks[ranks < n] + 1)


def _first_unseen(places: Positions, seen: Sequence[ItemSets], n: int) -> Positions:
    """Return the (queries, n) popularity ranks of each query's n most popular unseen items.

    `places` has each item's rank, or place, from 0. Where a query runs out of unseen items, its
    results are `len(places)` or more.
    """
    queries, items = map(np.concatenate, zip(*(sets.pairs() for sets in seen), strict=True))
    counts = np.bincount(queries, minlength=len(seen[0].starts))
    taken, width = places[items], len(places) + 1
    is_early = taken < n + counts[queries]  # Later places cannot affect the first n unseen.
    keys = np.unique((queries * width + taken)[is_early])
    origins = np.arange(len(counts)) * width
    starts = np.searchsorted(keys, origins)
    # For each seen place, count the unseen ones before it. The j-th unseen place is then j plus
    # the number of seen places that have at most j before them.
    unseen_before = keys - (np.arange(len(keys)) - starts[keys // width])
    nth = np.arange(n)
    return nth + np.searchsorted(unseen_before, origins[:, None] + nth, "right") - starts[:, None]
