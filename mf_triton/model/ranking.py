"""Recommendations and similar items, by position among the model's ids."""

from dataclasses import dataclass, replace

import numpy as np

from mf_triton.model.factors import Factors
from mf_triton.model.filters import Filter
from mf_triton.model.one_user import best_for
from mf_triton.scoring.lists import Filters, ItemSets, Lists, Positions
from mf_triton.scoring.scorer import scoring_device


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
        exclude_rated: bool = True,
    ) -> Lists:
        """Return the n best items for each user position, where -1 is an unknown user.

        Items are ranked before their scores are clipped to the ratings' range.
        """
        model, items = self.model, len(self.model.items.ids)
        is_plain = allowed is None and banned is None and len(users) == 1 and users[0] >= 0
        if is_plain and model.items.host_scorer.holds_all:
            best, scores = best_for(model, users[0], n, exclude_rated)
            return Lists(np.zeros(len(best), np.int64), best, scores, np.arange(1, len(best) + 1))
        filters = _filters(allowed, banned, items)
        if exclude_rated:
            filters = filters._replace(left_out=[*filters.left_out, model.rated_by(users)])
        offered = items if filters.candidates is None else len(filters.candidates)
        scorer = model.items.scorer(scoring_device(self.backend, len(users) * offered))
        lists = scorer.top(model.users.factors, users, n, filters, self.threads)
        rest = np.where(users >= 0, model.users.biases[users], np.float32(model.fallback))
        return replace(lists, scores=model.in_units(lists.scores + rest[lists.queries]))

    def similar(self, items: Positions, n: int) -> Lists:
        """Return the n other items most similar to each item, by the cosine of their factors."""
        side = self.model.items
        scorer = side.scorer(scoring_device(self.backend, len(items) * len(side.ids)), cosine=True)
        filters = Filters(left_out=[ItemSets.one_each(items)])
        lists = scorer.top(side.factors, items, n, filters, self.threads)
        return replace(lists, scores=lists.scores.clip(-1, 1))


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
