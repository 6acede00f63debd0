"""Removing users and items from a model: their ids, their rows and their events."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import UserError, warn
from .base import M, Model
from .ids import find
from .lists import ItemSets, Positions, places_of


def forget(model: M, users: pa.Array | None, items: pa.Array | None) -> M:
    """Return the model without these ids. Those that it does not know give a warning."""
    kept_users, kept_items = _kept(model, "user", users), _kept(model, "item", items)
    if (len(kept_users), len(kept_items)) == (len(model.users.ids), len(model.items.ids)):
        return model
    places = places_of(kept_items, len(model.items.ids))
    offsets, rated = _pairs(model.rated_offsets, model.rated_items, kept_users, places)
    if not len(rated):
        raise UserError(
            f"That would leave none of the model's {model.rows}, so it was not changed."
        )
    earlier = model.earlier_popularity
    smaller = replace(
        model,
        users=model.users.take(kept_users),
        items=model.items.take(kept_items),
        rated_offsets=offsets,
        rated_items=rated,
        held=model.held and _pairs(*model.held, kept_users, places),
        earlier_popularity=None
        if earlier is None
        else earlier[kept_items[kept_items < len(earlier)]],
    )
    return smaller.recounted(model, kept_users, kept_items)


def _kept(model: Model, side: str, ids: pa.Array | None) -> Positions:
    """Return the positions of a side's ids that are not among these."""
    own = model.side(side).ids
    if ids is None:
        return np.arange(len(own))
    if ids.null_count:
        raise UserError(f"{ids.null_count:,} of the {side}s to forget are missing values.")
    found = find(ids, own)
    if len(unknown := ids.filter(found < 0)):
        warn(
            f"{len(unknown):,} of the {len(ids):,} {side}s to forget are not in the model, such as "
            f"{unknown[0].as_py()!r}. Its own look like {own[0].as_py()!r}."
        )
    return np.setdiff1d(np.arange(len(own)), found)


def _pairs(
    offsets: NDArray[np.int64], items: Positions, users: Positions, places: Positions
) -> tuple[NDArray[np.int64], Positions]:
    """Return the offsets and items of these users' pairs, among the items that have `places`."""
    bounds = (offsets.take(users + step, mode="clip") for step in (0, 1))
    owners, own = ItemSets(items, *bounds).pairs()
    own = places[own]
    return np.searchsorted(owners[own >= 0], np.arange(len(users) + 1)), own[own >= 0]
