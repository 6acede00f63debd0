"""Solving for new users with the items held fixed."""

from dataclasses import replace

import numpy as np

from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError
from mf_triton.model.factors import Factors, Side

# SGD's penalty grows with a user's ratings. This constant part does for a user with few what
# stopping after some epochs does in training: it keeps them from being fitted exactly.
PRIOR = 3.0


def fold_in(model: Factors, ratings: Ratings, reg: float, biases: bool) -> Factors:
    """A model of these ratings' users alone, which shares the items of `model`."""
    items = find(ratings.item_ids, model.items.ids)[ratings.items]
    known = np.flatnonzero(items >= 0)
    if not len(known):
        raise UserError(
            "None of these ratings' items is in the model, so there is nothing to solve from."
        )
    known = known[np.argsort(ratings.users[known], kind="stable")]
    present, counts = np.unique(ratings.users[known], return_counts=True)
    offsets, items = np.concatenate([[0], counts.cumsum()]), items[known]
    targets = (
        ratings.values[known].astype(np.float64) - model.offset
    ) / model.unit - model.items.biases[items]

    solved = np.empty((len(present), model.k + 1), np.float32)
    for user, (first, end) in enumerate(zip(offsets[:-1], offsets[1:], strict=True)):
        design = np.column_stack(
            [model.items.factors[items[first:end]], np.full(end - first, float(biases))]
        )
        penalty, wanted = reg * (end - first) + PRIOR, targets[first:end]
        if end - first <= model.k:  # the same ridge solution from the smaller system
            solved[user] = design.T @ np.linalg.solve(
                design @ design.T + penalty * np.eye(end - first), wanted
            )
        else:
            solved[user] = np.linalg.solve(
                design.T @ design + penalty * np.eye(model.k + 1), design.T @ wanted
            )
    users = Side(ratings.user_ids.take(present), solved[:, :-1], solved[:, -1])
    return replace(model, users=users, rated_offsets=offsets, rated_items=items)
