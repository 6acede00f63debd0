"""Parsing the `history` argument: users' events since the model was trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import encode, find
from mf_triton.data.ratings import Ratings
from mf_triton.data.readers.tables import materialised
from mf_triton.data.timelines import Timelines
from mf_triton.errors import NoEventsError, UserError, warn
from mf_triton.model.factors import Factors
from mf_triton.model.filters import has_lists, pairs_of_lists
from mf_triton.model.inputs import as_ratings, is_row, positions


def read_history(model: Factors, given: Any, **options: Any) -> Ratings:
    """Return the events in a mapping from users to lists of items, or in any source of pairs.

    They come oldest first. Pairs are read by the model's definition of an event, and `options` are
    those of `read_ratings`.
    """
    if not model.of_events:
        raise UserError(
            "A history is for models of train=ranking and train=next. Give a model of ratings its "
            "users' new ratings through fold_in or partial_fit."
        )
    given = materialised(given)
    if has_lists(given):
        users, items = pairs_of_lists(given)
    elif isinstance(given, list | set) and given and not any(map(is_row, given)):
        raise UserError("A history says whose events they are: {user: [item, ...]}, or pairs.")
    elif isinstance(given, str | Path | Mapping) or not is_row(given) or len(given):
        try:
            return as_ratings(
                given, implicit=True, ordered=True, definition=model.definition, **options
            )
        except NoEventsError:
            users, items = pairs_of_lists({})
    else:
        users, items = pairs_of_lists({})
    is_whole = users.is_valid().to_numpy(False) & items.is_valid().to_numpy(False)
    (owners, user_ids), (codes, item_ids) = (encode(x.filter(is_whole)) for x in (users, items))
    counts = np.ones(len(owners), np.float32)
    return Ratings(owners, codes, counts, user_ids, item_ids, implicit=True)


def as_history(model: Factors, events: Ratings, users: pa.Array) -> Timelines:
    """Return a timeline of the events for each of these user ids, without the unknown items."""
    codes = find(users, events.user_ids)
    if len(events) and len(users) and (codes < 0).all():
        warn(f"The history is all of other users, such as {events.user_ids[0].as_py()!r}.")
    items = positions(events.item_ids, model.items.ids, "items of the history")[events.items]
    return Timelines.of_events(len(events.user_ids), events.users, items, events.values).take(codes)
