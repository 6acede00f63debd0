"""Evaluating a model's top-N lists on held-out pairs, beside those of simple rules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings
from mf_triton.data.timelines import Timelines
from mf_triton.model import tastes
from mf_triton.model.factors import Factors
from mf_triton.model.history import as_history
from mf_triton.model.ranking import Ranker
from mf_triton.scoring.lists import ItemSets, Lists, Positions
from mf_triton.scoring.popularity import most_popular, own_favourites
from mf_triton.scoring.quality import list_quality, list_reach
from mf_triton.storage.matrices import Floats

BASELINE, RECENT, FAVOURITES = "popularity_baseline_", "recent_baseline_", "favourites_baseline_"
# Numbers of scores (users times items): the most that a run evaluates before it samples users, and
# how many are computed between two progress reports.
MOST_SCORES, SCORES_AT_ONCE = 2**33, 2**30
FEWEST_USERS = 1024  # Neither a sample nor a batch is limited to fewer users than this.
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """The users whose lists are judged, and the items that they went on to pick.

    Attributes:
        users: their positions in the model, with -1 for each newcomer.
        owners, items: item `items[x]` is relevant to `users[owners[x]]`. An unknown item is -1.
        banned: items that each user's list leaves out, beside their own.
        history: each user's events between training and the trial.
    """

    users: Positions
    owners: Positions
    items: Positions
    banned: ItemSets | None = None
    history: Timelines | None = None

    @classmethod
    def of_known(
        cls, users: Positions, items: Positions, banned: tuple[Any, Any] | None = None
    ) -> Self:
        """Return the trial of some pairs of positions, without those of unknown users.

        `banned` has the user and item positions of pairs to leave out of the lists.
        """
        asked, owners = np.unique(users[users >= 0], return_inverse=True)
        return cls(asked, owners, items[users >= 0], banned and ItemSets.of_pairs(*banned, asked))

    @classmethod
    def of_pairs(
        cls,
        model: Factors,
        pairs: Ratings,
        *,
        newcomers: bool,
        banned: tuple[pa.Array, pa.Array] | None = None,
        history: Ratings | None = None,
    ) -> Self:
        """Return the trial of some distinct pairs. `banned` has the ids of pairs to leave out.

        A user whom the model does not know counts with `newcomers`, or if they have a history.
        """
        found = find(pairs.user_ids, model.users.ids)
        counts = (found >= 0) | newcomers
        if history is not None:
            counts |= find(pairs.user_ids, history.user_ids) >= 0
        kept = counts[pairs.users]
        codes, owners = np.unique(pairs.users[kept], return_inverse=True)
        ids, items = pairs.user_ids.take(codes), find(pairs.item_ids, model.items.ids)
        left_out = banned and ItemSets.of_pairs(
            find(banned[0], ids), find(banned[1], model.items.ids), np.arange(len(ids))
        )
        events = None if history is None else as_history(model, history, ids)
        return cls(found[codes], owners, items[pairs.items[kept]], left_out, events)

    def sample(self, most: int) -> "Trial":
        """Return the trial of a fixed sample of `most` users, or of all if there are no more."""
        if len(self.users) <= most:
            return self
        chosen = np.sort(np.random.default_rng(0).choice(len(self.users), most, False))
        kept = np.isin(self.owners, chosen)
        return Trial(
            self.users[chosen],
            np.searchsorted(chosen, self.owners[kept]),
            self.items[kept],
            self.banned and self.banned.take(chosen),
            self.history and self.history.take(chosen),
        )

    def affordable(self, model: Factors, times: int = 1) -> "Trial":
        """Return a sample, if making all the lists `times` times would exceed `MOST_SCORES`."""
        return self.sample(max(FEWEST_USERS, MOST_SCORES // times // len(model.items.ids)))

    def left_out(self, model: Factors, *, repeats: bool) -> list[ItemSets]:
        """Return what each user's list may not have. With `repeats` it may have their own items."""
        nothing = ItemSets.of_rows(model.rated_offsets, model.rated_items, 0 * self.users - 1)
        own = [nothing] if repeats else tastes.seen(model, self.users, self.history)
        return [*own, self.banned] if self.banned else own

    def judge(self, model: Factors, lists: Lists, n: int, prefix: str = "") -> Metrics:
        """Return the accuracy and the reach of these users' lists, with a prefix on each key."""
        found = list_quality(lists, self.owners, self.items, n)
        found |= list_reach(lists, model.popularity)
        return {prefix + name: value for name, value in found.items()}


def evaluate(
    ranker: Ranker,
    trial: Trial,
    n: int,
    progress: Callable[[int, int], None] = lambda done, users: None,
) -> Metrics:
    """Return the metrics at n of the model's lists, and of the most popular items.

    `progress` is called before each batch with the number of users done and the total.
    """
    model = ranker.model
    popular = most_popular(model.popularity, trial.left_out(model, repeats=model.offers_repeats), n)
    return {
        "ranked_users": len(trial.users),
        **trial.judge(model, lists_of(ranker, trial, n, progress), n),
        **trial.judge(model, popular, n, BASELINE),
    }


def evaluate_rules(
    model: Factors, trial: Trial, n: int, trend: Floats | None, own: Timelines | None
) -> Metrics:
    """Return the metrics at n of two rules for a log: recently popular items, and own favourites.

    `trend` is each item's recent popularity, or None if the log has no times. `own` has the trial's
    users' training events, or is None if the log has no repeats. The rules then leave those out.
    """
    metrics: Metrics = {}
    left_out = trial.left_out(model, repeats=own is not None)
    if trend is not None:
        trend = np.pad(trend, (0, len(model.items.ids) - len(trend)))
        metrics |= trial.judge(model, most_popular(trend, left_out, n), n, RECENT)
    if own is not None:
        own = own.followed_by(trial.history) if trial.history else own
        popularity = model.popularity if trend is None else trend
        lists = own_favourites(own.owners(), own.items, own.counts, popularity, left_out, n)
        metrics |= trial.judge(model, lists, n, FAVOURITES)
    return metrics


def lists_of(
    ranker: Ranker,
    trial: Trial,
    n: int,
    progress: Callable[[int, int], None] = lambda done, users: None,
) -> Lists:
    """Return the top-n lists of a trial's users, made in batches to report progress."""
    size = max(FEWEST_USERS, SCORES_AT_ONCE // len(ranker.model.items.ids))
    parts, count = [Lists.empty()], len(trial.users)
    for first in range(0, count, size):
        progress(first, count)
        part = np.arange(first, min(first + size, count))
        banned = trial.banned and trial.banned.take(part)
        history = trial.history and trial.history.take(part)
        lists = ranker.recommend(trial.users[part], n, banned=banned, history=history)
        parts.append(replace(lists, queries=lists.queries + first))
    return Lists.joined(parts)


def overlap(model: Factors, users: Any, items: Any) -> int:
    """Return how many of these pairs of user and item positions the model was trained on."""
    known, width = (users >= 0) & (items >= 0), len(model.items.ids)
    asked, owners = np.unique(users[known], return_inverse=True)
    trained, rated = model.rated_by(asked).pairs()
    return int(np.isin(owners * width + items[known], trained * width + rated).sum())
