"""The quality of top-N lists."""

import numpy as np

from mf_triton.scoring.lists import Lists, Positions

METRICS = ("recall", "ndcg")  # those that a run records


def baseline_key(key: str) -> str:
    """Where "most popular" is recorded: `baseline_ndcg` for the test, or `valid_baseline_ndcg`."""
    return key.replace("_", "_baseline_").removeprefix("test_")


def list_quality(
    lists: Lists, owners: Positions, items: Positions, n: int
) -> dict[str, float | None]:
    """Precision, recall and NDCG at n of some lists, as means over the queries in `owners`.

    Query `owners[x]` finds `items[x]` relevant. An item of -1 is a miss.
    """
    if not len(owners):
        return dict.fromkeys(("precision", "recall", "ndcg"))
    owners, items = owners.astype(np.int64), items.astype(np.int64)
    wanted = np.bincount(owners)
    width = max(int(items.max()), int(lists.items.max(initial=0))) + 2
    is_hit = np.isin(lists.queries * width + lists.items, owners * width + items % width)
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
