"""Solving for new users by ridge regression on the items that they rated."""

from itertools import pairwise
from typing import Any

import numpy as np

from mf_triton.model.factors import Factors
from mf_triton.settings import TrainSettings

# SGD's penalty grows with a user's ratings. This constant part does for a user with few what
# stopping after some epochs does in training: it keeps them from being fitted exactly.
PRIOR = 3.0


def solve_by_ridge(
    model: Factors, offsets: Any, items: Any, values: Any, train: TrainSettings
) -> Any:
    """Return each user's factors and then their bias, shrunk towards any prior."""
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
