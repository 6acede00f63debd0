"""The scorer on the CPU: NumPy's matrix product, for a bounded block of scores at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from threading import Lock

import numpy as np
from threadpoolctl import ThreadpoolController

from mf_triton.objective.losses import unit_length
from mf_triton.scoring.lists import Filters, ItemSets, Lists, Positions
from mf_triton.storage.matrices import Floats, Matrix

BLOCK = 2**23  # scores at a time, for each thread
MOST_QUERIES = 512  # in a block
MOST_COLUMNS = 2**16  # items that are held in fp32 at a time
SLICES = 32  # A row of scores is cut into so many, to bound its n-th best cheaply.
TIED = 4  # times n: where more of a row's maxima reach its bound, they are ties
LOWEST = float(np.finfo(np.float32).min)  # above the -inf that marks an item as left out
_BLAS_LOCK = Lock()


class HostScorer:
    """With a last factor of 1 for queries and the bias for items, a score is one inner product."""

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

    def top_of_one(self, query: Floats, n: int, left_out: Positions) -> tuple[Positions, Floats]:
        """One list's items and scores in as few calls as possible, where `holds_all` is true."""
        extended = np.empty(len(query) + 1, np.float32)
        extended[:-1] = query
        extended[-1] = 1
        scores = self._all_columns.dot(extended)
        scores.put(left_out, -np.inf)
        nth = len(scores) - min(n, len(scores))
        (close,) = (scores >= max(np.partition(scores, nth)[nth], LOWEST)).nonzero()
        best = close[(-scores[close]).argsort(kind="stable")[:n]]
        return best, scores[best]

    @cached_property
    def _all_columns(self) -> Floats:
        return self._extended(self._items[:], self._biases)

    def _extended(self, factors: Floats, last: Floats) -> Floats:
        return np.column_stack([unit_length(factors) if self._cosine else factors, last])

    def _top_of_held(
        self, queries: Matrix, rows: Positions, n: int, filters: Filters, threads: int
    ) -> Lists:
        """The lists among candidates that are few enough to hold in fp32."""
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


def _slices(columns: int, n: int) -> int:
    return max(1, min(SLICES, columns // (8 * n)))


def _padded_scores(queries: Floats, columns: Floats, n: int) -> Floats:
    """(queries, columns), with -inf after each row so that it divides into slices."""
    count = len(columns)
    scores = np.empty((len(queries), count + -count % _slices(count, n)), np.float32)
    np.matmul(queries, columns.T, out=scores[:, :count])
    scores[:, count:] = -np.inf
    return scores


def _apply_filters(scores: Floats, filters: Filters, column_of: Positions) -> None:
    """Put -inf where a query may not have an item."""

    def cells(sets: ItemSets) -> tuple[Positions, Positions]:
        queries, items = sets.pairs()
        columns = column_of[items]
        return queries[columns >= 0], columns[columns >= 0]

    if filters.allowed:
        allowed = cells(filters.allowed)
        kept = scores[allowed]
        scores.fill(-np.inf)
        scores[allowed] = kept
    for sets in filters.left_out:
        scores[cells(sets)] = -np.inf


def _contenders(scores: Floats, columns: int, n: int) -> tuple[Positions, Positions, Floats]:
    """As (row, column, score), at least those scores that reach their row's n-th best."""
    sliced = scores.reshape(len(scores), _slices(columns, n), -1)
    maxima, nth = sliced.max(axis=1), -min(n, columns)
    # The n-th best of the maxima over the slices is at most the row's n-th best.
    bounds = np.maximum(np.partition(maxima, nth, axis=1)[:, nth, None], LOWEST)
    is_close = maxima >= bounds
    # Of many equal scores only the first n can be listed, and sorting them all would take long.
    for row in np.flatnonzero(np.count_nonzero(is_close, axis=1) > TIED * n):
        scores[row, np.flatnonzero(scores[row] == bounds[row])[n:]] = -np.inf
        is_close[row] = sliced[row].max(axis=0) >= bounds[row]
    rows, places = np.nonzero(is_close)
    close = sliced[rows, :, places]
    hits, slices = np.nonzero(close >= bounds[rows])
    return rows[hits], slices * maxima.shape[1] + places[hits], close[hits, slices]


def _best(queries: Positions, items: Positions, scores: Floats, n: int) -> Lists:
    """Each query's n best entries."""
    order = np.lexsort((items, -scores, queries))
    ranks = np.arange(len(queries)) - np.searchsorted(queries[order], queries[order])
    kept = order[ranks < n]
    return Lists(queries[kept], items[kept], scores[kept], ranks[ranks < n] + 1)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so callers take turns, or one would restore another's."""
    with _BLAS_LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


_thread_pools = cache(ThreadpoolController)  # Making one scans every loaded library.
