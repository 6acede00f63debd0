"""Solving for new users with the items held fixed."""

from dataclasses import replace

import numpy as np

from ..errors import UserError, warn
from .base import Model
from .events import Events
from .ids import find
from .losses import Options
from .matrices import Matrix
from .sides import Side
from .timelines import Timelines


def fold_in(model: Model, ratings: Events, train: Options) -> Model:
    """Return a model of only these ratings' users, which shares the items of `model`.

    Ratings of unknown items are dropped with a warning.
    """
    model.check_batch(ratings)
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
    times = None if ratings.times is None else ratings.times[known]
    events = Timelines(offsets, items, ratings.values[known], times)
    solved = model.solve_users(events, train)
    users = Side(ratings.user_ids.take(present), Matrix.of(solved[:, :-1]), solved[:, -1])
    # Users whom the model already knew keep their earlier items as rated.
    seen = [sets.pairs() for sets in model.seen_by(find(users.ids, model.users.ids))]
    pairs = zip((np.repeat(np.arange(len(counts)), counts), items), *seen, strict=True)
    folded = replace(
        model, users=users, folded=True, earlier_popularity=model.popularity, held=None
    )
    folded = folded.with_rated(*map(np.concatenate, pairs))
    return folded.with_folded_events(model, events)
