"""Ratings laid out for the threads: conflict-free blocks of chunks of tiles of runs.

With T threads, each side's rows are dealt to T hands. Thread t owns the users of hand t, and its
ratings form T blocks, one for each hand of items. A step waits for its own dot product, so a thread
takes a tile of runs side by side: equally long, of different users, and stored step by step.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from mf_triton.data.shuffle import shuffle
from mf_triton.precision.step import Workload

LANES = 8  # runs in a full tile
# A chunk is the unit of shuffling and of sampling. A block should have enough of them for a 5%
# sample to be fair, and they should be long, since prefetching starts afresh in each.
CHUNKS_WANTED, SHORTEST_CHUNK, LONGEST_CHUNK = 400, 16, 1024  # the lengths in runs
STRIPES = 8  # in each hand
OVERRUN = 64  # zeros after the last run and rating, for prefetches to look at


class Runs(NamedTuple):
    """One thread's ratings. Rows are unsigned, so that Numba does not test for negative ones."""

    tiles: Any  # (tiles + 1, 2) int32: each tile's first run and first rating
    users: Any  # (runs,) uint32
    items: Any  # (ratings,) uint32
    values: Any  # (ratings,) fp32, as trained


def deal(counts: Any, hands: int) -> Any:
    """Each row's hand, given each row's number of ratings.

    Rows are sorted by count, so one range a hand would give a thread only rare or only popular
    rows. Single rows dealt in turn would make each core prefetch rows that another is writing.
    So deal stripes with equal numbers of ratings, the largest first, to the lightest hand.
    """
    stripes = (counts.cumsum() - counts) * (hands * STRIPES) // max(counts.sum(), 1)
    sizes = np.bincount(stripes, counts)
    loads, stripe_hands = np.zeros(hands), np.zeros(len(sizes), np.uint16)
    for stripe in np.argsort(-sizes, kind="stable"):
        stripe_hands[stripe] = loads.argmin()
        loads[stripe_hands[stripe]] += sizes[stripe]
    return stripe_hands[stripes]


def lay_out(
    work: Workload, user_mask: Any, item_hands: Any, hands: int, run_length: int, seed: list[int]
) -> tuple[Runs, list[Any]]:
    """The runs of the users whose rows are in a mask, and each block's chunks of tiles."""
    user_rows, item_rows = work.user_rows.numpy(), work.item_rows.numpy()
    users, item_hands = np.flatnonzero(user_mask[user_rows]), item_hands[item_rows]
    state = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    source = work.offsets, work.items, work.values, users, item_hands

    counts = _count(source, hands)
    bounds = np.concatenate([[0], (-(-counts // run_length)).sum(axis=0).cumsum()])
    chunk = int(np.clip(bounds[-1] // hands // CHUNKS_WANTED, SHORTEST_CHUNK, LONGEST_CHUNK))
    tiles, run_users, seats = _seat(counts, user_rows[users], bounds, run_length, chunk, state)
    size = tiles[-1, 1] + OVERRUN
    runs = Runs(tiles, run_users, np.zeros(size, np.uint32), np.zeros(size, np.float32))
    _fill(runs, source, item_rows, seats, bounds, run_length, *work.scale, state)

    blocks = []
    for first, end in pairwise(bounds):
        cuts = np.searchsorted(tiles[:, 0], np.append(np.arange(first, end, chunk), end))
        blocks.append(np.stack([cuts[:-1], cuts[1:]], axis=1))
    return runs, blocks


@njit(nogil=True, cache=True)
def count_steps(runs: Any, chunks: Any, user_steps: Any, item_steps: Any) -> None:
    """Add up how many steps each row takes in some chunks."""
    for turn in range(len(chunks)):
        for tile in range(chunks[turn, 0], chunks[turn, 1]):
            first, start = runs.tiles[tile, 0], runs.tiles[tile, 1]
            last, end = runs.tiles[tile + 1, 0], runs.tiles[tile + 1, 1]
            for run in range(first, last):
                user_steps[runs.users[run]] += (end - start) // (last - first)
            for at in range(start, end):
                item_steps[runs.items[at]] += 1


@njit(nogil=True, cache=True)
def _count(source: Any, hands: int) -> Any:
    """How many ratings each user has in each block."""
    offsets, items, _, users, item_hands = source
    counts = np.zeros((len(users), hands), np.int32)
    for index, user in enumerate(users):
        for item in items[offsets[user] : offsets[user + 1]]:
            counts[index, item_hands[item]] += 1
    return counts


@njit(nogil=True, cache=True)
def _seat(counts: Any, rows: Any, bounds: Any, run_length: int, chunk: int, state: Any) -> Any:
    """Shuffle each block's runs, cut them into chunks, and pack each chunk into tiles.

    Returns `Runs.tiles`, `Runs.users` and, for runs numbered by block and then by user, where
    the first rating goes and the stride to the next.
    """
    total = bounds[-1]
    lengths, owners = np.empty(total, np.uint8), np.empty(total, np.uint32)
    starts, strides = np.empty(total, np.int32), np.empty(total, np.uint8)
    tiles, users = np.zeros((total + 1, 2), np.int32), np.zeros(total + OVERRUN, np.uint32)
    waiting, tile = np.empty(chunk, np.int32), 0
    for block in range(len(bounds) - 1):
        run = bounds[block]
        for user, count in enumerate(counts[:, block]):
            for taken in range(0, count, run_length):
                lengths[run], owners[run] = min(run_length, count - taken), rows[user]
                run += 1
        order = np.arange(bounds[block], run, dtype=np.int32)
        shuffle(order, state)
        for first in range(0, len(order), chunk):
            for length in range(run_length, 0, -1):
                left = 0
                for run in order[first : first + chunk]:
                    waiting[left] = run
                    left += lengths[run] == length
                while left:
                    seat, start = tiles[tile, 0], tiles[tile, 1]
                    lanes = _take_distinct(waiting[:left], owners, users[seat:])
                    for lane in range(lanes):
                        left -= 1
                        starts[waiting[left]], strides[waiting[left]] = start + lane, lanes
                    tile += 1
                    tiles[tile, 0], tiles[tile, 1] = seat + lanes, start + lanes * length
    return tiles[: tile + 1].copy(), users, (starts, strides)


@njit(nogil=True, cache=True)
def _take_distinct(waiting: Any, owners: Any, seated: Any) -> int:
    """Seat the users of the last waiting runs until the tile is full or one comes again."""
    limit = min(LANES, len(waiting))
    for lane in range(limit):
        owner = owners[waiting[-1 - lane]]
        for other in range(lane):
            if seated[other] == owner:
                return lane
        seated[lane] = owner
    return limit


@njit(nogil=True, cache=True)
def _fill(
    runs: Any,
    source: Any,
    item_rows: Any,
    seats: Any,
    bounds: Any,
    run_length: int,
    offset: float,
    unit: float,
    state: Any,
) -> None:
    """Deal each user's ratings, in random order, to that user's runs."""
    offsets, items, values, users, item_hands = source
    starts, strides = seats
    current, taken = bounds[:-1] - 1, np.zeros(len(bounds) - 1, np.int64)
    for user in users:
        order = np.arange(offsets[user], offsets[user + 1])
        shuffle(order, state)
        taken[:] = run_length
        for rating in order:
            block = item_hands[items[rating]]
            if taken[block] == run_length:
                current[block] += 1
                taken[block] = 0
            at = starts[current[block]] + taken[block] * strides[current[block]]
            runs.items[at] = item_rows[items[rating]]
            runs.values[at] = (values[rating] - offset) / unit
            taken[block] += 1
