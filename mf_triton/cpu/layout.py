"""Ratings laid out for the threads: conflict-free blocks of chunks of tiles of runs.

Each side's rows are dealt to H hands, and a block has the ratings of one hand of users for one
hand of items. A tile is one or two runs, equally long and of different users, stored step by step.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from mf_triton.cpu.index import Index
from mf_triton.data.ordering import offsets_of
from mf_triton.data.shuffle import draw_below, shuffle
from mf_triton.precision.step import Workload

LANES = 2  # runs in a full tile; the kernel is written for two
# A chunk is the unit of an epoch's shuffle and of sampling. There should be enough of them for a 5%
# sample to be fair, and they should be long, since prefetching and pairing start afresh in each.
CHUNKS_TO_A_HAND, CHUNKS_TO_A_BLOCK = 400, 100  # at least
SHORTEST_CHUNK, LONGEST_CHUNK = 16, 1024  # runs
# Neighbouring users take their runs together, since memory is quicker to read in order. Such bands
# must be many, or a sample would miss whole groups.
BANDS_WANTED, WIDEST_BAND = 4000, 64
# More stripes to a hand balance it better, but cores disturb each other at the edges.
FEWEST_STRIPES, MOST_STRIPES, NARROWEST_STRIPE = 2, 8, 16  # the last in rows, on average
OVERRUN = 64  # zeros after the last run and rating, for prefetches to look at


class Runs(NamedTuple):
    """One hand's ratings. Slots are unsigned, so that Numba does not test for negative ones."""

    tiles: Any  # (tiles + 1, 2) int32: each tile's first run and first rating
    users: Any  # (runs,) uint32, slots of the `Index`
    items: Any  # (ratings,) uint32, likewise
    values: Any  # (ratings,) fp32, as trained


