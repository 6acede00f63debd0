"""Converting the estimator's arguments to ratings, and to positions among a model's ids."""

import os
from collections.abc import Sized
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.ids import as_ids, find
from mf_triton.data.ratings import Ratings, as_events
from mf_triton.data.readers import read_ratings, read_roles
from mf_triton.data.readers.columns import PAIR, by_name
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.errors import (
    TRY_RANKING,
    MissingColumnError,
    UnnamedColumnError,
    UserError,
    warn,
)
from mf_triton.settings import ReadSettings


def as_ratings(
    data: Any,
    second: Any = None,
    third: Any = None,
    *,
    implicit: bool = False,
    definition: dict[str, Any] | None = None,
    **options: Any,
) -> Ratings:
    """Return `Ratings` from one source, from scikit-learn's (X, y), or from three columns.

    With `implicit` the rows are events, which need no values, so two columns are enough. A model's
    `definition` of which rows count as events is then applied to them too. `options` are passed to
    `read_ratings`.
    """
    data = materialised(data)
    if third is not None:
        data = *as_pairs(data, second), third
    elif second is not None and _holds_pairs(data, implicit):
        data = (*as_pairs(data), second) if implicit else _with_any_times(data, second)
    elif second is not None:
        data = as_pairs(data, second)
    definition = definition or {}
    if isinstance(data, Ratings):
        ratings = data
    elif implicit:
        ratings = _as_defined(data, definition, options)
    else:
        ratings = read_ratings(data, **options)
    if implicit and not ratings.implicit:
        return as_events(ratings, definition.get("positive_from"))
    if ratings.implicit and not implicit:
        raise UserError(
            "The data has no rating column. If one of its columns has the ratings, name it in "
            f"read_ratings(data, rating_column=...). {TRY_RANKING}"
        )
    return ratings


def _with_any_times(pairs: Any, ratings: Any) -> Any:
    """Combine pairs and their ratings into one source for `read_ratings`.

    Any time column of `pairs` is kept, since it tells which of two ratings of a pair is later.
    """
    (users, items), names = as_pairs(pairs), column_names(pairs) or []
    if (at := by_name(list(map(str, names)), ReadSettings()).get("time")) is None:
        return users, items, ratings
    return {"user": users, "item": items, "rating": ratings, "time": pairs[names[at]]}


def _as_defined(data: Any, definition: dict[str, Any], options: dict[str, Any]) -> Ratings:
    """Read events, applying as much of the model's definition as the data has the columns for.

    The whole definition is tried first. If a column that it names is missing, its thresholds are
    applied to ratings under their usual column name. Plain pairs all count as events.
    """
    thresholds = {key: x for key, x in definition.items() if not key.endswith("_column")}
    if thresholds != definition:
        with suppress(MissingColumnError):
            return read_ratings(data, implicit=True, **definition | options)
    if thresholds:
        try:
            return read_ratings(data, implicit=True, **thresholds | options)
        except UnnamedColumnError as error:
            raise UserError(
                f"The model takes only some ratings for events. {error} If all these rows are "
                "events, pass them as read_ratings(data, implicit=True), or with no other column."
            ) from error
        except MissingColumnError:
            pass
    return read_ratings(data, implicit=True, **options)


def _holds_pairs(data: Any, implicit: bool) -> bool:
    """Return whether the first of two arguments holds (user, item) pairs, and not only users."""
    if isinstance(data, str):
        return not implicit or os.path.isfile(data)
    if isinstance(data, Path | Ratings) or column_names(data) is not None:
        return True
    first = data[0] if isinstance(data, list | tuple) and data else None
    return getattr(data, "ndim", 1) > 1 or is_row(first)


def is_row(value: Any) -> bool:
    """Return whether the value is a collection, such as a tuple, and not a single id."""
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def as_pairs(data: Any, items: Any = None) -> tuple[pa.Array, pa.Array]:
    """Return parallel arrays of user and item ids, from one source of pairs or from two columns.

    If one column has a single id, it is paired with every id in the other.
    """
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
    """Return an integer array of each id's position in `among`, or -1 if it is not there.

    If every id is unknown, this warns, and calls the ids `what`.
    """
    found = find(ids, among)
    if len(found) and (found < 0).all():
        warn(
            f"All the {what} asked about are unknown to the model, such as {ids[0].as_py()!r}. "
            f"Its own look like {among[0].as_py()!r}."
        )
    return found


def check_length(n: Any) -> None:
    """Raise unless n is a valid length for a top-N list."""
    if not isinstance(n, Integral) or int(n) < 1:
        raise UserError(f"n is the length of a list, and must be a whole number from 1, not {n!r}.")
