"""What callers pass to the estimator, as ratings and as positions among a model's ids."""

import os
from collections.abc import Sized
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import as_ids, find
from mf_triton.data.ratings import Ratings, as_events
from mf_triton.data.readers import read_ratings, read_roles
from mf_triton.data.readers.columns import PAIR
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.errors import TRY_RANKING, UserError, warn


def as_ratings(
    data: Any, second: Any = None, third: Any = None, *, implicit: bool = False
) -> Ratings:
    """From one source of ratings; or pairs and ratings, as scikit-learn has; or three columns.

    With `implicit` they are events, which need no values: two columns will do.
    """
    data = materialised(data)
    if third is not None:
        data = *as_pairs(data, second), third
    elif second is not None and _holds_pairs(data, implicit):
        data = *as_pairs(data), second
    elif second is not None:
        data = as_pairs(data, second)
    ratings = data if isinstance(data, Ratings) else read_ratings(data, implicit=implicit)
    if implicit and not ratings.implicit:
        return as_events(ratings)
    if ratings.implicit and not implicit:
        raise UserError(
            "The data has no rating column. If one of its columns has the ratings, name it in "
            f"read_ratings(data, rating_column=...). {TRY_RANKING}"
        )
    return ratings


def _holds_pairs(data: Any, implicit: bool) -> bool:
    """Whether the first of two arguments is pairs, as opposed to users."""
    if isinstance(data, str):
        return not implicit or os.path.isfile(data)
    if isinstance(data, Path | Ratings) or column_names(data) is not None:
        return True
    first = data[0] if isinstance(data, list | tuple) and data else None
    return getattr(data, "ndim", 1) > 1 or is_row(first)


def is_row(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def as_pairs(data: Any, items: Any = None) -> tuple[pa.Array, pa.Array]:
    """User and item ids, from one source of pairs or two columns. A lone id pairs with all."""
    if items is None:
        pairs = data if isinstance(data, Ratings) else read_roles(data, PAIR)
        return pairs.user_ids.take(pairs.users), pairs.item_ids.take(pairs.items)
    users, items = as_ids(data, "users"), as_ids(items, "items")
    if len(users) == 1 or len(items) == 1:
        size = len(users) * len(items)
        users, items = (
            ids.take(np.zeros(size, int)) if len(ids) == 1 else ids for ids in (users, items)
        )
    if len(users) != len(items):
        raise UserError(
            f"There are {len(users):,} users but {len(items):,} items; they must pair up."
        )
    return users, items


def positions(ids: pa.Array, among: pa.Array, what: str) -> Any:
    """Each id's position in the model, or -1; with a warning if that is all there is."""
    found = find(ids, among)
    if len(found) and (found < 0).all():
        warn(
            f"All the {what} asked about are unknown to the model, such as {ids[0].as_py()!r}. "
            f"Its own look like {among[0].as_py()!r}."
        )
    return found


def check_length(n: Any) -> None:
    if not isinstance(n, Integral) or int(n) < 1:
        raise UserError(f"n is the length of a list, and must be a whole number from 1, not {n!r}.")
