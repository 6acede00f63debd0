"""A fast path for the commonest request: one known user's list, with no filters.

Scanning the item table evicts everything else from the CPU's cache, so each call into NumPy or
Arrow is slow. This module makes as few calls as it can.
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
    """Return the table for `recommend`, or None if the fast path does not apply.

    It applies to one known id, a `str` or an `int`, if the scorer can hold all the items in fp32.
    """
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
    """Return the positions of one user's n best items, and their scores in the ratings' units."""
    first, end = model.rated_offsets[user], model.rated_offsets[user + 1]
    rated = model.rated_items[first : end if exclude_rated else first]
    best, scores = model.items.host_scorer.top_of_one(model.users.factors.row(user), n, rated)
    return best, model.in_units(scores + model.users.biases[user])


def _wrapped(values: Any, kind: pa.DataType) -> pa.Array:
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
def _ranks_and_known(length: int) -> tuple[pa.Array, pa.Array]:
    """Return the rank and known_user columns for a known user's list of this length."""
    return pa.array(np.arange(1, length + 1)), pa.array(np.ones(length, bool))
