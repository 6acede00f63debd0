"""Assigning the ratings to workers."""

from collections.abc import Iterator

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.ops.split import Split

MOST_LOAD = 1.05  # The greedy partitioner gives a worker at most this times the mean load.


def partition(
    split: Split, item_counts: np.ndarray, kind: str, workers: int
) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield the user and rating slices of each of `Split.batches`, and each rating's worker.

    The workers are (ratings in the batch,) uint8. `item_counts` is (items,) integers, by item code.
    """
    if kind == "greedy":
        most = max(int(MOST_LOAD * len(split.items) / workers), -(-len(split.items) // workers))
        state = np.zeros((len(item_counts), workers), np.int8), np.zeros(workers, np.int64)
    else:
        of_code = _balance(np.diff(split.offsets) if kind == "by_user" else item_counts, workers)
    for users, ratings in split.batches():
        offsets = split.offsets[users.start : users.stop + 1] - ratings.start
        if kind == "greedy":
            yield users, ratings, _greedy(offsets, split.items[ratings], *state, most)
        elif kind == "by_user":
            yield users, ratings, of_code[users].repeat(np.diff(offsets))
        else:
            yield users, ratings, of_code[split.items[ratings]]


def _balance(counts: np.ndarray, workers: int) -> np.ndarray:
    """Return a uint8 worker for each id, chosen so that the workers' summed `counts` are even."""
    return _to_lightest(counts, np.argsort(-counts.astype(np.int32), kind="stable"), workers)


@compiled
def _to_lightest(counts: np.ndarray, order: np.ndarray, workers: int) -> np.ndarray:
    """Assign each id, in `order`, to the least loaded worker so far. Return (ids,) uint8."""
    homes, loads = np.empty(len(counts), np.uint8), np.zeros(workers, np.int64)
    for row in order:
        homes[row] = loads.argmin()
        loads[homes[row]] += counts[row]
    return homes


@compiled
def _greedy(
    offsets: np.ndarray, items: np.ndarray, holds_item: np.ndarray, loads: np.ndarray, most: int
) -> np.ndarray:
    """Assign a batch of ratings to workers by a greedy vertex cut, and return (ratings,) uint8.

    A rating goes to the least loaded worker that holds both its user and its item, or else either,
    or else to any. Workers that have `most` ratings are passed over. `offsets` and `items` are the
    batch in CSR form. `holds_item`, (items, workers) int8, and `loads`, (workers,) int64, are
    updated in place and carry over between batches.
    """
    workers = len(loads)
    homes, holds_user = np.empty(len(items), np.uint8), np.zeros(workers, np.int8)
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
