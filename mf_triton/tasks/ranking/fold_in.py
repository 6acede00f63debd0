"""Solving for new users by a few steps on the softmax loss."""

from typing import Any

import numpy as np

from mf_triton.model.factors import Factors
from mf_triton.objective.losses import TILT, RankingLoss, unit_length
from mf_triton.settings import TrainSettings

DRAWS, STEPS, RATE = 4096, 10, 0.5  # negatives drawn, Adagrad steps, and their learning rate
USERS_AT_ONCE = 1024


def solve_by_softmax(
    model: Factors, offsets: Any, items: Any, counts: Any, train: TrainSettings
) -> Any:
    """Return a (users, k + 1) float32 array of each user's unit-length factors and a bias of 0.

    Each user starts from the weighted mean of their items' factors, and all users share the same
    negatives. The arguments are those of `Task.solve_users`.
    """
    assert model.temperature
    loss, factors = RankingLoss.at(model.temperature, train), model.items.factors
    # Popularity is recovered from the biases, since a folded-in model lacks the training pairs.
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
