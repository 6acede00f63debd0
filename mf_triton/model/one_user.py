"""The commonest request: one known user's list, with no filters.

The item table pushes everything else out of the cache, so each call into NumPy or Arrow is slow,
and this makes as few as it can.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mf_triton.data.ids import TEXT
from mf_triton.model.factors import Factors

INTEGER, SCORE = pa.int64(), pa.float32()
COLUMNS = ["user", "item", "score", "rank", "known_user"]
_TAKE = pc.get_function("array_take")


def table_for(model: Factors, user: Any, n: int, exclude_rated: bool) -> pa.Table | None:
    """What `recommend` returns, or None if this is not such a request."""
    is_id = type(user) is str or (type(user) is int and abs(user) < 2**63)
    if not is_id or not model.items.host_scorer.holds_all:
        return None
    if (position := model.user_index.position(user)) is None:
        return None
    best, scores = best_for(model, position, n, exclude_rated)
    items = _TAKE.call([model.items.ids, _wrapped(best, INTEGER)])
    columns = [_repeated(user, len(best)), items, _wrapped(scores, SCORE)]
    return pa.Table.from_arrays([*columns, *_ranks_and_known(len(best))], COLUMNS)


def best_for(model: Factors, user: int, n: int, exclude_rated: bool) -> tuple[Any, Any]:
    """The items, and their scores in the user's units."""
    first, end = model.rated_offsets[user], model.rated_offsets[user + 1]
    rated = model.rated_items[first : end if exclude_rated else first]
    best, scores = model.items.host_scorer.top_of_one(model.users.factors.row(user), n, rated)
    return best, model.in_units(scores + model.users.biases[user])


def _wrapped(values: Any, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _repeated(id: str | int, count: int) -> pa.Array:
    if isinstance(id, int):
        return _wrapped(np.full(count, id, np.int64), INTEGER)
    text = id.encode()
    ends = np.arange(0, len(text) * count + 1, len(text), dtype=np.int64)
    return pa.Array.from_buffers(TEXT, count, [None, *map(pa.py_buffer, (ends, text * count))])


@lru_cache(maxsize=8)
def _ranks_and_known(length: int) -> tuple[pa.Array, pa.Array]:
    return pa.array(np.arange(1, length + 1)), pa.array(np.ones(length, bool))
