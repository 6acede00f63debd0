"""Converting the estimator's arguments to ratings, events and pairs."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.cleaning import MOST_STARS, SUSPICIOUS_COUNT, UNRATED_ABOVE, UNRATED_BELOW
from mf_triton.data.later import events_as_defined, fitted_to, pairs_as_defined, ratings_as_defined
from mf_triton.data.ratings import Ratings, as_events, distinct_pairs, in_time_order, order_warnings
from mf_triton.data.readers import read_events_in_order, read_roles, read_rows
from mf_triton.data.readers.collector import LARGEST_RATING
from mf_triton.data.readers.columns import PAIR, by_name
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.errors import TRY_RANKING, NoRatingsError, UserError, warn
from mf_triton.model.ids import is_row, paired
from mf_triton.settings import ReadSettings

UNBOUNDED: dict[str, Any] = {"min_rating": -LARGEST_RATING, "max_rating": LARGEST_RATING}

OF_EVENTS = ("positive_from", "count_column", "event_weights")


def as_ratings(
    data: Any,
    second: Any = None,
    third: Any = None,
    *,
    implicit: bool = False,
    ordered: bool = False,
    definition: dict[str, Any] | None = None,
    to_assemble: bool = False,
    **options: Any,
) -> Ratings:
    """Return `Ratings` from one source, from scikit-learn's (X, y), or from three columns.

    With `implicit` the rows are events, which need no values, so two columns are enough. With
    `ordered` as well, every event is kept on its own, in order of time. `options` are those of
    `read_ratings`, and override a model's `definition`. `to_assemble` is that of `collector_for`.
    """
    data = materialised(data)
    if ordered and hasattr(data, "tocoo"):
        raise UserError("A sparse matrix has no order to learn from. Pass a row for each event.")
    if third is not None:
        data = *as_pairs(data, second), third
    elif second is not None and _holds_pairs(data, implicit):
        has_times = ordered or not implicit
        values = "count" if implicit else "rating"
        ids = as_pairs(data, definition=definition)
        data = _with_any_times(data, ids, second, values) if has_times else (*ids, second)
    elif second is not None:
        data = as_pairs(data, second)
    definition = fitted_to(data, definition or {}, options)
    if isinstance(data, Ratings):
        ratings = data.log if ordered and data.log else data
    elif implicit:
        read = read_events_in_order if ordered else partial(read_rows, implicit=True)
        ratings = events_as_defined(partial(read, data), definition, options)
    else:
        read = partial(read_rows, data, to_assemble=to_assemble)
        ratings = ratings_as_defined(read, definition, options)
    if implicit and not ratings.implicit:
        ratings = as_events(ratings, definition.get("positive_from"))
    if ratings.implicit and not implicit:
        if given := [x for x in OF_EVENTS if options.get(x) is not None]:
            raise UserError(f"{given[0]} makes events of the rows, and this model takes ratings.")
        raise UserError(
            "The data has no rating column. If one of its columns has the ratings, name it in "
            f"read_ratings(data, rating_column=...). {TRY_RANKING}"
        )
    return _in_order(ratings) if ordered else ratings


def as_later(*given: Any, scale: tuple[float, float] | None = None, **options: Any) -> Ratings:
    """Read data for a fitted model, whose `reading` is among the options, as `as_ratings` does.

    Values that seem to mean "not rated" are refused. The `scale` of the model's ratings identifies
    such placeholders better than a small batch can.
    """
    chosen = options.get("definition", {}) | options
    is_bounded = any(chosen.get(x) is not None for x in UNBOUNDED)
    if scale is None or is_bounded or isinstance(given[0], Ratings):
        return as_ratings(*given, **options)
    try:
        ratings = as_ratings(*given, **options | UNBOUNDED)
    except NoRatingsError:  # Without bounds, the message says what else the data may be for.
        return as_ratings(*given, **options)
    low, high = scale
    marks = [*UNRATED_BELOW * (low >= 0), *UNRATED_ABOVE * (high <= MOST_STARS)]
    if len(odd := ratings.values[np.isin(ratings.values, marks)]):
        raise UserError(
            f'A rating of {odd[0]:g} often means "not rated", and is far off the model\'s '
            f"scale, which is {low:g} to {high:g}. Leave such rows out; or, if "
            "they are ratings, read them with a min_rating and a max_rating that allow them."
        )
    return ratings


def as_judged(
    *given: Any, relevant_from: float | None, ordered: bool = False, **options: Any
) -> Ratings:
    """Read the data that a model is evaluated on, as `as_later` does.

    A model of events is given ratings if there is a `relevant_from`. Unless it is `ordered`, a pair
    that comes several times counts once.
    """
    if not options.get("implicit"):
        return as_later(*given, **options)
    if relevant_from is not None:
        options |= {"implicit": False}
        try:
            judged = as_ratings(*given, **options)
        except UserError as error:
            if TRY_RANKING not in str(error):
                raise
            raise UserError("relevant_from needs ratings, and the data has none.") from error
    elif ordered and not hasattr(given[0], "tocoo"):
        return as_ratings(*given, ordered=True, **options)
    else:
        judged = as_ratings(*given, **options)
        judged = distinct_pairs(judged) if judged.duplicates else judged
    return in_time_order(judged) if ordered else judged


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


def _with_any_times(pairs: Any, ids: tuple[pa.Array, pa.Array], ratings: Any, role: str) -> Any:
    """Combine the `ids` of pairs and their values, which have the given `role`, into one source.

    Any time column of `pairs` is kept, since it tells which of two ratings of a pair is later.
    """
    users, items = ids
    names = column_names(pairs) or []
    if (at := by_name(list(map(str, names)), ReadSettings()).get("time")) is None:
        return users, items, ratings
    return {"user": users, "item": items, role: ratings, "time": pairs[names[at]]}


def _holds_pairs(data: Any, implicit: bool) -> bool:
    """Return whether the first of two arguments holds (user, item) pairs, and not only users."""
    if isinstance(data, str):
        return not implicit or os.path.isfile(data)
    if isinstance(data, Path | Ratings) or column_names(data) is not None:
        return True
    first = data[0] if isinstance(data, list | tuple) and data else None
    return getattr(data, "ndim", 1) > 1 or is_row(first)


def as_pairs(
    data: Any, items: Any = None, definition: dict[str, Any] | None = None, **options: Any
) -> tuple[pa.Array, pa.Array]:
    """Return parallel arrays of user and item ids, from one source of pairs or from two columns.

    If one column has a single id, it is paired with every id in the other. A source is read by
    the `options` of `read_ratings`, and by the columns that a model's `definition` names.
    """
    if items is not None:
        return paired(data, items)
    if not isinstance(data, Ratings):
        data = pairs_as_defined(partial(read_roles, data, PAIR), definition or {}, options)
    return data.user_ids.take(data.users), data.item_ids.take(data.items)
