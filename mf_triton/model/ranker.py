"""Recommendations and similar items, by position among the model's ids."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .base import Model
from .host import HostScorer
from .lists import Filters, ItemSets, Lists, Positions, ScorerMaker
from .matrices import Matrix
from .timelines import Timelines

# Items by their position in the model: one ascending array for all users, or a set for each user.
Filter = Positions | ItemSets


@dataclass(frozen=True)
class Ranker:
    """Makes a model's top-N lists, with the scorer that `scorer_for` gives for that many scores."""

    model: Model
    threads: int
    scorer_for: Callable[[int], ScorerMaker] = lambda scores: HostScorer

    def recommend(
        self,
        users: Positions,
        n: int,
        allowed: Filter | None = None,
        banned: Filter | None = None,
        *,
        exclude_rated: bool | None = None,
        history: Timelines | None = None,
    ) -> Lists:
        """Return the n best items for each user position, where -1 is an unknown user.

        `history` has each of these users' events since training. By default their own items are
        left out unless the model offers repeats. Items are ranked before their scores are clipped
        to the ratings' range.
        """
        model = self.model
        filters = _filters(allowed, banned, len(model.items.ids))
        if exclude_rated := model.leaves_out_rated(exclude_rated):
            left_out = [*filters.left_out, *model.seen_by(users, history)]
            filters = filters._replace(left_out=left_out)
        is_boosted = model.offers_repeats and not exclude_rated
        # The GPU's kernel takes no boosts.
        make = HostScorer if is_boosted else self.scorer_for(len(users) * self._offered(filters))
        scorer = model.items.scorer(make)
        if model.rows_are_queries and history is None:
            lists = scorer.top(model.users.factors, users, n, filters, self.threads)
        else:
            parts = [Lists.empty()]
            for part in model.batches(users):
                first = part.start
                rows = np.arange(len(users[part]))
                asked = users[part], history and history.take(first + rows)
                boosts = model.boosts(*asked) if is_boosted else None
                own = filters.take(part)._replace(boosts=boosts)
                found = scorer.top(Matrix.of(model.queries(*asked)), rows, n, own, self.threads)
                parts.append(replace(found, queries=found.queries + first))
            lists = Lists.joined(parts)
        rest = np.where(users >= 0, model.users.biases[users], np.float32(model.fallback))
        return replace(lists, scores=model.in_units(lists.scores + rest[lists.queries]))

    def similar(
        self, items: Positions, n: int, allowed: Filter | None = None, banned: Filter | None = None
    ) -> Lists:
        """Return the n other items most similar to each item, by the cosine of their factors."""
        side = self.model.items
        filters = _filters(allowed, banned, len(side.ids))
        filters = filters._replace(left_out=[*filters.left_out, ItemSets.one_each(items)])
        make = self.scorer_for(len(items) * self._offered(filters))
        lists = side.scorer(make, cosine=True).top(side.factors, items, n, filters, self.threads)
        return replace(lists, scores=lists.scores.clip(-1, 1))

    def _offered(self, filters: Filters) -> int:
        """Return how many items each query is scored against."""
        return len(self.model.items.ids if filters.candidates is None else filters.candidates)


def _filters(allowed: Filter | None, banned: Filter | None, items: int) -> Filters:
    """Combine the allowed and the banned items into a scorer's `Filters`.

    Limits that apply to every user narrow the candidates, so the other items are never scored.
    """
    filters = Filters()
    if isinstance(allowed, ItemSets):
        filters = Filters(np.unique(allowed.items), allowed)
    elif allowed is not None:
        filters = Filters(allowed)
    if isinstance(banned, ItemSets):
        return filters._replace(left_out=[banned])
    if banned is not None:
        candidates = np.arange(items) if filters.candidates is None else filters.candidates
        return filters._replace(candidates=candidates[np.isin(candidates, banned, invert=True)])
    return filters
