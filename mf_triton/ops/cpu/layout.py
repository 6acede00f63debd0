"""Lay out the ratings for the CPU's threads, in blocks that can train without conflicts.

Each side's rows are assigned to partitions. A block has the ratings that one partition of users
gave to one partition of items, and is cut into chunks of tiles. A tile is one or two runs, of equal
length and different users, whose ratings are interleaved. A run is some ratings of one user.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mf_triton.compiled import compiled, inner
from mf_triton.model.losses import SquaredLoss
from mf_triton.ops.contract import Shard
from mf_triton.ops.cpu.aliases import Floats, Ints
from mf_triton.ops.cpu.index import Index
from mf_triton.ops.cpu.shuffle import draw_below, shuffle
from mf_triton.ops.grouping import offsets_of

LANES = 2  # runs in a full tile; the kernel is written for two
# A chunk is the unit of an epoch's shuffle and of sampling. There should be enough of them for a 5%
# sample to be fair, and they should be long, since prefetching and pairing start afresh in each.
CHUNKS_TO_A_PARTITION, CHUNKS_TO_A_BLOCK = 400, 100  # at least
SHORTEST_CHUNK, LONGEST_CHUNK = 16, 1024  # runs
# Neighbouring users take their runs together, since memory is quicker to read in order. Such bands
# must be many, or a sample would miss whole groups.
BANDS_WANTED, WIDEST_BAND = 4000, 64
# More stripes to a partition balance it better, but cores disturb each other at the edges.
FEWEST_STRIPES, MOST_STRIPES, NARROWEST_STRIPE = 2, 8, 16  # the narrowest is in rows, on average
OVERRUN = 64  # zeros after the last run and rating, so that prefetching can read past the end

# A `Split`'s offsets, items and values; the partition's users; and each item's partition.
Source = tuple[Ints, Ints, Floats, Ints, Ints]


class Layout(NamedTuple):
    """The ratings of one partition of users.

    Users and items are given as slots, which are positions in `Index.records`. They are unsigned,
    so that Numba skips its test for negative indices.
    """

    tiles: Ints  # (tiles + 1, 2) int32: each tile's first run and first rating
    users: Ints  # (runs,) uint32: the slot of each run's user
    items: Ints  # (ratings,) uint32: the slot of each rating's item
    values: Floats  # (ratings,) fp32, on the training scale


def assign(counts: Ints, partitions: int) -> Ints:
    """Return each row's partition, given each row's number of ratings.

    Rows are sorted by count, so one range each would give a thread only rare or only popular rows,
    and single rows in rotation would make each core prefetch rows that another is writing. So
    assign stripes with equal numbers of ratings, the largest first, to the lightest partition.
    """
    each = np.clip(len(counts) // partitions // NARROWEST_STRIPE, FEWEST_STRIPES, MOST_STRIPES)
    stripes = (counts.cumsum() - counts) * (partitions * each) // max(counts.sum(), 1)
    sizes = np.bincount(stripes, counts)
    loads, stripe_partitions = np.zeros(partitions), np.zeros(len(sizes), np.uint16)
    for stripe in np.argsort(-sizes, kind="stable"):
        stripe_partitions[stripe] = loads.argmin()
        loads[stripe_partitions[stripe]] += sizes[stripe]
    return stripe_partitions[stripes]


def lay_out(
    shard: Shard,
    users: Index,
    items: Index,
    partition: int,
    partitions: int,
    run_length: int,
    seed: int,
) -> tuple[Layout, list[Ints]]:
    """Lay out the ratings of one partition of users.

    Returns the `Layout` and, for each partition of items, that block's chunks as a (chunks, 2)
    array of ranges of tiles.
    """
    user_rows, item_rows = (rows.of_code.numpy() for rows in shard.rows.values())
    split, loss = shard.ratings, shard.loss
    assert isinstance(loss, SquaredLoss)
    codes = np.flatnonzero(users.partitions[user_rows] == partition)
    by_row = np.argsort(user_rows[codes])
    state = np.random.SeedSequence([seed, partition]).generate_state(1, np.uint64)
    source = split.offsets, split.items, split.values, codes[by_row], items.partitions[item_rows]

    def batches() -> Iterator[Ints]:
        """Yield batches of positions among the partition's users, one for each batch of the split.

        The ratings of a batch's users are therefore near each other in the split.
        """
        positions = np.argsort(by_row)
        for batch, _ in split.batches():
            yield np.sort(positions[slice(*np.searchsorted(codes, [batch.start, batch.stop]))])

    counts = np.zeros((partitions, len(codes)), np.int32)
    for batch in batches():
        _count(source, batch, counts)
    # Runs are numbered by block, and then by user. `firsts` has each user's first run in each
    # block.
    firsts = offsets_of(-(-counts.ravel() // run_length))
    bounds = firsts[np.arange(partitions + 1) * len(codes)]
    chunks = max(CHUNKS_TO_A_PARTITION, partitions * CHUNKS_TO_A_BLOCK)
    chunk = int(np.clip(bounds[-1] // chunks, SHORTEST_CHUNK, LONGEST_CHUNK))
    band = int(np.clip(len(user_rows) // BANDS_WANTED, 1, WIDEST_BAND))
    tiles, run_users, places = _place(
        counts, firsts, users.slots[user_rows[source[3]]], run_length, band, chunk, state
    )
    size = tiles[-1, 1] + OVERRUN
    layout = Layout(tiles, run_users, np.zeros(size, np.uint32), np.zeros(size, np.float32))
    slots = items.slots[item_rows].astype(np.uint32)
    piles = np.empty((partitions, counts.max(initial=0)), np.uint32)
    scale = loss.offset, loss.unit
    for batch in batches():
        _fill(layout, source, batch, slots, piles, firsts, places, run_length, *scale, state)

    blocks: list[Ints] = []
    for first, end in pairwise(bounds):
        cuts = np.searchsorted(tiles[:, 0], np.append(np.arange(first, end, chunk), end))
        blocks.append(np.stack([cuts[:-1], cuts[1:]], axis=1))
    return layout, blocks


@compiled
def count_users(layout: Layout, chunks: Ints, steps: Ints) -> None:
    """Add to `steps`, which is indexed by slot, how many steps each user takes in the chunks."""
    for first_tile, end_tile in chunks:
        for tile in range(first_tile, end_tile):
            (first, start), (last, end) = layout.tiles[tile], layout.tiles[tile + 1]
            for run in range(first, last):
                steps[layout.users[run]] += (end - start) // (last - first)


@compiled
def count_items(layout: Layout, chunks: Ints, steps: Ints) -> None:
    """Add to `steps`, which is indexed by slot, how many steps each item takes in the chunks."""
    for first_tile, end_tile in chunks:
        for item in layout.items[layout.tiles[first_tile, 1] : layout.tiles[end_tile, 1]]:
            steps[item] += 1


@compiled
def users_of(tiles: Ints, users: Ints) -> Ints:
    """Return the user of each rating in a slice of `Layout.tiles`, whose last row marks the end."""
    found = np.empty(tiles[-1, 1] - tiles[0, 1], np.uint32)
    for tile in range(len(tiles) - 1):
        (first, start), (last, end) = tiles[tile], tiles[tile + 1]
        for at in range(end - start):
            found[start - tiles[0, 1] + at] = users[last - 1 if at % LANES else first]
    return found


@compiled
def _count(source: Source, batch: Ints, counts: Ints) -> None:
    """Add to `counts`, (blocks, users), how many ratings each user of a batch has in each block."""
    offsets, items, _, users, item_partitions = source
    for index in batch:
        for item in items[offsets[users[index]] : offsets[users[index] + 1]]:
            counts[item_partitions[np.uint32(item)], index] += 1


@compiled
def _place(
    counts: Ints, firsts: Ints, slots: Ints, run_length: int, band: int, chunk: int, state: Ints
) -> tuple[Ints, Ints, tuple[Ints, Ints]]:
    """Shuffle each block's runs, cut them into chunks, and pack each chunk into tiles.

    Returns `Layout.tiles`, `Layout.users` and, for each run, where its first rating goes and the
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
                    first_run, start = tiles[tile, 0], tiles[tile, 1]
                    lanes = _take_distinct(waiting[:left], owners, users[first_run:])
                    for lane in range(lanes):
                        left -= 1
                        starts[waiting[left]], strides[waiting[left]] = start + lane, lanes
                    tile += 1
                    tiles[tile, 0], tiles[tile, 1] = first_run + lanes, start + lanes * length
    return tiles[: tile + 1].copy(), users, (starts, strides)


