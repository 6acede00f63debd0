"""The n highest inner products of each query, a bounded block of scores at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

CPU_BLOCK, GPU_BLOCK = 2**23, 2**28  # scores at a time, for each thread or for the GPU
MOST_QUERIES = 512  # in a block
MOST_COLUMNS = 2**16  # that are held in fp32 at a time
SLICES = 32  # A row of scores is cut into so many, to bound its n-th best cheaply.
_BLAS_LOCK = Lock()

Exclusions = Callable[[slice], tuple[Any, Any]]  # for some queries: (query among them, column)


@dataclass(frozen=True)
class Lists:
    """Entries sorted by query, then by falling score, then by column."""

    queries: Any
    columns: Any
    scores: Any
    ranks: Any  # from 1


@dataclass(frozen=True)
class Made:
    """A matrix whose rows are made when a slice of them is wanted."""

    count: int
    rows: Callable[[slice], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> Any:
        return self.rows(part)


def top_n(
    queries: Any, columns: Any, n: int, excluded: Exclusions, threads: int, device: Any = None
) -> Lists:
    """For fp32 (queries, d) and (columns, d), which may be `Made`; on any PyTorch device."""
    nothing = np.zeros(0, np.int64)
    best: tuple[Any, ...] = nothing, nothing, nothing.astype(np.float32), nothing
    for first in range(0, len(columns) if len(queries) else 0, MOST_COLUMNS):

        def among_these(part: slice, first: int = first) -> tuple[Any, Any]:
            rows, banned = excluded(part)
            kept = (banned >= first) & (banned < first + MOST_COLUMNS)
            return rows[kept], banned[kept] - first

        held = columns[first : first + MOST_COLUMNS]
        rows, found, scores, ranks = _top_of_held(queries, held, n, among_these, threads, device)
        more = zip(best, (rows, found + first, scores), strict=False)
        best = _best(n, *map(np.concatenate, more)) if first else (rows, found, scores, ranks)
    return Lists(*best)


def best_of_one(scores: Any, n: int) -> Any:
    """The columns of one query's list, where -inf marks an exclusion."""
    nth = len(scores) - min(n, len(scores))
    (close,) = (scores >= max(np.partition(scores, nth)[nth], _Candidates.LOWEST)).nonzero()
    return close[(-scores[close]).argsort(kind="stable")[:n]]


def _best(n: int, *entries: Any) -> tuple[Any, ...]:
    """Of (queries, columns, scores), the fields of `Lists`."""
    rows, found, scores = entries
    order = np.lexsort((found, -scores, rows))
    ranks = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    kept = order[ranks < n]
    return rows[kept], found[kept], scores[kept], ranks[ranks < n] + 1


def _top_of_held(
    queries: Any, columns: Any, n: int, excluded: Exclusions, threads: int, device: Any
) -> tuple[Any, ...]:
    if device is None:
        find, size = _Candidates(columns, n).on_cpu, CPU_BLOCK
    else:
        find, size, threads = _Candidates(columns, n, device).on_device, GPU_BLOCK, 1
    step = max(1, min(size // max(len(columns), 1), MOST_QUERIES * size // CPU_BLOCK))

    def block(first: int) -> tuple[Any, ...]:
        part = slice(first, first + step)
        rows, found, scores = find(queries[part], excluded(part))
        return _best(n, rows + first, found, scores)

    if len(queries) <= step:
        return block(0)
    with _one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        blocks = list(pool.map(block, range(0, len(queries), step)))
    return tuple(map(np.concatenate, zip(*blocks, strict=True)))


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so callers take turns, or one would restore another's."""
    with _BLAS_LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


_thread_pools = cache(ThreadpoolController)  # Making one scans every loaded library.


class _Candidates:
    """Finds, as (row, column, score), at least those scores that reach their row's n-th best."""

    LOWEST = float(np.finfo(np.float32).min)  # above the -inf that marks an exclusion

    def __init__(self, columns: Any, n: int, device: Any = None) -> None:
        self.count, self.n = len(columns), min(n, len(columns))
        self.slices = max(1, min(SLICES, self.count // (8 * n)))
        self.columns: Any = columns
        if device is not None:
            import torch

            self.columns = torch.tensor(columns, device=device)

    def on_cpu(self, queries: Any, excluded: tuple[Any, Any]) -> tuple[Any, Any, Any]:
        scores = np.empty((len(queries), self.count + -self.count % self.slices), np.float32)
        np.matmul(queries, self.columns.T, out=scores[:, : self.count])
        scores[:, self.count :] = scores[excluded] = -np.inf
        # The n-th best of the maxima over the slices is at most the row's n-th best.
        sliced = scores.reshape(len(scores), self.slices, -1)
        maxima = sliced.max(axis=1)
        bounds = np.maximum(np.partition(maxima, -self.n, axis=1)[:, -self.n, None], self.LOWEST)
        rows, places = np.nonzero(maxima >= bounds)
        close = sliced[rows, :, places]
        hits, slices = np.nonzero(close >= bounds[rows])
        return rows[hits], slices * maxima.shape[1] + places[hits], close[hits, slices]

    def on_device(self, queries: Any, excluded: tuple[Any, Any]) -> tuple[Any, Any, Any]:
        import torch

        scores = self.columns.new_tensor(queries) @ self.columns.T
        scores[tuple(torch.tensor(x, device=scores.device) for x in excluded)] = -np.inf
        bounds = scores.topk(self.n).values[:, -1:].clamp(min=self.LOWEST)
        rows, columns = (scores >= bounds).nonzero(as_tuple=True)
        return rows.cpu().numpy(), columns.cpu().numpy(), scores[rows, columns].cpu().numpy()
