"""What is judged of all the rows together, once they are read: repeats, events and odd values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import TEXT
from mf_triton.data.peers import Peers
from mf_triton.data.ratings import Ratings, positives, select
from mf_triton.errors import TRY_RANKING, UserError, warn
from mf_triton.machine import trim_memory
from mf_triton.settings import ReadSettings

SUSPICIOUS_RATING = 1000  # whole numbers past this look more like ids or times
SUSPICIOUS_COUNT = 1e8


def cleaned(
    rows: Callable[[], tuple[Ratings, Any]], settings: ReadSettings, peers: Peers, source: object
) -> Ratings:
    """`rows` hands over the rows and any counts, so that each stage can free the one before.

    Their values are None if no rating was read.
    """
    ratings, counts = rows()
    _doubt_ids(ratings.user_ids, "user", source, peers)
    _doubt_ids(ratings.item_ids, "item", source, peers)
    if ratings.values is None and counts is None:
        return replace(ratings, values=np.zeros(len(ratings.users), np.float32))

    from mf_triton.data.ordering import settle_repeats  # Pairs alone need not wait for Numba.

    judged = None
    if counts is not None:
        ratings, judged = replace(ratings, values=counts, implicit=True), ratings.values
    del counts
    if peers.size > 1:
        from mf_triton.data.sharing import spread

        ratings, judged = spread(ratings, judged, peers)
        trim_memory()
    if ratings.implicit:
        ratings = _events(ratings, judged, settings, peers, source)
    elif settings.max_rating is None:
        _doubt_ratings(_sample(ratings.values, 100_000, peers), source)
    return settle_repeats(ratings, settings.duplicates, peers)


def _sample(values: Any, size: int, peers: Peers) -> Any:
    """About so many of all the workers' values, the same for each."""
    step = peers.sum(len(values)) // size + 1
    return np.concatenate(peers.gather(values[::step].copy()))


def _events(
    rows: Ratings, ratings: Any, settings: ReadSettings, peers: Peers, source: object
) -> Ratings:
    """The rows that stand for something that happened."""
    from mf_triton.data.ordering import deciding_rows

    if settings.positive_from is not None:
        judged = ratings[deciding_rows(rows, settings.duplicates)]
        rows = positives(rows, judged, settings.positive_from, peers)
    if not peers.sum(rows.values.any()):
        raise UserError(f"{source} has no events: every count is 0.")
    if np.median(sample := _sample(rows.values, 1000, peers)) > SUSPICIOUS_COUNT:
        warn(f"{source}: counts such as {sample.max():.0f} look like timestamps.")
    if zeros := peers.sum(len(rows) - np.count_nonzero(rows.values)):
        warn(f"{source}: {zeros:,} rows have a count of 0, and were left out.")
        return select(rows, rows.values > 0)
    return rows


def _doubt_ids(ids: pa.Array, role: str, source: object, peers: Peers) -> None:
    floats = ids.type == TEXT and pc.all(pc.match_substring_regex(ids, r"^-?\d+\.0$")).as_py()
    if all(peers.gather(floats or not len(ids))):
        example = next(x for own in peers.gather(ids[:1].to_pylist()) for x in own)
        warn(
            f"{source}: every {role} id ends in .0, such as {example}, as when a data frame "
            "has made floats of them. They are kept as written, so 7 will not find 7.0."
        )


def _doubt_ratings(sample: Any, source: object) -> None:
    distinct = len(np.unique(sample))
    if (sample == np.floor(sample)).all() and (
        np.median(sample) > SUSPICIOUS_RATING or distinct > 200
    ):
        warn(
            f"{source}: the ratings are whole numbers up to {sample.max():.0f}, which look like "
            "ids or timestamps. Set dataset.rating_column, or dataset.max_rating if not. "
            + TRY_RANKING
        )