@inner
def _shuffle_runs(firsts: Ints, band: int, state: Ints) -> Ints:
    """Return a block's runs in random order, but with the nth runs of a band's users together.

    A band is `band` neighbouring users. `firsts` has each user's first run, and then the end.
    """
    # These are loops because NumPy's diff, max and repeat take Numba ten seconds to compile.
    users = len(firsts) - 1
    taken, bands, size = (
        np.zeros(-(-users // band), np.int32),
        np.empty(firsts[-1] - firsts[0], np.int32),
        0,
    )
    for user in range(users):  # Each band is listed once for each run of its longest user.
        while taken[user // band] < firsts[user + 1] - firsts[user]:
            taken[user // band] += 1
            bands[size] = user // band
            size += 1
    bands, taken = bands[:size], np.zeros(len(taken), np.int32)
    shuffle(bands, state)
    order, at = np.empty(firsts[-1] - firsts[0], np.int32), 0
    for chosen in bands:
        first = int(chosen * band)
        for user in range(first, min(first + band, users)):
            if taken[chosen] < firsts[user + 1] - firsts[user]:
                order[at] = firsts[user] + taken[chosen]
                at += 1
        taken[chosen] += 1
    return order


@inner
def _take_distinct(waiting: Ints, owners: Ints, placed: Ints) -> int:
    """Fill a tile from the end of `waiting`, and return how many runs it takes.

    The runs' users are written to `placed`. It stops when the tile is full or a user repeats.
    """
    limit = min(LANES, len(waiting))
    for lane in range(limit):
        owner = owners[waiting[-1 - lane]]
        for other in range(lane):
            if placed[other] == owner:
                return lane
        placed[lane] = owner
    return limit


@compiled
def _fill(
    layout: Layout,
    source: Source,
    batch: Ints,
    item_slots: Ints,
    piles: Ints,
    firsts: Ints,
    places: tuple[Ints, Ints],
    run_length: int,
    offset: float,
    unit: float,
    state: Ints,
) -> None:
    """Spread the ratings of each user of a batch, in random order, over that user's runs.

    `piles` is scratch space, (blocks, the most ratings that any user has in a block).
    """
    offsets, items, values, users, item_partitions = source
    starts, strides = places
    heights = np.empty(len(piles), np.uint32)
    for index in batch:
        user, heights[:] = users[index], 0
        for rating in range(np.uint64(offsets[user]), np.uint64(offsets[user + 1])):
            block = item_partitions[np.uint32(items[rating])]
            place = np.uint64(draw_below(heights[block] + 1, state))  # inside-out Fisher-Yates
            piles[block, heights[block]] = piles[block, place]
            piles[block, place] = rating
            heights[block] += 1
        for block, height in enumerate(heights):
            run = firsts[block * len(users) + index]
            for taken in range(0, height, run_length):
                at = np.uint64(starts[run])
                for rating in piles[block, taken : min(taken + run_length, height)]:
                    layout.items[at] = item_slots[np.uint32(items[rating])]
                    layout.values[at] = (values[rating] - offset) / unit
                    at += strides[run]
                run += 1
