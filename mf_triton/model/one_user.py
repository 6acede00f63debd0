"""A fast path for a live request: one user's list or one item's neighbours, from plain ids.

Scanning the item table evicts everything else from the CPU's cache, so each call into NumPy or
Arrow is slow. This module makes as few calls as it can. Whatever is unusual, or calls for a warning
about a filter, raises `NotPlain`, and is answered by the general path.
"""

from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .base import Model
from .basis import basis_of, is_marked
from .ids import TEXT, warn_of_unknown
from .lists import Positions
from .losses import unit_length
from .timelines import Timelines

INTEGER, SCORE = pa.int64(), pa.float32()
COLUMNS = ["user", "item", "score", "rank", "known_user"]
SIMILAR_COLUMNS = ["item", "similar_item", "score", "rank"]
_TAKE = pc.get_function("array_take")


class NotPlain(Exception):
    """The fast path does not apply to this request."""


def recommendations(
    model: Model,
    users: Any,
    n: int,
    exclude_rated: bool | None,
    candidates: Any,
    exclude: Any,
    history: Any,
) -> pa.Table:
    """Return the table of `Recommender.recommend`, whose arguments these are."""
    user = _one_id(model, users)
    allowed, banned = _items(model, user, candidates), _items(model, user, exclude)
    events = None if history is None else _history(model, user, history)
    position = model.user_index.position(user)
    left_out, boosts = [] if banned is None else [banned], None
    if position is None and not (events and len(events.items)):
        warn_of_unknown(user, model.users.ids, "users")
    asked = np.array([-1 if position is None else position])
    if not model.leaves_out_rated(exclude_rated):
        boosts = model.boosts(asked, events)
    else:
        if position is not None:
            for offsets, items in filter(
                None, [(model.rated_offsets, model.rated_items), model.held]
            ):
                if position + 1 < len(offsets):
                    left_out.append(items[offsets[position] : offsets[position + 1]])
        if events:
            left_out.append(events.items)
    if position is None or events or not model.rows_are_queries:
        query = model.queries(asked, events)[0]
    else:
        query = model.users.factors.row(position)
    scorer = model.items.host_scorer(cosine=False)
    best, scores = scorer.top_of_one(query, n, left_out, allowed, boosts)
    rest = np.float32(model.fallback) if position is None else model.users.biases[position]
    columns = _columns(model, user, best, model.in_units(scores + rest))
    table = pa.Table.from_arrays([*columns, _flags(position is not None, len(best))], COLUMNS)
    if events or is_marked(model):
        owners = np.zeros(len(best), int)
        return table.append_column("basis", basis_of(model, asked, owners, best, events))
    return table


def neighbours(model: Model, items: Any, n: int, candidates: Any, exclude: Any) -> pa.Table:
    """Return the table of `Recommender.similar_items`, whose arguments these are."""
    item = _one_id(model, items)
    allowed, banned = _items(model, item, candidates), _items(model, item, exclude)
    if (position := model.item_positions.get(str(item))) is None or is_marked(model):
        raise NotPlain
    own = np.array([position])
    query, scorer = unit_length(model.items.factors[own])[0], model.items.host_scorer(cosine=True)
    best, scores = scorer.top_of_one(query, n, [own] if banned is None else [own, banned], allowed)
    return pa.Table.from_arrays(_columns(model, item, best, scores.clip(-1, 1)), SIMILAR_COLUMNS)


def _one_id(model: Model, ids: Any) -> str | int:
    """Return the one `str` or `int` that was given, alone or in a list."""
    id = ids[0] if type(ids) is list and len(ids) == 1 else ids
    is_id = (type(id) is str and id != "") or (type(id) is int and abs(id) < 2**63)
    if not is_id or not model.items.host_scorer(cosine=False).holds_all:
        raise NotPlain
    return id


def _items(model: Model, owner: str | int, given: Any) -> Positions | None:
    """Return the positions of the known items in a column, or in a mapping from `owner` to one."""
    if given is None:
        return None
    if type(given) is dict and len(given) == 1 and type(next(iter(given))) is type(owner):
        given = given.get(owner)
    if type(given) in (str, int):
        given = [given]
    elif isinstance(given, pa.Array | pa.ChunkedArray) or getattr(given, "ndim", 0) == 1:
        given = np.asarray(given).tolist()
    if type(given) not in (list, tuple, set) or not (kinds := set(map(type, given))) <= {str, int}:
        raise NotPlain
    texts = map(str, given) if int in kinds else given
    found = np.fromiter(map(model.item_positions.get, texts, repeat(-1)), np.int32, len(given))
    known = found[found >= 0]
    if len(found) and not len(known):
        raise NotPlain
    return known


def _history(model: Model, user: str | int, given: Any) -> Timelines:
    """Return the events in a mapping from the user to a list of items."""
    model.check_history()
    if type(given) is not dict or (items := _items(model, user, given)) is None:
        raise NotPlain
    counts = np.ones(len(items), np.float32)
    return Timelines(np.array([0, len(items)]), items.astype(np.int32, copy=False), counts)


def _columns(model: Model, owner: str | int, best: Positions, scores: np.ndarray) -> list[pa.Array]:
    """Return a list's first four columns: whose it is, and the items, scores and ranks."""
    items = _TAKE.call([model.items.ids, _wrapped(best, INTEGER)])
    return [_repeated(owner, len(best)), items, _wrapped(scores, SCORE), _ranks(len(best))]


def _wrapped(values: np.ndarray, kind: pa.DataType) -> pa.Array:
    """Wrap a contiguous NumPy array of the matching type as an Arrow array, without a copy."""
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _repeated(id: str | int, count: int) -> pa.Array:
    """Return an Arrow array that holds the id `count` times."""
    if isinstance(id, int):
        return _wrapped(np.full(count, id, np.int64), INTEGER)
    text = id.encode()
    ends = np.arange(0, len(text) * count + 1, len(text), dtype=np.int64)
    return pa.Array.from_buffers(TEXT, count, [None, *map(pa.py_buffer, (ends, text * count))])


@lru_cache(maxsize=8)
def _ranks(length: int) -> pa.Array:
    return pa.array(np.arange(1, length + 1))


@lru_cache(maxsize=16)
def _flags(value: bool, length: int) -> pa.Array:
    return pa.array(np.full(length, value))
