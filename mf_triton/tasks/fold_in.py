"""Solving for new users with the items held fixed."""

from dataclasses import replace

import numpy as np

from mf_triton.data.ids import find
from mf_triton.data.ratings import Ratings
from mf_triton.data.timelines import Timelines
from mf_triton.errors import UserError, warn
from mf_triton.model.factors import Factors, Side, with_rated
from mf_triton.settings import TrainSettings
from mf_triton.storage.matrices import Matrix
from mf_triton.tasks.task import Task


def fold_in(task: Task, model: Factors, ratings: Ratings, train: TrainSettings) -> Factors:
    """Return a model of only these ratings' users, which shares the items of `model`.

    Ratings of unknown items are dropped with a warning.
    """
    task.check_batch(model, ratings)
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
    solved = task.solve_users(model, offsets, items, ratings.values[known], train)
    users = Side(ratings.user_ids.take(present), Matrix.of(solved[:, :-1]), solved[:, -1])
    # Users whom the model already knew keep their earlier items as rated.
    owners, earlier = model.rated_by(find(users.ids, model.users.ids)).pairs()
    owners = np.concatenate([np.repeat(np.arange(len(counts)), counts), owners])
    folded = replace(model, users=users, folded=True, earlier_popularity=model.popularity)
    folded = with_rated(folded, owners, np.concatenate([items, earlier]))
    return task.with_folded_events(model, folded, Timelines(offsets, items, ratings.values[known]))
