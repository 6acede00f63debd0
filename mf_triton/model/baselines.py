"""The baselines that need no training: popular items, own favourites, and what followed."""

from collections.abc import Sequence

import numpy as np

from .lists import Boosts, ItemSets, Lists, Positions
from .timelines import Timelines

# The prefixes of their metrics.
BASELINE, RECENT = "popularity_baseline_", "recent_baseline_"
FAVOURITES, FOLLOWED = "favourites_baseline_", "followed_baseline_"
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


def rules_for_a_log(
    popularity: np.ndarray,
    trend: np.ndarray | None,
    own: Timelines | None,
    left_out: Sequence[ItemSets],
    n: int,
) -> dict[str, Lists]:
    """Return the lists of recently popular items and of own favourites, by their prefixes.

    `trend` is each item's recent popularity, or None if the log has no times. `own` has the users'
    events, or is None if the log has no repeats. The rule that needs it is then left out.
    """
    found = {}
    if trend is not None:
        popularity = np.pad(trend, (0, len(popularity) - len(trend)))
        found[RECENT] = most_popular(popularity, left_out, n)
    if own is not None:
        found[FAVOURITES] = own_favourites(
            own.owners(), own.items, own.counts, popularity, left_out, n
        )
    return found


def most_often_followed(
    events: Timelines, own: Timelines, popularity: np.ndarray, left_out: Sequence[ItemSets], n: int
) -> Lists:
    """Return the items that, in `events`, most often followed the last of each user's `own`."""
    (users,) = own.lengths.nonzero()
    wanted = n + np.sum([sets.ends - sets.starts for sets in left_out], axis=0)[users]
    queries, items, counts = _followers_of(events, own.items[own.offsets[users + 1] - 1], wanted)
    return own_favourites(users[queries], items, counts, popularity, left_out, n)


def _followers_of(
    events: Timelines, items: Positions, most: Positions
) -> tuple[Positions, Positions, Positions]:
    """Return what came right after each of these items in the events, and how often.

    The result is parallel arrays of positions in `items`, followers and counts. It has the `most`
    commonest followers of each.
    """
    (at,) = events.since().nonzero()
    keys = Boosts.keys_of(events.items[at], events.items[at + 1])
    keys, counts = np.unique(keys, return_counts=True)
    order = np.lexsort((-counts, keys >> 32))
    starts, ends = (np.searchsorted(keys >> 32, items, side) for side in ("left", "right"))
    queries, places = ItemSets(order, starts, np.minimum(ends, starts + most)).pairs()
    return queries, keys[places] & 0xFFFFFFFF, counts[places]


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
