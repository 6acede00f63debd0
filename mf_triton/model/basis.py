"""What each result rests on: training, a request's history, features alone, or a fallback."""

import numpy as np
import pyarrow as pa

from .base import Model
from .lists import Positions
from .timelines import Timelines

# From the firmest to the weakest. A result has the weaker basis of its two sides.
NAMES = pa.array(["training", "history", "features", "fallback"])
TRAINING, HISTORY, FEATURES, FALLBACK = range(len(NAMES))


def is_marked(model: Model) -> bool:
    """Return whether a model's results always state their basis, since it has features."""
    return bool(model.feature_models)


def basis_of(
    model: Model,
    users: Positions,
    owners: Positions,
    items: Positions,
    history: Timelines | None = None,
) -> pa.Array:
    """Return the basis of each pair of `users[owners]` and `items`, where -1 is an unknown id."""
    of_user = np.where(users < 0, FALLBACK, FEATURES)
    if history:
        of_user[history.lengths > 0] = HISTORY
    for seen in model.seen_by(users):
        of_user[seen.ends > seen.starts] = TRAINING
    return NAMES.take(np.maximum(of_user[owners], _of_items(model, items)))


def basis_of_items(model: Model, items: Positions, others: Positions) -> pa.Array:
    """Return the basis of the likeness of each pair of items."""
    return NAMES.take(np.maximum(_of_items(model, items), _of_items(model, others)))


def _of_items(model: Model, items: Positions) -> Positions:
    is_trained = model.popularity[items] > 0 if is_marked(model) else True
    return np.where(items < 0, FALLBACK, np.where(is_trained, TRAINING, FEATURES))
