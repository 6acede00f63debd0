"""Assigning the ratings to workers. Each partitioner returns a uint8 worker for every rating."""

from typing import Any

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.data.ordering import count

MOST_LOAD = 1.05  # times the mean, under the greedy partitioner


def partition(offsets: Any, items: Any, item_count: int, kind: str, workers: int) -> Any:
    """For ratings grouped by user, as in `Dataset`."""
    if kind == "by_user":
        return np.repeat(_balance(np.diff(offsets), workers), np.diff(offsets))
    if kind == "by_item":
        return _take(_balance(count(items, item_count), workers), items)
    most = max(int(MOST_LOAD * len(items) / workers), -(-len(items) // workers))
    return _greedy(offsets, items, item_count, workers, most)


def _balance(counts: Any, workers: int) -> Any:
    return _to_lightest(counts, np.argsort(-counts, kind="stable"), workers)


@compiled
def _to_lightest(counts: Any, order: Any, workers: int) -> Any:
    homes, loads = np.empty(len(counts), np.uint8), np.zeros(workers, np.int64)
    for row in order:
        homes[row] = loads.argmin()
        loads[homes[row]] += counts[row]
    return homes


@compiled
def _take(homes: Any, codes: Any) -> Any:
    """homes[codes], without the 64-bit copy of the codes that NumPy would make."""
    taken = np.empty(len(codes), np.uint8)
    for at, code in enumerate(codes):
        taken[at] = homes[code]
    return taken


@compiled
def _greedy(offsets: Any, items: Any, item_count: int, workers: int, most: int) -> Any:
    """A vertex cut: the lightest worker that holds both rows, else either, else any."""
    homes, loads = np.empty(len(items), np.uint8), np.zeros(workers, np.int64)
    holds_item, holds_user = np.zeros((item_count, workers), np.int8), np.zeros(workers, np.int8)
    for user in range(len(offsets) - 1):
        holds_user[:] = 0
        for at in range(offsets[user], offsets[user + 1]):
            best, best_held = 0, -1
            for worker in range(workers):
                held = (
                    holds_user[worker] + holds_item[items[at], worker]
                    if loads[worker] < most
                    else -1
                )
                if held > best_held or (held == best_held and loads[worker] < loads[best]):
                    best, best_held = worker, held
            homes[at], holds_user[best], holds_item[items[at], best] = best, 1, 1
            loads[best] += 1
    return homes
