"""The pairs that a next-pick model trains on: each user's items, and what followed each item."""

import numpy as np
from scipy import sparse

from mf_triton.data.timelines import Timelines

# An item's context row is paired with the next WINDOW events of the same user. The first has a
# weight of 1, and each further one FADE times as much as the one before.
WINDOW, FADE = 5, 0.6
# Context pairs are thinned to this many for each pair of a user, but not below FEWEST_PAIRS.
CONTEXT_PAIRS, FEWEST_PAIRS = 5, 2**16


def training_pairs(events: Timelines, items: int, seed: int) -> sparse.csr_array:
    """Return the (users + items, items) weights: a row for each user, then each item's context."""
    shape = events.users, items
    own = sparse.csr_array((events.counts, (events.owners(), events.items)), shape)
    contexts = _thinned(_followers(events, items), max(CONTEXT_PAIRS * own.nnz, FEWEST_PAIRS), seed)
    return sparse.vstack([own, contexts], "csr", np.float32)


def _followers(events: Timelines, items: int) -> sparse.csr_array:
    """Return the (items, items) summed weights with which each item was followed by each."""
    since, strengths = events.since(), events.strengths()
    followers = sparse.csr_array((items, items), dtype=np.float32)
    for gap in range(1, WINDOW + 1):
        at = np.flatnonzero(since >= gap)
        weights = strengths[at + gap] * np.float32(FADE ** (gap - 1))
        cells = events.items[at], events.items[at + gap]
        followers += sparse.csr_array((weights, cells), followers.shape)
    return followers


def _thinned(pairs: sparse.csr_array, most: float, seed: int) -> sparse.csr_array:
    """Keep at most `most` of the pairs, in place, such that each one's expected weight is the same.

    This is priority sampling: heavy pairs are all kept, and a light one that is drawn stands for
    those that are not.
    """
    if (dropped := pairs.nnz - int(most)) > 0:
        priorities = pairs.data / (1 - np.random.default_rng(seed).random(pairs.nnz, np.float32))
        threshold = np.partition(priorities, dropped - 1)[dropped - 1]
        pairs.data = np.maximum(pairs.data, threshold) * (priorities > threshold)
        pairs.eliminate_zeros()
    return pairs
