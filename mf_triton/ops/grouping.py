"""Compiled passes that count ratings and group them by user.

Throughout, `codes` is an (n,) int32 array of values below `size`, and `chosen` is an (n,) mask of
the rows to use, or None for all.
"""

from functools import reduce

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.machine import in_threads, usable_cores
from mf_triton.pieces import read_only

Columns = tuple[np.ndarray, ...]

# `group_columns` aims at this many buckets, which differ in size, and sorts each by up to LOW_BITS.
BUCKETS, LOW_BITS, TASKS_TO_A_THREAD = 512, 16, 8

# A thread gets at least FOR_A_THREAD codes, and at least CODES_TO_A_COUNT for each of its counters.
FOR_A_THREAD, CODES_TO_A_COUNT = 2**20, 8


def count(codes: np.ndarray, size: int, chosen: np.ndarray | None = None) -> np.ndarray:
    """Return how often each code occurs in the chosen rows, as a (size,) int64 array.

    The number of threads is limited so that their counts take little memory beside the codes.
    """
    threads = min(usable_cores(), len(codes) // max(FOR_A_THREAD, CODES_TO_A_COUNT * size))
    shares = [
        (codes[x], 0, None if chosen is None else chosen[x])
        for x in equal_slices(len(codes), threads)
    ]
    return reduce(np.add, in_threads(lambda share: _count(*share, size), shares))


def equal_slices(length: int, parts: int) -> list[slice]:
    """Return that many equal slices of a sequence, or at least one."""
    parts = max(parts, 1)
    return [slice(length * n // parts, length * (n + 1) // parts) for n in range(parts)]


@compiled
def _count(codes: np.ndarray, shift: int, chosen: np.ndarray, size: int) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for at in range(len(codes)):
        if chosen is None or chosen[at]:
            counts[np.uint32(codes[at] >> shift)] += 1
    return counts


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """Return where each group starts, followed by the total, as (groups + 1,) int64."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def group_columns(
    codes: np.ndarray, size: int, columns: list[np.ndarray], chosen: np.ndarray | None = None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Sort the chosen rows of `columns` by code, and return each code's count and the new columns.

    The columns must have 4-byte values. The sort is stable. It first deals the rows into buckets by
    the high bits of their codes, and then sorts each bucket, which fits in the CPU's cache.
    """
    shift = min(LOW_BITS, (size // BUCKETS).bit_length())
    parts = equal_slices(len(codes), min(usable_cores(), len(codes) // FOR_A_THREAD))
    shares = [(codes[x], shift, None if chosen is None else chosen[x]) for x in parts]
    sizes = np.array(in_threads(lambda share: _count(*share, (size >> shift) + 1), shares))
    starts = offsets_of(sizes.sum(axis=0))
    cursors = starts[:-1] + sizes.cumsum(axis=0) - sizes  # each thread's, in each bucket
    lows, counts = np.empty(starts[-1], np.uint16), np.zeros(size, np.int64)
    grouped = [np.empty(starts[-1], column.dtype) for column in columns]
    targets = tuple(column.view(np.int32) for column in grouped)

    def deal(thread: int) -> None:
        sources = tuple(read_only(column[parts[thread]].view(np.int32)) for column in columns)
        _deal(*shares[thread], sources, cursors[thread], lows, targets)

    def sort(buckets: slice) -> None:
        own = starts[buckets.start : buckets.stop + 1]
        spare = np.empty(np.diff(own).max(initial=0), np.int32)
        _sort_buckets(own, lows, shift, counts[buckets.start << shift :], targets, spare)

    in_threads(deal, range(len(parts)))
    in_threads(
        sort, equal_slices(len(starts) - 1, TASKS_TO_A_THREAD * len(parts) if parts[1:] else 1)
    )
    return counts, grouped


@compiled
def _deal(
    codes: np.ndarray,
    shift: int,
    chosen: np.ndarray,
    columns: Columns,
    cursors: np.ndarray,
    lows: np.ndarray,
    grouped: Columns,
) -> None:
    """Write each chosen row of `columns` to `grouped` at its bucket's cursor, and advance that.

    Both are tuples of int32 arrays. `lows` gets the bits of each code that its bucket does not say.
    """
    for at in range(len(codes)):
        if chosen is None or chosen[at]:
            bucket = np.uint32(codes[at] >> shift)  # Numba tests signed indices for being negative.
            place = np.uint64(cursors[bucket])
            cursors[bucket] += 1
            lows[place] = codes[at] & ((1 << shift) - 1)
            for n in range(len(columns)):
                grouped[n][place] = columns[n][at]


@compiled
def _sort_buckets(
    starts: np.ndarray,
    lows: np.ndarray,
    shift: int,
    counts: np.ndarray,
    grouped: Columns,
    spare: np.ndarray,
) -> None:
    """Sort each bucket of the `grouped` columns by `lows`, in place, and count each code."""
    cursors = np.empty(1 << shift, np.uint32)
    for bucket in range(len(starts) - 1):
        keys, own = lows[starts[bucket] : starts[bucket + 1]], counts[bucket << shift :]
        for key in keys:
            own[key] += 1
        for n in range(len(grouped)):
            column, total = grouped[n][starts[bucket] : starts[bucket + 1]], 0
            for key in range(min(len(cursors), len(own))):
                cursors[key] = total
                total += own[key]
            for at in range(len(keys)):
                spare[cursors[keys[at]]] = column[at]
                cursors[keys[at]] += 1
            for at in range(len(keys)):
                column[at] = spare[at]


@compiled
def copy_users(
    source: Columns, users: np.ndarray, to: int, items: np.ndarray, values: np.ndarray
) -> None:
    """Copy the ratings of `users` into `items` and `values`, starting at the position `to`.

    `source` is a `Split`'s offsets, items and values.
    """
    offsets, all_items, all_values = source
    for user in users:
        for at in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            items[np.uint64(to)], values[np.uint64(to)] = all_items[at], all_values[at]
            to += 1
