"""Recommendations and similar items, by position among the model's ids."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mf_triton.kernels import top_n
from mf_triton.kernels.top_n import Lists, Made
from mf_triton.model.factors import Factors
from mf_triton.model.filters import Filter
from mf_triton.model.one_user import best_for
from mf_triton.objective.losses import unit_length

WORTH_A_GPU = 2**30  # scores; fewer are done before PyTorch has started


@dataclass(frozen=True)
class Ranker:
    model: Factors
    threads: int
    backend: str = "auto"

    def recommend(
        self,
        users: Any,
        n: int,
        allowed: Filter | None = None,
        banned: Filter | None = None,
        *,
        exclude_rated: bool = True,
    ) -> Lists:
        """The best items for each user (-1 if unknown), ranked before scores are clipped."""
        is_prepared = len(self.model.items.ids) <= top_n.MOST_COLUMNS and not allowed
        if is_prepared and not banned and len(users) == 1 and users[0] >= 0:
            best, scores = best_for(self.model, users[0], n, exclude_rated)
            return Lists(np.zeros(len(best), np.int64), best, scores, np.arange(1, len(best) + 1))
        model, known, everything = self.model, users >= 0, np.arange(len(self.model.items.ids))
        candidates = everything if allowed is None else np.unique(allowed.items)
        if banned and banned.owners is None:
            candidates, banned = np.setdiff1d(candidates, banned.items), None
        column_of = np.full(len(everything), -1)
        column_of[candidates] = np.arange(len(candidates))

        def exclusions(part: slice) -> Any:
            rows, items = model.rated_by(users[part] if exclude_rated else users[:0])
            if banned:
                rows, items = map(np.concatenate, zip((rows, items), banned.of(part), strict=True))
            rows, columns = _among(rows, column_of[items])
            if not allowed or allowed.owners is None:
                return rows, columns
            # The candidates are those of all the users, so leave out the others' for each.
            left_out = np.ones((len(users[part]), len(candidates)), bool)
            owners, own = allowed.of(part)
            left_out[_among(owners, column_of[own])] = False
            left_out[rows, columns] = True
            return left_out.nonzero()

        # With a last factor of 1 for users and the bias for items, a score is one inner product.
        def queries(part: slice) -> Any:
            factors = model.users.factors[users[part]] * known[part, None]
            return np.column_stack([factors, np.ones(len(factors), np.float32)])

        columns: Any = Made(len(candidates), lambda part: model.item_rows(candidates[part]))
        if is_prepared and len(candidates) == len(everything):
            columns = model.all_item_rows
        lists = self._top(Made(len(users), queries), columns, n, exclusions)
        rest = np.where(known, model.users.biases[users], np.float32(model.fallback))
        scores = model.in_units(lists.scores + rest[lists.queries])
        return replace(lists, columns=candidates[lists.columns], scores=scores)

    def similar(self, items: Any, n: int) -> Lists:
        """The other items whose factors have the highest cosine with each item's."""
        factors = self.model.items.factors
        lists = self._top(
            Made(len(items), lambda part: unit_length(factors[items[part]])),
            Made(len(factors), lambda part: unit_length(factors[part])),
            n,
            lambda part: (np.arange(len(items[part])), items[part]),
        )
        return replace(lists, scores=lists.scores.clip(-1, 1))

    def _top(self, queries: Any, columns: Any, n: int, exclusions: Any) -> Lists:
        device = scoring_device(self.backend, len(queries) * len(columns))
        return top_n.top_n(queries, columns, n, exclusions, self.threads, device)


def _among(rows: Any, columns: Any) -> tuple[Any, Any]:
    return rows[columns >= 0], columns[columns >= 0]


def scoring_device(backend: str, scores: int) -> Any:
    """The GPU, if there is one and the job is large enough to gain from it."""
    if backend == "cpu" or scores < WORTH_A_GPU:
        return None
    from mf_triton.training.backends import triton_device

    return triton_device("auto")[0]
