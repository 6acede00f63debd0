"""Evaluating a model's top-N lists on held-out pairs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mf_triton.model.factors import Factors
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.lists import ItemSets, Lists
from mf_triton.scoring.popularity import most_popular
from mf_triton.scoring.quality import list_quality

if TYPE_CHECKING:  # A saved model is evaluated without Numba.
    from mf_triton.data.dataset import HeldOut

BASELINE = "popularity_baseline_"
# Numbers of scores (users times items): the most that a run evaluates before it samples users, and
# how many are computed between two progress reports.
MOST_SCORES, SCORES_AT_ONCE = 2**33, 2**30
FEWEST_USERS = 1024  # Neither a sample nor a batch is limited to fewer users than this.


def evaluate(
    ranker: Ranker,
    users: Any,
    items: Any,
    values: Any,
    n: int,
    relevant_from: float | None,
    earlier: tuple[Any, Any] | None = None,
    progress: Callable[[int, int], None] = lambda done, users: None,
) -> dict[str, Any]:
    """Return precision, recall and NDCG at n for the model and for the popularity baseline.

    Args:
        users, items: (pairs,) positions in the model, with -1 for an unknown id. Unknown users are
            skipped, and unknown items count as misses.
        values: (pairs,) ratings.
        relevant_from: the lowest relevant rating. With None, every pair is relevant.
        earlier: user and item positions of pairs to leave out of the lists, in addition to the
            training pairs.
        progress: called before each batch with the number of users done and the total.
    """
    model = ranker.model
    relevant = (users >= 0) & (relevant_from is None or values >= relevant_from)
    asked, owners = np.unique(users[relevant], return_inverse=True)
    metrics: dict[str, Any] = {"n": n, "relevant_from": relevant_from, "ranked_users": len(asked)}
    banned = earlier and ItemSets.of_pairs(*earlier, asked)
    seen = [model.rated_by(asked), *([banned] if banned else [])]
    own, popular = (
        _lists(ranker, asked, n, banned, progress),
        most_popular(model.item_counts(), seen, n),
    )
    for prefix, lists in (("", own), (BASELINE, popular)):
        quality = list_quality(lists, owners, items[relevant], n)
        metrics |= {prefix + name: value for name, value in quality.items()}
    return metrics


def _lists(
    ranker: Ranker,
    users: Any,
    n: int,
    banned: ItemSets | None,
    progress: Callable[[int, int], None],
) -> Lists:
    """Return the top-n lists of these user positions, made in batches to report progress."""
    size = max(FEWEST_USERS, SCORES_AT_ONCE // len(ranker.model.items.ids))
    parts = [Lists.empty()]
    for first in range(0, len(users), size):
        progress(first, len(users))
        part = slice(first, first + size)
        lists = ranker.recommend(users[part], n, banned=banned and banned.take(part))
        parts.append(replace(lists, queries=lists.queries + first))
    return Lists.joined(parts)


def judged_part(model: Factors, part: "HeldOut", times: int = 1) -> "HeldOut":
    """Return the held-out pairs to evaluate: all of them, or those of a fixed sample of users.

    Users are sampled if making all their lists `times` times would exceed `MOST_SCORES` scores.
    """
    most = max(FEWEST_USERS, MOST_SCORES // times // len(model.items.ids))
    users = np.unique(part.users[part.users >= 0])
    if len(users) <= most:
        return part
    return part.select(np.isin(part.users, np.random.default_rng(0).choice(users, most, False)))


def overlap(model: Factors, users: Any, items: Any) -> int:
    """Return how many of these pairs of user and item positions the model was trained on."""
    known, width = (users >= 0) & (items >= 0), len(model.items.ids)
    asked, owners = np.unique(users[known], return_inverse=True)
    trained, rated = model.rated_by(asked).pairs()
    return int(np.isin(owners * width + items[known], trained * width + rated).sum())
