"""Lay out an epoch's pairs for the threads, and draw their negatives.

A thread may touch only its block's partition of items, so its negatives come from there. The items
are partitioned afresh in each epoch, so that every item is compared with every other.
"""

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.ops.cpu.aliases import Floats, Ints, Records
from mf_triton.ops.cpu.shuffle import draw, draw_below, shuffle

PAIR = np.dtype([("user", np.int32), ("item", np.int32), ("weight", np.float32)], align=True)

# A `Split`'s offsets and items, and the pairs' weights; then the row of each user and item code.
Source = tuple[Ints, Ints, Floats, Ints, Ints]


@compiled
def shuffle_into_blocks(
    source: Source, users: Ints, item_partitions: Ints, partitions: int, pairs: Records, state: Ints
) -> Ints:
    """Fill `pairs` with the given users' pairs, grouped by item partition and shuffled within it.

    `users` are user codes. Returns where each partition's pairs start, and where the last ones end.
    """
    offsets, items, weights, user_rows, item_rows = source
    starts = np.zeros(partitions + 1, np.int64)
    for user in users:
        for at in range(offsets[user], offsets[user + 1]):
            starts[item_partitions[item_rows[items[at]]] + 1] += 1
    for block in range(partitions):
        starts[block + 1] += starts[block]
    sizes = np.zeros(partitions, np.int64)
    for user in users:
        for at in range(offsets[user], offsets[user + 1]):
            item = item_rows[items[at]]
            block = item_partitions[item]
            place = starts[block] + draw_below(sizes[block] + 1, state)  # inside-out Fisher-Yates
            pairs[starts[block] + sizes[block]] = pairs[place]
            pair = pairs[place]
            pair.user, pair.item, pair.weight = user_rows[user], item, weights[at]
            sizes[block] += 1
    return starts


@compiled
def draw_negatives(rows: Ints, cumulative: Floats, drawn: Ints, state: Ints) -> None:
    """Fill `drawn` with rows, given their cumulative chances, in random order.

    The draws are evenly spaced, so each row comes within one of its expected number of times.
    """
    start, at = (draw(state) >> np.uint64(11)) * 2.0**-53, 0
    for n in range(len(drawn)):
        while at < len(rows) - 1 and cumulative[at] <= (start + n) / len(drawn) * cumulative[-1]:
            at += 1
        drawn[n] = rows[at]
    shuffle(drawn, state)
