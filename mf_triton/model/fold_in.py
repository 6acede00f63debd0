"""Solving for new users with the items held fixed."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings
from mf_triton.errors import UserError, warn
from mf_triton.model.factors import Factors, Side, with_rated
from mf_triton.model.inputs import refuse_far_ratings
from mf_triton.objective.losses import TILT, RankingLoss, unit_length
from mf_triton.settings import TrainSettings
from mf_triton.storage.matrices import Matrix

# SGD's penalty grows with a user's ratings. This constant part does for a user with few what
# stopping after some epochs does in training: it keeps them from being fitted exactly.
PRIOR = 3.0
DRAWS, STEPS, RATE = 4096, 10, 0.5  # for a ranking model: negatives, and the descent
USERS_AT_ONCE = 1024


def fold_in(model: Factors, ratings: Ratings, train: TrainSettings) -> Factors:
    """A model of these ratings' users alone, which shares the items of `model`."""
    refuse_far_ratings(model, ratings)
    items = find(ratings.item_ids, model.items.ids)[ratings.items]
    known = np.flatnonzero(items >= 0)
    if not len(known):
        raise UserError(
            "None of these ratings' items is in the model, so there is nothing to solve from."
        )
    if unused := len(ratings) - len(known):
        warn(f"{unused:,} of the {len(ratings):,} ratings are of unknown items, and were left out.")
    known = known[np.argsort(ratings.users[known], kind="stable")]
    present, counts = np.unique(ratings.users[known], return_counts=True)
    offsets, items = np.concatenate([[0], counts.cumsum()]), items[known]
    solve = _by_softmax if model.ranks else _by_ridge
    solved = solve(model, offsets, items, ratings.values[known], train)
    users = Side(ratings.user_ids.take(present), Matrix.of(solved[:, :-1]), solved[:, -1])
    # What a user had rated before is still rated.
    owners, earlier = model.rated_by(find(users.ids, model.users.ids)).pairs()
    owners = np.concatenate([np.repeat(np.arange(len(counts)), counts), owners])
    return with_rated(
        replace(model, users=users, folded=True), owners, np.concatenate([items, earlier])
    )


def _by_ridge(model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings) -> Any:
    """Each user's factors, and then their bias."""
    targets = (values.astype(np.float64) - model.offset) / model.unit - model.items.biases[items]
    solved = np.empty((len(offsets) - 1, model.k + 1), np.float32)
    for user, (first, end) in enumerate(pairwise(offsets)):
        design = np.column_stack(
            [model.items.factors[items[first:end]], np.full(end - first, float(train.biases))]
        )
        penalty, wanted = train.reg * (end - first) + PRIOR, targets[first:end]
        start = (
            np.append(model.prior.of(items[first:end]), 0) if model.prior else np.zeros(model.k + 1)
        )
        wanted = wanted - design @ start
        if end - first <= model.k:  # the same ridge solution from the smaller system
            solved[user] = start + design.T @ np.linalg.solve(
                design @ design.T + penalty * np.eye(end - first), wanted
            )
        else:
            solved[user] = start + np.linalg.solve(
                design.T @ design + penalty * np.eye(model.k + 1), design.T @ wanted
            )
    return solved


def _by_softmax(model: Factors, offsets: Any, items: Any, counts: Any, train: TrainSettings) -> Any:
    """The same, by the steps of training, from the direction of the user's own items."""
    assert model.temperature
    loss, factors = RankingLoss.at(model.temperature, train), model.items.factors
    # The biases tell how popular the items are, even in a model that was itself folded in.
    logits = model.items.biases * np.float32(model.trust) / np.float32(loss.temperature)
    if loss.popularity:
        logits *= TILT / loss.popularity
    cumulative = np.exp(logits, dtype=np.float64).cumsum()
    points = (np.arange(DRAWS) + 0.5) / DRAWS * cumulative[-1]
    drawn, times = np.unique(np.searchsorted(cumulative, points), return_counts=True)
    negatives, log_times = factors[drawn], np.log(times, dtype=np.float32)

    weights, solved = loss.as_trained(counts), np.zeros((len(offsets) - 1, model.k + 1), np.float32)
    for first in range(0, len(solved), USERS_AT_ONCE):
        ends = offsets[first : first + USERS_AT_ONCE + 1]
        own, starts = slice(ends[0], ends[-1]), ends[:-1] - ends[0]
        liked = np.add.reduceat(factors[items[own]] * weights[own, None], starts)
        liked /= np.add.reduceat(weights[own], starts)[:, None]
        u, squares = unit_length(liked), np.full((len(liked), 1), 1e-6, np.float32)
        for _ in range(STEPS):
            odds = np.exp(u @ negatives.T / loss.temperature + log_times)
            g = odds @ negatives / odds.sum(axis=1, keepdims=True) - liked
            g -= (g * u).sum(axis=1, keepdims=True) * u
            squares += np.square(g).sum(axis=1, keepdims=True)
            u = unit_length(u - RATE * g / np.sqrt(squares))
        solved[first : first + USERS_AT_ONCE, :-1] = u
    return solved
