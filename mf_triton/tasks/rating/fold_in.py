"""Solving for new users by ridge regression on the items that they rated."""

from itertools import pairwise
from typing import Any

import numpy as np

from mf_triton.model.factors import Factors
from mf_triton.settings import TrainSettings

# SGD's L2 penalty grows with a user's number of ratings. This constant is added so that a user with
# few ratings is not fitted exactly. In training, the limited number of epochs has that effect.
PRIOR = 3.0


def solve_by_ridge(
    model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
) -> Any:
    """Return a (users, k + 1) float32 array of each user's factors and then their bias.

    The factors are shrunk towards the prediction of the model's prior, or towards zero if it has
    none. The arguments are those of `Task.solve_users`.
    """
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
        if end - first <= model.k:  # The dual form gives the same solution from a smaller system.
            solved[user] = start + design.T @ np.linalg.solve(
                design @ design.T + penalty * np.eye(end - first), wanted
            )
        else:
            solved[user] = start + np.linalg.solve(
                design.T @ design + penalty * np.eye(model.k + 1), design.T @ wanted
            )
    return solved
