"""Ratings in memory: codes, values, and the ids that the codes stand for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mf_triton.data.peers import ALONE, Peers
from mf_triton.errors import NoEventsError
from mf_triton.machine import in_threads
from mf_triton.model.events import Events
from mf_triton.model.ids import TEXT, encode

MOST_RATINGS = 2**31 - 1024  # positions are int32
THREADS_FROM = 2**20  # rows
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, and odd


class Columns(NamedTuple):
    """How a header's columns were assigned to roles, such as user, item and rating."""

    used: dict[str, str] = {}  # the name of each role's column
    header: list[str] = []  # every name, including those in `used`
    rating: str | None = None  # the rating column, which events use only if it holds labels

    def __str__(self) -> str:
        used = {role: name or self.rating for role, name in self.used.items()}
        unused = [name for name in self.header if name not in used.values()]
        said = ", ".join(f"{name} as the {role}" for role, name in used.items() if name)
        return said + (f"; not used: {', '.join(unused[:20])}" if unused else "")


@dataclass(frozen=True, eq=False, repr=False)
class Ratings(Events):
    """Ratings in the order they were read.

    Attributes:
        duplicates: how many rows repeated a (user, item) pair.
        skipped: how many bad rows were left out.
        implicit: whether the values are counts of events, and not ratings.
        note: how a file without a header was interpreted.
        positions: each rating's position among the rows of all shares. It is set only when these
            ratings are one share of a data set that is divided by user.
        firsts: the position among all those rows of each user's first rating; set with `positions`.
        columns: which of the header's columns were used.
        definition: the reading options that decided what the rows mean, which a model keeps.
        log: the rows as they were before repeated pairs were settled, if `read_ratings` found any.
        settled: set if nobody has looked for repeated pairs yet. It reads the source again, and
            settles them, which is needed only if there turn out to be some.
    """

    duplicates: int = 0
    skipped: int = 0
    implicit: bool = False
    note: str = ""
    positions: NDArray[np.integer] | None = None
    firsts: NDArray[np.integer] | None = None
    columns: Columns = Columns()
    definition: dict[str, Any] = field(default_factory=dict)
    log: "Ratings | None" = None
    settled: "Callable[[], Ratings] | None" = None

    def __repr__(self) -> str:
        sizes = f"{len(self.user_ids):,} users, {len(self.item_ids):,} items"
        note = f". {self.note}" if self.note else ""
        return f"<{len(self):,} {'pairs' if self.implicit else 'ratings'}: {sizes}{note}>"

    def to_arrow(self) -> pa.Table:
        """Return a table of user, item and rating or count, with the original ids."""
        users, items = self.user_ids.take(self.users), self.item_ids.take(self.items)
        name = "count" if self.implicit else "rating"
        return pa.table({"user": users, "item": items, name: self.values})


def select(ratings: Ratings, which: NDArray[Any]) -> Ratings:
    """Return the ratings chosen by a mask or by positions. Codes and ids do not change."""
    columns = {
        name: getattr(ratings, name) for name in ("users", "items", "values", "times", "positions")
    }
    if which.dtype == bool and 2 * np.count_nonzero(which) < len(which):
        which = np.flatnonzero(which)  # Each column then need not be passed over whole.
    names = [name for name, column in columns.items() if column is not None]
    each = in_threads if len(which) > THREADS_FROM else map
    chosen = dict(zip(names, each(lambda name: columns[name][which], names), strict=True))
    return replace(ratings, **chosen, log=None)


def in_time_order(events: Ratings) -> Ratings:
    """Return events that have times in an order, and with codes, that owe nothing to their rows'.

    Equal times are ordered by a hash of the ids. A row that is the same as another in all its
    fields, as when a batch was sent twice, is dropped. Events without times stay as they are.
    """
    if events.times is None:
        return events
    users, items = (_ranks(events.user_ids)[events.users], _ranks(events.item_ids)[events.items])
    pairs = (
        users << np.uint64(32) | items
    ) * _SCRAMBLE  # Each step can be undone, so none collide.
    pairs = (pairs ^ pairs >> np.uint64(32)) * _SCRAMBLE
    keys = events.values, pairs, events.times
    order, is_new = np.lexsort(keys), np.arange(len(events)) == 0
    for key in keys:
        is_new[1:] |= np.diff(key[order]) != 0
    events = select(events, order[is_new])
    (users, of_users), (items, of_items) = (
        encode(pa.array(x)) for x in (events.users, events.items)
    )
    user_ids, item_ids = events.user_ids.take(of_users), events.item_ids.take(of_items)
    return replace(
        events, users=users.copy(), items=items.copy(), user_ids=user_ids, item_ids=item_ids
    )


def _ranks(ids: pa.Array) -> NDArray[Any]:
    """Return each id's place among the others in the order of their texts, as uint64."""
    return pc.rank(ids.cast(TEXT)).to_numpy()


def distinct_pairs(events: Ratings) -> Ratings:
    """Return the first event of each pair."""
    return select(events, events.first_of_pairs())


def order_warnings(events: Ratings) -> list[str]:
    """Return a warning if events have no times, though a column that was not used may hold them."""
    columns = events.columns
    unused = [x for x in columns.header if x not in (*columns.used.values(), columns.rating)]
    if events.times is not None or not unused:
        return []
    return [
        "No time column was found, so the rows are taken to be in the order of the events. If the "
        f"times are in {' or '.join(unused[:5])}, set dataset.time_column."
    ]


def without_unused_ids(ratings: Ratings) -> Ratings:
    """Drop the ids that no row uses, and renumber the codes. The other ids keep their order."""
    changes = {}
    for side in ("user", "item"):
        codes, ids = getattr(ratings, f"{side}s"), getattr(ratings, f"{side}_ids")
        is_used = np.zeros(len(ids), bool)
        is_used[codes] = True
        if not is_used.all():
            changes[f"{side}s"] = (is_used.cumsum(dtype=np.int32) - 1)[codes]
            changes[f"{side}_ids"] = ids.filter(is_used)
    return replace(ratings, **changes)


def as_events(ratings: Ratings, positive_from: float | None = None) -> Ratings:
    """Convert ratings to implicit feedback, in which each rating is one event.

    With `positive_from`, only the ratings at or above it are kept. Without it, ratings that are all
    1, 0 or -1, and include a 1 and another value, are taken as labels: only the 1s are kept.
    """
    if ratings.implicit:
        return ratings
    values = ratings.values
    if positive_from is not None:
        ratings = positives(ratings, values, positive_from)
        ratings = replace(ratings, definition=ratings.definition | {"positive_from": positive_from})
    elif values.min() <= 0 < values.max() == 1 and np.isin(values, (-1, 0, 1)).all():
        return as_events(ratings, positive_from=1)
    definition = dict(ratings.definition)
    if not definition.keys() & {"positive_from", "min_rating", "max_rating"}:
        definition.pop("rating_column", None)  # Later events would take it for their counts.
    ones = np.ones_like(ratings.values)
    return replace(ratings, values=ones, implicit=True, definition=definition)


def positives(
    ratings: Ratings, judged: NDArray[np.float32], least: float, peers: Peers = ALONE
) -> Ratings:
    """Return the rows whose value in `judged` is at least `least`.

    Raise `NoEventsError` if no share has such a row.
    """
    if (highest := max(peers.gather(judged.max(initial=-np.inf)))) < np.float32(least):
        raise NoEventsError(
            f"No rating reaches dataset.positive_from={least:g}: the highest is {highest:g}."
        )
    return select(ratings, judged >= np.float32(least))
