"""The scorer on the CPU: NumPy's matrix product, for a bounded block of scores at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from math import isqrt
from threading import Lock

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from .lists import Boosts, Filters, ItemSets, Lists, Positions
from .losses import unit_length
from .matrices import Floats, Matrix

BLOCK = 2**23  # Each thread computes at most this many scores at a time.
MOST_QUERIES = 512  # A block of scores has at most this many queries.
MOST_COLUMNS = 2**16  # At most this many items are converted to fp32 at a time.
SLICES = 32  # A row of scores is cut into up to this many slices, to bound its n-th best cheaply.
TIED = 4  # If over TIED * n of a row's maxima reach its bound, the row has many tied scores.
LOWEST = float(np.finfo(np.float32).min)  # This is still above -inf, which marks excluded items.
_BLAS_LOCK = Lock()


class HostScorer:
    """A `Scorer` that uses NumPy on the CPU.

    Each query is extended with a 1 and each item with its bias, so a score is one inner product.

    Attributes:
        holds_all: whether the items are few enough to keep in fp32 all at once.
    """

    def __init__(self, items: Matrix, biases: Floats, *, cosine: bool = False) -> None:
        self._items, self._biases, self._cosine = items, biases, cosine
        self.holds_all = len(items) <= MOST_COLUMNS

    def top(
        self, queries: Matrix, rows: Positions, n: int, filters: Filters, threads: int
    ) -> Lists:
        best, candidates = Lists.empty(), filters.candidates
        if candidates is None:
            candidates = np.arange(len(self._items))
        for first in range(0, len(candidates) if len(rows) else 0, MOST_COLUMNS):
            held = filters._replace(candidates=candidates[first : first + MOST_COLUMNS])
            found = self._top_of_held(queries, rows, n, held, threads)
            if first:
                both = Lists.joined([best, found])
                found = _best(both.queries, both.items, both.scores, n)
            best = found
        return best

    def top_of_one(
        self,
        query: Floats,
        n: int,
        left_out: list[Positions],
        candidates: Positions | None = None,
        boosts: Boosts | None = None,
    ) -> tuple[Positions, Floats]:
        """Return the n best items for one (k,) query, and their scores.

        The `candidates` may be in any order. This fast path makes as few NumPy calls as possible.
        Use it only if `holds_all` is true.
        """
        extended = np.empty(len(query) + 1, np.float32)
        extended[:-1] = query
        extended[-1] = 1
        scores = self._all_columns.dot(extended)
        if boosts:
            scores[boosts.keys] += boosts.values  # The keys of query 0 are its items.
        for items in left_out:
            scores.put(items, -np.inf)
        if candidates is None:
            return _best_of_one(scores, n)
        is_offered = np.zeros(len(scores), bool)
        is_offered.put(candidates, True)
        (offered,) = is_offered.nonzero()
        best, scores = _best_of_one(scores[offered], n) if len(offered) else (offered, scores[:0])
        return offered[best], scores

    @cached_property
    def _all_columns(self) -> Floats:
        """Return every item's factors and bias, as a cached (items, k + 1) fp32 array."""
        return self._extended(self._items[:], self._biases)

    def _extended(self, factors: Floats, last: Floats) -> Floats:
        """Append `last` to the factors as a column, normalising them first for a cosine."""
        return np.column_stack([unit_length(factors) if self._cosine else factors, last])

    def _top_of_held(
        self, queries: Matrix, rows: Positions, n: int, filters: Filters, threads: int
    ) -> Lists:
        """Return the top-n lists among `filters.candidates`, which are at most `MOST_COLUMNS`."""
        held, column_of = filters.candidates, filters.columns(len(self._items))
        assert held is not None and column_of is not None
        if len(held) == len(self._items):
            columns = self._all_columns
        else:
            columns = self._extended(self._items[held], self._biases[held])
        size = max(1, min(BLOCK // len(held), MOST_QUERIES))

        def block(first: int) -> Lists:
            part = slice(first, first + size)
            factors = queries[rows[part]] * (rows[part, None] >= 0)
            extended = self._extended(factors, np.ones(len(factors), np.float32))
            scores = _padded_scores(extended, columns, n)
            _apply_filters(scores, filters.take(part), column_of)
            owners, found, close = _contenders(scores, len(held), n)
            return _best(owners + first, found, close, n)

        if len(rows) <= size:
            lists = block(0)
        else:
            with _one_blas_thread(), ThreadPoolExecutor(threads) as pool:
                lists = Lists.joined(list(pool.map(block, range(0, len(rows), size))))
        return replace(lists, items=held[lists.items])


def _best_of_one(scores: Floats, n: int) -> tuple[Positions, Floats]:
    """Return the positions and the values of the n best scores that are not -inf."""
    nth = len(scores) - min(n, len(scores))
    (close,) = (scores >= max(np.partition(scores, nth)[nth], LOWEST)).nonzero()
    best = close[(-scores[close]).argsort(kind="stable")[:n]]
    return best, scores[best]


def _slices(columns: int, n: int) -> int:
    """Return how many slices to cut a row of scores into, when its n best are wanted."""
    # More slices leave fewer maxima to search, but more scores to fetch behind each close one.
    return max(1, min(SLICES, isqrt(columns // (3 * n))))


def _padded_scores(queries: Floats, columns: Floats, n: int) -> Floats:
    """Return the (queries, columns) scores, with rows padded by -inf to divide into slices."""
    count = len(columns)
    scores = np.empty((len(queries), count + -count % _slices(count, n)), np.float32)
    np.matmul(queries, columns.T, out=scores[:, :count])
    scores[:, count:] = -np.inf
    return scores


def _apply_filters(scores: Floats, filters: Filters, column_of: Positions) -> None:
    """Add any boosts to the scores, and set those of excluded items to -inf, in place."""

    def cells(sets: ItemSets) -> tuple[Positions, Positions]:
        queries, items = sets.pairs()
        columns = column_of[items]
        return queries[columns >= 0], columns[columns >= 0]

    if filters.boosts:
        queries, items = filters.boosts.pairs()
        is_held = (columns := column_of[items]) >= 0
        scores[queries[is_held], columns[is_held]] += filters.boosts.values[is_held]
    if filters.allowed:
        allowed = cells(filters.allowed)
        kept = scores[allowed]
        scores.fill(-np.inf)
        scores[allowed] = kept
    for sets in filters.left_out:
        scores[cells(sets)] = -np.inf


def _contenders(scores: Floats, columns: int, n: int) -> tuple[Positions, Positions, Floats]:
    """Return the rows, columns and values of the scores that could be in their row's top n.

    The result includes each row's top n and may have more, so it must still be sorted and cut.
    Surplus ties in `scores` may be overwritten with -inf.
    """
    sliced = scores.reshape(len(scores), _slices(columns, n), -1)
    maxima, nth = sliced.max(axis=1), -min(n, columns)
    # The n-th best of the maxima over the slices is at most the row's n-th best.
    bounds = np.maximum(np.partition(maxima, nth, axis=1)[:, nth, None], LOWEST)
    is_close = maxima >= bounds
    # Of many equal scores only the first n can be listed, and sorting them all would take long.
    for row in np.flatnonzero(np.count_nonzero(is_close, axis=1) > TIED * n):
        scores[row, np.flatnonzero(scores[row] == bounds[row])[n:]] = -np.inf
        is_close[row] = sliced[row].max(axis=0) >= bounds[row]
    rows, places = _true_cells(is_close)
    close = sliced[rows, :, places]
    hits, slices = _true_cells(close >= bounds[rows])
    return rows[hits], slices * maxima.shape[1] + places[hits], close[hits, slices]


def _true_cells(mask: NDArray[np.bool_]) -> tuple[Positions, Positions]:
    """Return what `np.nonzero` does, which is several times as slow on two dimensions as on one."""
    return np.divmod(np.flatnonzero(mask), mask.shape[1])


def _best(queries: Positions, items: Positions, scores: Floats, n: int) -> Lists:
    """Sort (query, item, score) entries, and return each query's n best as `Lists`."""
    order = np.lexsort((items, -scores, queries))
    ranks = np.arange(len(queries)) - np.searchsorted(queries[order], queries[order])
    kept = order[ranks < n]
    return Lists(queries[kept], items[kept], scores[kept], ranks[ranks < n] + 1)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread inside the `with` block.

    The limit applies to the whole process, so callers take turns under a lock. Otherwise, one
    caller could restore the limit that another had set.
    """
    with _BLAS_LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


_thread_pools = cache(ThreadpoolController)  # Creating a controller scans every loaded library.
