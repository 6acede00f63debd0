"""Judging a model's top-N lists on held-out pairs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mf_triton.model.factors import Factors
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.lists import ItemSets, Lists
from mf_triton.scoring.popularity import most_popular
from mf_triton.scoring.quality import list_quality

if TYPE_CHECKING:  # A saved model is judged without Numba.
    from mf_triton.data.dataset import HeldOut

BASELINE = "popularity_baseline_"
# Users times items: the most that a run judges, and how many are scored between two looks up.
MOST_SCORES, SCORES_AT_ONCE = 2**33, 2**30
FEWEST_USERS = 1024  # in either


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
    """Judge the model's lists, and the most popular items. Users and items are positions, or -1.

    Without `relevant_from`, every pair is relevant. The lists leave out the `earlier` pairs of
    users and items, as they do those of training. `progress` is told of the lists as they are made.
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
    size = max(FEWEST_USERS, SCORES_AT_ONCE // len(ranker.model.items.ids))
    parts = [Lists.empty()]
    for first in range(0, len(users), size):
        progress(first, len(users))
        part = slice(first, first + size)
        lists = ranker.recommend(users[part], n, banned=banned and banned.take(part))
        parts.append(replace(lists, queries=lists.queries + first))
    return Lists.joined(parts)


def judged_part(model: Factors, part: "HeldOut", times: int = 1) -> "HeldOut":
    """A held-out part; or, if making its lists so many times would take long, some users' of it."""
    most = max(FEWEST_USERS, MOST_SCORES // times // len(model.items.ids))
    users = np.unique(part.users[part.users >= 0])
    if len(users) <= most:
        return part
    return part.select(np.isin(part.users, np.random.default_rng(0).choice(users, most, False)))


def overlap(model: Factors, users: Any, items: Any) -> int:
    """How many of the pairs the model was trained on."""
    known, width = (users >= 0) & (items >= 0), len(model.items.ids)
    asked, owners = np.unique(users[known], return_inverse=True)
    trained, rated = model.rated_by(asked).pairs()
    return int(np.isin(owners * width + items[known], trained * width + rated).sum())
