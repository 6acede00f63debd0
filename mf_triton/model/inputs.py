"""Converting the estimator's arguments to ratings, and to positions among a model's ids."""

import os
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.cleaning import SUSPICIOUS_COUNT
from mf_triton.data.ids import as_ids, find
from mf_triton.data.ratings import Ratings, as_events, in_time_order, order_warnings
from mf_triton.data.readers import read_events_in_order, read_roles, read_rows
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
    ordered: bool = False,
    definition: dict[str, Any] | None = None,
    **options: Any,
) -> Ratings:
    """Return `Ratings` from one source, from scikit-learn's (X, y), or from three columns.

    With `implicit` the rows are events, which need no values, so two columns are enough. A model's
    `definition` of which rows count as events is then applied to them too. With `ordered` as
    well, every event is kept on its own, in order of time. `options` are those of `read_ratings`.
    """
    data = materialised(data)
    if ordered and hasattr(data, "tocoo"):
        raise UserError("A sparse matrix has no order to learn from. Pass a row for each event.")
    if third is not None:
        data = *as_pairs(data, second), third
    elif second is not None and _holds_pairs(data, implicit):
        has_times = ordered or not implicit
        values = "count" if implicit else "rating"
        data = _with_any_times(data, second, values) if has_times else (*as_pairs(data), second)
    elif second is not None:
        data = as_pairs(data, second)
    definition = definition or {}
    if isinstance(data, Ratings):
        ratings = data.log if ordered and data.log else data
    elif implicit:
        read = read_events_in_order if ordered else partial(read_rows, implicit=True)
        ratings = _as_defined(partial(read, data), definition, options)
    else:
        ratings = read_rows(data, **options)
    if implicit and not ratings.implicit:
        ratings = as_events(ratings, definition.get("positive_from"))
    if ratings.implicit and not implicit:
        raise UserError(
            "The data has no rating column. If one of its columns has the ratings, name it in "
            f"read_ratings(data, rating_column=...). {TRY_RANKING}"
        )
    return _in_order(ratings) if ordered else ratings


def _in_order(events: Ratings) -> Ratings:
    """Return the events in order of time, and refuse times that were not read as times."""
    if events.times is None and np.median(events.values) > SUSPICIOUS_COUNT:
        raise UserError(
            "The third column is read as counts, but looks like times. Name the columns user, "
            "item and time, or pass read_ratings(data, implicit=True, time_column=3)."
        )
    if events.times is not None and not np.isfinite(events.times).all():
        raise UserError(
            "Some times are missing, or are neither numbers nor ISO dates. Mend them, or give "
            'read_ratings a time_format such as "%d/%m/%Y".'
        )
    for message in order_warnings(events):
        warn(message)
    return in_time_order(events)


def _with_any_times(pairs: Any, ratings: Any, role: str) -> Any:
    """Combine pairs and their values, which have the given `role`, into one source to read.

    Any time column of `pairs` is kept, since it tells which of two ratings of a pair is later.
    """
    (users, items), names = as_pairs(pairs), column_names(pairs) or []
    if (at := by_name(list(map(str, names)), ReadSettings()).get("time")) is None:
        return users, items, ratings
    return {"user": users, "item": items, role: ratings, "time": pairs[names[at]]}


def _as_defined(
    read: Callable[..., Ratings], definition: dict[str, Any], options: dict[str, Any]
) -> Ratings:
    """Read events, applying as much of the model's definition as the data has the columns for.

    The whole definition is tried first. If a column that it names is missing, its thresholds are
    applied to ratings under their usual column name. Plain pairs all count as events.
    """
    thresholds = {key: x for key, x in definition.items() if not key.endswith("_column")}
    if thresholds != definition:
        with suppress(MissingColumnError):
            return read(**definition | options)
    if thresholds:
        try:
            return read(**thresholds | options)
        except UnnamedColumnError as error:
            raise UserError(
                f"The model tells its events by a rating or a kind. {error} If all these rows are "
                "events, pass them as read_ratings(data, implicit=True), or with no other column."
            ) from error
        except MissingColumnError:
            pass
    return read(**options)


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
        warn_of_unknown(ids[0].as_py(), among, what)
    return found


def warn_of_unknown(example: object, among: pa.Array, what: str) -> None:
    """Warn that none of the ids called `what` is `among` the model's."""
    warn(
        f"All the {what} asked about are unknown to the model, such as {example!r}. "
        f"Its own look like {among[0].as_py()!r}."
    )


def check_length(n: Any) -> None:
    """Raise unless n is a valid length for a top-N list."""
    if not isinstance(n, Integral) or int(n) < 1:
        raise UserError(f"n is the length of a list, and must be a whole number from 1, not {n!r}.")
