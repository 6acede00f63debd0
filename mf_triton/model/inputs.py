"""What callers pass to the estimator, as ratings and as positions among a model's ids."""

import math
import os
from collections.abc import Sized
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from mf_triton.data.cleaning import MOST_STARS, UNRATED_ABOVE, UNRATED_BELOW
from mf_triton.data.ids import as_ids, find
from mf_triton.data.ratings import Ratings, as_events, select
from mf_triton.data.readers import read_ratings, read_roles
from mf_triton.data.readers.collector import LARGEST_RATING
from mf_triton.data.readers.columns import PAIR, by_name
from mf_triton.data.readers.tables import column_names, materialised
from mf_triton.errors import (
    TRY_RANKING,
    MissingColumnError,
    NoRatingsError,
    UnnamedColumnError,
    UserError,
    warn,
)
from mf_triton.model.factors import Factors
from mf_triton.settings import ReadSettings

SETTLED_SCALE = 100  # ratings; a model with fewer may not have met its whole range
UNBOUNDED: dict[str, Any] = {"min_rating": -LARGEST_RATING, "max_rating": LARGEST_RATING}
FAR = 10  # times the usual size of a rating


def as_ratings(
    data: Any,
    second: Any = None,
    third: Any = None,
    *,
    implicit: bool = False,
    definition: dict[str, Any] | None = None,
    **options: Any,
) -> Ratings:
    """From one source of ratings; or pairs and ratings, as scikit-learn has; or three columns.

    With `implicit` they are events, which need no values: two columns will do. A model's
    `definition` of an event then holds for them too. The options are those of `read_ratings`.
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


def later_ratings(model: Factors, *given: Any, **options: Any) -> Ratings:
    """Those that are given to a fitted model, with events defined as its own were."""
    if model.ranks or not _has_a_scale(model):
        return as_ratings(*given, implicit=model.ranks, definition=model.definition, **options)
    if isinstance(given[0], Ratings) or any(options.get(x) is not None for x in UNBOUNDED):
        return as_ratings(*given, **options)
    # The model's scale tells a mark for "not rated" from a rating better than a small batch does.
    try:
        ratings = as_ratings(*given, **options | UNBOUNDED)
    except NoRatingsError:
        return as_ratings(*given, **options)
    marks = [*UNRATED_BELOW * (model.low >= 0), *UNRATED_ABOVE * (model.high <= MOST_STARS)]
    if len(odd := ratings.values[np.isin(ratings.values, marks)]):
        raise UserError(
            f'A rating of {odd[0]:g} often means "not rated", and is far off the model\'s scale, '
            f"which is {model.low:g} to {model.high:g}. Leave such rows out; or, if they are "
            "ratings, read them with a min_rating and a max_rating that allow them."
        )
    return ratings


def _has_a_scale(model: Factors) -> bool:
    return len(model.rated_items) >= SETTLED_SCALE and 0 < model.high - model.low < math.inf


def _with_any_times(pairs: Any, ratings: Any) -> Any:
    """Pairs and their ratings as one source. A column of times tells the later of two ratings."""
    (users, items), names = as_pairs(pairs), column_names(pairs) or []
    if (at := by_name(list(map(str, names)), ReadSettings()).get("time")) is None:
        return users, items, ratings
    return {"user": users, "item": items, "rating": ratings, "time": pairs[names[at]]}


def judged_ratings(
    model: Factors, *given: Any, relevant_from: float | None, **options: Any
) -> Ratings:
    """Those that a model is evaluated on. An event counts once, however often it is repeated."""
    if not model.ranks:
        return later_ratings(model, *given, **options)
    if relevant_from is not None:
        try:
            return as_ratings(*given, **options)
        except UserError as error:
            if TRY_RANKING not in str(error):
                raise
            raise UserError("relevant_from needs ratings, and the data has none.") from error
    events = later_ratings(model, *given, **options)
    if not events.duplicates:
        return events
    pairs = events.users.astype(np.int64) * len(events.item_ids) + events.items
    return select(events, np.sort(np.unique(pairs, return_index=True)[1]))


def _as_defined(data: Any, definition: dict[str, Any], options: dict[str, Any]) -> Ratings:
    """Events, by as much of a definition as the data has the columns for.

    Data with ratings under their usual name has the same threshold, and plain pairs are all events.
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


def refuse_far_ratings(model: Factors, ratings: Ratings) -> None:
    """One that is further from a model's scale than that is wide is a slip, or on another scale."""
    if model.ranks or len(model.rated_items) < SETTLED_SCALE or model.low == model.high:
        return
    low, high, margin = model.low, model.high, model.high - model.low
    if math.isinf(margin):  # Without clipping, the model has not kept its range.
        low, high, margin = model.mean, model.mean, FAR * max(abs(model.mean), model.unit)
    for value in (ratings.values.min(), ratings.values.max()):
        if not low - margin <= value <= high + margin:
            scale = f"{low:g} to {high:g}" if low < high else f"around {low:g}"
            raise UserError(
                f"A rating of {value:g} is far off the model's scale, which is {scale}, so the "
                "model was not changed. Mend it or, if the scale has changed, call fit."
            )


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
