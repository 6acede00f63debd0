"""The quality of top-N lists."""

from typing import Any

import numpy as np

from .lists import Lists, Positions

METRICS = ("recall", "ndcg")  # the list metrics that a training run records in every epoch
REACH = ("coverage", "mean_popularity")  # and those that it adds at its end
POPULAR = "most popular"
RULES = {  # the baselines for a log, beside the most popular items
    "recent": "recently popular",
    "favourites": "own favourites",
    "followed": "what most often followed",
}


def baseline_key(key: str) -> str:
    """Return the key under which the popularity baseline's value of a metric is recorded.

    For example, `test_ndcg` gives `baseline_ndcg`, and `valid_ndcg` gives `valid_baseline_ndcg`.
    """
    return key.replace("_", "_baseline_", 1).removeprefix("test_")


def strongest_baseline(metrics: dict[str, Any], part: str) -> tuple[str, str] | None:
    """Return the name of the baseline with the best NDCG on a part, and the start of its keys.

    The rules for a log do not count if they were judged on other events than the part's own.
    """
    starts = {POPULAR: baseline_key(f"{part}_")}
    if f"{part}_later_ndcg" not in metrics:
        starts |= {name: baseline_key(f"{part}_{rule}_") for rule, name in RULES.items()}
    judged = [x for x in starts.items() if metrics.get(x[1] + "ndcg") is not None]
    return max(judged, key=lambda baseline: metrics[baseline[1] + "ndcg"], default=None)


def list_quality(
    lists: Lists, owners: Positions, items: Positions, n: int
) -> dict[str, float | None]:
    """Return precision, recall and NDCG at n, averaged over the queries that are in `owners`.

    Item `items[x]` is relevant to query `owners[x]`. An item of -1, which the model does not know,
    counts as a miss. If there are no relevant pairs, every metric is None.
    """
    if not len(owners):
        return dict.fromkeys(("precision", "recall", "ndcg"))
    wanted, is_hit = np.bincount(owners), lists.hits(owners, items)
    longest = min(n, max(lists.ranks.max(initial=0), wanted.max()))
    discounts = 1 / np.log2(np.arange(longest) + 2)
    asked, hit_by = np.flatnonzero(wanted), lists.queries[is_hit]
    hits = np.bincount(hit_by, minlength=len(wanted))[asked]
    gains = np.bincount(hit_by, discounts[lists.ranks[is_hit] - 1], len(wanted))[asked]
    ideal = discounts.cumsum()[np.minimum(wanted[asked], longest) - 1]
    return {
        "precision": float(hits.mean() / n),
        "recall": float(np.mean(hits / wanted[asked])),
        "ndcg": float(np.mean(gains / ideal)),
    }


def list_reach(lists: Lists, popularity: Positions) -> dict[str, float | None]:
    """Return the share of the catalogue that is in any list, and an entry's mean popularity.

    `popularity` is each item's number of users in training.
    """
    if not len(lists.items):
        return dict.fromkeys(REACH)
    return {
        "coverage": int(np.count_nonzero(np.bincount(lists.items))) / len(popularity),
        "mean_popularity": float(popularity[lists.items].mean()),
    }
