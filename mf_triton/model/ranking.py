"""Recommendations and similar items, by position among the model's ids."""

from dataclasses import dataclass, replace

import numpy as np

from mf_triton.data.timelines import Timelines
from mf_triton.model import tastes
from mf_triton.model.factors import Factors
from mf_triton.model.filters import Filter
from mf_triton.scoring.lists import Filters, ItemSets, Lists, Positions
from mf_triton.scoring.scorer import scoring_device
from mf_triton.storage.matrices import Matrix

QUERIES_AT_ONCE = 2**16  # Queries that are not rows of the model are built this many at a time.


@dataclass(frozen=True)
class Ranker:
    """Makes a model's top-N lists, on the device that `backend` and the request's size choose."""

    model: Factors
    threads: int
    backend: str = "auto"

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
            left_out = [*filters.left_out, *tastes.seen(model, users, history)]
            filters = filters._replace(left_out=left_out)
        is_boosted = model.offers_repeats and not exclude_rated
        backend = "cpu" if is_boosted else self.backend  # The GPU's kernel takes no boosts.
        scorer = model.items.scorer(scoring_device(backend, len(users) * self._offered(filters)))
        if model.recency is None and history is None:
            lists = scorer.top(model.users.factors, users, n, filters, self.threads)
        else:
            parts = [Lists.empty()]
            for first in range(0, len(users), QUERIES_AT_ONCE):
                part = slice(first, first + QUERIES_AT_ONCE)
                rows = np.arange(len(users[part]))
                asked = model, users[part], history and history.take(first + rows)
                boosts = tastes.boosts(*asked) if is_boosted else None
                own = filters.take(part)._replace(boosts=boosts)
                found = scorer.top(Matrix.of(tastes.queries(*asked)), rows, n, own, self.threads)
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
        device = scoring_device(self.backend, len(items) * self._offered(filters))
        lists = side.scorer(device, cosine=True).top(side.factors, items, n, filters, self.threads)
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
