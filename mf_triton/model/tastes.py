"""What a model makes of its users and their latest events: queries, boosts and explanations.

Throughout, `users` are positions in the model, with -1 for an unknown user. `history` has each of
those users' events since training, or is None.
"""

import numpy as np

from mf_triton.data.timelines import Timelines
from mf_triton.model.factors import Factors
from mf_triton.model.recency import TASTES, Latest
from mf_triton.objective.losses import unit_length
from mf_triton.scoring.lists import Boosts, ItemSets, Positions
from mf_triton.storage.matrices import Floats

# A ranking model's row of a user weighs as much as this many fresh events, and a fresh event keeps
# this share of its weight with each later one.
EVENTS_IN_A_ROW, HISTORY_FADE = 6.0, 0.9
USERS_AT_ONCE = 2**11  # Their latest events' rows are gathered together.


def queries(model: Factors, users: Positions, history: Timelines | None = None) -> Floats:
    """Return the (users, k) rows whose products with the items' factors are the users' tastes."""
    found = np.empty((len(users), model.k), np.float32)
    for first in range(0, len(users), USERS_AT_ONCE):
        part = np.arange(first, min(first + USERS_AT_ONCE, len(users)))
        own = history and (history if len(part) == len(users) else history.take(part))
        found[part] = _queries(model, users[part], own)
    return found


def _queries(model: Factors, users: Positions, history: Timelines | None) -> Floats:
    lasting = model.users.factors[users] * (users >= 0)[:, None]
    if model.recency is None and history is None:
        return lasting
    weight, _, recent = _parts(model, users, history)
    summed = weight * lasting + recent.sum(axis=1)
    if model.recency or history is None:
        return summed
    return np.where(history.lengths[:, None] > 0, unit_length(summed), lasting)


def _parts(
    model: Factors, users: Positions, history: Timelines | None
) -> tuple[float, Positions, Floats]:
    """Return the weight of a user's own row, their latest items, and what each adds to the query.

    The items are (users, events), and what they add is (users, events, k).
    """
    if recency := model.recency:
        events = _events(recency.timelines, users, history)
        return recency.weights[TASTES[0]], *recency.recent_parts(events, model.items.factors)
    if history is None:
        return 1.0, np.zeros((len(users), 0), int), np.zeros((len(users), 0, model.k), np.float32)
    latest = Latest.of(history, HISTORY_FADE)
    return EVENTS_IN_A_ROW, latest.items, latest.rows(model.items.factors)


def _events(trained: Timelines, users: Positions, history: Timelines | None) -> Timelines:
    """Return the users' training events, followed by their history."""
    events = trained.take(users)
    return events.followed_by(history) if history else events


def boosts(model: Factors, users: Positions, history: Timelines | None = None) -> Boosts | None:
    """Return what repeats add to the users' scores, or None if the model has no such terms."""
    if not (model.recency and model.recency.has_repeats):
        return None
    return model.recency.boosts(_events(model.recency.timelines, users, history))


def seen(model: Factors, users: Positions, history: Timelines | None = None) -> list[ItemSets]:
    """Return the items that the users have had, in training and since."""
    sets = [model.rated_by(users)]
    if history:
        sets.append(ItemSets(history.items, history.offsets[:-1], history.offsets[1:]))
    return sets


def scores(model: Factors, users: Positions, items: Positions) -> Floats:
    """Return the score of each pair of positions, as the user's list would give it."""
    if model.recency is None:
        return model.predict(users, items)
    found, order = np.empty(len(users), np.float32), np.argsort(users, kind="stable")
    for pairs in np.split(order, range(USERS_AT_ONCE, len(order), USERS_AT_ONCE)):
        (asked, owners), own = np.unique(users[pairs], return_inverse=True), items[pairs]
        products = np.einsum("ij,ij->i", queries(model, asked)[owners], model.items.factors[own])
        repeats = boosts(model, asked)
        products += model.items.biases[own] + (repeats.at(owners, own) if repeats else 0)
        found[pairs] = np.where(own >= 0, products, 0)
    return found


def reasons(
    model: Factors, user: int, item: int, history: Timelines | None, *, all_liked: bool
) -> tuple[Positions, Floats]:
    """Return the user's items that raise this item's score, with their shares, largest first.

    The parts of recent taste and of repeats are exact. The user's own row is taken to be the sum of
    their items' rows. Unless they are `all_liked`, each of those counts as far as the model thinks
    that the user liked it more than others did.
    """
    users, factors = np.array([user]), model.items.factors
    target, had = factors[np.array([item])][0], model.rated_by(users).pairs()[1]
    rows = factors[had]
    if not all_liked:
        rows = rows * (rows @ model.users.factors[users][0])[:, None]
    weight, latest, recent = _parts(model, users, history)
    lasting = rows @ target * weight / max(float(np.linalg.norm(rows.sum(axis=0))), 1e-30)
    repeats = boosts(model, users, history)
    repeat = repeats.at(np.array([0]), np.array([item])) if repeats else [0.0]
    causes, places = np.unique(np.concatenate([had, latest[0], [item]]), return_inverse=True)
    added = np.bincount(places, np.concatenate([lasting, recent[0] @ target, repeat]))
    best = np.argsort(-added, kind="stable")[: np.count_nonzero(added > 0)]
    return causes[best], (added[best] / added[best].sum()).astype(np.float32)