def deal(counts: Any, hands: int) -> Any:
    """Each row's hand, given each row's number of ratings.

    Rows are sorted by count, so one range a hand would give a thread only rare or only popular
    rows. Single rows dealt in turn would make each core prefetch rows that another is writing.
    So deal stripes with equal numbers of ratings, the largest first, to the lightest hand.
    """
    each = np.clip(len(counts) // hands // NARROWEST_STRIPE, FEWEST_STRIPES, MOST_STRIPES)
    stripes = (counts.cumsum() - counts) * (hands * each) // max(counts.sum(), 1)
    sizes = np.bincount(stripes, counts)
    loads, stripe_hands = np.zeros(hands), np.zeros(len(sizes), np.uint16)
    for stripe in np.argsort(-sizes, kind="stable"):
        stripe_hands[stripe] = loads.argmin()
        loads[stripe_hands[stripe]] += sizes[stripe]
    return stripe_hands[stripes]


def lay_out(
    work: Workload, users: Index, items: Index, hand: int, hands: int, run_length: int, seed: int
) -> tuple[Runs, list[Any]]:
    """The runs of one hand of users, and each block's chunks of tiles."""
    mine, item_rows = users.hands == hand, work.item_rows.numpy()
    codes = np.empty(len(mine), np.int64)
    codes[work.user_rows.numpy()] = np.arange(len(mine))
    state = np.random.SeedSequence([seed, hand]).generate_state(1, np.uint64)
    source = work.offsets, work.items, work.values, codes[mine], items.hands[item_rows]

    counts = _count(source, hands)
    # Runs are numbered by block, and then by user. This is each user's first in each block.
    firsts = offsets_of(-(-counts.ravel() // run_length))
    bounds = firsts[np.arange(hands + 1) * mine.sum()]
    chunks = max(CHUNKS_TO_A_HAND, hands * CHUNKS_TO_A_BLOCK)
    chunk = int(np.clip(bounds[-1] // chunks, SHORTEST_CHUNK, LONGEST_CHUNK))
    band = int(np.clip(len(mine) // BANDS_WANTED, 1, WIDEST_BAND))
    tiles, run_users, seats = _seat(
        counts, firsts, users.slots[mine], run_length, band, chunk, state
    )
    size = tiles[-1, 1] + OVERRUN
    runs = Runs(tiles, run_users, np.zeros(size, np.uint32), np.zeros(size, np.float32))
    slots = items.slots[item_rows].astype(np.uint32)
    _fill(runs, source, slots, counts, firsts, seats, run_length, *work.scale, state)

    blocks = []
    for first, end in pairwise(bounds):
        cuts = np.searchsorted(tiles[:, 0], np.append(np.arange(first, end, chunk), end))
        blocks.append(np.stack([cuts[:-1], cuts[1:]], axis=1))
    return runs, blocks


@njit(nogil=True, cache=True)
def count_users(runs: Any, chunks: Any, steps: Any) -> None:
    """Add up how many steps each user takes in some chunks."""
    for first_tile, end_tile in chunks:
        for tile in range(first_tile, end_tile):
            (first, start), (last, end) = runs.tiles[tile], runs.tiles[tile + 1]
            for run in range(first, last):
                steps[runs.users[run]] += (end - start) // (last - first)


@njit(nogil=True, cache=True)
def count_items(runs: Any, chunks: Any, steps: Any) -> None:
    """Add up how many steps each item takes in some chunks."""
    for first_tile, end_tile in chunks:
        for item in runs.items[runs.tiles[first_tile, 1] : runs.tiles[end_tile, 1]]:
            steps[item] += 1


@njit(nogil=True, cache=True)
def _count(source: Any, hands: int) -> Any:
    """How many ratings each block has of each user."""
    offsets, items, _, users, item_hands = source
    counts = np.zeros((hands, len(users)), np.int32)
    for index, user in enumerate(users):
        for item in items[offsets[user] : offsets[user + 1]]:
            counts[item_hands[np.uint32(item)], index] += 1
    return counts


@njit(nogil=True, cache=True)
def _seat(
    counts: Any, firsts: Any, slots: Any, run_length: int, band: int, chunk: int, state: Any
) -> Any:
    """Shuffle each block's runs, cut them into chunks, and pack each chunk into tiles.

    Returns `Runs.tiles`, `Runs.users` and, for each run, where its first rating goes and the
    stride to the next.
    """
    total = firsts[-1]
    lengths, owners = np.empty(total, np.uint8), np.empty(total, np.uint32)
    starts, strides = np.empty(total, np.int32), np.empty(total, np.uint8)
    tiles, users = np.zeros((total + 1, 2), np.int32), np.zeros(total + OVERRUN, np.uint32)
    waiting, tile, run = np.empty(chunk, np.int32), 0, 0
    for block in range(len(counts)):
        for user, count in enumerate(counts[block]):
            for taken in range(0, count, run_length):
                lengths[run], owners[run] = min(run_length, count - taken), slots[user]
                run += 1
        order = _shuffle_runs(firsts[block * len(slots) :][: len(slots) + 1], band, state)
        for first in range(0, len(order), chunk):
            for length in range(run_length, 0, -1):
                left = 0
                for candidate in order[first : first + chunk][::-1]:
                    waiting[left] = candidate
                    left += lengths[candidate] == length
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
def _shuffle_runs(firsts: Any, band: int, state: Any) -> Any:
    """A block's runs in random order, except that the nth runs of a band's users stay together."""
    runs = np.diff(firsts)
    longest = np.array([runs[user : user + band].max() for user in range(0, len(runs), band)])
    bands, taken = np.repeat(np.arange(len(longest)), longest), np.zeros_like(longest)
    shuffle(bands, state)
    order, at = np.empty(firsts[-1] - firsts[0], np.int32), 0
    for chosen in bands:
        first = int(chosen * band)
        for user in range(first, min(first + band, len(runs))):
            if taken[chosen] < runs[user]:
                order[at] = firsts[user] + taken[chosen]
                at += 1
        taken[chosen] += 1
    return order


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
    item_slots: Any,
    counts: Any,
    firsts: Any,
    seats: Any,
    run_length: int,
    offset: float,
    unit: float,
    state: Any,
) -> None:
    """Deal each user's ratings, in random order, to that user's runs."""
    offsets, items, values, users, item_hands = source
    starts, strides = seats
    piles = np.empty((len(counts), counts.max() if len(users) else 0), np.uint32)
    heights = np.empty(len(counts), np.uint32)
    for index, user in enumerate(users):
        heights[:] = 0
        for rating in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            block = item_hands[np.uint32(items[rating])]
            place = np.uint64(draw_below(heights[block] + 1, state))  # a shuffle from the inside
            piles[block, heights[block]] = piles[block, place]
            piles[block, place] = rating
            heights[block] += 1
        for block, height in enumerate(heights):
            run = firsts[block * len(users) + index]
            for taken in range(0, height, run_length):
                at = np.uint64(starts[run])
                for rating in piles[block, taken : min(taken + run_length, height)]:
                    runs.items[at] = item_slots[np.uint32(items[rating])]
                    runs.values[at] = (values[rating] - offset) / unit
                    at += strides[run]
                run += 1
