"""Choosing a ranking loss's temperature from the training pairs.

Rows of unit length can move a logit by about 1 / temperature. The logits should spread as widely as
tastes really differ, and no more, or the model learns noise. Logits with deviation s predict about
s^2 / 2 nats better than popularity does, so 1 / temperature grows with the square root of that
gain. A random walk estimates the gain with no training.
"""

import math

import numpy as np

from mf_triton.compiled import compiled
from mf_triton.ops.split import Split
from mf_triton.pieces import release

# Fitted to the best temperatures on validation parts of the sets in docs/ranking.md.
LEAST_SHARPNESS, SHARPNESS_PER_ROOT_NAT = 3.2, 3.8
# The walk predicts up to PROBES training pairs, each through up to NEIGHBOURS users of its item.
PROBES, NEIGHBOURS = 4096, 32


def choose_temperature(split: Split, item_counts: np.ndarray) -> float:
    """Return a temperature for the pairs. `item_counts` is (items,) integers, by item code."""
    return temperature_for(walk_gain(split, item_counts))


def temperature_for(gain: float) -> float:
    """Return the temperature for data on which `walk_gain` is `gain` nats."""
    return round(1 / (LEAST_SHARPNESS + SHARPNESS_PER_ROOT_NAT * math.sqrt(gain)), 3)


def walk_gain(split: Split, item_counts: np.ndarray) -> float:
    """Return by how many nats a random walk predicts a left-out pair better than popularity does.

    The prediction is half popularity, and half a walk from the user to one of their other items,
    to another of its users, and to one of that user's other items.
    """
    pairs = len(split.items)
    probes = np.random.default_rng(0).choice(pairs, min(PROBES, pairs), replace=False)
    users, items = np.searchsorted(split.offsets, probes, "right") - 1, np.empty_like(probes)
    for _, batch in split.batches():
        here = (probes >= batch.start) & (probes < batch.stop)
        items[here] = split.items[probes[here]]
    walkable = (split.offsets[users + 1] - split.offsets[users] > 1) & (item_counts[items] > 1)
    if not walkable.any():
        return 0.0
    users, (distinct, places) = users[walkable], np.unique(items[walkable], return_inverse=True)
    slots = np.full(len(item_counts), -1, np.int32)
    slots[distinct] = np.arange(len(distinct))
    neighbours = np.full((len(distinct), NEIGHBOURS), -1, np.int32)
    met = np.zeros(len(neighbours), np.int64)
    for batch, _ in split.batches():
        source = split.offsets, split.items, item_counts
        _find_neighbours(*source, batch.start, batch.stop, slots, met, neighbours)
    neighbours = neighbours[places]
    lifts = pairs * _walk(
        split.offsets, split.items, item_counts, users, distinct[places], neighbours
    )
    release(split.items)
    return max(0.0, float(np.log((1 + lifts) / 2).mean()))


@compiled
def _find_neighbours(
    offsets: np.ndarray,
    items: np.ndarray,
    counts: np.ndarray,
    first: int,
    end: int,
    slots: np.ndarray,
    met: np.ndarray,
    neighbours: np.ndarray,
) -> None:
    """Fill `neighbours` with an evenly spaced sample of the users of each probed item.

    One call covers the users from `first` up to `end`. `offsets` and `items` are the pairs in CSR
    form, and `counts` is each item's number of pairs. `slots` is (items,) int32: an item's row in
    `neighbours`, or -1 if it is not probed. `met` is (probed items,) int64, and counts the users
    seen so far, across calls. `neighbours` is (probed items, NEIGHBOURS) int32.
    """
    for user in range(first, end):
        for at in range(offsets[user], offsets[user + 1]):
            slot = slots[items[at]]
            if slot >= 0:
                neighbours[slot, met[slot] * NEIGHBOURS // counts[items[at]]] = user
                met[slot] += 1


@compiled
def _walk(
    offsets: np.ndarray,
    items: np.ndarray,
    counts: np.ndarray,
    users: np.ndarray,
    targets: np.ndarray,
    neighbours: np.ndarray,
) -> np.ndarray:
    """Return each probe's chance that the walk ends at its target, divided by that item's count.

    `users` and `targets` are (probes,) codes, and `neighbours` is (probes, NEIGHBOURS) users of
    each target, with -1 for none. The result is (probes,) float64.
    """
    chances, reach = np.zeros(len(users)), np.zeros(len(counts), np.float32)
    for probe, user in enumerate(users):
        first, end, walks = offsets[user], offsets[user + 1], 0
        for at in range(first, end):
            reach[items[at]] = (items[at] != targets[probe]) / max(counts[items[at]] - 1, 1)
        for other in neighbours[probe]:
            if other >= 0 and other != user:
                through = 0.0
                for at in range(offsets[other], offsets[other + 1]):
                    through += reach[items[at]]
                chances[probe] += through / max(offsets[other + 1] - offsets[other] - 1, 1)
                walks += 1
        for at in range(first, end):
            reach[items[at]] = 0
        chances[probe] /= max(walks, 1) * (end - first - 1)
    return chances
